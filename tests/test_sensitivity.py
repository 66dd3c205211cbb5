"""Replacing all that a site recorded in one episode moves no follower's sum by more than twice the clip norm."""

import math

import pytest
import torch
from helpers import (
    RecordedPlant,
    WatchedLedger,
    copy_of,
    make_followers,
    make_schema,
    no_noise,
    random_record,
    update,
    wireless,
)
from hypothesis import given
from hypothesis import strategies as st

from hfmarl.errors import PrivacyError
from hfmarl.federation.explorers import Explorers
from hfmarl.privacy.mechanism import clipped_sum

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")

SCENARIO = wireless(grid=2)
LAYOUT, EPISODES, CLIP = SCENARIO.layout, 8, 0.7
RECORD, OTHER = random_record(SCENARIO, EPISODES), random_record(SCENARIO, EPISODES, arrival=1.0, seed=1)
EXTREMES = [1e3, -1e9, 1e19, 3e38, math.inf, -math.inf, math.nan]
REPLACEMENTS = [{}, *({"rewards": value} for value in EXTREMES), *({"states": value} for value in EXTREMES)]
ROUNDING = 1 + 1e-4


def replaced(episode, **fills):
    record = copy_of(RECORD)
    for name in ("states", "actions", "rewards"):
        getattr(record, name)[..., episode] = fills.get(name, getattr(OTHER, name)[..., episode])
    return record


def distances(first, second):
    return (first.total - second.total).flatten(1).norm(dim=1)


def gradient_release(record, engine, **options):
    followers, ledger = make_followers(LAYOUT, record, engine=engine, clip=CLIP, **options)
    upload = update(followers, range(EPISODES))
    assert all(change.isfinite().all() for change in upload.segments.values())
    return ledger.released[0]


@pytest.mark.parametrize("engine", ["batched", "opacus"])
@pytest.mark.parametrize("fills", REPLACEMENTS, ids=str)
def test_gradients(engine, fills):
    options = {"own_reward": 0.5, "passes": 2 if engine == "batched" else 1}
    before, after = (gradient_release(record, engine, **options) for record in (RECORD, replaced(2, **fills)))
    moved = distances(before, after)
    assert before.norm == CLIP
    assert 0 < moved.min() <= moved.max() <= 2 * CLIP * ROUNDING


@pytest.mark.parametrize("engine", ["batched", "opacus"])
def test_opposite_extremes_reach_the_bound(engine):
    moved = distances(*(gradient_release(replaced(2, rewards=reward), engine) for reward in (1e6, -1e6)))
    assert moved.tolist() == pytest.approx([2 * CLIP] * 9, rel=1e-3)


def test_an_episode_does_not_reach_later_batches_but_through_its_release():
    def second_sum(record):
        followers, ledger = make_followers(LAYOUT, record)

        def drown(shape):
            return torch.full(shape, 1e12, dtype=torch.float64)

        # Noise this large leaves no trace of the first batch in float32, so both runs release the same.
        update(followers, range(4), noise=drown)
        update(followers, range(4, 8))
        return ledger.released[1].total

    assert torch.equal(second_sum(RECORD), second_sum(replaced(2, rewards=1e3)))


def test_followers_refuse_to_learn_from_a_slot_twice():
    followers, _ = make_followers(LAYOUT, RECORD)
    update(followers, range(4))
    with pytest.raises(PrivacyError):
        update(followers, range(3, 7))


def explorer_release(record, statistic):
    ledger = WatchedLedger(9)
    explorers = Explorers(LAYOUT, torch.arange(9), RecordedPlant(LAYOUT, record), ledger)
    if statistic == "factors":
        explorers.readings(make_schema(LAYOUT).factor_model, range(EPISODES), no_noise)
    else:
        explorers.moments(range(EPISODES), no_noise)
    return ledger.released[statistic == "moments"]


@pytest.mark.parametrize(("statistic", "episode"), [("survey", 0), ("moments", 5), ("factors", 3)])
@pytest.mark.parametrize("fills", REPLACEMENTS, ids=str)
def test_discovery_and_factor_statistics(statistic, episode, fills):
    before, after = (explorer_release(record, statistic) for record in (RECORD, replaced(episode, **fills)))
    assert before.norm == after.norm
    assert 0 < distances(before, after).max() <= 2 * before.norm * ROUNDING


@given(episode=st.lists(st.floats(width=32), min_size=1, max_size=6), clip=st.floats(1e-3, 1e3))
def test_any_episode_adds_at_most_the_clip_norm(episode, clip):
    assert float(clipped_sum(torch.tensor(episode).view(1, -1, 1), clip).norm()) <= clip * ROUNDING


def test_clipping_keeps_direction_and_leaves_small_episodes_alone():
    episodes = torch.tensor([[[30.0, 0.1, math.nan], [40.0, 0.2, 1.0]]])
    assert clipped_sum(episodes, 1.0).tolist() == [pytest.approx([0.7, 1.0], abs=1e-5)]


def test_on_a_device_an_episode_that_raises_counts_as_zero_and_the_others_still_count():
    def learnt_sum(record, *, fussy):
        followers, ledger = make_followers(LAYOUT, record, clip=CLIP)
        engine = followers._engine

        def raising_engine(models, experience, clip, order):
            if fussy and experience.objective.value_targets.isnan().any():
                raise FloatingPointError
            return engine(models, experience, clip)

        followers._engine, acting = raising_engine, followers.models()
        followers.learn(
            acting, [followers.experience(acting, record, 0.0)[0]], range(EPISODES), progress=0, noise=no_noise
        )
        return ledger.released[0].total

    record = replaced(2, rewards=math.nan)
    expected = learnt_sum(record, fussy=False)
    assert expected.norm(dim=1).min() > 0
    torch.testing.assert_close(learnt_sum(record, fussy=True), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("slots", [range(8, 0), range(8, 16, 2)])
def test_a_ledger_cannot_be_wound_back_by_an_odd_range(slots):
    ledger = WatchedLedger(9)
    ledger.charge(range(8), noise=no_noise)
    with pytest.raises(PrivacyError):
        ledger.charge(slots, noise=no_noise)
    assert ledger.next_slot == 8
