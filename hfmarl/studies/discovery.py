"""`hfmarl discover`: masks, ACRs and shifting mechanisms from a user's own log and graph."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hfmarl.errors import UserError
from hfmarl.runs.graphs import read_graph
from hfmarl.runs.logs import read_log
from hfmarl.runs.sentinels import without_sentinels
from hfmarl.runs.transitions import find_transitions

MIN_TRANSITIONS = 500
MAX_KAPPA = 100
PRIVACY = "None. discover reads the raw log on this machine and adds no noise, so no ε covers this result."


def discover(
    log: str | Path,
    graph: str | Path,
    *,
    kappa: int = 1,
    ignore: Sequence[str] = (),
    seed: int = 0,
    out: str | Path | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> dict[str, Any]:
    """What `hfmarl discover --json` prints. `out` is a folder for the result and its drawing."""
    if not 0 <= kappa <= MAX_KAPPA:
        raise UserError(f"kappa must be from 0 to {MAX_KAPPA}, not {kappa}.")
    if seed < 0:
        raise UserError(f"seed must be 0 or more, not {seed}.")
    if out is not None and Path(out).exists() and not Path(out).is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    network = read_graph(graph)
    ignored = [ignore] if isinstance(ignore, str) else ignore
    rows = without_sentinels(read_log(log, ignore=ignored, any_stride=True))
    transitions = find_transitions(rows, network, at_least=MIN_TRANSITIONS)

    # Imported only now, so that a mistake in the files is answered before torch and scikit-learn load.
    from hfmarl.causal.acr import factor_acr, policy_acr, value_acr
    from hfmarl.causal.masks import NEIGHBOUR, REWARD
    from hfmarl.studies.discovery_page import write_result
    from hfmarl.studies.log_masks import find_masks

    finding = find_masks(transitions, seed, progress)
    # Doubt leaves an input in: the ACRs count an untested variable as a cause of the reward.
    doubted = [prefix + name for name in finding.untested for prefix in ("", NEIGHBOUR)]
    masks = {**finding.masks, REWARD: (*finding.masks[REWARD], *doubted)}
    kept = policy_acr(masks)
    notes = [*transitions.notes, *finding.notes]
    if not policy_acr(finding.masks):
        notes.append("No state variable was found to affect the reward. Check the reward column, or log more steps.")
    result = {
        "parents": {effect: list(parents) for effect, parents in finding.masks.items()},
        "kept": list(kept),
        "kept_within_kappa": list(policy_acr(masks, kappa)),
        "untested": finding.untested,
        "dropped": [name for name in transitions.log.states if name not in kept],
        "factors": list(factor_acr(masks, kept)),
        "value_acr": [list(names) for names in value_acr(masks, kappa)],
        "data": {
            "sites": len(transitions.log.sites),
            "agents": len(transitions.log.agents),
            "rows": len(transitions.log.line),
            "transitions": len(transitions.rows),
            "sampled": finding.sampled,
        },
        "notes": notes,
        "privacy": PRIVACY,
    }
    if out is not None:
        write_result(result, Path(out))
    return result
