"""Costs of `hfmarl simulate voltage` against tuned droop, and the same comparison on pandapower's power flow.

python benchmarks/voltage.py [--seeds 5] [--case NAME ...]
"""

import argparse
import tempfile
import time
from functools import partial
from statistics import mean

import numpy as np
import pandapower
import torch
from pandapower.networks import case33bw
from simulated import OFF, with_range

import hfmarl
from hfmarl.worlds.link import LocalLink
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.rollout import as_actor, play

CASES = {"default": [], "off": [OFF], "off-stiff": [OFF, "sites.target.impedance=0.75"]}
DROOPS = ("droop", "incremental_droop")
TUNING_EPISODES, REPLAYED_EPISODES = 500, 16


class PandapowerFlow:
    """Takes the place of one site's `PowerFlow`, with Newton-Raphson on pandapower's own copy of the feeder."""

    def __init__(self, impedance):
        self._net = case33bw()
        self._net.line.length_km *= impedance

    def solve(self, demand, sweeps, start=None):
        net, phasors = self._net, []
        for active, reactive in demand[0].permute(2, 0, 1).double().numpy():
            net.load.p_mw, net.load.q_mvar = active, reactive
            pandapower.runpp(net, numba=False)
            phasors.append(net.res_bus.vm_pu[1:] * np.exp(1j * np.radians(net.res_bus.va_degree[1:])))
        return torch.view_as_real(torch.tensor(np.array(phasors))).permute(2, 1, 0)[None].float()


def policy_actor(run, layout):
    """The saved policy, acting through the call that a user makes."""
    policy, link = hfmarl.load_policy(run), LocalLink(layout.neighbours, 1, 1)

    def act(states, generator):
        views, actions = link.gather(states, 1), torch.empty(len(states), 1, states.shape[2])
        for row, episode in np.ndindex(len(states), states.shape[2]):
            seen = {
                "observation": views[row, ..., episode].numpy(),
                "occupied": (layout.neighbours[row] >= 0).numpy(),
                "context": layout.context[row].numpy(),
            }
            actions[row, :, episode] = torch.from_numpy(policy.act(layout.agents[row], seen))
        return actions

    return act


def replay(run):
    """Each controller's cost in closed loop on pandapower, and the largest relative gap to the built-in power flow."""
    settings = run.settings
    scenario = build_scenario(settings.scenario)
    own, other = scenario.world([settings.target]), scenario.world([settings.target])
    other.flow = PandapowerFlow(settings.target.factors["impedance"])

    def cost(world, episodes, actor):
        generator = torch.Generator().manual_seed(settings.seed)
        return -float(play(world, actor, episodes, scenario.layout.episode_length, generator).rewards.mean())

    actors = {"policy": policy_actor(run, scenario.layout)}
    for name in DROOPS:
        actors[name] = min(map(as_actor, scenario.baselines()[name]), key=partial(cost, own, TUNING_EPISODES))
    costs = {name: cost(other, REPLAYED_EPISODES, actor) for name, actor in actors.items()}
    return costs, max(abs(cost(own, REPLAYED_EPISODES, actors[name]) / costs[name] - 1) for name in costs)


def measure(overrides, seed):
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        run = hfmarl.simulate("voltage", overrides, seed=seed, out=out)
        seconds, reward = time.process_time() - started, run.summary["target"]["reward"]
        replayed, gap = replay(run)
        return {
            ("Cost", ".4f"): -reward,
            **{(f"Below `{name}`", ".1%"): 1 - reward / run.summary["baselines"][name] for name in DROOPS},
            **{(f"On pandapower, below `{name}`", ".1%"): 1 - replayed["policy"] / replayed[name] for name in DROOPS},
            ("Gap between power flows", ".2%"): gap,
            ("CPU seconds", ".0f"): seconds,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for case in arguments.case:
        runs = [measure(CASES[case], seed) for seed in range(arguments.seeds)]
        if case == arguments.case[0]:
            print(f"| Case | {' | '.join(heading for heading, _ in runs[0])} |\n|---|{'---|' * len(runs[0])}")
        columns = [([run[heading, style] for run in runs], style) for heading, style in runs[0]]
        cells = [with_range(values, style) if values[1:] else f"{mean(values):{style}}" for values, style in columns]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
