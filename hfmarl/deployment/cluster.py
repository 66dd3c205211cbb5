"""A head's side of the talk with its devices: it writes their orders, and checks and files their replies."""

import logging
import statistics
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hfmarl.causal.statistics import Columns
from hfmarl.deployment.bundle import HeadBundle
from hfmarl.deployment.codec import Arrays, checked, decode, encode
from hfmarl.deployment.protocol import Order, Reply, Upload, upload_shapes
from hfmarl.errors import RefusedMessageError
from hfmarl.federation.head import Head
from hfmarl.federation.messages import Parcel, require_schema

log = logging.getLogger("hfmarl")
HOLD_SECONDS = 8.0
LAST_CALL_SECONDS = 30.0
REFUSAL_PAUSE_SECONDS = 1.0


@dataclass
class Member:
    agents: Tensor
    received_to: int = 0
    """The end of the last upload taken, which makes any copy of it a duplicate."""
    confirmed_to: int = 0
    """The end of the last upload that the device may forget: it is in a checkpoint, or of no further use."""
    last_upload_version: int = 0
    reply: Reply | None = None
    heard_at: float | None = None
    staleness: int = 0
    problem: str | None = None
    survey: dict[str, Tensor] | None = None

    def is_silent(self) -> bool:
        return self.heard_at is None or time.monotonic() - self.heard_at > LAST_CALL_SECONDS


@dataclass(frozen=True)
class Notice:
    """What the head tells its devices. It changes only after a checkpoint, so a restart never takes it back."""

    order: Order
    weights: Parcel | None = None
    factors: Tensor = field(default_factory=lambda: torch.empty(0))
    posted_at: float = field(default_factory=time.monotonic)


class Cluster:
    """Everything here is guarded by `changed`, the head's own condition."""

    def __init__(self, bundle: HeadBundle, changed: threading.Condition) -> None:
        self._bundle, self._changed = bundle, changed
        self.members = {name: Member(torch.tensor(agents)) for name, agents in bundle.devices.items()}
        self.head: Head | None = None
        self.notice = Notice(Order(serial=0, task="wait"))
        self.inbox: dict[str, tuple[Upload, Parcel]] = {}
        self.first_upload_at = 0.0
        self.counts = {"uplink": 0, "downlink": 0, "follower_updates": 0}
        self.round_trips: deque[float] = deque(maxlen=1000)

    def next_order(self, device: str) -> bytes:
        """Held back while the device's upload waits for the head, so that one order confirms it and brings weights."""
        if device not in self.members:
            raise RefusedMessageError(f"{device!r:.80} is not a device of {self._bundle.name}.")
        member = self.members[device]
        if member.problem:
            time.sleep(REFUSAL_PAUSE_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: member.confirmed_to >= member.received_to, HOLD_SECONDS)
            notice, reply = self.notice, member.reply
            changes: dict[str, Any] = {"received_to": member.confirmed_to}
            arrays: dict[str, Tensor] = {}
            if self.head and (reply is None or reply.digest != self.head.schema.digest):
                changes["full_schema"] = self.head.schema
            if self.head and notice.weights and (reply is None or reply.version != int(notice.weights.versions[0])):
                newcomer = reply is None or reply.version is None
                names = [part.name for part in self.head.schema.segments if newcomer or part.scope != "personal"]
                changes["version"] = int(notice.weights.versions[0])
                arrays = {
                    "factors": notice.factors[member.agents],
                    **{name: notice.weights.segments[name][member.agents] for name in names},
                }
            payload = encode(self._bundle.federation, notice.order.model_copy(update=changes), arrays)
            self.counts["downlink"] += len(payload)
        return payload

    def accept(self, device: str, reply: bytes, seconds: float) -> None:
        member = self.members[device]
        with self._changed:
            self.counts["uplink"] += len(reply)
            member.heard_at, member.problem = time.monotonic(), None
            try:
                member.reply, arrays = decode(self._bundle.federation, reply, Reply)
                if member.reply.refused:
                    raise RefusedMessageError("It refuses this head's orders; its own status says why.")
                if member.reply.upload and member.reply.upload.end_slot > member.received_to:
                    self._file(device, member.reply, member.reply.upload, arrays)
                self.round_trips.append(max(0.0, seconds - member.reply.held_ms / 1000))
            except RefusedMessageError as error:
                member.problem = str(error)
                log.warning("refused", extra={"fields": {"sender": device, "reason": str(error)}})
            self._changed.notify_all()

    def _file(self, device: str, reply: Reply, upload: Upload, arrays: Arrays) -> None:
        member, order, schema = self.members[device], self.notice.order, self.head.schema if self.head else None
        if member.confirmed_to < member.received_to:
            raise RefusedMessageError("It sent a second upload before the first was confirmed.")
        overlaps = upload.first_slot < member.received_to
        # Unless it goes into the inbox, the device may drop it: sending it again would not help.
        member.received_to = member.confirmed_to = upload.end_slot
        if overlaps:
            raise RefusedMessageError("Its upload covers slots that an earlier one covered.")
        if upload.kind != ("change" if order.task == "train" else order.task):
            return
        if schema is not None:
            require_schema(reply.digest or "", schema)
        columns = Columns.of(self._bundle.scenario.layout)
        tensors = checked(arrays, upload_shapes(upload.kind, len(member.agents), columns, schema))
        if upload.kind != "change":
            member.survey = tensors if upload.first_slot == order.first_slot else None
        elif self.head and schema:
            if upload.version > int(self.head.version):
                raise RefusedMessageError("Its upload starts from a version that this head has not published.")
            versions = torch.full_like(member.agents, upload.version)
            self.first_upload_at = self.first_upload_at if self.inbox else time.monotonic()
            self.inbox[device] = upload, Parcel(schema.digest, member.agents, versions, tensors)
            member.confirmed_to = upload.first_slot

    def confirm(self, applied_to: dict[str, int], *, everything: bool) -> None:
        """Let devices forget the uploads that a checkpoint now holds or, once training is over, all of them."""
        if everything:
            self.inbox.clear()
        for name, member in self.members.items():
            member.confirmed_to = (
                member.received_to if everything else max(member.confirmed_to, applied_to.get(name, 0))
            )

    def is_up_to_date(self) -> bool:
        """Whether every device holds the latest weights, or has had its chance to."""
        version = int(self.head.version) if self.head else None
        late = time.monotonic() - self.notice.posted_at > LAST_CALL_SECONDS
        return late or all(member.reply and member.reply.version == version for member in self.members.values())

    def slot_passed_in_silence(self) -> int:
        """Once every device's budget is spent, the slot that they have all acted up to. Until then, 0."""
        return min(m.reply.next_slot if m.reply and m.reply.exhausted else 0 for m in self.members.values())

    def explain_silence(self) -> str:
        silent = [name for name, member in self.members.items() if member.is_silent()]
        if silent:
            return f"{', '.join(silent)} to make contact. Start `hfmarl follower` there, and read its status"
        return "uploads from devices that are in contact. `hfmarl status` on them says why they send none"

    def status(self) -> dict[str, Any]:
        now = time.monotonic()
        members = {
            name: {
                "followers": len(member.agents),
                "seconds_since_contact": None if member.heard_at is None else round(now - member.heard_at, 1),
                "version": member.reply.version if member.reply else None,
                "next_slot": member.reply.next_slot if member.reply else None,
                "staleness": member.staleness,
            }
            for name, member in self.members.items()
        }
        return {"members": members, "round_trip_seconds": statistics.median(self.round_trips or [0.0])}
