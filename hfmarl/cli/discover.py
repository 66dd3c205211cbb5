"""The discover command."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

import hfmarl
from hfmarl.cli import output
from hfmarl.cli.options import Json


def discover(
    log: Annotated[Path, typer.Argument(help="A CSV file: site, episode, step, agent, action, reward and states.")],
    graph: Annotated[Path, typer.Option(metavar="EDGES", help="A CSV edge list (source, target), or GraphML.")],
    kappa: Annotated[int, typer.Option(help="κ: the hops and steps that an ACR reaches back.")] = 1,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column that is no state variable. Repeatable.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Picks the sample of a long log.")] = 0,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the result and its drawing here.")] = None,
    as_json: Json = False,
) -> None:
    """Find masks, ACRs and shifting mechanisms in your own log. Local, and with no noise."""
    with output.plain_errors(), output.progress_bar() as progress:
        result = hfmarl.discover(log, graph, kappa=kappa, ignore=ignore or (), seed=seed, out=out, progress=progress)
    for note in result["notes"]:
        typer.echo(f"Note: {note}", err=True)
    if as_json:
        output.print_json(result)
        return
    from hfmarl.studies.discovery_page import facts

    table = Table()
    for heading in ("Effect", "Causes"):
        table.add_column(heading, overflow="fold")
    for effect, parents in result["parents"].items():
        table.add_row(effect, ", ".join(parents) or "none")
    output.console().print(table)
    output.print_facts(facts(result) | ({"Drawing": str(out / "discovery.html")} if out else {}))
