"""An empirical lower bound on ε: how well the canary's coin can be told from what followers upload."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy.special import betaincinv, ndtri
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
FOLLOW_UP_TRIALS = 64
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
    guarantee = _require_auditable(settings, trials, seconds, engines)
    played = changed(settings, {**AUDIT_SETTINGS, "privacy.schedule": []})
    if guarantee.unit == "device":
        # The batch that may reveal the most takes the whole budget, which no real run would be allowed.
        whole = [Rule(stage="training", epsilon=guarantee.epsilon)]
        played = played.model_copy(update={"privacy": played.privacy.model_copy(update={"schedule": whole})})
    # Each engine and score has two error rates, and either side of its threshold may be called heads.
    chance = FALSE_ALARM_CHANCE / (len(engines) * len(SCORES) * 4)
    results, deadline = dict[str, dict[str, Any]](), time.monotonic() + seconds
    with workers(1):
        for number, engine in enumerate(engines):
            allowed = (deadline - time.monotonic()) / (len(engines) - number)
            scores, coins = _play(played, engine, trials, allowed, progress or (lambda *_: None))
            bounds = {name: _bound(games, coins, guarantee, chance) for name, games in scores.items()}
            count = (len(scores[SCORES[0]]) - 1) * len(coins) // 2
            results[engine] = {
                "trials": count,
                "epsilon_lower_bound": max(bounds.values()),
                "largest_provable_epsilon": epsilon_from_errors(0, 0, count, guarantee, chance),
                "scores": bounds,
            }
    bound = max(result["epsilon_lower_bound"] for result in results.values())
    telling = all(result["largest_provable_epsilon"] > guarantee.epsilon for result in results.values())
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
    settings: Settings, engine: str, trials: int, seconds: float, progress: Progress
) -> tuple[dict[str, list[Tensor]], Tensor]:
    """Each score of each game, and the coins. The first game only sets thresholds, and counts as no trial."""
    started, game, scores, done = time.monotonic(), Game(settings, engine), defaultdict(list), 0
    per_game = len(game.coins) // 2
    while done < trials + per_game and (done < 2 * per_game or time.monotonic() - started < seconds):
        follow_up = done < FOLLOW_UP_TRIALS + per_game and time.monotonic() - started < seconds / 2
        for name, values in game.scores(follow_up=follow_up).items():
            scores[name].append(values)
        progress(f"Auditing the {engine} engine", min(done, trials), trials)
        done += per_game
    return scores, game.coins


def _bound(games: Sequence[Tensor], coins: Tensor, guarantee: Guarantee, chance: float) -> float:
    if len(games) < 2:
        return 0.0
    threshold, guesses = games[0].mean(), torch.stack(list(games[1:]))
    trials = guesses[:, coins].numel()
    missed, imagined = int((guesses[:, coins] <= threshold).sum()), int((guesses[:, ~coins] > threshold).sum())
    return max(
        epsilon_from_errors(missed, imagined, trials, guarantee, chance),
        epsilon_from_errors(trials - missed, trials - imagined, trials, guarantee, chance),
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
        "inconclusive": f"Inconclusive: so few trials could not refute {claim}. Raise --trials and --seconds.",
    }
    engines = {
        engine: f"ε ≥ {result['epsilon_lower_bound']:.2f} from {result['trials']:,} trials a side ("
        + ", ".join(f"{name} {bound:.2f}" for name, bound in result["scores"].items())
        + ")."
        for engine, result in audit["engines"].items()
    }
    bound = f"ε ≥ {audit['epsilon_lower_bound']:.2f}, with {audit['confidence']:.1%} confidence."
    return {"Verdict": verdicts[audit["verdict"]], "Bound": bound, **engines}
