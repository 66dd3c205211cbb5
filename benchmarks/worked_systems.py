"""Systems written out one by one, on random graphs: each is a trap for discovery, or a model from some field.

A step takes the state as arrays [site, episode, agent], and gives the next state, the action and the reward.
"""

from collections.abc import Callable
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd
from random_systems import random_graph

SITE = np.array([-1.0, 0.0, 1.0])[:, None, None]


class Network:
    def __init__(self, random, graph, episodes):
        self.random, self.links = random, nx.to_numpy_array(graph, range(len(graph)))
        self.shape = (len(SITE), episodes, len(graph))

    def noise(self, scale=1.0):
        return self.random.normal(0, scale, self.shape)

    def coin(self, chance=0.5):
        return 1.0 * (self.random.random(self.shape) < chance)

    def sum(self, values):
        return values @ self.links

    def mean(self, values):
        return self.sum(values) / self.links.sum(0)

    def max(self, values):
        return np.where(self.links > 0, values[..., None, :], -np.inf).max(-1)


@dataclass(frozen=True)
class Worked:
    step: Callable
    parents: dict[str, list[str]]


WORKED = {}


def worked(**parents):
    def register(step):
        WORKED[step.__name__] = Worked(step, {effect: causes.split() for effect, causes in parents.items()})
        return step

    return register


@worked(a="", b="", both="a b", parity="a b action", alarm="neighbour.both", reward="parity alarm")
def logic(net, a, b, both, parity, alarm):
    """No cause of `parity` or of the reward shows on its own."""
    action = net.coin()
    after = net.coin(), net.coin(), a * b, (a + b + action) % 2, 1.0 * (net.sum(both) > 0)
    return after, action, (parity + alarm + net.coin(0.1)) % 2


@worked(cause="site", wave="cause", square="cause", slope="wave site", risk="site", reward="square action")
def shifts(net, cause, wave, square, slope, risk):
    """`cause` shifts far, and what follows from it does not. `slope` and `risk` shift with no change of level."""
    action = net.noise()
    after = (
        1.5 * SITE + net.noise(),
        np.sin(2 * cause),
        cause**2 + net.noise(0.3),
        SITE * wave + net.noise(),
        net.noise() * (1 + 0.3 * SITE),
    )
    return after, action, -((square / 3 - action) ** 2)


@worked(a="", b="", copy="", total="", bent="a b", reward="a action")
def shadows(net, a, b, copy, total, bent):
    """Near copies of the causes of mechanisms that have no noise, under a policy that reads a copy."""
    action = np.where(net.coin(0.2), net.coin(), copy > 0)
    one, other = net.noise(), net.noise()
    after = one, other, one + net.noise(0.1), one + other + net.noise(0.1), np.sin(a + b) + (a + b > 1)
    return after, action, np.abs(a) * (1 + action)


@worked(
    angle="angle speed",
    speed="speed angle neighbour.angle action",
    heat="heat speed site",
    hum="hum",
    reward="angle action",
)
def oscillators(net, angle, speed, heat, hum):
    """Coupled pendulums with small time steps, and heavy-tailed noise on `hum`."""
    action = -0.5 * speed + net.noise()
    pull = net.sum(np.sin(angle)) * np.cos(angle) - net.sum(np.cos(angle)) * np.sin(angle)
    after = (
        angle + 0.1 * speed,
        0.95 * speed + 0.1 * (0.5 * pull - np.sin(angle) + action) + net.noise(0.02),
        0.99 * heat + 0.01 * speed**2 + 0.005 * SITE + net.noise(0.01),
        0.7 * hum + net.random.standard_t(2, net.shape),
    )
    return after, action, np.cos(angle) - 0.1 * action**2


@worked(
    queue="queue action neighbour.queue neighbour.action site",
    sick="sick neighbour.sick action",
    weather="weather",
    reward="queue sick",
)
def queues(net, queue, sick, weather):
    """Whole jobs pass to the neighbours, an infection spreads, and one weather covers a whole site."""
    queue, sick, action = queue.round().clip(0), 1.0 * (sick > 0.5), net.coin(0.6)
    served = np.minimum(queue, 2) * action
    arrivals = net.random.poisson(0.4 + 0.2 * SITE + 0.4 * net.mean(served))
    caught = net.coin(1 - 0.8 ** net.sum(sick))
    after = (
        (queue - served + arrivals).clip(max=15),
        np.where(sick, net.coin(0.8 - 0.4 * action), caught),
        0.8 * weather + net.noise()[..., :1] + net.noise(0.1),
    )
    return after, action, -queue - 2 * sick


def write_worked(name, folder, rows, seed, steps=25):
    system, random = WORKED[name], np.random.default_rng(seed)
    graph = random_graph(random, int(random.integers(10, 31)))
    net = Network(random, graph, max(rows // (len(SITE) * steps * len(graph)), 1))
    names = [effect for effect in system.parents if effect != "reward"]
    # One unlogged step, so that the first state is one that the system can be in.
    state = system.step(net, *(net.coin() if name == "logic" else net.noise() for _ in names))[0]
    site, episode, agent = np.indices(net.shape).reshape(3, -1)
    frames = []
    for step in range(steps):
        after, action, reward = system.step(net, *state)
        cells = zip([*names, "action", "reward"], map(np.ravel, [*state, action, reward]), strict=True)
        frames.append(pd.DataFrame({"site": site, "episode": episode, "step": step, "agent": agent, **dict(cells)}))
        state = after
    pd.concat(frames).to_csv(folder / "log.csv", index=False, float_format="%.6g")
    nx.to_pandas_edgelist(graph).to_csv(folder / "edges.csv", index=False)
    return folder / "log.csv", folder / "edges.csv"
