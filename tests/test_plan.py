import json
import math
import subprocess
import sys

import pytest
from helpers import command
from scipy.stats import norm
from test_accounting import ANALYTIC

import hfmarl


def plan(*words):
    result = command("privacy", "plan", "wireless", "--json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_it_holds_what_a_run_would_state(quick_run):
    stated = quick_run.summary["privacy"]
    assert hfmarl.plan_privacy(quick_run.path / "settings.toml").items() >= stated.items()


@pytest.mark.parametrize(("schedule", "delta", "epsilon"), ANALYTIC)
def test_any_two_give_the_third(schedule, delta, epsilon):
    # Sixteen followers, each with a sensitivity of two clip norms.
    noise = 2 * 4 / math.sqrt(sum(count / noise**2 for noise, count in schedule.items()))
    assert epsilon - 1e-6 <= plan("--noise", noise, "--delta", delta)["epsilon"] <= epsilon * 1.001
    assert plan("--noise", noise, "--epsilon", epsilon)["delta"] == pytest.approx(delta, rel=1e-3)
    assert plan("--epsilon", epsilon, "--delta", delta)["noise_multiplier"] == pytest.approx(noise, rel=1e-4)


def test_an_epsilon_given_by_set_counts_as_given():
    found = plan("--set", "privacy.epsilon=2", "--noise", 8.649)
    assert (found["epsilon"], found["delta"] > 1e-3) == (2, True)


def test_the_attacker_and_repeated_episodes():
    found = plan()
    assert found["attacker"]["best_guess"] == pytest.approx(norm.cdf(0.925 / 2), abs=1e-4)
    assert found["attacker"]["detection"] == pytest.approx(norm.sf(norm.isf(0.01) - 0.925), abs=1e-4)
    assert [round(value) for value in found["several_episodes"].values()] == [10, 81, 16]
    pure = plan("--set", "privacy.mechanism=laplace", "--noise", 32, "--episodes", 3)
    assert (pure["epsilon"], pure["delta"], pure["several_episodes"]["epsilon"]) == (1, 0, 3)
    assert pure["attacker"]["best_guess"] == pytest.approx(math.e / (1 + math.e))


def test_following_its_advice_makes_a_budget_workable():
    signal = plan("--epsilon", 1)["signal_to_noise"]
    assert signal["ratio"] < signal["workable"] <= plan()["signal_to_noise"]["ratio"]
    for mend in (f"train.episodes={signal['episodes_needed']}", f"sites.sources={[0.5] * signal['sites_needed']}"):
        assert 1 <= plan("--epsilon", 1, "--set", mend)["signal_to_noise"]["ratio"] / signal["workable"] < 1.05


def test_a_schedule_shows_in_the_noise_and_the_advice_and_is_not_called_a_guarantee():
    rule = "--set=privacy.schedule=[{stage='training', epsilon=1}]"
    scheduled, plain = plan(rule), plan("--epsilon", 1)
    assert scheduled["scheduled_noise"] == pytest.approx([plain["noise_multiplier"]] * 2)
    assert scheduled["signal_to_noise"] == pytest.approx(plain["signal_to_noise"])
    assert "only ε = 4 is guaranteed" in command("privacy", "plan", "wireless", rule).stdout


def test_the_words_name_the_unit_and_what_is_not_hidden():
    text = command("privacy", "plan", "wireless").stdout
    assert all(words in text for words in ("any one episode", "ε = 4,", "lasting traits", "67.9%", "10 episodes"))
    assert "nothing is guaranteed" in command("privacy", "plan", "wireless", "--set=privacy.epsilon=off").stdout


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--epsilon 0", "privacy.epsilon"),
        ("--epsilon nan", "privacy.epsilon"),
        ("--delta 1", "privacy.delta"),
        ("--noise 0", "noise = 0"),
        ("--noise nan", "noise = nan"),
        ("--noise 0.001 --epsilon 1", "no guarantee"),
        ("--noise 9 --epsilon 1 --delta 1e-5", "at most two"),
        ("--episodes 0", "episodes = 0"),
    ],
)
def test_bad_input_is_refused_with_the_reason(words, reason):
    result = command("privacy", "plan", "wireless", *words.split())
    assert (result.exit_code, reason in result.stderr) == (2, True)


def test_the_command_loads_no_torch():
    code = (
        "import sys; from hfmarl.cli.main import app;"
        "app(['privacy', 'plan', 'wireless'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    assert (
        "Guarantee" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )
