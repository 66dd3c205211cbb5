"""Where one device's order is. The gateway and the grid wait on it, so that neither polls the SuperLink."""

import enum
import math
import secrets
import threading
import time

# Longer than a device's silence while it works on an order.
PRESENT_SECONDS = 15.0


class Stage(enum.Enum):
    IDLE = enum.auto()
    WAITING = enum.auto()
    DELIVERED = enum.auto()
    ANSWERED = enum.auto()
    LOST = enum.auto()


class Line:
    def __init__(self, device: str, node_id: int) -> None:
        self.device, self.node_id = device, node_id
        self.order_id = secrets.token_hex(32)
        self._stage, self._pulls, self._seen = Stage.IDLE, 0, -math.inf
        self._changed = threading.Condition()

    @property
    def present(self) -> bool:
        return time.monotonic() - self._seen < PRESENT_SECONDS

    def seen(self) -> None:
        self._seen = time.monotonic()

    def prepare(self) -> str | None:
        """Before an order is pushed. If the last went unanswered, takes a new id and returns the old one."""
        with self._changed:
            if self._stage is Stage.IDLE:
                return None
            old, self.order_id = self.order_id, secrets.token_hex(32)
            self._move(Stage.IDLE)
            return old

    def move(self, stage: Stage) -> None:
        with self._changed:
            self._move(stage)

    def await_order(self, seconds: float) -> bool:
        """The device asks for an order. True if one is waiting for this very request."""
        with self._changed:
            # An earlier request may be that of a process that has since died.
            self._pulls = ticket = self._pulls + 1
            # A device does one thing at a time: if it asks again without having replied, it never will.
            self._move(Stage.LOST if self._stage is Stage.DELIVERED else self._stage)
            self._changed.wait_for(lambda: self._pulls != ticket or self._stage is Stage.WAITING, seconds)
            if self._pulls != ticket or self._stage is not Stage.WAITING:
                return False
            self._move(Stage.DELIVERED)
            return True

    def answered(self, order_id: str) -> None:
        with self._changed:
            if order_id == self.order_id and self._stage is Stage.DELIVERED:
                self._move(Stage.ANSWERED)

    def expected(self) -> str | None:
        """The id of the order that the device may answer now."""
        with self._changed:
            return self.order_id if self._stage is Stage.DELIVERED else None

    def await_outcome(self, seconds: float) -> Stage:
        with self._changed:
            self._changed.wait_for(lambda: self._stage in (Stage.ANSWERED, Stage.LOST), seconds)
            return self._stage

    def _move(self, stage: Stage) -> None:
        self._stage = stage
        self._changed.notify_all()
