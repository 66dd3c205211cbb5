"""A user's log: one row for each agent and step, read into validated columns."""

import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hfmarl.causal.logged.causes import Indices as Indices
from hfmarl.errors import UserError, suggest
from hfmarl.runs.tables import Table, identifier, listing, natural_order, on_lines, open_table, tidy

IDS = ("site", "episode", "agent")
REQUIRED = ("site", "episode", "step", "agent", "action", "reward")
MAX_VARIABLES = 64
MAX_CELLS = 100_000_000
MAX_LABELS = 64
MAX_WORDS = 10_000
NO_VALUE = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null"})
# Beside other words, these are labels.
NO_NUMBER = NO_VALUE | {"-", "none"}
TRUTHS = {"false": "0", "true": "1"}
# Words in more of a column's cells than this are labels beside numbered ones, such as idle, 1, 2. Fewer are slips.
LABEL_SHARE = 0.05
SPARSE_SHARE = 0.05


@dataclass(frozen=True)
class Column:
    values: NDArray[np.float64]
    """[row] numbers, or indices into `labels`. NaN where the cell is empty."""
    labels: tuple[str, ...] = ()
    """Empty for a column of numbers."""


@dataclass(frozen=True)
class Log:
    """Rows in order of site, episode, step and agent. A row holds a state, the action taken in it and its reward."""

    path: Path
    sites: tuple[str, ...]
    agents: tuple[str, ...]
    site: Indices
    """[row] index into `sites`."""
    episode: Indices
    """[row] counts from 0 through all sites."""
    step: Indices
    agent: Indices
    """[row] index into `agents`."""
    line: Indices
    """[row] the row's line in the file."""
    states: dict[str, Column]
    action: Column
    reward: Column
    following: Indices
    """[row] the same agent's row exactly one step later in the same episode, or -1."""
    notes: tuple[str, ...]
    """What was left out, for the user."""


def read_log(path: str | Path, *, ignore: Sequence[str] = (), any_stride: bool = False) -> Log:
    """Read a CSV log of one or more sites. Every column but the required and the ignored ones is a state variable.

    With `any_stride`, steps may all count up by another number than 1, as a clock's do.
    """
    table = open_table(
        Path(path), REQUIRED, f"A log needs a header with {', '.join(REQUIRED)} and the state variables."
    )
    variables = _variables(table, ignore)
    names = [*REQUIRED, *variables]
    cells = {name: _Cells(table, name) for name in names}
    lines, count = [], 0
    for chunk in table.chunks(IDS):
        rows = _data_rows(table, chunk)
        if (count := count + len(rows)) * len(names) > MAX_CELLS:
            raise UserError(
                f"{path} has over {MAX_CELLS // len(names):,} rows, the limit for {len(names)} columns. "
                "Keep some of its episodes."
            )
        lines.append(rows.index.to_numpy(np.int64))
        for name, column in cells.items():
            column.add(rows[table.columns.index(name)])
    if not count:
        raise UserError(f"{path} has a header and no rows.")
    line = np.concatenate(lines)
    (sites, site), (episodes, episode), (agents, agent) = (cells.pop(name).ids(line) for name in IDS)
    step = cells.pop("step").steps(line)
    order = np.lexsort((agent, step, episode, site))
    columns, notes = {}, []
    for name in list(cells):
        found = cells.pop(name).column(line)
        columns[name] = Column(found.values[order], found.labels)
    site, episode, step, agent, line = (values[order] for values in (site, episode, step, agent, line))

    repeats = np.flatnonzero((np.diff(np.stack([site, episode, step, agent])) == 0).all(0))
    if len(repeats):
        row = repeats[0]
        pairs = listing((f"{line[at]} and {line[at + 1]}" for at in repeats), len(repeats))
        raise UserError(
            f"{path} has duplicate steps, on lines {pairs}. The first is site {sites[site[row]]}, episode "
            f"{episodes[episode[row]]}, step {step[row]}, agent {agents[agent[row]]}. "
            "Keep one row for each, or give separate runs separate episode ids."
        )
    episode = np.unique(site * len(episodes) + episode, return_inverse=True)[1]
    following, before_gap, stride = _following(episode, step, agent, any_stride=any_stride)
    if stride > 1:
        verdict = "That was taken as one step." if any_stride else "Count them 0, 1, 2 and so on."
        notes.append(f"Steps count up by {stride:,}. {verdict}")
    if len(before_gap):
        notes.append(f"An agent's next step is missing after {on_lines(line[before_gap])}. Gaps are not bridged.")
    for name, read in columns.items():
        # An episode's last row may hold its final state alone.
        empty = np.isnan(read.values) & ((following >= 0) | (name in variables))
        if empty.any():
            mend = _or_ignore(name) if empty.mean() > SPARSE_SHARE else ""
            advice = f" Fill them in{mend}." if mend else ""
            notes.append(f"{name} has no value on {on_lines(line[empty])}. Such rows count as gaps.{advice}")
    for name, labels in {"site": sites, **{name: read.labels for name, read in columns.items()}}.items():
        if alike := _look_alikes(labels):
            notes.append(f"{name} has values that look alike, and they count as different: {listing(alike)}.")
    if table.columns[0] == "":
        notes.append("The first column has no name, and was left out.")
    action, reward = columns.pop("action"), columns.pop("reward")
    return Log(
        table.path, sites, agents, site, episode, step, agent, line, columns, action, reward, following, (*notes,)
    )


