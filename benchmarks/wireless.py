"""Reward, time and memory of `hfmarl simulate wireless`, each run in a process of its own.

python benchmarks/wireless.py [--seeds 5] [--case NAME ...]
"""

import os
from statistics import mean

from simulated import OFF, Columns, Measured, print_table, with_range

CASES = {
    "default": [],
    "epsilon-1": ["privacy.epsilon=1", "train.episodes=2048", "train.rounds=50", "train.actor_step=0.8"],
    "off": [OFF],
    "off-grid2": [OFF, "scenario.grid=2", "scenario.success=[0.9,0.5,0.7,0.95]", "sites.target=0.35"],
    "off-grid4": [OFF, "scenario.grid=4", "sites.target=0.2"],
    "off-grid5": [OFF, "scenario.grid=5", "sites.target=0.9"],
}


def acr_is_right(run: Measured) -> bool:
    return run.summary["acr"]["kept_variables"] == ["queue_1", "queue_2"]


def rate(run: Measured) -> float:
    return run.summary["agent_steps"] / run.summary["train_seconds"] / len(os.sched_getaffinity(0)) / 1e6


COLUMNS: Columns = {
    "Reward (range)": lambda runs: with_range([run.reward for run in runs], ".4f"),
    "Of `central`": lambda runs: f"{mean(run.reward / run.summary['baselines']['central'] for run in runs):.1%}",
    "ACR right": lambda runs: f"{sum(map(acr_is_right, runs))} of {len(runs)}",
    "Seconds": lambda runs: f"{mean(run.seconds for run in runs):.0f}",
    "Peak MB": lambda runs: f"{max(run.megabytes for run in runs):.0f}",
    "M agent-steps/s/core": lambda runs: f"{mean(map(rate, runs)):.2f}",
}

if __name__ == "__main__":
    print_table(__doc__, "wireless", CASES, COLUMNS)
