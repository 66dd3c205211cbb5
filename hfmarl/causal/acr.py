"""Approximately compact representations: the inputs that have a path to reward."""

from collections.abc import Sequence

from hfmarl.causal.masks import ACTION, NEIGHBOUR, REWARD, SITE, Masks


def _parents(masks: Masks, effect: str) -> list[tuple[str, int]]:
    """Each parent of an effect, with the hops between them."""
    return [(name.removeprefix(NEIGHBOUR), int(name.startswith(NEIGHBOUR))) for name in masks[effect] if name != SITE]


def policy_acr(masks: Masks, kappa: int | None = None) -> tuple[str, ...]:
    """The variables with a path to any agent's reward: of any length (GSAC's Algorithm 2), or within κ steps."""
    reached, frontier = {REWARD}, {REWARD}
    for _ in range(len(masks) if kappa is None else kappa + 1):
        frontier = {name for effect in frontier for name, _ in _parents(masks, effect)} - reached - {ACTION}
        reached |= frontier
    return tuple(name for name in masks if name in reached and name != REWARD)


def value_acr(masks: Masks, kappa: int) -> tuple[tuple[str, ...], ...]:
    """For 0 to κ hops, the variables that reach the agent's own reward within κ steps (Definition 1).

    The critic values states, not actions, so an action on the path leads on to what its actor reads.
    """
    read_by_actors = policy_acr(masks)
    reached: set[tuple[str, int]] = set()
    frontier = {(REWARD, 0)}
    for _ in range(kappa + 1):
        causes = {(name, hops + step) for effect, hops in frontier for name, step in _parents(masks, effect)}
        acting = {hops for name, hops in causes if name == ACTION}
        causes |= {(name, hops + step) for hops in acting for name in read_by_actors for step in (0, 1)}
        frontier = {(name, hops) for name, hops in causes if name != ACTION and hops <= kappa} - reached
        reached |= frontier
    # A walk of several hops can end nearer than it is long.
    return tuple(
        tuple(name for name in read_by_actors if any((name, far) in reached for far in range(hops, kappa + 1)))
        for hops in range(kappa + 1)
    )


def factor_acr(masks: Masks, kept: Sequence[str]) -> tuple[str, ...]:
    """The kept variables, and the reward, whose mechanism shifts between sites (Definition 7)."""
    return tuple(effect for effect in (*kept, REWARD) if SITE in masks[effect])
