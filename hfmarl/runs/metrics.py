"""One row of figures for each round."""

import csv
import io
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Metrics:
    """A figure that was not measured in a round is NaN here, and an empty cell in the file."""

    def __init__(self, columns: Sequence[str] = (), table: Tensor | None = None) -> None:
        self.columns = list(columns)
        self.rows: list[list[float]] = [] if table is None else table.tolist()

    def add(self, figures: Mapping[str, float]) -> None:
        self.columns = self.columns or list(figures)
        self.rows.append([figures[name] for name in self.columns])

    def series(self, name: str) -> list[float]:
        index = self.columns.index(name)
        return [row[index] for row in self.rows]

    def table(self) -> Tensor:
        return torch.tensor(self.rows, dtype=torch.float64)

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(self.columns)
        writer.writerows([_cell(float(figure)) for figure in row] for row in self.rows)
        return text.getvalue()


def _cell(figure: float) -> str:
    if math.isnan(figure):
        return ""
    return str(int(figure)) if figure.is_integer() else f"{figure:.7g}"
