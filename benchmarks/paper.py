"""Reruns the GSAC paper's experiments and redraws its figures 2 and 6 to 9. Run it again to resume.

python benchmarks/paper.py [--seeds 3] [--out runs/paper] [--scenario wireless traffic] [--set KEY=VALUE ...]

Privacy is off, as in the paper. All methods train on smaller batches than the defaults, which are sized for noise.
"""

import argparse
from pathlib import Path

from comparisons import LEAD_HEADINGS, heading, lead_cells, quiet_settings, row, with_interval
from matplotlib.figure import Figure

from hfmarl.cli.output import progress_bar
from hfmarl.runs.settings_file import load_settings
from hfmarl.studies.compare import Comparison
from hfmarl.studies.compare_files import add_legend, draw_adaptation, draw_learning, write_comparison
from hfmarl.studies.files import write_figure
from hfmarl.studies.trials import open_trials

GRIDS, SHIFT = (3, 4, 5), 0.2
METHODS = {"wireless": ["gsac", "mtl", "ft", "lfs"], "traffic": ["gsac", "lfs", "max_pressure"]}
BATCHES = {"wireless": 48, "traffic": 32}


def shifted_targets(settings):
    if settings.scenario.name == "wireless":
        return [0.6, 0.65, 0.7]
    capacities = [site.factors["capacity"] for site in settings.sources]
    usual = settings.target.factors["capacity"]
    return [round((1 - SHIFT) * min(capacities), 3), usual, round((1 + SHIFT) * max(capacities), 3)]


def measure(scenario, arguments, progress):
    """The summaries by grid at the usual target, and by target on the smallest grid."""
    by_grid, by_target = {}, {}
    for grid in GRIDS:
        overrides = [*quiet_settings(BATCHES[scenario]), f"scenario.grid={grid}", *arguments.set]
        settings, folder = load_settings(scenario, overrides), arguments.out / f"{scenario}-grid-{grid}"
        with open_trials(folder, {"study": "paper", "settings": settings.model_dump()}, settings, progress) as trials:
            comparison, smallest = Comparison(trials, settings, arguments.seeds), grid == GRIDS[0]
            methods = METHODS[scenario] + ["tabular"] * (smallest and scenario == "wireless")
            by_grid[f"grid {grid}"] = comparison.summary(methods, catch_up=False)
            write_comparison(folder, by_grid[f"grid {grid}"])
            for target in shifted_targets(settings) if smallest else ():
                by_target[f"target {target:g}"] = comparison.summary(METHODS[scenario], target, catch_up=False)
    return by_grid, by_target


def redraw(folder, name, draw, summaries):
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    for axes, (title, summary) in zip(figure.subplots(1, len(summaries)), summaries.items(), strict=True):
        draw(axes, summary, f"{summary['scenario']}, {title}")
    add_legend(figure)
    write_figure(folder, name, figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--scenario", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for scenario in arguments.scenario:
        with progress_bar() as progress:
            by_grid, by_target = measure(scenario, arguments, progress)
        grids, targets = (2, 7) if scenario == "wireless" else (8, 9)
        redraw(arguments.out, f"figure-{grids}", draw_adaptation, by_grid)
        redraw(arguments.out, f"figure-{targets}", draw_adaptation, by_target)
        if scenario == "wireless":
            redraw(arguments.out, "figure-6", draw_learning, by_grid)
        methods = list(by_grid[f"grid {GRIDS[0]}"]["methods"])
        print(heading([scenario, *methods, *LEAD_HEADINGS]))
        for case, summary in (by_grid | by_target).items():
            found = summary["methods"]
            print(row([case, *(with_interval(found.get(name)) for name in methods), *lead_cells(found)]))
        print(flush=True)


if __name__ == "__main__":
    main()
