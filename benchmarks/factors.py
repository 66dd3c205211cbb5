"""Prints the tables of docs/factors.md: a new site's factor error and adaptation gap, by its episodes."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from hfmarl.causal.factors import Estimate
from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import changed, load_settings
from hfmarl.simulation.groundwork import lay_groundwork
from hfmarl.simulation.plant import Workers, workers
from hfmarl.simulation.target import TargetSite
from hfmarl.simulation.training import Training
from hfmarl.simulation.trial import source_plant
from hfmarl.worlds.registry import build_scenario

EPISODES = (1, 2, 5, 20, 80, 320)
REFERENCE_EPISODES, DRAWS, SCORED_DRAWS, SCORING_STEPS = 8192, 40, 10, 50_000
ALONE, SHARED, CLAIMED = "own episodes", "with shared factors", "claimed error"


def trials(settings: Settings, pool: Workers, *, train: bool) -> Iterator[tuple[str, str, int, float]]:
    """What is measured, how, from how many episodes, and one squared error or gap."""
    scenario = build_scenario(settings.scenario)
    plant = source_plant(settings, scenario, pool)
    groundwork = lay_groundwork(settings, scenario.layout, plant)
    schema, shared = groundwork.schema, groundwork.factors

    def target(draw: int, changes: dict[str, object]) -> TargetSite:
        return TargetSite(changed(settings, {"seed": 1000 * settings.seed + draw, **changes}), scenario, pool)

    scoring = target(DRAWS + 1, {"simulation.evaluation_steps": SCORING_STEPS})
    reference = target(DRAWS, {"privacy.epsilon": "off"}).adaptation(schema, shared).play(REFERENCE_EPISODES)
    if train:
        training = Training(settings, scenario.layout, plant, groundwork)
        for _ in range(settings.train.rounds):
            training.play_round()
        best = scoring.reward(training.heads[0], reference, final=True)
    means = np.array([source.mean.tolist() for source in shared.values()])
    for draw in range(DRAWS):
        site = target(draw, {})
        for episodes in EPISODES:
            adaptation = site.adaptation(schema, shared)
            found = {SHARED: adaptation.play(episodes), ALONE: Estimate.of_site(adaptation.readings[0])}
            for index, (factor, span) in enumerate(zip(schema.factors, np.ptp(means, axis=0), strict=True)):
                # Traffic's factor is named after whichever queue shows it best.
                name = "queues" if settings.scenario.name == "traffic" and "queue" in factor.name else factor.name
                for way in (ALONE, SHARED):
                    error = float((found[way].mean.clamp(-1, 1) - reference.mean)[index])
                    yield name, way, episodes, (error / span) ** 2
                yield name, CLAIMED, episodes, float(found[SHARED].variance[index]) / span**2
            if train and draw < SCORED_DRAWS:
                for way in (ALONE, SHARED):
                    yield "gap", way, episodes, best - scoring.reward(training.heads[0], found[way], final=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scenarios", nargs="+", default=["wireless", "traffic", "voltage"])
    parser.add_argument("--gap", nargs="*", default=["voltage"], help="where to train a policy and measure the gap")
    parser.add_argument("--epsilons", nargs="+", default=["off", "4"])
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    print(f"| Scenario | ε | Factor | Estimate | {' | '.join(map(str, EPISODES))} | Power of episodes |")
    print("|---" * (len(EPISODES) + 5) + "|")
    for name in options.scenarios:
        for epsilon in options.epsilons:
            results: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
            for seed in range(options.seeds):
                settings = load_settings(name, [f"privacy.epsilon={epsilon}", *options.set], seed)
                with workers(settings.simulation.threads) as pool:
                    for what, way, episodes, value in trials(settings, pool, train=name in options.gap):
                        results[what, way][episodes].append(value)
            for (what, way), values in results.items():
                row = [fmean(values[episodes]) ** (1 if what == "gap" else 0.5) for episodes in EPISODES]
                power = f"{np.polyfit(np.log(EPISODES), np.log(row), 1)[0]:.2f}" if min(row) > 0 else ""
                cells = " | ".join(f"{value:.5f}" if what == "gap" else f"{value:.3f}" for value in row)
                print(f"| {name} | {epsilon} | {what} | {way} | {cells} | {power} |", flush=True)


if __name__ == "__main__":
    main()
