"""The methods that can be compared, and the search that each of them gets at the target."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from hfmarl.errors import UserError, suggest

WINDOW = 30
"""The target episodes that count."""
CHASE = 20 * WINDOW
"""The episodes of the longer run from scratch, which tries to catch up with GSAC."""

GSAC, NO_ACR, MTL, FT, LFS, ORACLE, TABULAR = "gsac", "gsac-no-acr", "mtl", "ft", "lfs", "oracle", "tabular"
LEARNERS = (GSAC, NO_ACR, MTL, FT, LFS, ORACLE)
CLASSICAL, RANDOM = "classical", "random"

Choice = dict[str, Any]
BATCHES, CHASE_BATCHES = (1, 3, 10), (2, 8, 30)
STEP_SHARES = (1.0, 0.2, 0.04, 0.008)
"""Of the step sizes with which training starts."""
ESTIMATING = (("policy", True), ("exploring", True), ("exploring", False), ("random", False))
"""How to act while estimating, and whether to go on with that after the first batch."""

TRAINING_CHOICES: list[Choice] = [{"step": step} for step in (1.0, 0.4, 0.15)]
# Each of these two ends with the choice to leave the policy as it is, which costs no exploration.
ESTIMATING_CHOICES: list[Choice] = [
    *({"batch": batch, "opening": opening, "again": again} for batch, (opening, again) in product(BATCHES, ESTIMATING)),
    {},
]
LEARNING_CHOICES: list[Choice] = [
    *({"batch": batch, "step": step} for batch, step in product(BATCHES, STEP_SHARES)),
    {},
]
TRYING_CHOICES: list[Choice] = [{"batch": batch, "trying": True} for batch in (1, 2, 3)]
CHASE_CHOICES: list[Choice] = [
    {"batch": batch, "step": step} for batch, step in product(CHASE_BATCHES, STEP_SHARES[:3])
]


def method_names(asked: Sequence[str], controllers: Sequence[str]) -> list[str]:
    """Each entry may list several, with commas between. With none, all methods but the tabular reference."""
    words = ",".join(asked).replace(",", " ").lower().replace("gsac_no_acr", NO_ACR).split()
    known = [*LEARNERS, TABULAR, CLASSICAL, *controllers]
    if asked and not words:
        raise UserError(f"--methods names no method. Choose from: {', '.join(known)}.")
    for word in words:
        if word not in known:
            raise UserError(f"This scenario has no method {word!r:.80}. {suggest(word, known)}")
    expanded = (controllers if word == CLASSICAL else [word] for word in words or (*LEARNERS, CLASSICAL))
    return list(dict.fromkeys(name for names in expanded for name in names))
