"""Median round trip of a 51 KB payload, with TLS and node authentication: hfmarl's link against a stock SuperNode.

    python benchmarks/round_trip.py

Both followers are processes of their own that import Opacus and echo the payload.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from cryptography.hazmat.primitives import serialization

from hfmarl.deployment.credentials import Authority, Credentials
from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.flower.head import run_head

PAYLOAD_BYTES = 51_000
MAX_BYTES = 1 << 22
TARGET = 20

OUR_FOLLOWER = f"""
import sys, threading, pathlib
import opacus
from hfmarl.deployment.credentials import Credentials
from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.flower.follower import run_follower

run_follower(
    bytes, head=Address("127.0.0.1", int(sys.argv[1])), credentials=Credentials(pathlib.Path(sys.argv[2])),
    max_bytes={MAX_BYTES}, stop=threading.Event(), report=lambda problem: None,
)
"""

STOCK_APP = {
    "pyproject.toml": """
[project]
name = "round-trip"
version = "1.0.0"
[tool.flwr.app]
publisher = "hfmarl"
[tool.flwr.app.components]
serverapp = "timing:app"
clientapp = "echo:app"
[tool.flwr.app.config]
trips = 0
out = ""
""",
    "echo.py": """
import opacus
from hfmarl.deployment.flower.client_app import make_client_app

app = make_client_app(lambda order, context: order)
""",
    "timing.py": f"""
import json, os, pathlib, threading, time
from flwr.serverapp import ServerApp
from hfmarl.deployment.flower.server_app import exchange

app = ServerApp()

@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.2)
    seconds = []
    for _ in range(context.run_config["trips"]):
        order, started = os.urandom({PAYLOAD_BYTES}), time.perf_counter()
        assert exchange(grid, nodes[0], "train", order, threading.Event()) == order
        seconds.append(time.perf_counter() - started)
    out = pathlib.Path(context.run_config["out"])
    out.with_suffix(".part").write_text(json.dumps(seconds))
    out.with_suffix(".part").rename(out)
""",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:.0f} s for {what}.")
        time.sleep(0.1)


@contextlib.contextmanager
def running(command: list[object], **options) -> Iterator[psutil.Process]:
    """A process that ends with the block, its descendants too."""
    process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@contextlib.contextmanager
def stock_flower(
    folder: Path, app: Path, run_config: str, node_config: str = "unused=0", **variables
) -> Iterator[None]:
    """Run an app on a stock SuperLink and SuperNode, on loopback, with TLS and node authentication."""
    authority, link, port = Authority.create(folder / "authority"), Credentials(folder / "link"), free_port()
    authority.issue(link.folder, "link", "head", ["127.0.0.1"])
    (folder / "node.pub").write_text(authority.issue(folder / "node", "node", "device"))
    key = serialization.load_pem_private_key(Credentials(folder / "node").key.read_bytes(), None)
    (folder / "node.key").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    )
    (folder / "home").mkdir()
    (folder / "home" / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:{port}"\n'
        f'root-certificates = "{link.authority}"\n'
    )
    # Importing hfmarl's Flower package has switched Flower's outbound calls off in this environment.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment |= {"FLWR_HOME": str(folder / "home"), "PATH": path, **variables}

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    superlink = ["flower-superlink", "--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"]
    superlink += ["--ssl-certfile", link.certificate, "--ssl-keyfile", link.key, "--ssl-ca-certfile", link.authority]
    supernode = ["flower-supernode", "--superlink", f"127.0.0.1:{port}", "--root-certificates", link.authority]
    supernode += ["--auth-supernode-private-key", folder / "node.key", "--node-config", node_config]
    supernode += ["--host", "127.0.0.1", "--port", free_port()]
    with (folder / "flower.log").open("wb") as output:
        options = {"env": environment, "stdout": output, "stderr": output, "cwd": folder}
        try:
            with running(superlink, **options):
                wait_for(listening, "the SuperLink")
                subprocess.run(["flwr", "supernode", "register", "node.pub"], check=True, timeout=60, **options)
                with running(supernode, **options):
                    subprocess.run(["flwr", "run", app, "--run-config", run_config], check=True, timeout=60, **options)
                    yield
        except Exception:
            print((folder / "flower.log").read_text()[-6000:], file=sys.stderr)
            raise


def time_stock(folder: Path, trips: int) -> list[float]:
    app, out = folder / "round-trip", folder / "seconds.json"
    app.mkdir(parents=True)
    for name, text in STOCK_APP.items():
        (app / name).write_text(text)
    with stock_flower(folder, app, f"trips={trips} out='{out}'"):
        wait_for(out.exists, "the stock round trips", 60 + 30 * trips)
    return json.loads(out.read_text())


class Timing:
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def next_order(self, device: str) -> bytes:
        self.order = os.urandom(PAYLOAD_BYTES)
        return self.order

    def accept(self, device: str, reply: bytes, seconds: float) -> None:
        assert reply == self.order
        self.seconds.append(seconds)


def time_ours(folder: Path, trips: int) -> tuple[list[float], float]:
    """Also returns the follower's resident memory at the end, in MB."""
    authority, timing, stop, port = Authority.create(folder / "authority"), Timing(), threading.Event(), free_port()
    authority.issue(folder / "head", "head", "head", ["127.0.0.1"])
    members = {"device": authority.issue(folder / "device", "device", "device")}
    settings = {"listen_on": Address("127.0.0.1", port), "credentials": Credentials(folder / "head"), "stop": stop}
    settings |= {"members": lambda: members, "work_dir": folder, "max_bytes": MAX_BYTES}
    head = threading.Thread(target=run_head, args=(timing,), kwargs=settings)
    head.start()
    try:
        with running([sys.executable, "-c", OUR_FOLLOWER, port, folder / "device"]) as follower:
            wait_for(lambda: len(timing.seconds) >= trips, "hfmarl's round trips", 60 + trips)
            return timing.seconds[:trips], follower.memory_info().rss / 1e6
    finally:
        stop.set()
        head.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trips", type=int, default=500)
    parser.add_argument("--stock-trips", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, megabytes = time_ours(Path(folder, "ours"), arguments.trips)
        stock = time_stock(Path(folder, "stock"), arguments.stock_trips)
    for name, seconds in (("hfmarl", ours), ("stock SuperNode", stock)):
        print(f"{name:16} median {statistics.median(seconds):.4f} s, longest {max(seconds):.4f} s, of {len(seconds)}")
    print(f"ratio {statistics.median(stock) / statistics.median(ours):.0f} (target: at least {TARGET})")
    print(f"hfmarl's follower, with Opacus: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
