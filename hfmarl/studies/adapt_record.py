"""What a copy from `hfmarl adapt --out` holds beyond its training, which its settings and summary know nothing of."""

from collections.abc import Mapping
from typing import Any

from hfmarl.privacy.wording import in_full
from hfmarl.runs import storage
from hfmarl.runs.directory import Run

RESULT_FILE = "adaptation.json"
RESULT_KEYS = {"run", "site", "factors", "outside", "log", "episodes", "privacy", "notes", "out"}


def stored_adaptation(run: Run) -> dict[str, Any] | None:
    path = run.path / RESULT_FILE
    if not path.exists():
        return None
    result = storage.read_json(path)
    if missing := RESULT_KEYS - result.keys():
        raise storage.DamagedFileError(f"{path} is damaged: it lacks {min(missing)!r}.")
    return result


def adapted_sites(run: Run) -> dict[str, Any]:
    """The privacy of each adapted site's factors, or None for a log's. A copy of a copy keeps the earlier sites."""
    result = stored_adaptation(run)
    return {**result.get("earlier", {}), result["site"]: result["privacy"]} if result else {}


def caveats(sites: Mapping[str, Any]) -> list[str]:
    def origin(privacy: Mapping[str, Any] | None) -> str:
        if privacy is None or privacy["epsilon"] is None:
            return f"from {'episodes with privacy off' if privacy else 'a raw log'}, which no ε covers"
        return f"from a release of their own at ε = {in_full(privacy['epsilon'])}, δ = {in_full(privacy['delta'])}"

    return [f"This copy also holds the factors of {site!r}, {origin(privacy)}." for site, privacy in sites.items()]
