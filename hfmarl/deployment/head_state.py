"""What a deployed head knows, how it makes that durable and public, and how it waits."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from hfmarl.causal.factors import Estimate
from hfmarl.deployment.bundle import HeadBundle
from hfmarl.deployment.cluster import Cluster, Notice
from hfmarl.deployment.head_store import HeadStore, new_head
from hfmarl.deployment.head_watch import Watch
from hfmarl.deployment.peers import Peers
from hfmarl.deployment.protocol import Order, Task
from hfmarl.federation.head import Head
from hfmarl.federation.schema import Schema
from hfmarl.learning.optimiser import ENTROPY_ENDS_AT

log = logging.getLogger("hfmarl")
LOOK_SECONDS = 0.5


class StoppedError(Exception):
    pass


class HeadState:
    """`changed` guards all of it. The head's main thread holds that lock except while it waits."""

    def __init__(self, bundle: HeadBundle, stop: threading.Event) -> None:
        self.bundle, self.settings, self._stop = bundle, bundle.settings, stop
        self.changed, self._store = threading.Condition(), HeadStore(bundle)
        self.record, head, evidence = self._store.load()
        self.watch = Watch(bundle)
        self.cluster, self.peers = Cluster(bundle, self.changed), Peers(bundle, self.changed, evidence)
        self.cluster.head, self.peers.schema = head, head.schema if head else None
        self.cluster.counts |= {name: self.record.counts.get(name, 0) for name in self.cluster.counts}
        self.peers.bytes_sent = self.record.counts.get("peer", 0)
        for name, member in self.cluster.members.items():
            member.received_to = member.confirmed_to = self.record.confirmed.get(name, 0)
            member.last_upload_version = int(head.version) if head else 0
        self._waiting_for: Callable[[], str] = str
        self._progress_at, self._allowance = time.monotonic(), math.inf
        training = bundle.trains and self.record.round < self.settings.train.rounds
        with self.changed:
            self.announce("wait" if head is None or bundle.site not in head.factors else "train" if training else "act")

    @property
    def head(self) -> Head:
        assert self.cluster.head is not None
        return self.cluster.head

    @property
    def given_factors(self) -> Estimate | None:
        """What this site's devices act on."""
        if self.record.given_factors:
            return Estimate.from_lists(self.record.given_factors)
        return self.cluster.head.factors.get(self.bundle.site) if self.cluster.head else None

    def adopt_schema(self, schema: Schema) -> None:
        self.cluster.head, self.peers.schema = new_head(self.bundle, schema), schema

    def checkpoint(self) -> None:
        self.record.counts = self._counts()
        self._store.save(self.record, self.cluster.head, self.peers.evidence)

    def announce(self, task: Task, first_slot: int = 0) -> None:
        """Write a checkpoint, and only then tell the devices."""
        record, head, cluster = self.record, self.cluster.head, self.cluster
        record.serial += 1
        self.checkpoint()
        cluster.confirm(record.confirmed, everything=task != "train")
        progress = min(record.round / self.settings.train.rounds, 1.0)
        if record.pretrained:
            # A policy that is already good needs neither large steps nor an entropy bonus.
            progress = ENTROPY_ENDS_AT + (1 - ENTROPY_ENDS_AT) * progress
        digest = head.schema.digest if head else None
        order = Order(serial=record.serial, task=task, first_slot=first_slot, progress=progress, digest=digest)
        cluster.notice = Notice(order)
        if head and (factors := self.given_factors):
            weights = head.download(torch.arange(len(head.schema.roles)), newcomers=True)
            cluster.notice = Notice(order, weights, factors.by_agent(len(head.schema.roles)))
        self.changed.notify_all()

    def progressed(self) -> None:
        self._progress_at = time.monotonic()

    def wait(self, ready: Callable[[], bool], what: Callable[[], str], *, episodes: int = 0) -> None:
        """Wait without limit. If it takes too long for `episodes` to explain, the status says `what` for."""
        playing = 0 if self.settings.deploy.plant == "trial" else episodes * self.settings.slot_seconds
        self._waiting_for, self._allowance = what, playing + self.settings.deploy.stall_seconds
        self.wait_until(math.inf, ready)

    def wait_until(self, deadline: float, ready: Callable[[], bool]) -> None:
        while not self._stop.is_set():
            if ready() or (left := deadline - time.monotonic()) <= 0:
                return
            self.changed.wait(min(LOOK_SECONDS, left))
        raise StoppedError

    def status(self, *, finished: bool) -> dict[str, Any]:
        with self.changed:
            head, rounds = self.cluster.head, self.settings.train.rounds
            stalled = not finished and time.monotonic() - self._progress_at > self._allowance
            neighbours = self.peers.neighbours.items()
            problems = [f"{name}: {peer.problem}" for name, peer in neighbours if peer.problem]
            problems += [f"{name}: {member.problem}" for name, member in self.cluster.members.items() if member.problem]
            problems += filter(None, [self.watch.problem])
            silent = [name for name, member in self.cluster.members.items() if finished and member.is_silent()]
            return {
                "task": self.cluster.notice.order.task,
                "finished": finished,
                "round": min(self.record.round, rounds),
                "rounds": rounds,
                "version": int(head.version) if head else None,
                "neighbours": {name: min(peer.latest, rounds) for name, peer in neighbours},
                "counts": self._counts(),
                "stalled": stalled,
                "problems": [f"No progress: waiting for {self._waiting_for()}."] * stalled + problems,
                **self.cluster.status(),
                **self.watch.status(head, self.given_factors, silent),
            }

    def _counts(self) -> dict[str, int]:
        return {**self.cluster.counts, "peer": self.peers.bytes_sent}
