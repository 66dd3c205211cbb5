"""The Grid of a head's own SuperLink: one order at a time for each node, and woken by the gateway."""

import time
from collections.abc import Callable, Iterable

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from hfmarl.deployment.flower.internals import NodeInfo, Run, RuntimeApi
from hfmarl.deployment.flower.line import Line, Stage

HOLD_SECONDS = 1.0


class HeadGrid(Grid):
    """Flower's own grid retries for ever, follows proxy variables and moves content in many requests."""

    def __init__(self, runtime: RuntimeApi, lines: Callable[[], Iterable[Line]]) -> None:
        self._runtime, self._lines = runtime, lines
        self._out: dict[int, tuple[str, Line, Message]] = {}

    @property
    def run(self) -> Run:
        return self._runtime.run

    def set_run(self, run: Run) -> None:
        raise NotImplementedError("This grid belongs to one run.")

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        """The SuperLink would list a dead node until its lease ends."""
        return [line.node_id for line in self._lines() if line.present]

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node) for node in self.get_node_ids()]

    def name_of(self, node: int) -> str | None:
        line = self._line(node)
        return line.device if line else None

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self._push(order) for order in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Waits up to a second. A lost order gets an error for its reply."""
        wanted, deadline, replies = set(message_ids), time.monotonic() + HOLD_SECONDS, []
        for order_id, line, order in list(self._out.values()):
            if order_id in wanted:
                stage = line.await_outcome(deadline - time.monotonic())
                # A device that was revoked while it worked is not heard.
                if self._line(line.node_id) is not line:
                    stage = Stage.LOST
                if stage in (Stage.ANSWERED, Stage.LOST):
                    del self._out[line.node_id]
                    replies.append(self._collect(order_id, line, order, stage))
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        pending, started = set(filter(None, self.push_messages(messages))), time.monotonic()
        replies: list[Message] = []
        while pending and (timeout is None or time.monotonic() - started < timeout):
            replies += self.pull_messages(pending)
            pending &= {order_id for order_id, _, _ in list(self._out.values())}
        return replies

    def _line(self, node: int) -> Line | None:
        return next((line for line in self._lines() if line.node_id == node), None)

    def _push(self, order: Message) -> str:
        if (line := self._line(order.metadata.dst_node_id)) is None:
            return ""
        if abandoned := line.prepare():
            # The SuperLink drops an undelivered order whose object is gone.
            self._runtime.forget(abandoned)
        stage = Stage.LOST
        try:
            if self._runtime.push(order, line.order_id):
                self._out[line.node_id], stage = (line.order_id, line, order), Stage.WAITING
        finally:
            line.move(stage)
        return line.order_id if stage is Stage.WAITING else ""

    def _collect(self, order_id: str, line: Line, order: Message, stage: Stage) -> Message:
        if stage is Stage.ANSWERED and (reply := self._runtime.pull(order_id)) is not None:
            line.move(Stage.IDLE)
            return reply
        return Message(Error(code=0, reason="The order or its reply was lost."), reply_to=order)
