"""A run that leaves only its figures, for studies that need many."""

from hfmarl.runs.settings import Settings
from hfmarl.simulation.groundwork import lay_groundwork
from hfmarl.simulation.plant import SimulatedPlant, Workers, workers
from hfmarl.simulation.target import TargetSite
from hfmarl.simulation.training import Training
from hfmarl.worlds.contract import Scenario
from hfmarl.worlds.registry import build_scenario


def source_plant(settings: Settings, scenario: Scenario, pool: Workers) -> SimulatedPlant:
    hops = settings.model.kappa
    return SimulatedPlant(scenario, settings.sources, pool, hops=hops, seed=settings.seed, purpose="sources")


def target_reward(settings: Settings) -> float:
    """What `hfmarl simulate` reports for these settings."""
    scenario = build_scenario(settings.scenario)
    with workers(settings.simulation.threads) as pool:
        plant = source_plant(settings, scenario, pool)
        training = Training(settings, scenario.layout, plant, lay_groundwork(settings, scenario.layout, plant))
        for _ in range(settings.train.rounds):
            training.play_round()
        head, target = training.heads[0], TargetSite(settings, scenario, pool)
        return target.reward(head, target.estimate_factors(head.schema, head.factors), final=True)


def baseline_rewards(settings: Settings) -> dict[str, float]:
    with workers(settings.simulation.threads) as pool:
        target = TargetSite(settings, build_scenario(settings.scenario), pool)
        return {**target.baselines(), "random": target.random_reward()}
