"""A stock SuperNode starts a process for each message. This hands the message to the long-lived follower."""

import contextlib
import logging
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from hfmarl.deployment.flower.wire import SILENCE_SECONDS, TRANSFER_SECONDS, read_exactly
from hfmarl.errors import RefusedMessageError, UserError

log = logging.getLogger("hfmarl")

SOCKET_NAME = "follower.sock"
ORDER, NAME, ANSWER, FAILED = range(4)
HEADER = struct.Struct("!BQ")
MAX_BYTES = 1 << 28
MAX_PATH_BYTES = 100


def serve_locally(
    answer: Callable[[bytes], bytes], *, folder: Path, name: str, stop: threading.Event, max_bytes: int = MAX_BYTES
) -> None:
    """Answer the ClientApp of a stock SuperNode that has `bundle=folder` in its node config. Blocks until `stop`."""
    path = folder / SOCKET_NAME
    with socket.socket(socket.AF_UNIX) as listener, _address(folder) as address:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address) == 0:
                raise UserError(f"Another follower already serves {folder}. Stop it first.")
        path.unlink(missing_ok=True)
        listener.bind(address)
        try:
            # Nobody can connect before listen(), so the mode is in time.
            path.chmod(0o600)
            listener.listen()
            listener.settimeout(0.5)
            while not stop.is_set():
                with contextlib.suppress(OSError), listener.accept()[0] as link:
                    _serve(link, answer, name, max_bytes)
        finally:
            path.unlink(missing_ok=True)


def ask(folder: Path, kind: int, payload: bytes = b"") -> bytes:
    try:
        with socket.socket(socket.AF_UNIX) as link, _address(folder) as address:
            link.settimeout(TRANSFER_SECONDS)
            link.connect(address)
            _send(link, kind, payload)
            outcome, reply = _receive(link, MAX_BYTES)
    except OSError as error:
        raise UserError(
            f"No follower answers in {folder} ({error}). Run `hfmarl follower {folder} --stock-flower` as this user."
        ) from None
    if outcome != ANSWER:
        raise RefusedMessageError("the follower failed; its own log says why")
    return reply


def _serve(link: socket.socket, answer: Callable[[bytes], bytes], name: str, max_bytes: int) -> None:
    link.settimeout(SILENCE_SECONDS)
    try:
        kind, order = _receive(link, max_bytes)
    except RefusedMessageError as error:
        log.warning("Refused %s.", error)
        return
    try:
        reply = name.encode() if kind == NAME else answer(order)
    except Exception:
        log.exception("An order was not answered.")
        _send(link, FAILED, b"")
    else:
        _send(link, ANSWER, reply)


def _send(link: socket.socket, kind: int, payload: bytes) -> None:
    link.sendall(HEADER.pack(kind, len(payload)) + payload)


def _receive(link: socket.socket, max_bytes: int) -> tuple[int, bytes]:
    with link.makefile("rb") as stream:
        kind, size = HEADER.unpack(read_exactly(stream, HEADER.size))
        if size > max_bytes:
            raise RefusedMessageError(f"a message of {size} bytes, where the limit is {max_bytes}")
        return kind, read_exactly(stream, size)


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A Unix socket's path must be short, so a deep folder is named by a descriptor."""
    path = str(folder / SOCKET_NAME)
    if len(os.fsencode(path)) <= MAX_PATH_BYTES:
        yield path
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)
