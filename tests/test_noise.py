"""The noise that is really added: 2·C·√(m·E)/μ on a sum, fresh for every follower and release."""

import math

import pytest
import torch
from helpers import RecordedPlant, WatchedLedger, make_schema, quick, random_record, seeded, wireless

import hfmarl
from hfmarl.federation.explorers import Explorers
from hfmarl.privacy.mechanism import Release, seeded_noise

MULTIPLIER = 8.649
CLIP, PASSES, ROUNDS, EPISODES, FOLLOWERS = 0.5, 2, 3, 16, 48


def releases_of_a_run(folder, changes):
    """(episodes, norm, noise in the sum [follower, entry]) of each release of a run on the default network."""
    seen, real_mean = [], Release.mean

    def mean(release, total, norm):
        exact, released = total.clone(), real_mean(release, total, norm)
        seen.append((release.episodes, norm, (released.double() * release.episodes - exact).flatten(1)))
        return released

    overrides = {"scenario.grid": 3, "privacy.clip": CLIP, "train.passes": PASSES, "discovery.factor_episodes": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Release, "mean", mean)
        hfmarl.simulate("wireless", quick(overrides | changes), out=folder)
    return seen


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return releases_of_a_run(tmp_path_factory.mktemp("noise"), {})


def largest_correlation(rows):
    return float(torch.corrcoef(rows).fill_diagonal_(0).abs().max())


def test_every_episode_slot_is_released_once_or_once_a_pass(releases):
    survey, moments, source_factors, target_factors = 8, 24, 5, 20
    expected = [survey, moments, source_factors, target_factors, *[EPISODES] * ROUNDS * PASSES]
    assert [episodes for episodes, _, _ in releases] == expected


def test_discovery_and_factors_carry_the_full_noise_in_a_run(releases):
    for _, norm, noise in releases[:4]:
        assert float(noise.std()) == pytest.approx(MULTIPLIER * norm, rel=3 / math.sqrt(noise.numel()) + 1e-3)


def test_gradient_noise_grows_with_the_clip_and_the_root_of_the_passes(releases):
    for _, _, noise in releases[4:]:
        assert len(noise) == FOLLOWERS
        assert float(noise.std()) == pytest.approx(MULTIPLIER * CLIP * math.sqrt(PASSES), rel=0.015)
        assert abs(float(noise.mean() / noise.std())) < 0.02


def test_noise_is_independent_across_followers_passes_and_batches(releases):
    for rows in (releases[1][2], torch.cat([noise for _, _, noise in releases[4:]])):
        assert largest_correlation(rows) < 5.5 / math.sqrt(rows.shape[1])


def test_no_two_releases_start_from_the_same_draws(releases):
    starts = torch.stack([noise.flatten()[:32] for _, _, noise in releases])
    assert largest_correlation(starts) < 0.8


def test_privacy_off_adds_no_noise(tmp_path):
    releases = releases_of_a_run(tmp_path, {"privacy.epsilon": "off"})
    assert max(float(noise.abs().max()) for _, _, noise in releases if noise.numel()) < 1e-3


def test_factor_estimates_are_as_noisy_as_the_guarantee_demands_and_say_so():
    scenario, batch, repeats = wireless(), 4, 150
    layout = scenario.layout
    plant = RecordedPlant(layout, random_record(scenario, batch * repeats))
    explorers, noise = Explorers(layout, torch.arange(16), plant, WatchedLedger(16)), seeded_noise(seeded())
    model = make_schema(layout).factor_model
    found = [explorers.readings(model, range(n * batch, (n + 1) * batch), noise) for n in range(repeats)]
    levels = torch.cat([readings.scores.sum(2) for readings in found], 1)
    counts = torch.cat([readings.information.sum(2) for readings in found], 1)
    # An episode adds a level within ±1, and 0.35 for its count.
    expected = MULTIPLIER * (1 + 0.35**2) ** 0.5 / batch
    assert (float(levels.std()), 0.35 * float(counts.std())) == pytest.approx((expected, expected), rel=0.05)
    assert float(found[0].noise[0].sqrt()) == pytest.approx(expected, rel=0.01)
    assert largest_correlation(levels) < 0.35
