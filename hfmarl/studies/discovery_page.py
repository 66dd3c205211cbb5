"""A discovery in words and as a drawing. The template escapes every name, in the SVG too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from hfmarl.causal.masks import NEIGHBOUR, REWARD, SITE
from hfmarl.runs.storage import write_atomically, write_json

LONGEST_LABEL = 36


def facts(result: Mapping[str, Any]) -> dict[str, str]:
    def names(items: list[str]) -> str:
        return ", ".join(items) or "none"

    data = result["data"]
    by_hops = (f"{hops} hop{'s' * (hops != 1)}: {names(kept)}" for hops, kept in enumerate(result["value_acr"]))
    return {
        "Kept": names([name + " (untested)" * (name in result["untested"]) for name in result["kept"]]),
        "Within κ": names(result["kept_within_kappa"]),
        "Dropped": names(result["dropped"]),
        "Factors": names(result["factors"]),
        "Value ACR": "; ".join(by_hops),
        "Data": f"{data['sampled']:,} of {data['transitions']:,} transitions, from {data['rows']:,} rows. "
        f"Sites: {data['sites']:,}. Agents: {data['agents']:,}.",
        "Privacy": result["privacy"],
    }


def write_result(result: Mapping[str, Any], folder: Path) -> None:
    parents = result["parents"]
    causes = {name for names in parents.values() for name in names}
    own = [name for name in (*parents, "action") if name != REWARD]
    pages = Environment(loader=PackageLoader("hfmarl.runs", "templates"), autoescape=True, trim_blocks=True)
    view = {
        "result": result,
        "facts": facts(result),
        "causes": [*own, *(name for name in (*(NEIGHBOUR + name for name in own), SITE) if name in causes)],
        "faded": {prefix + name for name in result["dropped"] for prefix in ("", NEIGHBOUR)},
        "longest": LONGEST_LABEL,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "discovery.json", result)
    for name in ("masks.svg", "discovery.html"):
        write_atomically(folder / name, pages.get_template(name).render(view))
