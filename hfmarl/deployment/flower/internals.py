"""All that hfmarl takes from Flower beyond its public API. A contract test holds it to the installed version.

Stock Flower sends a message's content as separate objects, 18 requests for a round trip. The SuperLink also relays
content that is left inside the message, which takes 4, and then a message arrives whole or not at all.

The SuperLink still registers an object and an upload session under each message's id, and drops the session when
that id comes again. So a device's orders share one id until one of them is lost, and its memory stays flat.
"""

import base64
import datetime
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common import constant, serde
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, runtime_pb2
from flwr.supercore import constant as core_constant
from flwr.supercore.primitives import asymmetric
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.version import package_version
from google.protobuf import message as protobuf  # type: ignore[import-untyped, unused-ignore]

from hfmarl.errors import RefusedMessageError

NodeInfo = node_pb2.NodeInfo
Post = Callable[[str, bytes], bytes]
ProtoT = TypeVar("ProtoT", bound=protobuf.Message)

VERSION = ".".join(package_version.split(".")[:2])
ACTIVATE = "/v1/fleet/activate-node"
HEARTBEAT = "/v1/fleet/send-node-heartbeat"
PULL = "/v1/fleet/pull-messages"
PUSH = "/v1/fleet/push-messages"
KEY_HEADER = core_constant.FLEET_HTTP_PUBLIC_KEY_HEADER
PROOF_HEADERS = (constant.TIMESTAMP_HEADER, core_constant.FLEET_HTTP_SIGNATURE_HEADER)
TOKEN_HEADER = core_constant.TASK_TOKEN_HEADER
# A node counts as online for twice this long after a heartbeat.
LEASE_SECONDS = 60
IDLE_LAYERS = (
    "ControlSensitiveResponseMiddleware",
    "ControlLicenseMiddleware",
    "ControlEventLogMiddleware",
    "FleetEventLogMiddleware",
)

APP_PROJECT = b"""
[project]
name = "hfmarl-head"
version = "1.0.0"
description = "Names the run. Nobody installs it."
license = "MIT"

[tool.flwr.app]
publisher = "hfmarl"

[tool.flwr.app.components]
serverapp = "hfmarl.deployment.flower.server_app:app"
clientapp = "hfmarl.deployment.flower.client_app:app"
"""


def superlink_app() -> Any:
    """The ASGI application that `flower-superlink` serves, with node authentication on and no SuperExec."""
    from flwr.superlink.main import create_app

    app = create_app()
    app.state.enable_supernode_auth = True
    # Each layer costs CPU on every request, and these have nothing to do without logins, a licence or an event log.
    app.user_middleware = [
        layer for layer in app.user_middleware if getattr(layer.cls, "__name__", "") not in IDLE_LAYERS
    ]
    return app


def node_key(openssh: str) -> bytes:
    """A member's public key, as the SuperLink knows it."""
    key = serialization.load_ssh_public_key(openssh.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not an ECDSA key")
    return asymmetric.public_key_to_bytes(key)


def proof(key: ec.EllipticCurvePrivateKey, now: float) -> dict[str, str]:
    """Headers that authenticate a node for five minutes from `now`."""
    stamp = datetime.datetime.fromtimestamp(now, datetime.UTC).isoformat()
    signature = base64.b64encode(asymmetric.sign_message(key, stamp.encode())).decode()
    return dict(zip(PROOF_HEADERS, (stamp, signature), strict=True))


def reply_id(order_id: str) -> str:
    return hashlib.sha256(order_id.encode()).hexdigest()


class FleetApi:
    """A device's side of the SuperLink. It has no call that fetches a run or its code."""

    def __init__(self, post: Post, key: ec.EllipticCurvePublicKey) -> None:
        self._post = post
        request = fleet_pb2.ActivateNodeRequest(
            public_key=asymmetric.public_key_to_bytes(key), heartbeat_interval=LEASE_SECONDS
        )
        self.node_id: int = _call(post, ACTIVATE, request, fleet_pb2.ActivateNodeResponse).node_id
        self._node = node_pb2.Node(node_id=self.node_id)

    def heartbeat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=LEASE_SECONDS)
        self._post(HEARTBEAT, request.SerializeToString())

    def pull(self) -> Message | None:
        pulled = _call(self._post, PULL, fleet_pb2.PullMessagesRequest(node=self._node), fleet_pb2.PullMessagesResponse)
        return _message(pulled.messages_list[0]) if pulled.messages_list else None

    def push(self, reply: Message, order: Message) -> None:
        proto = serde.message_to_proto(reply)
        proto.metadata.message_id = reply_id(order.metadata.message_id)
        # The SuperLink checks these against its own clock, and a device's may be wrong.
        proto.metadata.created_at, proto.metadata.ttl = order.metadata.created_at, order.metadata.ttl
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[proto], message_object_trees=[_tree(proto)]
        )
        self._post(PUSH, request.SerializeToString())


