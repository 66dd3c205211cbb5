"""What hfmarl relies on inside Flower, checked against the SuperLink's own application. Run it first on an upgrade."""

import base64
import os
import subprocess
import sys
import time

import pytest
from cryptography.hazmat.primitives import serialization

from hfmarl.deployment.credentials import Authority, Credentials
from hfmarl.deployment.flower import internals
from hfmarl.deployment.flower.client_app import make_client_app
from hfmarl.deployment.flower.payload import ORDER, Message, unwrap, wrap
from hfmarl.deployment.flower.wire import PROTOBUF, StatusError


@pytest.fixture
def superlink(tmp_path):
    from starlette.testclient import TestClient

    public = internals.node_key(Authority.create(tmp_path / "ca").issue(tmp_path, "device", "device"))
    key = serialization.load_pem_private_key(Credentials(tmp_path).key.read_bytes(), None)
    headers = {"content-type": PROTOBUF, internals.KEY_HEADER: base64.b64encode(public).decode()}
    headers |= internals.proof(key, time.time())
    app = internals.superlink_app()
    with TestClient(app) as client:

        def post(path, body):
            response = client.post(path, content=body, headers=headers)
            if response.status_code != 200:
                raise StatusError(path, response.status_code)
            return response.content

        headers[internals.TOKEN_HEADER] = internals.start_run(post)
        yield app.state.linkstate_factory.state(), post, key, public


def test_the_version_is_the_one_these_internals_were_written_for():
    assert internals.VERSION == "1.42"


def test_content_travels_inside_a_message_and_leaves_nothing_behind(superlink):
    state, post, key, public = superlink
    with pytest.raises(StatusError):
        internals.FleetApi(post, key.public_key())
    with pytest.raises(StatusError):
        post(
            "/v1/fleet/register-node",
            internals.fleet_pb2.RegisterNodeFleetRequest(public_key=public).SerializeToString(),
        )
    node = internals.register_node(post, public)
    runtime, fleet = internals.RuntimeApi.begin(post), internals.FleetApi(post, key.public_key())
    runtime.heartbeat()
    app, order_id, held = make_client_app(lambda order, _: order[::-1]), "a" * 64, set()
    for _ in range(5):
        payload = os.urandom(1000)
        assert runtime.push(Message(wrap(payload), node, ORDER), order_id)
        order = fleet.pull()
        fleet.push(app(order, None), order)
        assert unwrap(runtime.pull(order_id)) == payload[::-1]
        assert state.num_message_ins() == state.num_message_res() == 0
        held.add((len(state.object_store), len(state._object_push_sessions)))
    assert held == {(2, 2)}
    runtime.forget(order_id)
    assert len(state.object_store) == 0


def test_a_follower_loads_no_server_and_switches_outbound_calls_off():
    script = """
import os, sys
import hfmarl.deployment.flower.follower
from flwr.supercore import telemetry
assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert os.environ["FLWR_DISABLE_UPDATE_CHECK"] == os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] == "1"
assert "hfmarl" in os.environ["FLWR_HOME"]
assert not {"fastapi", "uvicorn", "sqlalchemy", "ray", "torch"} & set(sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
