import math

import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from helpers import no_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from hfmarl.errors import PrivacyError
from hfmarl.privacy.accounting import delta_of, epsilon_of, mu_of
from hfmarl.privacy.guarantee import Guarantee
from hfmarl.privacy.ledger import Ledger

DEFAULT = Guarantee(epsilon=4.0, delta=1e-5, followers_per_site=16)
# {noise over sensitivity: releases}, δ, ε
ANALYTIC = [
    ({0.026: 1}, 1e-5, 902.731060),
    ({0.1: 1}, 1e-5, 91.817290),
    ({0.5: 1}, 1e-5, 9.997256),
    ({1: 1}, 1e-5, 4.377178),
    ({2: 1}, 1e-5, 1.993091),
    ({4: 1}, 1e-5, 0.926342),
    ({10: 1}, 1e-5, 0.340669),
    ({50: 1}, 1e-5, 0.058632),
    ({1: 1}, 1e-9, 6.173935),
    ({3: 9}, 1e-5, 4.377178),
    ({5: 25}, 1e-6, 4.886554),
    ({1: 100}, 1e-5, 91.817290),
    ({20: 200}, 1e-5, 2.943225),
    ({50: 1000}, 1e-6, 2.921601),
    ({20: 50, 10: 30, 5: 20}, 1e-5, 4.924922),
    ({8: 1, 4: 1, 2: 1, 1: 1}, 1e-5, 5.162976),
]


@pytest.mark.parametrize(("schedule", "delta", "epsilon"), ANALYTIC)
def test_the_curve_gives_the_analytic_answers(schedule, delta, epsilon):
    mu = math.sqrt(sum(count / noise**2 for noise, count in schedule.items()))
    assert epsilon_of(mu=mu, delta=delta) == pytest.approx(epsilon, abs=2e-6)
    assert mu_of(epsilon=epsilon, delta=delta) == pytest.approx(mu, rel=2e-5)


def test_the_published_figures():
    assert [round(mu_of(epsilon=epsilon, delta=1e-5), 3) for epsilon in (1, 4, 8)] == [0.268, 0.925, 1.666]
    assert round(DEFAULT.noise_multiplier(), 3) == 8.649


@pytest.mark.parametrize(("epsilon", "followers", "passes"), [(1, 9, 1), (4, 16, 1), (8, 100, 3)])
def test_dp_accounting_finds_the_same_epsilon_for_a_whole_site(epsilon, followers, passes):
    multiplier = Guarantee(epsilon=epsilon, delta=1e-5, followers_per_site=followers).noise_multiplier(releases=passes)
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(GaussianDpEvent(multiplier / 2), followers * passes)
    assert accountant.get_epsilon(1e-5) == pytest.approx(epsilon, abs=0.01)


@given(mu=st.floats(0.1, 5), epsilon=st.floats(0, 10))
def test_delta_follows_the_textbook_formula(mu, epsilon):
    expected = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert delta_of(mu=mu, epsilon=epsilon) == pytest.approx(expected, rel=1e-6, abs=1e-200)


@given(epsilon=st.floats(0.001, 1000), exponent=st.floats(-30, -0.01))
def test_mu_and_epsilon_are_inverses_over_all_allowed_settings(epsilon, exponent):
    delta = 10**exponent
    assert epsilon_of(mu=mu_of(epsilon=epsilon, delta=delta), delta=delta) == pytest.approx(epsilon, rel=1e-5)


@pytest.mark.parametrize("slots", [range(10), range(9, 20), range(3, 4)])
def test_the_ledger_refuses_a_spent_slot(slots):
    ledger = Ledger(DEFAULT)
    ledger.charge(range(10), noise=no_noise)
    with pytest.raises(PrivacyError, match="spent"):
        ledger.charge(slots, noise=no_noise)
    assert ledger.charge(range(10, 15), noise=no_noise).episodes == 5


@pytest.mark.parametrize("paid", [1, 3])
def test_a_batch_is_released_only_as_often_as_was_paid_for(paid):
    release = Ledger(DEFAULT, roles=[0]).charge(range(4), noise=no_noise, releases=paid)
    assert [float(release.mean(torch.tensor([2.0]), 1.0)) for _ in range(paid)] == [0.5] * paid
    with pytest.raises(PrivacyError):
        release.mean(torch.tensor([2.0]), 1.0)
