"""A device's link to its head: a Fleet client that calls the installed ClientApp, and never fetches code."""

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from hfmarl.deployment.credentials import Credentials, explain
from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.flower import internals
from hfmarl.deployment.flower.client_app import make_client_app, refusal
from hfmarl.deployment.flower.payload import ORDER
from hfmarl.deployment.flower.relay import serve_locally
from hfmarl.deployment.flower.wire import CLOCK_HEADER, FAULTS, VERSION_HEADER, Connection, StatusError
from hfmarl.errors import RefusedMessageError, UserError

__all__ = ["run_follower", "serve_locally"]

log = logging.getLogger("hfmarl")

HEARTBEAT_SECONDS = 20.0
PROOF_SECONDS = 60.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 2.0
# The gateway holds an idle pull for longer. This only bounds the rate if it does not.
MIN_POLL_SECONDS = 0.05
CLOCK_WARNING_SECONDS = 60.0

MENDS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: (
        "refuses this device's signature, which holds the time. Set both hosts' clocks, and keep them set with NTP."
    ),
    HTTPStatus.FORBIDDEN: (
        "refuses this device's key: it is revoked, or not enrolled with this head. Enrol it with `hfmarl deploy enrol`."
    ),
    HTTPStatus.NOT_FOUND: "does not serve devices on this port. Check the head's address in this device's bundle.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "refuses a reply as too large. Use bundles from one `hfmarl deploy init`.",
    HTTPStatus.CONFLICT: "has restarted its SuperLink. This device is joining again.",
    HTTPStatus.GONE: "had stopped waiting for a reply. If this lasts, this device or its link is too slow.",
    HTTPStatus.SERVICE_UNAVAILABLE: "is starting its SuperLink. If this lasts, read the head's log.",
}


def run_follower(
    answer: Callable[[bytes], bytes],
    *,
    head: Address,
    credentials: Credentials,
    max_bytes: int,
    stop: threading.Event,
    report: Callable[[str | None], None],
) -> None:
    """Answer the head's orders until `stop`, reconnecting after any fault.

    `report` is called when the link's state changes: with None once it works, else with the fault and its mend.
    """

    def checked_answer(order: bytes, _: Context) -> bytes:
        if len(order) > max_bytes:
            raise RefusedMessageError(f"it has {len(order)} bytes, and the limit is {max_bytes}")
        if len(reply := answer(order)) > max_bytes:
            raise RefusedMessageError(f"the reply has {len(reply)} bytes, and the limit is {max_bytes}")
        return reply

    app, health, clock = make_client_app(checked_answer), _Health(report), _HeadClock()
    while not stop.is_set():
        try:
            with contextlib.closing(_Link(head, credentials, max_bytes, clock)) as link:
                _answer_orders(app, internals.FleetApi(link.post, link.key.public_key()), health, stop)
        except Exception as error:
            stop.wait(health.failed(_diagnose(error, head, credentials)))


def _answer_orders(app: ClientApp, fleet: internals.FleetApi, health: "_Health", stop: threading.Event) -> None:
    context = Context(run_id=0, node_id=fleet.node_id, node_config={}, state=RecordDict(), run_config={})
    last_heartbeat = -math.inf
    while not stop.is_set():
        if (started := time.monotonic()) - last_heartbeat > HEARTBEAT_SECONDS:
            fleet.heartbeat()
            last_heartbeat = started
            health.connected()
        if (order := fleet.pull()) is None:
            stop.wait(MIN_POLL_SECONDS - (time.monotonic() - started))
        else:
            fleet.push(app(order, context) if order.metadata.message_type == ORDER else refusal(order), order)
        health.worked()


class _Health:
    """Reports changes of state, and paces the retries."""

    def __init__(self, report: Callable[[str | None], None]) -> None:
        self._report, self._delay = report, FIRST_RETRY_SECONDS
        self._problem: str | None = ""

    def connected(self) -> None:
        self._set(None)

    def worked(self) -> None:
        self._delay = FIRST_RETRY_SECONDS

    def failed(self, problem: str) -> float:
        self._set(problem)
        delay, self._delay = self._delay, min(2 * self._delay, LAST_RETRY_SECONDS)
        return delay * random.uniform(0.5, 1.0)

    def _set(self, problem: str | None) -> None:
        if problem != self._problem:
            self._problem = problem
            self._report(problem)


class _HeadClock:
    """Flower refuses a signature dated 5 s ahead. A device signs with its head's time, so its own may be wrong."""

    def __init__(self) -> None:
        self._offset, self._warned = time.time() - time.monotonic(), False

    def now(self) -> float:
        return time.monotonic() + self._offset

    def set(self, stated: str | None) -> None:
        with contextlib.suppress(ValueError):
            if not 0 < (now := float(stated or "")) < 1e11:
                return
            self._offset = now - time.monotonic()
            if abs(gap := time.time() - now) > CLOCK_WARNING_SECONDS and not self._warned:
                log.warning("This device's clock is %+.0f s from its head's. Set the one that is wrong.", gap)
                self._warned = True


class _Link:
    """Reads the credentials anew, so that a renewed certificate needs no restart."""

    def __init__(self, head: Address, credentials: Credentials, max_bytes: int, clock: _HeadClock) -> None:
        self._head, self._clock = head, clock
        self._connection = Connection(head, max_bytes, credentials.client_context())
        key = serialization.load_pem_private_key(credentials.key.read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise UserError(f"{credentials.key} is not an ECDSA key. `hfmarl deploy keygen` makes one.")
        self.key = key
        self._sign()

    def post(self, path: str, body: bytes) -> bytes:
        if abs(self._clock.now() - self._signed_at) > PROOF_SECONDS:
            self._sign()
        response = self._connection.post(path, body, self._headers)
        self._clock.set(response.headers.get(CLOCK_HEADER))
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._sign()
            response = self._connection.post(path, body, self._headers)
        if response.status == HTTPStatus.UPGRADE_REQUIRED:
            raise UserError(
                f"The head at {self._head} runs Flower {response.headers.get(VERSION_HEADER, '')[:16]!r} and this "
                f"device runs {internals.VERSION!r}. Install the same version of hfmarl on both."
            )
        if response.status != HTTPStatus.OK:
            raise StatusError(path, response.status)
        return response.body

    def close(self) -> None:
        self._connection.close()

    def _sign(self) -> None:
        self._signed_at = self._clock.now()
        self._headers = {VERSION_HEADER: internals.VERSION, **internals.proof(self.key, self._signed_at)}


def _diagnose(error: Exception, head: Address, credentials: Credentials) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, RefusedMessageError):
        return f"Refused {error}, from the head at {head}. Use bundles from one `hfmarl deploy init`."
    if isinstance(error, StatusError):
        return f"The head at {head} " + MENDS.get(error.status, f"failed ({error}). Read the head's log.")
    if not isinstance(error, FAULTS):
        log.error("The link to the head failed unexpectedly.", exc_info=error)
    with contextlib.suppress(OSError, ValueError):
        if expired := credentials.expiry_problem():
            return expired
    return f"No link to the head at {head}: {explain(error)}"
