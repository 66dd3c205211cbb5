"""Reward, time and memory of `hfmarl simulate wireless`, each run in a process of its own.

python benchmarks/wireless.py [--seeds 5] [--case NAME ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import mean

OFF = "privacy.epsilon=off"
CASES = {
    "default": [],
    "off": [OFF],
    "off-grid2": [OFF, "scenario.grid=2", "scenario.success=[0.9,0.5,0.7,0.95]", "sites.target=0.35"],
    "off-grid4": [OFF, "scenario.grid=4", "sites.target=0.2"],
    "off-grid5": [OFF, "scenario.grid=5", "sites.target=0.9"],
}


def measure(overrides: list[str], seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hfmarl", "simulate", "wireless", "--json", f"--seed={seed}", f"--out={out}"]
        command += [f"--set={override}" for override in overrides]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            summary = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
    return {
        "reward": summary["target"]["reward"],
        "share": summary["target"]["reward"] / summary["baselines"]["central"],
        "acr": summary["acr"]["kept_variables"] == ["queue_1", "queue_2"],
        "seconds": time.perf_counter() - started,
        "megabytes": usage.ru_maxrss / 1024,
        "rate": summary["agent_steps"] / summary["train_seconds"] / len(os.sched_getaffinity(0)) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print("| Case | Reward (range) | Of `central` | ACR right | Seconds | Peak MB | M agent-steps/s/core |")
    print("|---|---|---|---|---|---|---|")
    for case in arguments.case:
        runs = [measure(CASES[case], seed) for seed in range(arguments.seeds)]
        figure = {name: [run[name] for run in runs] for name in runs[0]}
        reward = figure["reward"]
        print(
            f"| {case} | {mean(reward):.4f} ({min(reward):.4f} to {max(reward):.4f}) | {mean(figure['share']):.1%} "
            f"| {sum(figure['acr'])} of {len(runs)} | {mean(figure['seconds']):.0f} | {max(figure['megabytes']):.0f} "
            f"| {mean(figure['rate']):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
