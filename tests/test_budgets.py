"""Mechanisms, units, shares and schedules: the noise that each adds, and the filter that holds them to the cap."""

import json
import math

import pytest
import torch
from dp_accounting import GaussianDpEvent, LaplaceDpEvent
from dp_accounting.pld import PLDAccountant
from helpers import as_options, command, make_followers, metrics_of, no_noise, quick, random_record, seeded, wireless
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy import stats

import hfmarl
from hfmarl.errors import PrivacyError
from hfmarl.federation.gradients import batched_clipped_sum
from hfmarl.federation.opacus_gradients import opacus_clipped_sum
from hfmarl.privacy.accounting import delta_of, epsilon_of, mu_of, mu_of_pure, pure_epsilon_of
from hfmarl.privacy.guarantee import Guarantee
from hfmarl.privacy.ledger import Ledger
from hfmarl.privacy.mechanism import Release, seeded_noise
from hfmarl.privacy.settings import Rule
from hfmarl.runs.settings_file import load_settings
from hfmarl.simulation.groundwork import ledger_after

MU_4, MU_1 = 0.924931, 0.268051
DEVICE = {"privacy.unit": "device", "deploy.devices_per_site": 1}
few = settings(max_examples=12, deadline=None, derandomize=True)
many = settings(max_examples=150, deadline=None, derandomize=True)


def guarantee(**changes):
    return Guarantee(**{"epsilon": 4.0, "delta": 1e-5, "followers_per_site": 4} | changes)


def outside_epsilon(events, delta=1e-5):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for event, count in events:
        accountant.compose(event, count)
    return accountant.get_epsilon(delta)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:Optimal order")
@few
@given(
    epsilon=st.floats(0.5, 8),
    shares=st.lists(st.floats(0.2, 5), min_size=1, max_size=4),
    passes=st.integers(1, 3),
    delta=st.sampled_from([1e-4, 1e-5, 1e-6]),
)
def test_outside_accountants_find_the_same_epsilon_in_the_noise_of_a_site(epsilon, shares, passes, delta):
    promised = guarantee(epsilon=epsilon, delta=delta, followers_per_site=len(shares), shares=tuple(shares))
    over_sensitivity = (Ledger(promised).charge(range(8), noise=no_noise, releases=passes).multipliers / 2).tolist()
    found = outside_epsilon([(GaussianDpEvent(noise), passes) for noise in over_sensitivity], delta)
    assert found == pytest.approx(epsilon, abs=0.01)
    prv = PRVAccountant()
    prv.history = [(noise, 1.0, passes) for noise in over_sensitivity]
    assert prv.get_epsilon(delta, eps_error=0.03) == pytest.approx(epsilon + 0.03, abs=0.035)


@few
@given(epsilon=st.floats(0.5, 8), followers=st.integers(1, 20))
def test_laplace_factors_in_a_gaussian_ledger_stay_within_epsilon(epsilon, followers):
    ledger = Ledger(guarantee(epsilon=epsilon, followers_per_site=followers, mechanism="mixed"))
    release = ledger.charge(range(8), noise=no_noise, stage="factors")
    assert release.laplace
    assert not ledger.charge(range(8, 16), noise=no_noise).laplace
    scale = float(release.multipliers[0]) / 2
    assert outside_epsilon([(LaplaceDpEvent(scale), followers)]) <= epsilon
    assert mu_of_pure(1 / scale) * math.sqrt(followers) == pytest.approx(mu_of(epsilon=epsilon, delta=1e-5))


@many
@given(epsilon=st.floats(0.001, 1000), exponent=st.floats(-30, -0.01))
def test_solving_never_errs_on_the_unsafe_side(epsilon, exponent):
    delta = 10**exponent
    mu = mu_of(epsilon=epsilon, delta=delta)
    assert delta_of(mu=mu, epsilon=epsilon) <= delta
    assert delta_of(mu=mu, epsilon=epsilon_of(mu=mu, delta=delta)) <= delta


