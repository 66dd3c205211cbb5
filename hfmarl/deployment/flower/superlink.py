"""One life of a head's SuperLink: its process, its run and its nodes. It holds nothing that the head needs back."""

import os
import queue
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.flower import internals, superlink_process
from hfmarl.deployment.flower.line import Line
from hfmarl.deployment.flower.wire import Connection, Response, StatusError

START_SECONDS = 120.0


class SuperLink:
    def __init__(self, work_dir: Path, max_bytes: int) -> None:
        self.log_file, self._pid_file = work_dir / "superlink.log", work_dir / "superlink.pid"
        # By the members' keys. Replaced whole, so that other threads need no lock.
        self.lines: dict[bytes, Line] = {}
        self._node_ids: dict[bytes, int] = {}
        self._max_bytes = max_bytes
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        secret = secrets.token_hex(32)
        self._headers = {superlink_process.SECRET_HEADER: secret}
        # An operator's own Flower settings, such as a database, are not meant for this SuperLink.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
        environment |= {"FLWR_HOME": str(work_dir.resolve() / "flower"), "OMP_NUM_THREADS": "1"}
        if self.log_file.exists():
            self.log_file.replace(work_dir / "superlink.previous.log")
        # Handing over an open socket leaves no moment in which another process could take the port.
        with socket.create_server(("127.0.0.1", 0), backlog=512) as listener, self.log_file.open("wb") as output:
            self.address = Address(*listener.getsockname())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", superlink_process.__name__, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                pass_fds=[listener.fileno()],
                env=environment,
                start_new_session=True,
            )
        assert self._process.stdin
        self._process.stdin.write(f"{secret}\n".encode())
        self._pid_file.write_text(f"{self._process.pid}\n")

    def start_run(self, stop: threading.Event) -> internals.RuntimeApi | None:
        """Wait for the process to serve, and start the run. None if stopped first."""
        deadline = time.monotonic() + START_SECONDS
        with socket.create_connection((self.address.host, self.address.port), START_SECONDS) as probe:
            probe.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            while not select.select([probe], [], [], 0.2)[0]:
                if stop.is_set():
                    return None
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it did not start in {START_SECONDS:.0f} s")
        self._headers[internals.TOKEN_HEADER] = internals.start_run(self._call)
        return internals.RuntimeApi.begin(self._call)

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            raise ConnectionError(f"it ended with status {status}")

    def admit(self, members: Mapping[bytes, str]) -> None:
        """Give these keys, and no others, a line.

        A revoked key stays registered, since Flower would never take it back. Without a line it has no way in.
        """
        for key in members.keys() - self._node_ids.keys():
            self._node_ids[key] = internals.register_node(self._call, key)
        kept = {key: line for key, line in self.lines.items() if members.get(key) == line.device}
        self.lines = {key: kept.get(key) or Line(name, self._node_ids[key]) for key, name in members.items()}

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Response:
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            connection = Connection(self.address, self._max_bytes)
        response = connection.post(path, body, {**headers, **self._headers})
        # The server closes a connection after an error of its own.
        if response.status == HTTPStatus.OK:
            self._idle.put(connection)
        else:
            connection.close()
        return response

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._pid_file.unlink(missing_ok=True)
        while True:
            try:
                self._idle.get_nowait().close()
            except queue.Empty:
                return

    def _call(self, path: str, body: bytes) -> bytes:
        response = self.post(path, body, {})
        if response.status != HTTPStatus.OK:
            raise StatusError(path, response.status)
        return response.body
