"""An empirical lower bound on ε: how well the canary's coin can be told from what followers upload."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import betaincinv, ndtr, ndtri
from torch import Tensor

from hfmarl.errors import UserError, suggest
from hfmarl.privacy.accounting import epsilon_of
from hfmarl.privacy.guarantee import Guarantee
from hfmarl.privacy.settings import Rule
from hfmarl.privacy.wording import in_full
from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import Overrides, PathLike, changed, load_settings
from hfmarl.simulation.job import Progress
from hfmarl.simulation.plant import workers
from hfmarl.studies.canary import AUDIT_SETTINGS, SCORES, Game

ENGINES = ("batched", "opacus")
FALSE_ALARM_CHANCE = 1e-3
TRIALS, SECONDS = 4000, 80.0
# The faults that only later rounds show are glaring.
FOLLOW_UP_TRIALS, FOLLOW_UP_TIME = 64, 0.7
# An upload is a normalised step, which hides a little of the gradient behind it.
ATTACK_EFFICIENCY = 0.9
MAX_FOLLOWERS = 1024


def audit_privacy(
    scenario: PathLike,
    overrides: Overrides = (),
    *,
    seed: int | None = None,
    trials: int = TRIALS,
    seconds: float = SECONDS,
    engines: Sequence[str] = ENGINES,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """A summary's `privacy` object, with `epsilon_lower_bound` and a `verdict`: passed, failed or inconclusive.

    Each engine gets `trials` for each side of the coin, or as many as fit in its part of `seconds`.
    """
    settings = load_settings(scenario, overrides, seed)
    engines = [engines] if isinstance(engines, str) else engines
    guarantee = _require_auditable(settings, trials, seconds, engines)
    # Each engine and score has two error rates, and either side of its threshold may be called heads.
    judge = _Judge(guarantee, FALSE_ALARM_CHANCE / (len(engines) * len(SCORES) * 4))
    results, deadline = dict[str, dict[str, Any]](), time.monotonic() + seconds
    with workers(1):
        for number, engine in enumerate(engines):
            allowed = (deadline - time.monotonic()) / (len(engines) - number)
            follow_ups = min(trials, judge.follow_up_trials())
            results[engine] = judge.result(*_play(settings, engine, trials, follow_ups, allowed, progress))
    bound = max(result["epsilon_lower_bound"] for result in results.values())
    telling = all(result["conclusive"] for result in results.values())
    return {
        **settings.privacy_summary(),
        "epsilon_lower_bound": bound,
        "confidence": 1 - FALSE_ALARM_CHANCE,
        "verdict": "failed" if bound > guarantee.epsilon else "passed" if telling else "inconclusive",
        "engines": results,
    }


def _require_auditable(settings: Settings, trials: int, seconds: float, engines: Sequence[str]) -> Guarantee:
    if settings.guarantee is None:
        raise UserError('privacy.epsilon is "off", so there is no guarantee to audit.')
    if settings.scenario.agent_count > MAX_FOLLOWERS:
        raise UserError(
            f"The audit takes sites of up to {MAX_FOLLOWERS:,} followers. A smaller one runs the same code."
        )
    if trials < 1 or not seconds > 0 or not engines:
        raise UserError("The audit needs at least one trial, one engine and some seconds.")
    for engine in set(engines) - set(ENGINES):
        raise UserError(f"Unknown engine {engine!r}. {suggest(engine, ENGINES)}")
    return settings.guarantee


def _play(
    settings: Settings, engine: str, trials: int, follow_ups: int, seconds: float, progress: Progress | None
) -> tuple[dict[str, list[Tensor]], Tensor]:
    """Each score of each game, and the coins. A score's first game only sets its threshold, and is no trial."""
    started, scores = time.monotonic(), dict[str, list[Tensor]]({name: [] for name in SCORES})
    # Later rounds show faults of the followers' state, whatever the unit, and a device would have no budget for them.
    by_episode = {"privacy.unit": "episode", "privacy.uploads": 0, "privacy.schedule": []}
    game = later = Game(changed(settings, AUDIT_SETTINGS | by_episode), engine)
    if settings.privacy.unit == "device":
        # The batch that may reveal the most takes the whole budget, which no real run would be allowed.
        whole = {"schedule": [Rule(stage="training", epsilon=float(settings.privacy.epsilon))]}
        played = changed(settings, AUDIT_SETTINGS | {"privacy.schedule": []})
        game = Game(played.model_copy(update={"privacy": played.privacy.model_copy(update=whole)}), engine)
    per_game = len(game.coins) // 2
    for done in range(0, trials + per_game, per_game):
        spent = (time.monotonic() - started) / seconds
        if done > per_game and spent > 1:
            break
        found = later.scores(follow_up=True) if done < follow_ups + per_game and spent < FOLLOW_UP_TIME else {}
        if game is not later or not found:
            found |= game.scores(follow_up=False)
        for name, values in found.items():
            scores[name].append(values)
        if progress:
            progress(f"Auditing the {engine} engine", min(done, trials), trials)
    return scores, game.coins


