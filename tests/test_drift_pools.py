"""The test for drift, on readings drawn from a known distribution."""

import pytest
import torch
from helpers import WIRELESS_MASKS, make_schema, seeded, wireless

from hfmarl.causal.drift import NEGLIGIBLE_MOVE, Pools, exogenous_factors, has_moved
from hfmarl.causal.factors import Estimate
from hfmarl.causal.readings import FOLDS, Readings
from hfmarl.causal.statistics import Columns

FOLLOWERS, ERROR = 4, 0.02
FIRST_IS_EXOGENOUS = torch.tensor([True, False])


def readings(generator, *factors):
    """The site's estimate from them has a standard error of ERROR."""
    shape, variance = (FOLLOWERS, len(factors)), FOLLOWERS * ERROR**2
    scores = torch.tensor(factors)[:, None] + (variance * FOLDS) ** 0.5 * torch.randn(
        *shape, FOLDS, generator=generator
    )
    none = torch.zeros(shape)
    return Readings(scores / FOLDS, torch.ones_like(scores) / FOLDS, none, none, torch.full(shape, variance))


@pytest.mark.parametrize("allowed", [0.2, 0.05])
def test_false_alarms_stay_below_their_rate_at_the_edge_of_a_negligible_move(allowed):
    generator, trials = seeded(), 400
    pairs = (
        [Estimate.of_site(readings(generator, shift, -shift)) for shift in (0.0, NEGLIGIBLE_MOVE)]
        for _ in range(trials)
    )
    alarms = sum(bool(has_moved(*pair, false_alarms=allowed).any()) for pair in pairs)
    assert allowed / 10 < alarms / trials < allowed


def test_steady_checks_sharpen_only_the_exogenous_factor_however_biased_the_other_is():
    generator = seeded()
    pools = Pools(readings(generator, 0.3, 0.3))
    first = Estimate.of_site(pools.basis)
    for _ in range(24):
        pools, moved = pools.after_check(readings(generator, 0.3, -0.4), FIRST_IS_EXOGENOUS)
        assert not moved.any()
    last = Estimate.of_site(pools.basis)
    assert float(last.variance[0].sqrt()) == pytest.approx(ERROR / 5, rel=0.4)
    assert float(last.mean[0]) == pytest.approx(0.3, abs=3 * ERROR / 5)
    assert last.mean[1] == first.mean[1]
    assert pools.basis.scores.shape[2] == FOLDS


def test_drift_restarts_the_pool_of_the_factor_that_moved():
    generator = seeded()
    pools, _ = Pools(readings(generator, 0.3, 0.3)).after_check(readings(generator, 0.3, -0.4), FIRST_IS_EXOGENOUS)
    pools, moved = pools.after_check(readings(generator, 0.7, -0.4), FIRST_IS_EXOGENOUS)
    assert moved.tolist() == [True, False]
    assert Estimate.of_site(pools.basis).mean.tolist() == pytest.approx([0.7, 0.3], abs=3 * ERROR)
    for _ in range(2):
        pools, moved = pools.after_check(readings(generator, 0.7, -0.1), FIRST_IS_EXOGENOUS)
        assert moved.tolist() == [False, True]
    after = Estimate.of_site(pools.after_survey(readings(generator, 0.7, 0.6), moved)[0].basis)
    assert after.mean.tolist() == pytest.approx([0.7, 0.6], abs=3 * ERROR)
    assert after.variance[0] < after.variance[1]


def test_a_check_whose_episodes_were_lost_changes_nothing():
    pools = Pools(readings(seeded(), 0.8, 0.8), readings(seeded(1), 0.8, 0.8))
    lost = Readings(**vars(pools.basis) | dict.fromkeys(("scores", "information"), torch.zeros(FOLLOWERS, 2, FOLDS)))
    after, moved = pools.after_check(lost, FIRST_IS_EXOGENOUS)
    assert after is pools
    assert not moved.any()


@pytest.mark.parametrize("lost", [[True, True], [False, True]])
def test_a_refit_leaves_the_factors_whose_episodes_were_lost_as_they_were(lost):
    pools, fresh = Pools(readings(seeded(), 0.8, 0.8), readings(seeded(1), 0.8, 0.8)), readings(seeded(2), 0.2, 0.2)
    fresh.scores[:, lost] = fresh.information[:, lost] = 0
    after, still_open = pools.after_survey(fresh, torch.tensor([True, True]))
    assert still_open.tolist() == lost
    assert Estimate.of_site(after.basis).mean.tolist() == pytest.approx([0.8 if lost[0] else 0.2, 0.8], abs=3 * ERROR)
    assert (after.reference is pools.reference) == all(lost)


@pytest.mark.parametrize(
    ("causes", "exogenous"),
    [(("queue_2", "neighbour.channel"), True), (("neighbour.action",), False), (("neighbour.queue_1",), False)],
)
def test_a_factor_is_exogenous_only_if_no_path_leads_to_it_from_an_action(causes, exogenous):
    layout = wireless(grid=1).layout
    masks = WIRELESS_MASKS | {"queue_2": ("site", *causes)}
    assert exogenous_factors(make_schema(layout).transition_model, masks, Columns.of(layout)).tolist() == [exogenous]
