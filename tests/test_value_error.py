"""The product's ACRs against exact dynamic programming, and the GSAC paper's bounds."""

import runpy
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hfmarl.causal.acr import factor_acr, policy_acr

line = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "value_error.py")))
KAPPAS, DISCOUNT = range(line.AGENTS), 0.5
KEPT = policy_acr(line.MASKS)


@pytest.fixture(scope="module")
def solved():
    return line.Solved(line.random_policy(0, KEPT), DISCOUNT)


def test_the_solution_agrees_with_sampled_returns(solved):
    random, walks, start, repairs = np.random.default_rng(0), 40_000, 0b010_100_110_001, np.array([1, 0, 0, 1])
    states, returns = np.full(walks, start), np.zeros(walks)
    for step in range(12):
        returns += DISCOUNT**step * (1 - line.STATES[0, 0, states])
        actions = random.random((4, walks)) < solved.policy[:, states] if step else repairs[:, None]
        chances = solved.transitions[np.arange(4)[:, None], states, actions.astype(int)]
        states = 8 ** np.arange(3, -1, -1) @ (chances.cumsum(2) < random.random((4, walks, 1))).sum(2)
    assert solved.q[start, 0b1001] == pytest.approx(returns.mean(), abs=0.006)


@pytest.mark.parametrize(
    ("kept", "times", "of_q"), [("truncated", 1, True), ("compact", 2, True), ("compact", 2, False)]
)
def test_the_error_is_within_the_bound_and_falls_with_kappa(solved, kept, times, of_q):
    errors = [solved.error(getattr(line, kept)(kappa), kappa if of_q else None) for kappa in KAPPAS]
    assert all(error <= times * DISCOUNT ** (kappa + 1) / (1 - DISCOUNT) for kappa, error in enumerate(errors))
    assert all(farther < nearer / 2 for nearer, farther in pairwise(errors))
    assert errors[-1] < 1e-9


def test_the_acr_is_smaller_than_the_truncation_and_has_nothing_to_spare(solved):
    assert all(set(line.compact(kappa)) < set(line.truncated(kappa)) for kappa in KAPPAS)
    whole = set(line.compact(3))
    assert min(solved.error(whole - {bit}, 3) for bit in whole) > 1e-4


def test_only_the_factor_acr_moves_a_value(solved):
    assert factor_acr(line.MASKS, KEPT) == ("wear",)
    assert np.abs(line.Solved(solved.policy, DISCOUNT, lamp_rate=0.8).q - solved.q).max() < 1e-9
    assert np.abs(line.Solved(solved.policy, DISCOUNT, wear_rate=0.8).q - solved.q).max() > 0.01


def test_the_bound_needs_a_policy_that_reads_only_the_acr():
    stray = line.Solved(line.random_policy(0, ["lamp"]), DISCOUNT)
    assert stray.error(line.compact(12), 12) > 10 * 2 * stray.bound(12)
