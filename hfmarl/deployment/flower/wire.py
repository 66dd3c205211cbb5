"""Keep-alive HTTP with a limit on size and time. The standard library's client follows no proxy and no redirect."""

import http.client
import io
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass

from hfmarl.deployment.endpoint import Address
from hfmarl.errors import RefusedMessageError

PROTOBUF = "application/protobuf"
CLOCK_HEADER = "hfmarl-clock"
VERSION_HEADER = "hfmarl-flower-version"
# Room for Flower's metadata around a payload.
ENVELOPE_BYTES = 4096
SILENCE_SECONDS = 15.0
TRANSFER_SECONDS = 60.0
CHUNK_BYTES = 1 << 18

FAULTS = (OSError, http.client.HTTPException)


class StatusError(http.client.HTTPException):
    def __init__(self, path: str, status: int) -> None:
        super().__init__(f"{path} answered with status {status}")
        self.status = status


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Connection:
    """For one thread at a time. Opens when first used, and again after a fault."""

    def __init__(self, address: Address, max_bytes: int, context: ssl.SSLContext | None = None) -> None:
        self._limit = max_bytes + ENVELOPE_BYTES
        self._http = (
            http.client.HTTPSConnection(address.host, address.port, timeout=SILENCE_SECONDS, context=context)
            if context
            else http.client.HTTPConnection(address.host, address.port, timeout=SILENCE_SECONDS)
        )

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Response:
        try:
            self._http.request("POST", path, body, {"content-type": PROTOBUF, **headers})
            with self._http.getresponse() as response:
                if response.length is None or response.length > self._limit:
                    size = "unstated size" if response.length is None else f"{response.length} bytes"
                    raise RefusedMessageError(f"a message of {size}, where the limit is {self._limit}")
                return Response(response.status, response.headers, read_exactly(response, response.length))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._http.close()


def read_exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    """A socket's timeout alone would let a sender trickle bytes for ever."""
    deadline, chunks = time.monotonic() + TRANSFER_SECONDS, []
    while size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"a message took more than {TRANSFER_SECONDS:.0f} s to arrive")
        if not (chunk := stream.read1(min(size, CHUNK_BYTES))):
            raise ConnectionError("the connection closed in the middle of a message")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
