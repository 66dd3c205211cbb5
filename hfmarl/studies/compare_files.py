"""What a comparison leaves in its folder: its figures and curves, as tables and as a plot."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hfmarl.runs import storage
from hfmarl.runs.report import LEARNED_COLOUR
from hfmarl.studies.compare_methods import FT, GSAC, LFS, MTL, NO_ACR, ORACLE, TABULAR
from hfmarl.studies.files import write_figure, write_table

Summary = Mapping[str, Any]
FIGURES = ("reward", "low", "high")
COLOURS = {
    GSAC: LEARNED_COLOUR,
    NO_ACR: "#56b4e9",
    MTL: "#e69f00",
    FT: "#009e73",
    LFS: "#d55e00",
    ORACLE: "#000000",
    TABULAR: "#cc79a7",
}
CONTROLLER_DASHES = ("--", ":", "-.", (0, (6, 4)), (0, (1, 4)))


def write_comparison(folder: Path, summary: Summary) -> None:
    methods = summary["methods"]
    rows = (
        found | {"method": name, "regret": found.get("regret", {}).get("mean"), "bytes": total_bytes(found)}
        for name, found in methods.items()
    )
    write_table(folder / "compare.csv", ("method", *FIGURES, "regret", "bytes"), rows)
    for curve, axes in (("adaptation", ["episodes"]), ("learning", ["episodes", "bytes"])):
        points = (point | {"method": name} for name, found in methods.items() for point in found.get(curve, ()))
        write_table(folder / f"{curve}.csv", ("method", *axes, *FIGURES), points)
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_learning(left, summary, f"{summary['scenario']}: training at the sources")
    draw_adaptation(right, summary, "At the target")
    add_legend(figure)
    write_figure(folder, "compare", figure)
    storage.write_json(folder / "summary.json", summary)


def total_bytes(found: Summary) -> int | None:
    return sum(found["bytes"].values()) if "bytes" in found else None


def draw_learning(axes: Axes, summary: Summary, title: str) -> None:
    for name, found in summary["methods"].items():
        if "learning" in found and name != ORACLE:
            _draw(axes, found["learning"], label=name, color=COLOURS[name])
    axes.set(xlabel="Episodes per source site", ylabel="Reward per agent-step")
    axes.set_title(title, loc="left")


def draw_adaptation(axes: Axes, summary: Summary, title: str) -> None:
    dashes = cycle(CONTROLLER_DASHES)
    for name, found in summary["methods"].items():
        if "adaptation" not in found:
            continue
        if name in COLOURS:
            _draw(axes, found["adaptation"], label=name, color=COLOURS[name])
        else:
            axes.axhline(found["reward"], label=name, color="#777777", linestyle=next(dashes), linewidth=1.2)
    axes.set(xlabel="Target episode", ylabel="Reward per agent-step")
    axes.set_title(title, loc="left")


def add_legend(figure: Figure) -> None:
    """One for all of a figure's panels."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)


def _draw(axes: Axes, curve: Sequence[Summary], *, label: str, color: str) -> None:
    episodes, rewards, lows, highs = ([point[name] for point in curve] for name in ("episodes", *FIGURES))
    axes.plot(episodes, rewards, label=label, color=color, zorder=3 if label == GSAC else 2)
    if None not in lows:
        axes.fill_between(episodes, lows, highs, color=color, alpha=0.15, linewidth=0)
