"""A head's link to its devices: a supervised SuperLink, the ServerApp and the gateway in front of them."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from flwr.app import Context, RecordDict

from hfmarl.deployment.credentials import Credentials
from hfmarl.deployment.endpoint import Address, listen
from hfmarl.deployment.flower import internals
from hfmarl.deployment.flower.gateway import Gateway
from hfmarl.deployment.flower.grid import HeadGrid
from hfmarl.deployment.flower.server_app import Dispatcher, Service, make_server_app
from hfmarl.deployment.flower.superlink import SuperLink
from hfmarl.deployment.flower.wire import FAULTS
from hfmarl.errors import RefusedMessageError, UserError

__all__ = ["Service", "run_head"]

log = logging.getLogger("hfmarl")

WATCH_SECONDS = 0.5
HEARTBEAT_SECONDS = 10.0
MAX_FAILED_STARTS = 5


def run_head(
    service: Service,
    *,
    listen_on: Address,
    credentials: Credentials,
    members: Callable[[], dict[str, str]],
    work_dir: Path,
    max_bytes: int,
    stop: threading.Event,
) -> None:
    """Carry the service's orders to its devices, and their replies back, until `stop`.

    `members` gives each device's OpenSSH public key by its name, and is called twice a second. A call of the
    service that is under way at `stop` is not waited for.
    """
    work_dir.mkdir(parents=True, exist_ok=True)
    context, dispatcher, failed_starts = credentials.server_context(), Dispatcher(service, max_bytes), 0
    keys = _Keys(members)
    with listen(listen_on) as listener, contextlib.closing(Gateway(listener, context, max_bytes)) as gateway:
        while not stop.is_set():
            gateway.members = keys.read()
            failed_starts += 1
            try:
                with contextlib.closing(SuperLink(work_dir, max_bytes)) as superlink:
                    if runtime := superlink.start_run(stop):
                        failed_starts = 0
                        _supervise(superlink, runtime, gateway, dispatcher, keys, stop)
            except (*FAULTS, RefusedMessageError) as error:
                if failed_starts >= MAX_FAILED_STARTS:
                    raise UserError(
                        f"The SuperLink does not start: {error}. Read {work_dir / 'superlink.log'}."
                    ) from None
                log.warning("Restarting the SuperLink: %s.", error)
                stop.wait(failed_starts)


def _supervise(
    superlink: SuperLink,
    runtime: internals.RuntimeApi,
    gateway: Gateway,
    dispatcher: Dispatcher,
    keys: "_Keys",
    stop: threading.Event,
) -> None:
    """Run the ServerApp until `stop`, or raise when the SuperLink has died or hangs."""
    done, grid = threading.Event(), HeadGrid(runtime, lambda: superlink.lines.values())
    context = Context(run_id=runtime.run.run_id, node_id=0, node_config={}, state=RecordDict(), run_config={})
    app = make_server_app(dispatcher, grid.name_of, done)
    threading.Thread(target=app, args=(grid, context), name="ServerApp", daemon=True).start()
    last_heartbeat = time.monotonic()
    try:
        while not stop.is_set():
            superlink.check()
            gateway.members = keys.read()
            superlink.admit(gateway.members)
            gateway.superlink = superlink
            if time.monotonic() - last_heartbeat > HEARTBEAT_SECONDS:
                runtime.heartbeat()
                last_heartbeat = time.monotonic()
            stop.wait(WATCH_SECONDS)
    finally:
        gateway.superlink = None
        done.set()


class _Keys:
    """The members' names by their keys. A list that cannot be read for now leaves the last one in force."""

    def __init__(self, members: Callable[[], dict[str, str]]) -> None:
        self._members, self._failing = members, False
        self._last: dict[bytes, str] = {}

    def read(self) -> dict[bytes, str]:
        try:
            listed = self._members()
        except Exception as error:
            if not self._failing:
                log.warning("The list of members cannot be read, so the last one stays in force: %s", error)
            self._failing = True
        else:
            self._failing = False
            self._last = {key: name for name, text in listed.items() if (key := _parse_key(name, text))}
        return self._last


@functools.cache
def _parse_key(name: str, text: str) -> bytes | None:
    try:
        return internals.node_key(text)
    except (ValueError, UnsupportedAlgorithm):
        log.warning("The key of %s is not an ECDSA key in OpenSSH format. Enrol it again.", name)
        return None
