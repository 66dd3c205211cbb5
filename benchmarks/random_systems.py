"""Randomly generated networked systems with known masks, for benchmarks/discovery.py and the tests."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

SHAPES = {
    "line": lambda x: x,
    "tanh": lambda x: np.tanh(2 * x),
    "square": lambda x: np.minimum(x**2, 6) / 1.3 - 0.7,
    "sine": lambda x: 1.3 * np.sin(2.5 * x),
    "step": lambda x: 2.0 * (x > 0.3) - 0.8,
    "size": lambda x: 1.5 * np.abs(x) - 1.2,
}


@dataclass(frozen=True)
class Family:
    shapes: tuple[str, ...] = tuple(SHAPES)
    products: float = 0.3
    """The chance that two causes act only through their product."""
    noise: float = 0.5
    discrete: float = 0.0
    """The share of variables that are bits or one of three levels."""
    correlation: float = 0.0
    """Between the variables' noises. It also makes the last variable a near copy of the first."""
    policy: float = 0.0
    """How strongly the logged action follows the state."""
    agents_differ: bool = False
    variance: float = 0.0
    """The chance that a cause acts on the variance alone."""
    variables: int = 6
    joint: str = ""
    """In place of a sum of terms, a random "network" or "table" over all the causes, the site included."""


FAMILIES = {
    "linear": Family(shapes=("line",), products=0),
    "non-linear": Family(),
    "discrete": Family(discrete=1, products=0.5, shapes=("line", "step")),
    "mixed": Family(discrete=0.5, variance=0.4),
    "correlated": Family(correlation=0.9, policy=2),
    "deterministic": Family(noise=0, policy=1),
    "agents-differ": Family(agents_differ=True, policy=1),
    "neural-networks": Family(joint="network", noise=0.3, policy=1),
    "lookup-tables": Family(joint="table", discrete=1, policy=1),
}


def random_graph(random, agents):
    seed = int(random.integers(2**31))
    return [
        nx.barabasi_albert_graph(agents, 2, seed),
        nx.connected_watts_strogatz_graph(agents, 4, 0.4, seed=seed),
        nx.random_labeled_tree(agents, seed=seed),
        nx.cycle_graph(agents),
    ][random.integers(4)]