def activated(node_id: int) -> bytes:
    return fleet_pb2.ActivateNodeResponse(node_id=node_id).SerializeToString()


def asking_node(path: str, body: bytes) -> int:
    """The node that a heartbeat or a pull claims to come from."""
    if path == PULL:
        return _parse(body, fleet_pb2.PullMessagesRequest).node.node_id
    return _parse(body, heartbeat_pb2.SendNodeHeartbeatRequest).node.node_id


def is_reply(body: bytes, node_id: int, order_id: str) -> bool:
    """Whether a push holds this node's reply to this order, and nothing else.

    Flower authenticates the node that pushes, and then believes the sender that is named inside the message.
    """
    request = _parse(body, fleet_pb2.PushMessagesRequest)
    if len(request.messages_list) != 1:
        return False
    message = request.messages_list[0]
    return (
        request.node.node_id == message.metadata.src_node_id == node_id
        and message.metadata.reply_to_message_id == order_id
        and message.metadata.message_id == reply_id(order_id)
        and list(request.message_object_trees) == [_tree(message)]
    )


def register_node(post: Post, key: bytes) -> int:
    request = control_pb2.RegisterNodeRequest(public_key=key)
    return _call(post, "/v1/control/register-node", request, control_pb2.RegisterNodeResponse).node_id


def start_run(post: Post) -> str:
    """Start a run and claim its ServerApp task, as a SuperExec would. Returns the task's token."""
    from flwr.cli.build import build_fab_from_files

    content = build_fab_from_files({"pyproject.toml": APP_PROJECT})[0]
    fab = fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
    post("/v1/control/start-run", control_pb2.StartRunRequest(fab=fab).SerializeToString())
    request = runtime_pb2.AcquireTaskRequest(supported_task_types=[core_constant.TaskType.SERVER_APP])
    return _call(post, "/v1/runtime/acquire-task", request, runtime_pb2.AcquireTaskResponse).token


@dataclass(frozen=True)
class RuntimeApi:
    """A ServerApp's side of the SuperLink. `post` must send the task's token."""

    post: Post
    run: Run

    @classmethod
    def begin(cls, post: Post) -> "RuntimeApi":
        task = _parse(post("/v1/runtime/pull-task-input", b""), runtime_pb2.PullTaskInputResponse)
        # Message() reads its sender from these.
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        TaskIdentity.node_id = constant.SUPERLINK_NODE_ID
        return cls(post, serde.run_from_proto(task.run))

    def heartbeat(self) -> None:
        response = _parse(self.post("/v1/runtime/send-task-heartbeat", b""), runtime_pb2.SendTaskHeartbeatResponse)
        if not response.success:
            raise ConnectionError("it ended the run")

    def push(self, order: Message, order_id: str) -> bool:
        # Flower gives a message's id no setter.
        order.metadata.__dict__["_message_id"] = order_id
        proto = serde.message_to_proto(order)
        # TaskIdentity is one for the process, and may be another head's.
        proto.metadata.run_id = self.run.run_id
        request = runtime_pb2.PushAppMessagesRequest(messages_list=[proto], message_object_trees=[_tree(proto)])
        pushed = _call(self.post, "/v1/runtime/push-messages", request, runtime_pb2.PushAppMessagesResponse)
        return order_id in pushed.message_ids

    def pull(self, order_id: str) -> Message | None:
        request = runtime_pb2.PullAppMessagesRequest(message_ids=[order_id])
        pulled = _call(self.post, "/v1/runtime/pull-messages", request, runtime_pb2.PullAppMessagesResponse)
        return _message(pulled.messages_list[0]) if pulled.messages_list else None

    def forget(self, order_id: str) -> None:
        """Free the objects of an id that will not be used again."""
        for object_id in (order_id, reply_id(order_id)):
            request = message_pb2.ConfirmMessageReceivedRequest(run_id=self.run.run_id, message_object_id=object_id)
            self.post("/v1/runtime/confirm-message-received", request.SerializeToString())


def _tree(message: message_pb2.Message) -> message_pb2.ObjectTree:
    return message_pb2.ObjectTree(object_id=message.metadata.message_id)


def _message(proto: message_pb2.Message) -> Message:
    try:
        return serde.message_from_proto(proto)
    except Exception:  # Flower names no type for what malformed records raise.
        raise RefusedMessageError("a malformed message") from None


def _call(post: Post, path: str, request: protobuf.Message, response: type[ProtoT]) -> ProtoT:
    return _parse(post(path, request.SerializeToString()), response)


def _parse(body: bytes, kind: type[ProtoT]) -> ProtoT:
    try:
        return kind.FromString(body)
    except protobuf.DecodeError:
        raise RefusedMessageError("a malformed message") from None
