"""Exact errors of truncated and ACR values against the GSAC paper's bounds, on a line of four agents.

python benchmarks/value_error.py

An agent has three bits: `fault` costs reward and spreads to neighbours, `wear` makes faults likelier, and `lamp` only
shows them. Its action is to repair or not. Values are those of the agent at the end of the line.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hfmarl.causal.acr import policy_acr, value_acr

AGENTS, VARIABLES = 4, ("fault", "wear", "lamp")
MASKS = {
    "fault": ("fault", "wear", "neighbour.fault", "action"),
    "wear": ("wear", "action", "site"),
    "lamp": ("fault", "lamp", "site"),
    "reward": ("fault",),
}
BITS = list(itertools.product(range(AGENTS), VARIABLES))
STATES = np.indices((2,) * len(BITS)).reshape(AGENTS, len(VARIABLES), -1).astype(float)
"""[agent, variable, joint state]"""
ADJACENT = np.eye(AGENTS, k=1) + np.eye(AGENTS, k=-1)
TOLERANCE = 1e-9


def random_policy(seed: int, reads: Collection[str]) -> np.ndarray:
    """[agent, joint state] the chance to repair, from the variables `reads` within one hop."""
    weights = np.random.default_rng(seed).normal(0, 2, (AGENTS, AGENTS, len(VARIABLES)))
    weights *= (ADJACENT + np.eye(AGENTS))[:, :, None] * np.isin(VARIABLES, list(reads))
    return 1 / (1 + np.exp(-np.einsum("ijv,jvs->is", weights, STATES - 0.5)))


@dataclass(frozen=True)
class Solved:
    policy: np.ndarray
    discount: float
    wear_rate: float = 0.3
    lamp_rate: float = 0.1

    @cached_property
    def transitions(self) -> np.ndarray:
        """[agent, joint state, own action, own next state]"""
        fault, wear, lamp = STATES.transpose(1, 0, 2)[..., None]
        repair, near = np.array([0.0, 1.0]), np.einsum("ij,jsa->isa", ADJACENT, fault)
        chances = (
            1 / (1 + np.exp(3 - 2 * fault - 1.5 * wear - 3 * near + 1.5 * repair)),
            (self.wear_rate + (0.95 - self.wear_rate) * wear) * (1 - 0.6 * repair),
            self.lamp_rate * fault + 0.9 * (1 - self.lamp_rate) * lamp + 0 * repair,
        )
        outcomes = (np.stack([1 - chance, chance], -1) for chance in chances)
        return np.einsum("isaf,isaw,isal->isafwl", *outcomes).reshape(AGENTS, -1, 2, 2 ** len(VARIABLES))

    @cached_property
    def v(self) -> np.ndarray:
        """[joint state], by iterating the Bellman equation."""
        acting = np.einsum("isa,isan->isn", np.stack([1 - self.policy, self.policy], -1), self.transitions)
        values, change = np.zeros(STATES.shape[-1]), np.inf
        while change > TOLERANCE:
            values, before = self._backed_up(values, acting[:, :, None])[:, 0], values
            change = np.abs(values - before).max()
        return values

    @cached_property
    def q(self) -> np.ndarray:
        """[joint state, joint action]"""
        return self._backed_up(self.v, self.transitions)

    def _backed_up(self, values: np.ndarray, transitions: np.ndarray) -> np.ndarray:
        """Agents move independently given the state, so their next states are summed out one at a time."""
        _, states, _, own = transitions.shape
        expected = transitions[0] @ values.reshape(own, -1)
        for moves in transitions[1:]:
            expected = moves[:, None] @ expected.reshape(states, -1, own, expected.shape[-1] // own)
        return 1 - STATES[0, 0][:, None] + self.discount * expected.reshape(states, -1)

    def error(self, kept: Collection[tuple[int, str]], kappa: int | None = None) -> float:
        """The most that a value moves with what is left out: so the error with the worst placeholders.

        With `kappa` it is of Q, which keeps the actions within so many hops. Without, it is of V.
        """
        keeps = [bit in kept for bit in BITS] + ([] if kappa is None else [hops <= kappa for hops in range(AGENTS)])
        values = (self.v if kappa is None else self.q).reshape((2,) * len(keeps))
        return float(np.ptp(values, axis=tuple(axis for axis, keep in enumerate(keeps) if not keep)).max())

    def bound(self, kappa: int) -> float:
        """Equation 4, for rewards within [0, 1]. Proposition 1 allows an ACR twice this."""
        return self.discount ** (kappa + 1) / (1 - self.discount)


def truncated(kappa: int) -> list[tuple[int, str]]:
    return [(hops, name) for hops, name in BITS if hops <= kappa]


def compact(kappa: int) -> list[tuple[int, str]]:
    return [(hops, name) for hops, names in enumerate(value_acr(MASKS, kappa)) for name in names if hops < AGENTS]


if __name__ == "__main__":
    print("| γ | κ | Bits, truncated | Bits, ACR | Q, truncated | Its bound | Q, ACR | Its bound | V, ACR |")
    print("|---" * 9 + "|")
    for discount in (0.7, 0.95):
        solved = [Solved(random_policy(seed, policy_acr(MASKS)), discount) for seed in range(5)]
        for kappa in range(AGENTS):
            cases = ((truncated(kappa), kappa), (compact(kappa), kappa), (compact(kappa), None))
            plain, acr, of_states = (max(one.error(*case) for one in solved) for case in cases)
            bound, sizes = solved[0].bound(kappa), f"{len(truncated(kappa))} | {len(compact(kappa))}"
            figures = " | ".join(f"{figure:.3f}" for figure in (plain, bound, acr, 2 * bound, of_states))
            print(f"| {discount} | {kappa} | {sizes} | {figures} |")
    stray = Solved(random_policy(0, ["lamp"]), 0.7)
    print(f"\nA policy that reads `lamp`, γ = 0.7, κ = 12: error {stray.error(compact(12), 12):.3f}, ", end="")
    print(f"bound {2 * stray.bound(12):.3f}.")
