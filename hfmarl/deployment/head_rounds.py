"""A deployed head's rounds on the wall clock. It only moves messages and time; `Head` does the math."""

import logging
import time

from hfmarl.deployment.head_state import HeadState

log = logging.getLogger("hfmarl")
# A device is waited for until it has missed this many versions, and a neighbour's message is used up to this late.
GRACE = 3
MAX_LAG = 10
BATCHES_REMEMBERED = 32


def train(state: HeadState) -> None:
    settings, record, cluster, peers = state.settings, state.record, state.cluster, state.peers

    def behind() -> bool:
        return peers.furthest() > record.round + 1

    def everyone_is_in() -> bool:
        recent = int(state.head.version) - GRACE
        return all(name in cluster.inbox or m.last_upload_version < recent for name, m in cluster.members.items())

    def silent_batch_end() -> int | None:
        """Devices with no budget left upload nothing, and their batches must still make the rounds pass."""
        end = cluster.slot_passed_in_silence() // settings.train.episodes * settings.train.episodes
        return end if end > max(record.batch_ends, default=0) else None

    if record.round < settings.train.rounds:
        peers.post(record.round, state.head.peer_message())
        state.announce("train")
    while record.round < settings.train.rounds:
        # With no uploads of its own, a head still keeps up with its neighbours, and relays between them.
        state.wait(
            lambda: bool(cluster.inbox or silent_batch_end()) or behind(),
            cluster.explain_silence,
            episodes=2 * settings.train.episodes,
        )
        if cluster.inbox and not behind() and _batch_ends(state) <= set(record.batch_ends):
            # Stragglers from a batch that is counted already must not use up another round.
            _apply_uploads(state)
        else:
            if cluster.inbox:
                state.wait_until(cluster.first_upload_at + settings.federation.deadline, everyone_is_in)
                state.progressed()
            record.batches += 1
            ends = [silent] if (silent := silent_batch_end()) else sorted(_batch_ends(state))
            record.batch_ends = [*record.batch_ends, *ends][-BATCHES_REMEMBERED:]
            _catch_up(state)
            _apply_uploads(state)
            if record.batches % settings.federation.interval == 0 or behind():
                _exchange(state)
        state.announce("train" if record.round < settings.train.rounds else "act")
    # One past the last round marks the final model, for sites that join and heads that fell behind.
    peers.post(settings.train.rounds + 1, state.head.peer_message())


def _batch_ends(state: HeadState) -> set[int]:
    return {upload.end_slot for upload, _ in state.cluster.inbox.values()}


def _catch_up(state: HeadState) -> None:
    """Take the neighbours' model after a long outage: mixing with the old one would undo part of their training.

    What this head learnt alone is in no other model, so it gives that up only if it has missed more.
    """
    lag = state.peers.furthest() - state.record.round
    if lag > MAX_LAG + state.record.rounds_alone and (newest := state.peers.newest()):
        state.head.adopt(newest.segments)
        log.info("caught up", extra={"fields": {"rounds_missed": lag}})


def _apply_uploads(state: HeadState) -> None:
    head, cluster, applied = state.head, state.cluster, []
    for name in sorted(cluster.inbox):
        (upload, parcel), member = cluster.inbox.pop(name), cluster.members[name]
        member.staleness, member.last_upload_version = int(head.version) - upload.version, int(head.version)
        head.receive(parcel)
        cluster.counts["follower_updates"] += len(member.agents)
        state.record.confirmed[name] = upload.end_slot
        applied.append({"device": name, **upload.model_dump(exclude={"kind"})})
    head.apply()
    # Before neighbours hear of them: after a crash the devices would send them again, and they would count twice.
    state.checkpoint()
    for fields in applied:
        log.info("applied", extra={"fields": fields})


def _exchange(state: HeadState) -> None:
    head, peers, rounds = state.head, state.peers, state.settings.train.rounds
    number = state.record.round + 1
    if peers.furthest() > number + 1:
        # After an outage this head skips to the others' round.
        number = min(peers.furthest(), rounds)
    peers.post(number, head.peer_message())
    punctual = [peer for peer in peers.neighbours.values() if peer.latest >= number - 1]
    deadline = time.monotonic() + state.settings.federation.deadline
    state.wait_until(deadline, lambda: all(peer.latest >= number for peer in punctual))
    heard = []
    for peer in peers.neighbours.values():
        nearest = number if number in peer.messages else peer.latest
        if nearest > max(peer.used, number - GRACE):
            heard.append(peer.messages[nearest])
            peer.used = nearest
    head.mix(heard)
    state.record.round, state.record.rounds_alone = number, 0 if heard else state.record.rounds_alone + 1
    log.info("round", extra={"fields": {"round": number, "neighbours_heard": len(heard)}})


def follow(state: HeadState) -> None:
    """A site that takes no part in training acts on its neighbour's latest model."""
    head, record, peers, settings = state.head, state.record, state.peers, state.settings
    state.announce("act")
    while record.round <= settings.train.rounds:
        state.wait(
            lambda: peers.furthest() > record.round,
            lambda: "a newer policy from the neighbouring head",
            episodes=2 * settings.train.episodes * settings.federation.interval,
        )
        newest = peers.newest()
        assert newest is not None
        head.adopt(newest.segments)
        head.factors, record.round = {**newest.factors, **head.factors}, peers.furthest()
        state.progressed()
        state.announce("act")