@dataclass(frozen=True)
class _Judge:
    guarantee: Guarantee
    chance: float
    """That any one Clopper–Pearson bound is wrong."""

    def result(self, scores: Mapping[str, Sequence[Tensor]], coins: Tensor) -> dict[str, Any]:
        """It is conclusive if halved noise would have shown in one upload, and a glaring leak in later rounds."""
        bounds = {name: self._bound(games, coins) for name, games in scores.items()}
        trials, follow_ups = (max(len(scores[name]) - 1, 0) * len(coins) // 2 for name in (SCORES[0], SCORES[-1]))
        # Laplace noise pays for an L1 norm, which is spread too thinly for any number of trials to show a factor of 2.
        error_rate = 0.5 if self.guarantee.pure else float(ndtr(-ATTACK_EFFICIENCY * self.guarantee.mu))
        return {
            "trials": trials,
            "epsilon_lower_bound": max(bounds.values()),
            "conclusive": self._refutes(error_rate, trials) and self._refutes(0.0, follow_ups),
            "scores": bounds,
        }

    def follow_up_trials(self) -> int:
        """Enough to refute ε twice over, if the coin is always guessed."""
        counts = (FOLLOW_UP_TRIALS * 2**doubling for doubling in range(20))
        return next((count for count in counts if self._refutes(0.0, count // 2)), FOLLOW_UP_TRIALS)

    def _refutes(self, error_rate: float, trials: int) -> bool:
        errors = round(error_rate * trials)
        return epsilon_from_errors(errors, errors, trials, self.guarantee, self.chance) > self.guarantee.epsilon

    def _bound(self, games: Sequence[Tensor], coins: Tensor) -> float:
        if len(games) < 2:
            return 0.0
        threshold, guesses = games[0].mean(), torch.stack(list(games[1:]))
        trials = guesses[:, coins].numel()
        missed, imagined = int((guesses[:, coins] <= threshold).sum()), int((guesses[:, ~coins] > threshold).sum())
        return max(
            epsilon_from_errors(missed, imagined, trials, self.guarantee, self.chance),
            epsilon_from_errors(trials - missed, trials - imagined, trials, self.guarantee, self.chance),
        )


def epsilon_from_errors(missed: int, imagined: int, trials: int, guarantee: Guarantee, chance: float) -> float:
    """The least ε that lets a test err so seldom, from Clopper–Pearson bounds that each fail at `chance`.

    For Gaussian noise that goes by way of μ ≥ Φ⁻¹(1 − α) − Φ⁻¹(β).
    """
    if trials in (missed, imagined):
        return 0.0
    beta, alpha = (float(betaincinv(errors + 1, trials - errors, 1 - chance)) for errors in (missed, imagined))
    if guarantee.pure:
        return max(0.0, math.log((1 - beta) / alpha), math.log((1 - alpha) / beta))
    return epsilon_of(mu=max(0.0, -float(ndtri(alpha) + ndtri(beta))), delta=guarantee.delta)


def describe(audit: Mapping[str, Any]) -> dict[str, str]:
    claim = f"the stated ε = {in_full(audit['epsilon'])} for one {audit['unit']}"
    verdicts = {
        "passed": f"Passed: no attack did better than {claim} allows. An audit can refute a guarantee, never prove it.",
        "failed": f"FAILED: an attack did better than {claim} allows. Do not rely on it.",
        "inconclusive": f"Inconclusive: no attack refuted {claim}, but halved noise, or a leak in a "
        "later round, might not have shown. "
        + (
            "With Laplace noise, only gross faults show."
            if audit["delta"] == 0
            else "Raise --trials and --seconds, or audit the same code at an ε from 1 to 8."
        ),
    }
    engines = {
        engine: f"ε ≥ {result['epsilon_lower_bound']:.2f} from {result['trials']:,} trials a side ("
        + ", ".join(f"{name} {bound:.2f}" for name, bound in result["scores"].items())
        + ")."
        for engine, result in audit["engines"].items()
    }
    bound = f"ε ≥ {audit['epsilon_lower_bound']:.2f}, with {audit['confidence']:.1%} confidence."
    return {"Verdict": verdicts[audit["verdict"]], "Bound": bound, **engines}