class System:
    """Each effect adds up one to four random terms. A third of the mechanisms shift, in level or in slope."""

    def __init__(self, family, seed, sites=3):
        self.family, self.sites = family, sites
        random = self.random = np.random.default_rng(seed)
        self.graph = random_graph(random, int(random.integers(10, 31)))
        self.links = nx.to_numpy_array(self.graph, range(len(self.graph))) > 0
        self.names = [f"x{index}" for index in range(family.variables)]
        self.levels = {name: int(random.integers(2, 4)) * (random.random() < family.discrete) for name in self.names}
        self.levels["action"] = int(random.choice([2, 3] if family.discrete == 1 else [0, 2, 3]))
        self.mechanisms = {effect: self._mechanism(effect) for effect in (*self.names, "reward")}
        self.read_by_policy = random.choice(self.names, 2, replace=False)
        if family.correlation:
            self.mechanisms[self.names[-1]] = self.mechanisms[self.names[0]]

    def _mechanism(self, effect):
        family, random = self.family, self.random
        own = [*self.names, "action"]
        pool = own + [f"neighbour.{name}" for name in own]
        chances = np.repeat([2.0, 1.0], len(own))
        causes = [str(name) for name in random.choice(pool, random.integers(1, 5), False, chances / chances.sum())]
        parents, terms = set(causes), []
        noisy = causes.pop() if not self.levels.get(effect) and random.random() < family.variance else None
        while causes:
            count = 2 if len(causes) > 1 and random.random() < family.products else 1
            parts = [self._part(causes.pop()) for _ in range(count)]
            weight = random.choice([-1, 1]) * random.uniform(0.3, 0.7) / (1.5 if family.shapes == ("line",) else 1)
            terms.append((weight * (random.uniform(-1, 2, len(self.links)) if family.agents_differ else 1), parts))
        level, slope = np.zeros(self.sites), np.ones(self.sites)
        if random.random() < 1 / 3:
            parents.add("site")
            if terms and random.random() < 0.5:
                slope = random.permutation(np.linspace(0.3, 1.7, self.sites))
            else:
                level = random.permutation(np.linspace(-1, 1, self.sites)) * random.uniform(0.3, 1)
        return {
            "joint": family.joint and self._joint(sorted(parents)),
            "parents": parents,
            "terms": terms,
            "noisy": noisy and self._part(noisy),
            "level": level[:, None, None] + random.normal(0, 0.5, len(self.links)) * family.agents_differ,
            "slope": slope[:, None, None],
            # With no noise anywhere, a system would settle on a point, and no cause could show.
            "noise": family.noise or 0.7 * (random.random() < 0.4),
        }

    def _joint(self, parents):
        is_table, random = self.family.joint == "table", self.random
        table = random.normal(size=(3,) * len(parents))
        inner, bias, outer = random.normal(size=(len(parents), 8)), random.normal(size=8), random.normal(0, 0.6, 8)

        def read(cause, state):
            if cause == "site":
                return np.linspace(-1, 1, self.sites)[:, None, None] + 0 * state["action"]
            pooled = (cause, SHAPES["line"], "max" if is_table else "mean")
            return self._value(pooled, state) + 0.5 * (is_table and cause.startswith("neighbour."))

        def mechanism(state):
            inputs = [read(cause, state) for cause in parents]
            if is_table:
                return table[tuple(values.round().astype(int) + 1 for values in inputs)]
            return np.tanh(np.stack(inputs, -1) @ inner + bias) @ outer

        return mechanism

    def _part(self, cause):
        linear = self.family.shapes == ("line",)
        discrete = self.levels[cause.removeprefix("neighbour.")]
        shape = "line" if discrete == 2 else self.random.choice(self.family.shapes)
        return cause, SHAPES[shape], "mean" if linear else self.random.choice(["sum", "mean", "max", "sum-of"])

    def _value(self, part, state):
        cause, shape, pooling = part
        values = state[cause.removeprefix("neighbour.")]
        if not cause.startswith("neighbour."):
            return shape(values)
        if pooling == "max":
            return shape(np.where(self.links, values[..., None, :], -np.inf).max(-1) - 0.5)
        if pooling == "sum-of":
            return shape(values) @ self.links / 2
        return shape(values @ self.links / (2 if pooling == "sum" else self.links.sum(0) / 1.5))

    def _quantised(self, name, values):
        levels = self.levels.get(name)
        if not levels:
            return values.clip(-4, 4)
        return 2.0 * (values > 0) - 1 if levels == 2 else np.digitize(values, [-0.4, 0.4]) - 1.0

    def _effect(self, name, state, shared_noise):
        mechanism, family = self.mechanisms[name], self.family
        total = mechanism["level"]
        for index, (weight, parts) in enumerate(mechanism["terms"]):
            term = weight * np.prod([self._value(part, state) for part in parts], 0)
            total = total + term * (mechanism["slope"] if index == 0 else 1)
        if mechanism["joint"]:
            total = mechanism["joint"](state)
        noise = self.random.normal(size=shared_noise.shape) * np.sqrt(1 - family.correlation)
        noise += shared_noise * np.sqrt(family.correlation)
        if mechanism["noisy"]:
            noise *= np.exp(0.6 * np.tanh(self._value(mechanism["noisy"], state)))
        return self._quantised(name, total + mechanism["noise"] * noise)

    def log(self, rows, steps=20):
        shape = (self.sites, max(rows // (self.sites * steps * len(self.links)), 1), len(self.links))
        state = {name: self._quantised(name, self.random.normal(size=shape)) for name in self.names}
        site, episode, agent = np.indices(shape).reshape(3, -1)
        frames = []
        for step in range(steps):
            leaning = self.family.policy * (state[self.read_by_policy[0]] - state[self.read_by_policy[1]])
            state["action"] = self._quantised("action", leaning + self.random.normal(size=shape))
            shared_noise = self.random.normal(size=shape)
            after = {name: self._effect(name, state, shared_noise) for name in self.mechanisms}
            cells = {name: values.ravel() for name, values in {**state, "reward": after.pop("reward")}.items()}
            frames.append(pd.DataFrame({"site": site, "episode": episode, "step": step, "agent": agent, **cells}))
            state = after
        return pd.concat(frames)

    def write(self, folder, rows):
        self.log(rows).to_csv(folder / "log.csv", index=False, float_format="%.6g")
        nx.to_pandas_edgelist(self.graph).to_csv(folder / "edges.csv", index=False)
        return folder / "log.csv", folder / "edges.csv"

    @property
    def parents(self):
        return {effect: mechanism["parents"] for effect, mechanism in self.mechanisms.items()}


def edges(parents):
    return {(cause, effect) for effect, causes in parents.items() for cause in causes}


def f1(found, true):
    return 2 * len(edges(found) & edges(true)) / (len(edges(found)) + len(edges(true)))