def _variables(table: Table, ignore: Sequence[str]) -> list[str]:
    variables = [name for name in table.columns if name and name not in REQUIRED]
    ignored = {name.lower() for name in ignore}
    for name in ignored - {*map(str.lower, variables)}:
        raise UserError(f"{table.path} has no state variable {name!r} to ignore. {suggest(name, variables)}")
    variables = [name for name in variables if name.lower() not in ignored]
    if not variables:
        raise UserError(f"{table.path} has no state variable. Add a column for each, beside {', '.join(REQUIRED)}.")
    if len(variables) > MAX_VARIABLES:
        raise UserError(
            f"{table.path} has {len(variables):,} state variables, and the limit is {MAX_VARIABLES}. "
            "Remove some, or pass --ignore COLUMN."
        )
    if clashes := [name for name in variables if name.startswith("neighbour.")]:
        raise UserError(f"{table.path}: masks keep the prefix neighbour. for themselves. Rename {listing(clashes)}.")
    return variables


def _data_rows(table: Table, chunk: pd.DataFrame) -> pd.DataFrame:
    """Without blank rows, comments, and the repeated header of logs that were joined."""
    step = chunk[table.columns.index("step")]
    if not pd.api.types.is_integer_dtype(step):
        odd = chunk[pd.to_numeric(step, errors="coerce").isna()].astype("string").fillna("").map(tidy)
        if len(odd):
            header = odd[table.columns.index("step")].str.lower() == "step"
            chunk = chunk.drop(odd.index[header | odd[0].str.startswith("#") | (odd == "").all(axis=1)])
    unnamed = [place for place, name in enumerate((*table.columns, "")) if place and not name]
    if (beyond := chunk[unnamed].notna().any(axis=1)).any():
        raise table.ragged(chunk.index[beyond].to_numpy())
    return chunk


def _look_alikes(labels: Sequence[str]) -> list[str]:
    """They are not merged, for case can carry meaning, as in a traffic light's G and g."""
    plain = [unicodedata.normalize("NFKC", label).casefold().rstrip(".") for label in labels]
    counts = Counter(plain)
    return [repr(label) for label, key in zip(labels, plain, strict=True) if counts[key] > 1]


def _or_ignore(name: str) -> str:
    return "" if name in REQUIRED else f", or leave the column out with --ignore {shlex.quote(name)}"


def _following(episode: Indices, step: Indices, agent: Indices, *, any_stride: bool) -> tuple[Indices, Indices, int]:
    """Each row's next row, the rows after which steps are missing, and what all steps count up by."""
    order = np.lexsort((step, agent, episode))
    earlier, later = order[:-1], order[1:]
    same = (episode[earlier] == episode[later]) & (agent[earlier] == agent[later])
    apart = step[later] - step[earlier]
    stride = int(np.gcd.reduce(apart[same]))
    adjacent = same & (apart == (stride if any_stride else 1))
    following = np.full(len(step), -1)
    following[earlier[adjacent]] = later[adjacent]
    return following, earlier[same & ~adjacent], stride


