"""Accuracy, time and memory of `hfmarl discover`.

python benchmarks/discovery.py [masks] [scenarios] [size] [--seeds 5] [--first-seed 100] [--family NAME ...]
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean

from random_systems import FAMILIES, System, edges, f1
from worked_systems import WORKED, write_worked

import hfmarl

ROWS = 20_000


def masks(folder, seeds, families):
    print("| Systems | Mean F1 | Worst F1 | True edges | False | Missed | CPU s each |\n|---|---|---|---|---|---|---|")
    for name in families:
        runs, started = [], time.process_time()
        for seed in seeds:
            if name in FAMILIES:
                system = System(FAMILIES[name], [seed, list(FAMILIES).index(name)])
                files, true = system.write(folder, ROWS), system.parents
            else:
                files, true = write_worked(name, folder, ROWS, seed), WORKED[name].parents
            runs.append((hfmarl.discover(*files)["parents"], true))
        scores = [f1(found, true) for found, true in runs]
        total = sum(len(edges(true)) for _, true in runs)
        false = sum(len(edges(found) - edges(true)) for found, true in runs)
        missed = sum(len(edges(true) - edges(found)) for found, true in runs)
        seconds = (time.process_time() - started) / len(runs)
        row = f"| {name} | {mean(scores):.3f} | {min(scores):.3f} | {total} | {false} | {missed} | {seconds:.1f} |"
        print(row, flush=True)


def scenarios(folder, seeds):
    print("| Scenario | Seed | Kept | Dropped | Factors |\n|---|---|---|---|---|")
    for name in ("wireless", "traffic", "voltage"):
        for seed in seeds:
            result = hfmarl.discover(*hfmarl.write_example_log(name, folder / f"{name}-{seed}", rows=ROWS, seed=seed))
            cells = (", ".join(result[key]) or "none" for key in ("kept", "dropped", "factors"))
            print(f"| {name} | {seed} | {' | '.join(cells)} |", flush=True)


def size(folder, seed):
    print("| Rows | State variables | File MB | F1 | Wall s | CPU s | Peak MB |\n|---|---|---|---|---|---|---|")
    for variables in (6, 25):
        system = System(replace(FAMILIES["non-linear"], variables=variables), seed)
        # In another process, for a child's peak memory starts from its parent's.
        writer = multiprocessing.get_context("fork").Process(target=system.write, args=(folder, 1_002_000))
        writer.start()
        writer.join()
        log, graph = folder / "log.csv", folder / "edges.csv"
        started = time.perf_counter()
        command = [sys.executable, "-m", "hfmarl", "discover", log, "--graph", graph, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            result = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
        print(
            f"| {result['data']['rows']:,} | {variables} | {log.stat().st_size / 1e6:.0f} "
            f"| {f1(result['parents'], system.parents):.3f} | {time.perf_counter() - started:.0f} "
            f"| {usage.ru_utime + usage.ru_stime:.0f} | {usage.ru_maxrss / 1024:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["masks", "scenarios", "size"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--family", nargs="+", choices=[*FAMILIES, *WORKED], default=[*FAMILIES, *WORKED])
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with tempfile.TemporaryDirectory() as scratch:
        if "masks" in options.tables:
            masks(Path(scratch), seeds, options.family)
        if "scenarios" in options.tables:
            scenarios(Path(scratch), seeds)
        if "size" in options.tables:
            size(Path(scratch), seeds[0])