@many
@given(epsilon=st.floats(1e-3, 20))
def test_a_pure_epsilon_costs_the_mu_of_randomised_response(epsilon):
    assert mu_of_pure(epsilon) == pytest.approx(-2 * stats.norm.ppf(1 / (1 + math.exp(epsilon))), rel=1e-6)
    assert pure_epsilon_of(mu_of_pure(epsilon)) == pytest.approx(epsilon, rel=1e-6)


# Noise over sensitivity, releases, ε.
@pytest.mark.parametrize(("noise", "count", "epsilon"), [(1, 1, 1.0), (0.5, 1, 1.99998), (10, 10, 1.0)])
def test_the_pure_ledger_gives_the_analytic_answers(noise, count, epsilon):
    pure = guarantee(epsilon=1.0, delta=0, followers_per_site=count, mechanism="laplace")
    needed = pure.noise_multiplier() / (2 * noise)
    assert epsilon <= needed * (1 + 1e-12) <= epsilon * 1.001


def test_laplace_noise_has_its_shape_and_scale():
    ledger = Ledger(guarantee(delta=0, mechanism="laplace"))
    noise, zeros = seeded_noise(seeded()), torch.zeros(4, 10_000)
    gradients = ledger.charge(range(5), noise=noise, releases=3).mean(zeros, 0.5)
    # 2·C·m·E/ε on the sum.
    assert stats.kstest(gradients.flatten(), "laplace", (0, 2 * 0.5 * 4 * 3 / 4 / 5)).pvalue > 0.001
    # A statistic of 10,000 entries within an L2 ball can be 100 times as long in L1.
    release = ledger.charge(range(5, 10), noise=noise, stage="discovery")
    statistic = release.mean(zeros, 0.5)
    assert stats.kstest(statistic.flatten(), "laplace", (0, 2 * 50 * 4 / 4 / 5)).pvalue > 0.001
    assert release.noise_std(zeros, 0.5).tolist() == pytest.approx([float(statistic.std())] * 4, rel=0.02)


def test_both_engines_clip_each_episode_in_l1():
    scenario = wireless(grid=1)
    record = random_record(scenario, 3)
    followers, _ = make_followers(scenario.layout, record)
    models = followers.models()
    experience = followers.experience(models, record, 0.0)[0]
    plain = torch.stack([batched_clipped_sum(models, experience.part(slice(n, n + 1)), None) for n in range(3)])
    lengths = plain.abs().sum(2, keepdim=True)
    clip = float(lengths.median())
    for engine in (batched_clipped_sum, opacus_clipped_sum):
        expected = (plain * (clip / lengths).clamp(max=1)).sum(0)
        torch.testing.assert_close(engine(models, experience, clip, order=1), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("mechanism", "order"), [("gaussian", 2), ("laplace", 1)])
def test_a_device_clips_its_followers_together_and_spreads_its_budget(mechanism, order):
    promised = guarantee(unit="device", uploads=97, mechanism=mechanism)
    ledger, total = Ledger(promised, sites=["large", "small"]), torch.randn(8, 5000, generator=seeded())
    total[4:] *= 1e-6
    clipped = ledger.charge(range(2), noise=no_noise).mean(total, 0.5)
    assert float(clipped[:4].flatten().norm(order)) == pytest.approx(0.5, rel=1e-4)
    torch.testing.assert_close(clipped[4:], total[4:] / 2)
    noise = ledger.charge(range(2, 4), noise=seeded_noise(seeded())).mean(0 * total, 0.5)
    # 97 uploads and three surveys: 2·S·√K/μ, or √2 times a scale of 2·S·K/ε.
    assert float(noise.std()) == pytest.approx(10 / MU_4 if order == 2 else math.sqrt(2) * 100 / 4, rel=0.02)


def test_a_devices_statistics_are_noised_for_all_its_episodes_and_followers():
    release = Ledger(guarantee(unit="device", uploads=97)).charge(range(50), noise=no_noise, stage="factors")
    assert release.clip(3.0) == 3.0
    assert float(release.noise_std(torch.zeros(4, 1), 3.0)[0]) == pytest.approx(2 * 3 * 2 * 10 / MU_4, rel=1e-3)