class _Cells:
    """One column, gathered chunk by chunk. Whether it holds numbers or labels is known only at its end."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name, self._mend, self._rows = table, name, _or_ignore(name), 0
        self._numbers: list[NDArray[np.float64]] = []
        self._word_rows: list[Indices] = [np.empty(0, np.int64)]
        self._word_codes: list[Indices] = [np.empty(0, np.int64)]
        self._words: dict[str, int] = {}

    def add(self, cells: pd.Series) -> None:
        is_id = self._name in IDS
        values = np.full(len(cells), np.nan) if is_id else self._table.plain_numbers(cells)
        if len(rows := np.flatnonzero(np.isnan(values) & cells.notna())):
            codes, distinct = pd.factorize(cells.iloc[rows])
            texts = [(identifier if is_id else tidy)(str(cell)) for cell in distinct]
            if not is_id:
                values[rows] = self._table.numbers(TRUTHS.get(text.lower(), text) for text in texts)[codes]
            worded = np.isnan(values[rows]) & np.array([bool(text) for text in texts])[codes]
            used, codes = np.unique(codes[worded], return_inverse=True)
            words = np.array([self._words.setdefault(texts[code], len(self._words)) for code in used], np.int64)
            self._word_rows.append(rows[worded] + self._rows)
            self._word_codes.append(words[codes])
            if not is_id and len(self._words) > MAX_WORDS:
                raise self._too_many_labels(cells.index[rows[worded]].to_numpy())
        self._numbers.append(values)
        self._rows += len(cells)

    def ids(self, line: Indices) -> tuple[tuple[str, ...], Indices]:
        rows = np.concatenate(self._word_rows)
        if len(rows) < len(line):
            raise self._error(np.delete(line, rows), "is empty. Fill it in on every row, or remove these rows.")
        return _sorted_labels(list(self._words), np.concatenate(self._word_codes))

    def steps(self, line: Indices) -> Indices:
        values = np.concatenate(self._numbers)
        if (wrong := ~(np.abs(values) < 2**53) | (values != np.round(values))).any():
            raise self._error(line[wrong], "is not a whole number. Count the steps of an episode 0, 1, 2 and so on.")
        return values.astype(np.int64)

    def column(self, line: Indices) -> Column:
        values, words = np.concatenate(self._numbers), list(self._words)
        rows, codes = np.concatenate(self._word_rows), np.concatenate(self._word_codes)
        if (huge := np.abs(values) > 1e100).any():
            raise self._error(line[huge], "is infinite, or beyond 1e100. Correct or empty these cells.")
        # "none" beside numbered actions is an action.
        no_value = NO_NUMBER - {"none"} if self._name == "action" else NO_NUMBER
        worded = np.array([word.lower() not in no_value for word in words], bool)[codes]
        numbered = ~np.isnan(values)
        if not worded.any():
            if not numbered.any():
                raise UserError(f"{self._table.path}: {self._name} has no value on any row. Fill it in{self._mend}.")
            return Column(values)
        numbers = np.unique(values[numbered])
        few = len(numbers) + len(words) <= MAX_LABELS
        mixed_labels = few and worded.mean() * len(rows) > LABEL_SHARE * len(line) and not (numbers % 1).any()
        if self._name == "reward" or (numbered.sum() > worded.sum() and not mixed_labels):
            examples = listing(repr(words[code][:30]) for code in pd.unique(codes[worded]))
            raise self._error(
                line[rows[worded]], f"is not a number: {examples}. Correct or empty these cells{self._mend}."
            )
        if not few:
            raise self._too_many_labels(line[rows])
        values[numbered] = len(words) + np.searchsorted(numbers, values[numbered])
        values[rows] = np.where(np.array([word.lower() in NO_VALUE for word in words])[codes], np.nan, codes)
        filled = ~np.isnan(values)
        names = [*words, *(f"{number:.15g}" for number in numbers)]
        used, codes = np.unique(values[filled].astype(np.int64), return_inverse=True)
        labels, values[filled] = _sorted_labels([names[code] for code in used], codes)
        return Column(values, labels)

    def _too_many_labels(self, lines: Indices) -> UserError:
        return self._error(
            lines,
            f"is not a number: it holds over {MAX_LABELS} different texts, such as {next(iter(self._words))[:30]!r}. "
            f"Write plain numbers or fewer labels{self._mend}.",
        )

    def _error(self, lines: Indices, complaint: str) -> UserError:
        return UserError(f"{self._table.path}, {on_lines(lines)}: {self._name} {complaint}")


def _sorted_labels(names: list[str], codes: Indices) -> tuple[tuple[str, ...], Indices]:
    """Numbered by name, so that the order of the rows changes nothing."""
    order = sorted(range(len(names)), key=lambda code: natural_order(names[code]))
    return tuple(names[code] for code in order), np.argsort(order)[codes]
