"""The tables and plots that studies leave in their folders."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hfmarl.runs import storage


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    table = io.StringIO()
    writer = csv.DictWriter(table, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    storage.write_atomically(path, table.getvalue())


def write_figure(folder: Path, name: str, figure: Figure) -> None:
    """As SVG and as PNG."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    for kind in ("svg", "png"):
        picture = io.BytesIO()
        figure.savefig(picture, format=kind, dpi=150)
        storage.write_atomically(folder / f"{name}.{kind}", picture.getvalue())
