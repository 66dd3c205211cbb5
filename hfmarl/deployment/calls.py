"""Requests and answers over mutual TLS, for the links that Flower does not carry: peers, and a site's hub."""

import contextlib
import logging
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hfmarl.deployment.credentials import Credentials, explain, identity_of, public_key_of
from hfmarl.deployment.endpoint import Address, listen
from hfmarl.errors import HfmarlError, RefusedMessageError

log = logging.getLogger("hfmarl")
FRAME = struct.Struct("!?Q")
"""Whether the frame is a refusal, and its length."""
HANDSHAKE_SECONDS = 20.0
SPARE_CONNECTIONS = 512
# A peer that vanishes without a word is noticed after about a minute of silence.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


class LinkError(HfmarlError):
    """The other side could not be reached, or refused. The message holds the mend."""


@dataclass(frozen=True)
class Caller:
    kind: str
    name: str
    public_key: str


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _send(connection: ssl.SSLSocket, payload: bytes, *, refusal: bool = False) -> None:
    connection.sendall(FRAME.pack(refusal, len(payload)) + payload)


def _read(connection: ssl.SSLSocket, size: int) -> bytes:
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return bytes(buffer)


def _receive(connection: ssl.SSLSocket, max_bytes: int) -> bytes:
    refusal, size = FRAME.unpack(_read(connection, FRAME.size))
    if size > max_bytes:
        raise RefusedMessageError(f"A message of {size:,} bytes is past the limit of {max_bytes:,}.")
    payload = _read(connection, size)
    if refusal:
        raise RefusedMessageError(payload[:500].decode(errors="replace"))
    return payload


class Client:
    """One connection to a named member, made again whenever it breaks. For use by one thread."""

    def __init__(self, name: str, address: Address, credentials: Credentials, max_bytes: int) -> None:
        self._name, self._address, self._credentials, self._max_bytes = name, address, credentials, max_bytes
        self._connection: ssl.SSLSocket | None = None
        self.public_key = ""

    def call(self, payload: bytes, timeout: float) -> bytes:
        try:
            if self._connection is None:
                self._connect(timeout)
            assert self._connection is not None
            self._connection.settimeout(timeout)
            _send(self._connection, payload)
            return _receive(self._connection, self._max_bytes)
        except (OSError, RefusedMessageError) as error:
            self.close()
            reason = self._credentials.expiry_problem() or (explain(error) if isinstance(error, OSError) else error)
            raise LinkError(f"No link to {self._name} at {self._address}: {reason}") from None

    def _connect(self, timeout: float) -> None:
        context = self._credentials.client_context()
        plain = socket.create_connection((self._address.host, self._address.port), timeout)
        _tune(plain)
        self._connection = context.wrap_socket(plain, server_hostname=self._address.host)
        # Members on one host share an address, so the name in the certificate is what tells them apart.
        certificate = self._connection.getpeercert(binary_form=True) or b""
        (_, name), self.public_key = identity_of(certificate), public_key_of(certificate)
        if name != self._name:
            raise RefusedMessageError(f"{name} answers there. Check the addresses in the bundles.")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


@contextlib.contextmanager
def serving(
    address: Address,
    credentials: Credentials,
    answer: Callable[[Caller, bytes], bytes],
    *,
    max_bytes: int,
    members: int = 0,
    on_close: Callable[[Caller], None] = lambda caller: None,
) -> Iterator[None]:
    """Answer each connection in a thread of its own. `answer` refuses by raising RefusedMessageError."""
    context, listener = credentials.server_context(), listen(address)
    places, connections = threading.BoundedSemaphore(members + SPARE_CONNECTIONS), set()

    def converse(connection: ssl.SSLSocket) -> None:
        connection.do_handshake()
        certificate = connection.getpeercert(binary_form=True) or b""
        caller = Caller(*identity_of(certificate), public_key_of(certificate))
        connection.settimeout(None)
        try:
            while True:
                _send(connection, answer(caller, _receive(connection, max_bytes)))
        except HfmarlError as error:
            log.warning("refused", extra={"fields": {"sender": caller.name, "reason": str(error)}})
            _send(connection, str(error).encode(), refusal=True)
        finally:
            on_close(caller)

    def serve(plain: socket.socket) -> None:
        with contextlib.suppress(OSError), plain:
            _tune(plain)
            plain.settimeout(HANDSHAKE_SECONDS)
            with context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False) as connection:
                connections.add(connection)
                try:
                    converse(connection)
                finally:
                    connections.discard(connection)

    def serve_in_a_place(plain: socket.socket) -> None:
        try:
            serve(plain)
        finally:
            places.release()

    def accept() -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                plain, _ = listener.accept()
                if places.acquire(blocking=False):
                    threading.Thread(target=serve_in_a_place, args=(plain,), daemon=True).start()
                else:
                    plain.close()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield
    finally:
        for end in (listener, *connections.copy()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(end, socket.SHUT_RDWR)
        listener.close()
