"""Queues of `hfmarl simulate traffic` against the tuned classical controllers, each run in a process of its own.

python benchmarks/traffic.py [--seeds 5] [--case NAME ...]
"""

from collections.abc import Sequence
from functools import partial
from statistics import mean

from simulated import OFF, Columns, Measured, print_table, with_range

CASES = {
    "default": [],
    "off": [OFF],
    "off-capacity4": [OFF, "sites.target=4"],
    "off-capacity6": [OFF, "sites.target=6"],
    "off-spread": [OFF, "scenario.capacity_spread=0.2"],
    "off-grid4": [OFF, "scenario.grid=4"],
    "off-grid5": [OFF, "scenario.grid=5"],
}
NEEDED = {"queue_north", "queue_south", "queue_east", "queue_west", "phase"}


def queue_of(baseline: str, runs: Sequence[Measured]) -> str:
    return f"{-mean(run.summary['baselines'][baseline] for run in runs):.2f}"


def gain(run: Measured) -> float:
    return 1 - run.reward / run.summary["baselines"]["max_pressure"]


def acr_is_whole(run: Measured) -> bool:
    return NEEDED.issubset(run.summary["acr"]["kept_variables"])


COLUMNS: Columns = {
    "Queue (range)": lambda runs: with_range([-run.reward for run in runs], ".2f"),
    "Shorter than `max_pressure` by": lambda runs: with_range([gain(run) for run in runs], ".1%"),
    **{f"`{name}`": partial(queue_of, name) for name in ("max_pressure", "actuated", "fixed_time")},
    "ACR whole": lambda runs: f"{sum(map(acr_is_whole, runs))} of {len(runs)}",
    "CPU seconds": lambda runs: f"{mean(run.cpu_seconds for run in runs):.0f}",
}

if __name__ == "__main__":
    print_table(__doc__, "traffic", CASES, COLUMNS)
