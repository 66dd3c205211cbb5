"""`hfmarl privacy`: choose, test and inspect a budget."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from hfmarl.cli import output
from hfmarl.cli.options import Json, Out, Overrides, Scenario, Seed, command_group
from hfmarl.errors import UserError
from hfmarl.privacy.wording import in_full, privacy_sentence, rule_sentences

app = command_group("Choose, test and inspect a privacy budget.")
SavedTo = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Also write the JSON to a file in DIR.")]


@app.command()
def plan(
    scenario: Scenario,
    epsilon: Annotated[float | None, typer.Option(help="Default: privacy.epsilon.")] = None,
    delta: Annotated[float | None, typer.Option(help="Default: privacy.delta.")] = None,
    noise: Annotated[float | None, typer.Option(help="Noise over clip norm. It gives ε or, with --epsilon, δ.")] = None,
    episodes: Annotated[int, typer.Option(metavar="K", help="Give ε for someone present in K episodes.")] = 10,
    overrides: Overrides = None,
    seed: Seed = None,
    out: SavedTo = None,
    as_json: Json = False,
) -> None:
    """Say what a budget protects and whether it can learn, without training."""
    with output.plain_errors():
        from hfmarl.studies.plan import describe, plan_privacy

        result = plan_privacy(scenario, overrides or (), epsilon=epsilon, delta=delta, noise=noise, episodes=episodes)
        output.show(result, describe(result), as_json=as_json, path=out and out / "plan.json")


@app.command()
def sweep(
    scenario: Scenario,
    epsilons: Annotated[
        list[str] | None, typer.Option("--epsilons", "--epsilon", metavar="LIST", help="Default: 1,2,4,8.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Seeds for each ε. Default: 3.")] = None,
    episodes: Annotated[
        int | None, typer.Option(help="Episodes per site, discovery included. Default: those of the settings.")
    ] = None,
    min_reward: Annotated[
        float | None, typer.Option(help="Find the smallest ε that earns this, and write its settings.")
    ] = None,
    overrides: Overrides = None,
    seed: Seed = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Measure reward against ε on the simulator, with each ε tuned."""
    with output.plain_errors():
        from hfmarl.runs.settings_file import load_settings

        listed, settings = _numbers(epsilons or []), load_settings(scenario, overrides or (), seed)
        from hfmarl.studies import sweep as study
        from hfmarl.studies.trials import new_folder

        folder = out or new_folder(settings, "sweep")
    with output.plain_errors(resumable=folder), output.progress_bar() as progress:
        result = study.sweep_privacy(
            scenario,
            overrides or (),
            epsilons=listed if epsilons else study.EPSILONS,
            seeds=study.SEEDS if seeds is None else seeds,
            episodes=episodes,
            min_reward=min_reward,
            seed=seed,
            out=folder,
            progress=progress,
        )
    print_sweep(result, as_json=as_json)


def _numbers(lists: list[str]) -> list[float]:
    """A run without privacy is part of every sweep."""
    words = ",".join(lists).replace(",", " ").split()
    try:
        return [float(word) for word in words if word.lower() != "off"]
    except ValueError:
        raise UserError(f"--epsilons takes numbers with commas between, such as 0.5,1,2, not {lists!r:.80}.") from None


def print_sweep(result: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        output.print_json(result)
        return
    table = Table(f"ε for one {result['unit']}", "Reward", "95% interval", "Batch", "Rounds", "Step", "Clip")
    for point in result["points"]:
        table.add_row(
            in_full(point["epsilon"]) if point["epsilon"] else "off",
            "diverged" if point["reward"] is None else f"{point['reward']:.4f}",
            "" if point["low"] is None else f"{point['low']:.4f} to {point['high']:.4f}",
            *(f"{point[name]:g}" for name in ("batch", "rounds", "actor_step", "clip")),
        )
    heading = f"At the target site, with {result['episodes_per_site']:,} episodes per site and seeds {result['seeds']}:"
    output.console().print(heading, table, sep="\n")
    folder = Path(result["folder"])
    facts = {"Baselines": ", ".join(f"{name} {reward:.4f}" for name, reward in result["baselines"].items()) + "."}
    if chosen := result["chosen"]:
        facts["Smallest ε"] = (
            f"{in_full(chosen['epsilon'])} for one {result['unit']}. The fresh seeds {chosen['seeds']} each earned "
            f"{min(chosen['rewards']):.4f} or more, against a target of {result['min_reward']:g}."
        )
        facts["Run it"] = f"hfmarl simulate {shlex.quote(str(folder / 'settings.toml'))}"
    output.print_facts({**facts, "Plot": str(folder / "sweep.svg")})


@app.command()
def audit(
    scenario: Scenario,
    trials: Annotated[int | None, typer.Option(help="For each side of the coin and each engine.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Stop after about this long, with fewer trials.")] = None,
    engine: Annotated[list[str] | None, typer.Option(help="batched or opacus. Default: both.")] = None,
    overrides: Overrides = None,
    seed: Seed = None,
    out: SavedTo = None,
    as_json: Json = False,
) -> None:
    """Attack the real follower code for a lower bound on ε. Exit status 1 if it passes the stated ε."""
    with output.plain_errors():
        from hfmarl.studies.audit import ENGINES, SECONDS, TRIALS, audit_privacy, describe

        with output.progress_bar() as progress:
            result = audit_privacy(
                scenario,
                overrides or (),
                seed=seed,
                trials=TRIALS if trials is None else trials,
                seconds=SECONDS if seconds is None else seconds,
                engines=engine or ENGINES,
                progress=progress,
            )
        output.show(result, describe(result), as_json=as_json, path=out and out / "audit.json")
    if result["verdict"] == "failed":
        raise typer.Exit(1)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(help="A device's bundle, a deployment's folder, or a run.")],
    statement: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a privacy statement, as text, to this new file.")
    ] = None,
    site: Annotated[str | None, typer.Option(help="The site that the statement is for. Default: each.")] = None,
    as_json: Json = False,
) -> None:
    """Read the ledgers. Exit status 2 if one is missing or damaged."""
    with output.plain_errors():
        from hfmarl.studies import spending

        result = spending.privacy_status(folder)
        text = spending.statement(result, site)
        if statement and statement.exists():
            raise UserError(f"{statement} exists already. Choose another --statement.")
        if statement:
            with statement.open("x", encoding="utf-8") as file:
                file.write(text)
        if as_json:
            output.print_json(result)
        for name, found in () if as_json else result["sites"].items():
            privacy = found["privacy"]
            facts = {"Site": name, "Guarantee": privacy_sentence(privacy, deployed=not result["simulated"])}
            facts |= {"Schedule": "; ".join(rules) + "."} if (rules := rule_sentences(privacy, name)) else {}
            devices = {device: spending.device_sentence(row) for device, row in found["devices"].items()}
            output.print_facts({**facts, "Spent": spending.spent_sentence(found), **devices})
            typer.echo()
        for problem in (row["problem"] for found in result["sites"].values() for row in found["devices"].values()):
            if problem:
                raise UserError(problem)