def test_the_device_unit_is_refused_for_part_of_a_site():
    with pytest.raises(PrivacyError, match="whole site"):
        Ledger(guarantee(unit="device"), roles=[0, 1])


spans = st.one_of(st.just([]), st.lists(st.integers(1, 30), min_size=2, max_size=2).map(sorted))
rules = st.builds(Rule, epsilon=st.floats(0.05, 9), rounds=spans, slots=spans, sites=st.sampled_from([[], ["a"]]))


@many
@given(
    schedule=st.lists(rules, max_size=4),
    unit=st.sampled_from(["episode", "device"]),
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=25),
)
def test_no_schedule_can_pass_the_cap(schedule, unit, sizes):
    """Not even one whose rules are above the cap, which the settings would refuse. μ is read off the noise."""
    ledger = Ledger(guarantee(unit=unit, uploads=10, schedule=tuple(schedule)), sites=["a", "b"])
    costs = []
    for episodes, passes in sizes:
        release = ledger.charge(range(ledger.next_slot, ledger.next_slot + episodes), noise=no_noise, releases=passes)
        assert (release.mean(torch.ones(8, 2), 1.0).ne(0).any(1) == release.allowed).all()
        by_follower = (passes * release.allowed * (2 / release.multipliers) ** 2).view(2, 4)
        costs.append(by_follower.sum(1) if unit == "episode" else by_follower[:, 0])
    spent = torch.stack(costs).amax(0) if unit == "episode" else torch.stack(costs).sum(0)
    assert (spent <= MU_4**2 * (1 + 1e-5)).all()
    assert [account.spent for account in ledger.accounts.values()] == pytest.approx((spent / MU_4**2).tolist(), 1e-4)


@many
@given(
    first=st.integers(0, 9),
    width=st.integers(0, 5),
    spare=st.integers(1, 9),
    start=st.integers(0, 99),
    size=st.integers(1, 20),
)
def test_a_recurring_label_covers_exactly_the_batches_that_touch_it(first, width, spare, start, size):
    every, slots = first + width + spare, range(start, start + size)
    rule = Rule(epsilon=1, slots=[first, first + width], every=every)
    assert rule.covers("training", "a", slots, 1) == any(first <= slot % every <= first + width for slot in slots)


