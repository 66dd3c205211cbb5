"""Where a member listens."""

import errno
import socket
from dataclasses import dataclass

from hfmarl.errors import UserError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=512)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {address.port} on {address.host} is taken. Stop what uses it, or write the bundles again "
                "with another --port."
            ) from None
        raise UserError(
            f"Cannot listen on {address}: {error.strerror}. If that is not an address of this host (behind NAT, "
            "or in a container), pass --listen 0.0.0.0."
        ) from None
