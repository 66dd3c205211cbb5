"""Time and memory of acting from an exported policy, in a process without torch. Linux only.

A step is one agent's `act` in clients/act_without_torch.py: building the inputs, running the file and sampling.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "clients"))
from act_without_torch import PARTS, ExportedPolicy

WARM_UP_STEPS, OBSERVATIONS = 1000, 100


def peak_megabytes() -> float:
    # getrusage would also count the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="an ONNX file from `hfmarl export`")
    parser.add_argument("--steps", type=int, default=50_000)
    arguments = parser.parse_args()
    policy, random = ExportedPolicy(arguments.policy, seed=0), np.random.default_rng(0)
    agents = list(policy.roles)
    shapes = {part.name: part.shape[1:] for part in policy.session.get_inputs()}
    observations = [
        {name: (random.random(shapes[name]) < 0.8).astype(kind) for name, kind in PARTS.items()}
        for _ in range(OBSERVATIONS)
    ]
    microseconds = np.empty(WARM_UP_STEPS + arguments.steps)
    for step in range(len(microseconds)):
        agent, observation = agents[step % len(agents)], observations[step % OBSERVATIONS]
        started = time.perf_counter()
        policy.act(agent, observation)
        microseconds[step] = (time.perf_counter() - started) * 1e6
    median, slow = np.percentile(microseconds[WARM_UP_STEPS:], [50, 99])
    result = {
        "median_microseconds": round(median, 1),
        "p99_microseconds": round(slow, 1),
        "peak_rss_megabytes": round(peak_megabytes(), 1),
        "file_bytes": Path(arguments.policy).stat().st_size,
        "torch_loaded": "torch" in sys.modules,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
