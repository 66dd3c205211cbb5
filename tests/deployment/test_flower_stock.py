"""The same two apps under `flwr run`, `flower-superlink` and `flower-supernode`."""

import contextlib
import runpy
import threading
from pathlib import Path

import pytest

from hfmarl.deployment.flower import relay
from hfmarl.deployment.flower.follower import serve_locally
from hfmarl.errors import RefusedMessageError, UserError

ROOT = Path(__file__).parents[2]
benchmark = runpy.run_path(str(ROOT / "benchmarks" / "round_trip.py"))
wait_for = benchmark["wait_for"]

# Takes the place of the head's real service in each process that Flower starts.
FAKE_SERVICE = """
import contextlib, sys, threading, types

class Service:
    def __init__(self, bundle):
        self.bundle, self.finished = bundle, threading.Event()

    def next_order(self, device):
        return b"for " + device.encode()

    def accept(self, device, reply, seconds):
        (self.bundle / device).write_bytes(reply)
        self.finished.set()

@contextlib.contextmanager
def open_service(bundle):
    yield Service(bundle)
    (bundle / "closed").touch()

sys.modules["hfmarl.deployment.head_service"] = module = types.ModuleType("hfmarl.deployment.head_service")
module.open_service = open_service
"""


@contextlib.contextmanager
def follower(answer, folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    stop = threading.Event()
    options |= {"folder": folder, "name": "pump", "stop": stop}
    thread = threading.Thread(target=serve_locally, args=(answer,), kwargs=options)
    thread.start()

    def serving():
        with contextlib.suppress(UserError):
            return relay.ask(folder, relay.NAME) == b"pump"

    try:
        wait_for(serving, "the follower")
        yield
    finally:
        stop.set()
        thread.join()


def test_the_apps_run_under_stock_flower(tmp_path):
    head, device = tmp_path / "head", tmp_path / "device"
    head.mkdir()
    (head / "sitecustomize.py").write_text(FAKE_SERVICE)
    configs = f"bundle='{head}'", f"bundle='{device}'"
    app = ROOT / "aggregators" / "flower_app"
    with follower(bytes.upper, device), benchmark["stock_flower"](tmp_path, app, *configs, PYTHONPATH=str(head)):
        wait_for((head / "closed").exists, "the ServerApp to finish")
    assert (head / "pump").read_bytes() == b"FOR PUMP"


def test_the_relay_outlives_bad_orders_even_in_a_deep_folder(tmp_path):
    folder = tmp_path / ("deep" * 30)
    with follower(lambda order: bytes(int(order)), folder, max_bytes=10):
        with pytest.raises(RefusedMessageError) as refused:
            relay.ask(folder, relay.ORDER, b"private")
        assert "private" not in str(refused.value)
        with pytest.raises(UserError):
            relay.ask(folder, relay.ORDER, b"0" * 11)
        assert relay.ask(folder, relay.ORDER, b"3000000") == bytes(3_000_000)
        with pytest.raises(UserError, match="Another follower"):
            serve_locally(bytes, folder=folder, name="twin", stop=threading.Event())
    with pytest.raises(UserError, match="--stock-flower"):
        relay.ask(folder, relay.NAME)