def test_a_run_adds_the_noise_of_the_tightest_rule(tmp_path, monkeypatch):
    seen, real = [], Release.mean

    def mean(release, total, norm):
        noised = real(release, total, norm)
        noise = (noised.double() * release.episodes - total) / norm
        seen.append(noise.view(len(total) // 9, -1).std(1) / 6 if total[0].numel() > 100 else None)
        return noised

    monkeypatch.setattr(Release, "mean", mean)
    schedule = [
        {"stage": "discovery", "epsilon": 1},
        {"rounds": [2, 2], "epsilon": 1},
        {"sites": ["site_1"], "slots": [75, 75], "epsilon": 1, "label": "rush hour"},
        {"sites": ["site_1"], "stage": "training", "epsilon": 4},
    ]
    hfmarl.simulate("wireless", quick({"privacy.schedule": schedule}), out=tmp_path)
    tight, loose = 1 / MU_1, 1 / MU_4
    expected = [[tight] * 3, [loose] * 3, [tight] * 3, [loose, tight, loose]]
    found = torch.stack([stds for stds in seen if stds is not None])
    torch.testing.assert_close(found, torch.tensor(expected).double(), rtol=0.05, atol=0)
    assert load_settings(tmp_path / "settings.toml") == load_settings("wireless", quick({"privacy.schedule": schedule}))


def test_heads_weight_uploads_by_their_noise():
    chosen = {"scenario.grid": 1, "train.episodes": 10, "privacy.shares": [1, 1, 1, 13]}
    weights = load_settings("wireless", chosen | {"privacy.schedule": [{"sites": ["site_0"], "epsilon": 1}]})
    assert weights.upload_weights("site_1") == pytest.approx([5, 5, 5, 5 * math.sqrt(13)])
    assert weights.upload_weights("site_0")[0] == pytest.approx(5 * MU_1 / MU_4, rel=1e-4)


def test_exhausted_followers_keep_acting_and_stop_uploading_even_after_a_resume(tmp_path):
    overrides = quick(DEVICE | {"privacy.uploads": 3, "train.rounds": 6, "simulation.spread": 0})

    def stop(activity, done, rounds):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hfmarl.simulate("wireless", overrides, out=tmp_path, progress=stop)
    assert hfmarl.privacy_status(tmp_path)["sites"]["site_0"]["epsilon_spent"] == pytest.approx(
        epsilon_of(mu=MU_4 * math.sqrt(4 / 6), delta=1e-5), rel=1e-4
    )
    run = hfmarl.resume(tmp_path)
    rows = metrics_of(run)
    assert [int(row["follower_updates"]) for row in rows] == [27, 54, 81, 81, 81, 81]
    assert len({row["uplink_bytes"] for row in rows[2:]}) == 1
    assert all(float(row["source_reward"]) > 0 for row in rows)
    assert (run.summary["privacy"]["unit"], ledger_after(run.settings, 6).accounts["site_0"].batches) == ("device", 3)
    assert "run out" in command("privacy", "status", tmp_path).stdout


@pytest.mark.parametrize("mechanism", ["laplace", "mixed"])
def test_a_run_states_its_mechanism(tmp_path, mechanism):
    overrides = quick({"privacy.mechanism": mechanism, "privacy.shares": [1.0] * 8 + [2.0], "train.passes": 2})
    privacy = json.loads(command("simulate", "wireless", *as_options(overrides), "--out", tmp_path, "--json").stdout)
    expected = (0, 2 * 9 * 2 / 4) if mechanism == "laplace" else (1e-5, 2 * math.sqrt(18) / MU_4)
    assert (privacy["privacy"]["delta"], privacy["privacy"]["noise_multiplier"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"privacy.epsilon": 0}, "privacy.epsilon = 0"),
        ({"privacy.delta": 0}, "above 0 and below 1"),
        ({"privacy.delta": 1}, "above 0 and below 1"),
        ({"privacy.unit": "device"}, "deploy.devices_per_site = 1"),
        ({"privacy.uploads": 5}, "never runs out"),
        ({"privacy.shares": [1, 2]}, "16 followers"),
        ({"privacy.shares": [0] + [1] * 15}, "privacy.shares[0]"),
        (DEVICE | {"privacy.schedule": [{"epsilon": 1, "sites": ["site_0"]}]}, "less noise than the others"),
        (DEVICE | {"privacy.shares": [1] * 16}, "no shares"),
        ({"privacy.schedule": [{"epsilon": 5}]}, "passes the cap"),
        ({"privacy.schedule": [{"epsilon": "off", "sites": ["site_0"]}]}, "would void"),
        ({"privacy.schedule": [{"epsilon": 1}], "privacy.epsilon": "off"}, "no rule"),
        ({"privacy.schedule": [{"epsilon": 1, "sites": ["site0"]}]}, "Did you mean site_0"),
        ({"privacy.schedule": [{"epsilon": 1, "rounds": [9, 2]}]}, "[first, last]"),
        ({"privacy.schedule": [{"epsilon": 1, "rounds": [1, 2], "stage": "discovery"}]}, "training"),
        ({"privacy.schedule": [{"epsilon": 1, "every": 5}]}, "needs slots"),
        (DEVICE | {"privacy.schedule": [{"epsilon": 3, "stage": "discovery"}]}, "before its first upload"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_before_anything_runs(tmp_path, changes, reason):
    with pytest.raises(hfmarl.UserError) as refusal:
        hfmarl.simulate("wireless", changes, out=tmp_path / "run")
    assert reason in str(refusal.value)
    assert not (tmp_path / "run").exists()
