"""GSAC against MTL, FT and LFS on every scenario, and against its ACR-free variant. Run it again to resume.

python benchmarks/compare.py [--seeds 5] [--out runs/compare] [--case wireless traffic voltage acr] [--epsilon off 4]

To save time, all methods alike train on a quarter of the default batch without privacy, and for half of the default
rounds with it. The default step sizes suit ε = 4, so without privacy each method searches its own.
"""

import argparse
from pathlib import Path

from comparisons import (
    LEAD_HEADINGS,
    RIVALS,
    best_rival,
    heading,
    lead_cells,
    quiet_settings,
    row,
    verdict,
    with_interval,
)
from simulated import OFF

import hfmarl
from hfmarl.cli.output import progress_bar
from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import load_settings
from hfmarl.section import validate
from hfmarl.studies.compare import Comparison
from hfmarl.studies.compare_files import total_bytes
from hfmarl.studies.compare_statistics import lead
from hfmarl.studies.trials import open_trials, stored_plan
from hfmarl.studies.tuning import within_budget

SCENARIOS, LEARNERS = ("wireless", "traffic", "voltage"), ("gsac", *RIVALS)
OTHER_IMPEDANCES = (1.25, 0.75)
# Nine users, since the ACR-free variant takes nine times as long to train.
DISTRACTED = ("scenario.distractors=20", "scenario.grid=2")


def overrides_for(scenario, epsilon, arguments):
    usual = load_settings(scenario).train
    private = [f"privacy.epsilon={epsilon}", f"train.rounds={usual.rounds // 2}"]
    return [*(quiet_settings(usual.episodes // 4) if epsilon == "off" else private), *arguments.set]


def compared(scenario, overrides, methods, folder, arguments):
    with progress_bar() as progress:
        options = {"methods": methods, "seeds": arguments.seeds, "out": arguments.out / folder, "progress": progress}
        return hfmarl.compare(scenario, overrides, tune=OFF in overrides, catch_up="oracle" in methods, **options)


def at_other_feeders(folder):
    """The same source policies, where the feeder is stiffer than the default target."""
    plan = stored_plan(folder)
    settings = validate(Settings, plan["settings"])
    with progress_bar() as progress, open_trials(folder, plan, settings, progress) as trials:
        comparison = Comparison(trials, settings, plan["seeds"], tune=plan["tune"])
        targets = ({**settings.target.factors, "impedance": impedance} for impedance in OTHER_IMPEDANCES)
        return [comparison.summary([*LEARNERS, "oracle"], target) for target in targets]


def adaptation_table(summaries):
    print(heading(["Scenario", "ε", *(f"`{name}`" for name in LEARNERS), *LEAD_HEADINGS]))
    for (scenario, epsilon), summary in summaries.items():
        found = summary["methods"]
        print(row([scenario, epsilon, *(with_interval(found[name]) for name in LEARNERS), *lead_cells(found)]))
    print(flush=True)


def regret_table(summaries):
    regrets = ["GSAC's regret", "Least other regret", "Ratio"]
    print(heading(["ε", "Impedance", "`oracle`", *regrets, "LFS catches up, by seed"]))
    for summary in summaries:
        case = summary["privacy"]["epsilon"] or "off", summary["target"]["factors"]["impedance"]
        found, chase = summary["methods"], summary["catch_up"]
        ours, theirs = found["gsac"]["regret"], found[best_rival(found)]["regret"]
        ratio = f"{ours['mean'] / theirs['mean']:.2f}" if ours["mean"] is not None and theirs["mean"] > 0 else "none"
        episodes = ", ".join(str(count or f">{chase['within']}") for count in chase["by_seed"]) if chase else ""
        regrets = (with_interval(regret, "mean", ".2g") for regret in (ours, theirs))
        print(row([*case, with_interval(found["oracle"]), *regrets, ratio, episodes]))
    print(flush=True)


def acr_row(epsilon, arguments):
    """A run of its own with half of the episodes, discovery included: half of a longer run has another schedule."""
    overrides = [*DISTRACTED, *overrides_for("wireless", epsilon, arguments)]
    whole = load_settings("wireless", overrides)
    half = [*overrides, f"train.rounds={within_budget(whole, whole.episodes_per_site // 2).train.rounds}"]
    runs = {
        method: compared("wireless", changes, [method], f"distractors-{method}-{epsilon}", arguments)
        for method, changes in (("gsac", half), ("gsac-no-acr", overrides))
    }
    ours, theirs = (summary["methods"][method] for method, summary in runs.items())
    gap = lead(ours["rewards"], theirs["rewards"])
    episodes = " and ".join(f"{summary['episodes_per_site']:,}" for summary in runs.values())
    sent = " and ".join(f"{(total_bytes(found) or 0) / 1e6:,.0f}" for found in (ours, theirs))
    rewards = with_interval(ours), with_interval(theirs), with_interval(gap, "mean", "+.2g")
    cells = [epsilon, ours.get("kept_variables"), episodes, sent, *rewards, verdict(gap)]
    if arguments.control:
        control = compared("wireless", half, ["gsac-no-acr"], f"distractors-control-{epsilon}", arguments)
        cells.append(with_interval(control["methods"]["gsac-no-acr"]))
    return row(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    parser.add_argument("--case", nargs="+", choices=[*SCENARIOS, "acr"], default=[*SCENARIOS, "acr"])
    parser.add_argument("--epsilon", nargs="+", default=["off", "4"])
    parser.add_argument("--control", action="store_true", help="Also give the ACR-free variant half the episodes.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, summaries = parser.parse_args(), {}
    for scenario in (case for case in arguments.case if case in SCENARIOS):
        for epsilon in arguments.epsilon:
            methods = [*LEARNERS, "oracle"] if scenario == "voltage" else LEARNERS
            overrides, folder = overrides_for(scenario, epsilon, arguments), f"{scenario}-{epsilon}"
            summaries[scenario, epsilon] = compared(scenario, overrides, methods, folder, arguments)
    if summaries:
        adaptation_table(summaries)
    if "voltage" in arguments.case:
        others = at_other_feeders(arguments.out / "voltage-off") if "off" in arguments.epsilon else []
        regret_table([*(summary for case, summary in summaries.items() if case[0] == "voltage"), *others])
    if "acr" in arguments.case:
        costs = ["Variables kept, by seed", "Episodes per site", "MB sent"]
        rewards = ["`gsac`", "`gsac-no-acr`", "Lead", "With half the episodes, GSAC is"]
        print(heading(["ε", *costs, *rewards, *["`gsac-no-acr` with half"] * arguments.control]))
        for epsilon in arguments.epsilon:
            print(acr_row(epsilon, arguments), flush=True)


if __name__ == "__main__":
    main()
