"""The audit passes the product, and catches each fault that is planted here."""

import dataclasses
import itertools
import json
import math

import pytest
from helpers import command, seeded

import hfmarl
from hfmarl.federation import followers, opacus_gradients
from hfmarl.federation.followers import Followers
from hfmarl.privacy import mechanism
from hfmarl.privacy.guarantee import Guarantee
from hfmarl.privacy.mechanism import Release
from hfmarl.simulation import training
from hfmarl.studies import canary
from hfmarl.studies.audit import epsilon_from_errors

SMALL = {"scenario.grid": 1}
ENGINES = ["batched", "opacus"]


@pytest.fixture(autouse=True)
def small_games(monkeypatch):
    """Opacus takes milliseconds for each follower."""
    monkeypatch.setattr(canary, "FOLLOWERS_AT_ONCE", 128)


def audit(engine, changes=(), trials=1000):
    return hfmarl.audit_privacy("wireless", SMALL | dict(changes), engines=[engine], trials=trials, seconds=600)


def wrap_engines(patch, wrapper):
    for module, name in ((followers, "batched_clipped_sum"), (opacus_gradients, "opacus_clipped_sum")):
        patch.setattr(module, name, wrapper(getattr(module, name)))


def wrap_noise(patch, wrapper):
    real_system, real_gradient = mechanism.system_noise, training.gradient_noise
    patch.setattr(mechanism, "system_noise", lambda shape: wrapper(real_system, shape))
    patch.setattr(training, "gradient_noise", lambda *where: lambda shape: wrapper(real_gradient(*where), shape))


def no_clipping(patch):
    patch.setattr(Release, "clip", lambda release, norm: None)


def half_the_noise(patch):
    wrap_noise(patch, lambda noise, shape: noise(shape) / 2)


def root_m_forgotten(patch):
    real = Guarantee.multiplier_for
    patch.setattr(Guarantee, "multiplier_for", lambda self, *cost: real(self, *cost) / self.followers_per_site**0.5)


def per_step_clipping(patch):
    def flattening_time(engine):
        def clipped_sum(models, experience, clip, critic_pass=None, **order):
            objective = experience.objective
            names = ("actions", "advantages", "value_targets")
            flat = dataclasses.replace(objective, **{n: getattr(objective, n).flatten(1)[:, None] for n in names})
            return engine(models, dataclasses.replace(experience, objective=flat), clip, **order)

        return clipped_sum

    wrap_engines(patch, flattening_time)


def batch_baseline(patch):
    real = Followers.experience

    def experience(*arguments):
        found, critic_pass = real(*arguments)
        advantages = found.objective.advantages
        advantages -= advantages.mean((1, 2), keepdim=True)
        return found, critic_pass

    patch.setattr(Followers, "experience", experience)


def one_seed_across_followers(patch):
    wrap_noise(patch, lambda noise, shape: noise(shape[1:]).expand(shape))


def one_seed_across_rounds(patch):
    """Each start of the followers takes a new seed, and keeps it."""
    real, seeds = Followers._step, itertools.count()

    def step(self, engine, acting, release, *rest):
        seed = self.__dict__.setdefault("seed", next(seeds))
        release.noise = mechanism.seeded_noise(seeded(seed))
        return real(self, engine, acting, release, *rest)

    patch.setattr(Followers, "_step", step)


def non_private_critic(patch):
    """The upload is noised as it should be, but the critic that stays on the device takes the plain gradient."""
    real = Followers._step

    def step(self, engine, acting, release, studied, *rest):
        studied, critic = list(studied), slice(self.schema.actor.size, None)
        before = self.weights[:, critic].clone()
        upload = real(self, engine, acting, release, studied, *rest)
        self.weights[:, critic] = before + self._train.critic_step * studied[0][0][:, critic].float()
        return upload

    patch.setattr(Followers, "_step", step)


FAULTS = {
    no_clipping: "one upload",
    half_the_noise: "one upload",
    root_m_forgotten: "one upload",
    per_step_clipping: "one upload",
    batch_baseline: "one upload",
    one_seed_across_followers: "between followers",
    one_seed_across_rounds: "between rounds",
    non_private_critic: "a later round",
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_by_the_score_meant_for_it(monkeypatch, fault, engine):
    fault(monkeypatch)
    if FAULTS[fault] in canary.SCORES[:2]:
        monkeypatch.setattr("hfmarl.studies.audit.FOLLOW_UP_TIME", 0)
    result = audit(engine, trials=1000 if fault in (half_the_noise, root_m_forgotten) else 48)
    assert result["verdict"] == "failed"
    assert result["engines"][engine]["scores"][FAULTS[fault]] > result["epsilon"] == 4


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("opacus", {}),
        ("batched", {}),
        ("batched", {"train.passes": 2, "privacy.clip": 0.1}),
        ("batched", {"privacy.shares": [1, 1, 4, 10]}),
        ("batched", {"privacy.unit": "device", "deploy.devices_per_site": 1}),
    ],
)
def test_the_product_passes_an_attack_that_comes_close_to_its_epsilon(engine, changes):
    result = audit(engine, changes)
    assert result["verdict"] == "passed"
    assert result["epsilon"] / 4 < result["epsilon_lower_bound"] <= result["epsilon"]


def test_laplace_noise_proves_little_but_fails_without_clipping(monkeypatch):
    laplace = {"privacy.mechanism": "laplace", "privacy.epsilon": 2}
    assert audit("batched", laplace, trials=256)["verdict"] == "inconclusive"
    no_clipping(monkeypatch)
    assert audit("batched", laplace, trials=256)["verdict"] == "failed"


@pytest.mark.parametrize("fault", [half_the_noise, one_seed_across_rounds, non_private_critic])
def test_faults_are_caught_with_the_device_unit_too(monkeypatch, fault):
    fault(monkeypatch)
    assert audit("batched", {"privacy.unit": "device", "deploy.devices_per_site": 1})["verdict"] == "failed"


def test_an_audit_too_weak_to_catch_a_fault_says_so(monkeypatch):
    assert audit("batched", trials=64)["verdict"] == "inconclusive"
    monkeypatch.setattr("hfmarl.studies.audit.FOLLOW_UP_TIME", 0)
    assert audit("batched")["verdict"] == "inconclusive"


def test_the_bound_follows_clopper_and_pearson():
    # With no error in n trials, the upper bound on the rate is 1 − chance^(1/n).
    rate = 1 - 0.01 ** (1 / 100)
    pure = Guarantee(epsilon=1, delta=0, followers_per_site=1, mechanism="laplace")
    assert epsilon_from_errors(0, 0, 100, pure, 0.01) == pytest.approx(math.log((1 - rate) / rate))
    # Errors at Φ(−1/2) on both sides are μ = 1, which is ε = 4.377.
    errors, gaussian = round(0.3085375 * 10**9), Guarantee(epsilon=1, delta=1e-5, followers_per_site=1)
    assert 4.37 < epsilon_from_errors(errors, errors, 10**9, gaussian, 0.01) < 4.3772
    assert epsilon_from_errors(50, 50, 100, gaussian, 0.01) == 0


def test_the_command_prints_the_bound_and_fails_on_a_fault(monkeypatch):
    words = ["privacy", "audit", "wireless", "--set=scenario.grid=1", "--engine=batched", "--trials=64"]
    passed = command(*words, "--json")
    assert passed.exit_code == 0
    assert json.loads(passed.stdout).keys() >= {"epsilon", "delta", "unit", "noise_multiplier", "epsilon_lower_bound"}
    no_clipping(monkeypatch)
    failed = command(*words)
    assert (failed.exit_code, "FAILED" in failed.stdout) == (1, True)
    refused = command(*words, "--set=privacy.epsilon=off")
    assert (refused.exit_code, "no guarantee" in refused.stderr) == (2, True)
