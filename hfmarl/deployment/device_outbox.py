"""A device's one upload: made in the background, let go on a tick, and held until its head confirms it."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hfmarl.deployment.device_ledger import Outgoing

# Uploads leave on ticks of this share of the deadline, which hides small differences in computing time.
TICK_SHARE_OF_DEADLINE = 0.25
STOP_LOOK_SECONDS = 0.2


class Outbox:
    def __init__(self, held: Outgoing | None, deadline: float, stop: threading.Event) -> None:
        self.held, self._deadline, self._stop = held, deadline, stop
        self.changed = threading.Condition()
        """Guards `held`, and is told of every new order too."""
        self.problem: str | None = None
        self._worker = ThreadPoolExecutor(1)
        self._work: Future[None] | None = None

    def settled(self) -> bool:
        # In this order, because the worker fills the outbox just before it is done.
        work = self._work
        return (work is None or work.done()) and self.held is None

    def confirm(self, received_to: int) -> None:
        with self.changed:
            if self.held is not None and self.held.upload.end_slot <= received_to:
                self.held = None
            self.changed.notify_all()

    def in_background(self, work: Callable[[], None]) -> None:
        self._work = begun = self._worker.submit(work)
        begun.add_done_callback(self._wake)

    def wait(self, ready: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self.changed:
            while not (ready() or self._stop.is_set()) and (left := deadline - time.monotonic()) > 0:
                self.changed.wait(min(left, STOP_LOOK_SECONDS))

    def wait_for_tick(self, since: float) -> None:
        tick = TICK_SHARE_OF_DEADLINE * self._deadline
        self._stop.wait(since + max(1, math.ceil((time.monotonic() - since) / tick)) * tick - time.monotonic())

    def close(self) -> None:
        self._worker.shutdown()

    def _wake(self, work: Future[None]) -> None:
        error = work.exception()
        self.problem = f"An update failed: {error!r}" if error else None
        with self.changed:
            # A failure's traceback holds the batch's episodes.
            self._work = None if self._work is work else self._work
            self.changed.notify_all()
