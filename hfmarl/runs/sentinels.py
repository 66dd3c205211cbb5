"""Numbers that loggers write in place of a missing reading, such as -9999."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hfmarl.runs.logs import Column, Log
from hfmarl.runs.tables import on_lines

NINES = [float("9" * digits + tail) for digits in range(2, 10) for tail in ("", ".9", ".99")]
# 99 and 999 are left out, for they number real faults as often.
CODES = [*(-nines for nines in NINES), *(nines for nines in NINES if nines > 1000)]
CODES += [limit for bits in (15, 31) for limit in (-(2**bits), 1 - 2**bits, 2**bits - 1, 2 ** (bits + 1) - 1)]
REPEATS = 3
# Times the width of the other values.
FAR = 3


def without_sentinels(log: Log) -> Log:
    """A customary code becomes a gap. Any other repeated far-out value may be a real spike, and only gets a note."""
    notes = list(log.notes)

    def checked(name: str, column: Column) -> Column:
        for value in () if column.labels else _far_out(column.values):
            rows = column.values == value
            # A reward of -999 is a customary penalty too.
            if value in CODES and name != "reward":
                column = Column(np.where(rows, np.nan, column.values))
                verdict = "Such rows count as gaps. If it is a real value, write another number for it."
            else:
                verdict = "It counts as a real value. If it marks a missing reading, empty these cells."
            notes.append(f"{name} is {value:.15g} on {on_lines(log.line[rows])}, far from its other values. {verdict}")
        return column

    states = {name: checked(name, column) for name, column in log.states.items()}
    action, reward = checked("action", log.action), checked("reward", log.reward)
    return replace(log, states=states, action=action, reward=reward, notes=tuple(notes))


def _far_out(values: NDArray[np.float64]) -> list[float]:
    """Of the codes and the repeated extremes, those that lie far from all other values. A flag's two levels do not."""
    known = values[~np.isnan(values)]
    coded = np.isin(known, CODES)
    plain, found = known[~coded], []
    extremes = {end for end in (known.min(), known.max()) if (known == end).sum() >= REPEATS}
    for value in sorted({*np.unique(known[coded]), *extremes}):
        if len(others := plain[plain != value]):
            width = np.ptp(np.quantile(others, [0.01, 0.99])) or np.ptp(others)
            if 0 < FAR * width < np.abs(others - value).min():
                found.append(float(value))
    return found
