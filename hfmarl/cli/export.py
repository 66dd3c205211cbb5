"""The export command."""

from pathlib import Path
from typing import Annotated

import typer

from hfmarl.cli import output


def export(
    run: Annotated[Path, typer.Argument(help="A finished run directory.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: policy.onnx in the run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a run's policy as an ONNX file, which acts without torch."""
    with output.plain_errors():
        from hfmarl.runs.export import TOLERANCE, export_policy

        path = export_policy(run, out)
        size = path.stat().st_size
    if as_json:
        output.print_json({"file": str(path), "bytes": size})
        return
    output.print_facts(
        {
            "Policy": f"{path} ({size:,} bytes)",
            "Checked": f"In onnxruntime, every role's action probabilities are within {TOLERANCE:g} of torch's.",
        }
    )
