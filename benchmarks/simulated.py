"""What the scenarios' benchmarks share: runs of `hfmarl simulate`, each in a process of its own, as a table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import Any

OFF = "privacy.epsilon=off"


@dataclass(frozen=True)
class Measured:
    summary: dict[str, Any]
    seconds: float
    cpu_seconds: float
    megabytes: float

    @property
    def reward(self) -> float:
        return self.summary["target"]["reward"]


Columns = Mapping[str, Callable[[Sequence[Measured]], str]]
"""Each column's heading, and how to fill it from a case's runs."""


def measure(scenario: str, overrides: Sequence[str], seed: int) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "hfmarl", "simulate", scenario, "--json", f"--seed={seed}", f"--out={out}"]
        command += [f"--set={override}" for override in overrides]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed; run it to see why: {subprocess.list2cmdline(command)}")
    seconds = time.perf_counter() - started
    return Measured(json.loads(printed), seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def with_range(values: Sequence[float], style: str) -> str:
    return f"{mean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_table(description: str, scenario: str, cases: Mapping[str, Sequence[str]], columns: Columns) -> None:
    """Run the cases that the command line asks for, and print a row for each."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--case", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=1, help="Seeds to run at once, which spoils the timings.")
    arguments = parser.parse_args()
    print(f"| Case | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for case in arguments.case:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            runs = list(pool.map(partial(measure, scenario, [*cases[case], *arguments.set]), range(arguments.seeds)))
        print(f"| {case} | {' | '.join(fill(runs) for fill in columns.values())} |", flush=True)
