"""The ServerApp. `app` is what a stock SuperLink loads; `hfmarl head` makes its own around its service."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from hfmarl.deployment.flower.payload import ASK_NAME, ORDER, unwrap, wrap
from hfmarl.deployment.flower.wire import FAULTS
from hfmarl.errors import HfmarlError, UserError

log = logging.getLogger("hfmarl")

ORDER_SECONDS = 60.0
POLL_SECONDS = 0.25
PAUSE_SECONDS = 1.0


class Service(Protocol):
    """What a head does with its devices. Called from one thread for each device."""

    def next_order(self, device: str) -> bytes:
        """May block for some seconds. Called again, with no `accept` between, if an order or its reply is lost."""

    def accept(self, device: str, reply: bytes, seconds: float) -> None:
        """`seconds` passed from pushing the order to holding the reply."""


class Dispatcher:
    """Gives each node a thread, so that a slow or dead one delays nobody else. Outlives a SuperLink."""

    def __init__(self, service: Service, max_bytes: int | None = None) -> None:
        self._service, self._max_bytes = service, max_bytes
        # A device that comes back as a new node must not have two orders out.
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def run(self, grid: Grid, name_of: Callable[[int], str | None], done: threading.Event) -> None:
        threads: dict[int, threading.Thread] = {}
        online: set[int] = set()
        while not done.is_set():
            nodes = set(grid.get_node_ids())
            online &= nodes
            online |= nodes
            threads = {node: thread for node, thread in threads.items() if thread.is_alive()}
            for node in nodes - threads.keys():
                arguments = (grid, node, name_of, online, done)
                threads[node] = threading.Thread(target=self._attend, args=arguments, name=f"node {node}", daemon=True)
                threads[node].start()
            done.wait(POLL_SECONDS)

    def _attend(
        self, grid: Grid, node: int, name_of: Callable[[int], str | None], online: set[int], done: threading.Event
    ) -> None:
        device = None
        while node in online and not done.is_set():
            try:
                if (device := device or name_of(node)) and self._round_trip(grid, node, device, done):
                    continue
            except (HfmarlError, *FAULTS) as error:
                if not done.is_set():
                    log.warning("An exchange with %s failed: %s", device or f"node {node}", error)
            except Exception:
                log.exception("An exchange with %s failed.", device or f"node {node}")
            done.wait(PAUSE_SECONDS)

    def _round_trip(self, grid: Grid, node: int, device: str, done: threading.Event) -> bool:
        with self._turns[device]:
            if done.is_set():
                return False
            order = self._within_limit(self._service.next_order(device), "order")
            started = time.perf_counter()
            if (reply := exchange(grid, node, ORDER, order, done)) is None:
                return False
            self._service.accept(device, self._within_limit(reply, "reply"), time.perf_counter() - started)
            return True

    def _within_limit(self, payload: bytes, what: str) -> bytes:
        if self._max_bytes is not None and len(payload) > self._max_bytes:
            raise HfmarlError(f"the {what} has {len(payload)} bytes, and the limit is {self._max_bytes}")
        return payload


def exchange(grid: Grid, node: int, kind: str, payload: bytes, done: threading.Event) -> bytes | None:
    """A node's reply, or None if it was lost or the node gave none."""
    if done.is_set():
        return None
    ids = [id_ for id_ in grid.push_messages([Message(wrap(payload), node, kind, ttl=ORDER_SECONDS)]) if id_]
    deadline = time.monotonic() + ORDER_SECONDS
    while ids and not done.is_set() and (asked := time.monotonic()) < deadline:
        for reply in grid.pull_messages(ids):
            if reply.metadata.reply_to_message_id in ids:
                return None if reply.has_error() else unwrap(reply)
        # A grid that waits for the reply itself has used this time up.
        done.wait(POLL_SECONDS - (time.monotonic() - asked))
    return None


def make_server_app(dispatcher: Dispatcher, name_of: Callable[[int], str | None], done: threading.Event) -> ServerApp:
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        dispatcher.run(grid, name_of, done)

    return server_app


def serve_stock_nodes(grid: Grid, service: Service, done: threading.Event) -> None:
    """Stock Flower knows no device names, so each node is asked for its own, and believed."""

    def ask_name(node: int) -> str | None:
        name = exchange(grid, node, ASK_NAME, b"", done)
        if name is None and not done.is_set():
            log.warning("Node %d gave no name. Is `hfmarl follower --stock-flower` running beside it?", node)
        return name.decode(errors="replace") if name else None

    Dispatcher(service).run(grid, ask_name, done)


app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if not (bundle := context.run_config.get("bundle")):
        raise UserError("""Name the head's bundle: flwr run --run-config "bundle='/absolute/path'".""")
    # Late, because it loads torch and itself builds on this package.
    head_service = import_module("hfmarl.deployment.head_service")
    with head_service.open_service(Path(str(bundle))) as service:
        serve_stock_nodes(grid, service, service.finished)
