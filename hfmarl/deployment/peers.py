"""The link between heads. Each keeps a board, and long-polls its neighbours' boards for what it lacks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from hfmarl.causal.factors import Estimate
from hfmarl.causal.statistics import Columns, Moments
from hfmarl.deployment.bundle import HeadBundle, Members
from hfmarl.deployment.calls import Caller, Client, LinkError
from hfmarl.deployment.codec import Arrays, Header, checked, decode, encode
from hfmarl.deployment.protocol import Count
from hfmarl.errors import RefusedMessageError, UserError
from hfmarl.federation.messages import PeerMessage
from hfmarl.federation.schema import Schema

POLL_SECONDS = 4.0
CALL_SECONDS = 15.0
RETRY_SECONDS = 0.5
# A neighbour may be one round ahead before this head has used the round before.
ROUNDS_KEPT = 2


class Ask(Header):
    sites: list[str]
    """Whose evidence the asker has."""
    has_schema: bool
    after_round: int


class Bulletin(Header):
    sites: list[str] = Field(default_factory=list)
    full_schema: Schema | None = None
    round: Count | None = None
    digest: str = Field("", max_length=64)
    degree: int = Field(0, ge=0, le=10**6)
    factors: dict[str, Annotated[list[list[float]], Field(min_length=2, max_length=4)]] = Field(default_factory=dict)


@dataclass
class Neighbour:
    messages: dict[int, PeerMessage] = field(default_factory=dict)
    latest: int = -1
    used: int = -1
    problem: str | None = None


class Peers:
    """Everything here is guarded by `changed`, the head's own condition."""

    def __init__(self, bundle: HeadBundle, changed: threading.Condition, evidence: dict[str, Moments]) -> None:
        self._bundle, self._changed = bundle, changed
        self.evidence, self.bytes_sent = evidence, 0
        self.schema: Schema | None = None
        self.neighbours = {name: Neighbour() for name in bundle.neighbours}
        self._posted: dict[int, PeerMessage] = {}
        self._read_to: dict[str, int] = {}

    def post(self, round_number: int, message: PeerMessage) -> None:
        self._posted = dict(sorted({**self._posted, round_number: message}.items())[-ROUNDS_KEPT:])
        self._changed.notify_all()

    def furthest(self) -> int:
        return max((peer.latest for peer in self.neighbours.values()), default=-1)

    def newest(self) -> PeerMessage | None:
        furthest = self.furthest()
        return next((peer.messages[furthest] for peer in self.neighbours.values() if furthest in peer.messages), None)

    def wait_for_readers(self) -> None:
        """Before leaving, give the heads that read this one the time to fetch its last message."""
        with self._changed:
            self._changed.wait_for(
                lambda: all(at >= max(self._posted, default=0) for at in self._read_to.values()), CALL_SECONDS
            )

    def answer(self, caller: Caller, payload: bytes) -> bytes:
        if caller.kind != "head" or caller.public_key in Members.read(self._bundle.folder).revoked_keys:
            raise RefusedMessageError(f"{caller.name} is not a head of this federation, or has been revoked.")
        ask, _ = decode(self._bundle.federation, payload, Ask)
        with self._changed:
            self._read_to[caller.name] = ask.after_round
            self._changed.wait_for(lambda: self._news(ask)[0] != Bulletin(), POLL_SECONDS)
            answer = encode(self._bundle.federation, *self._news(ask))
            self.bytes_sent += len(answer)
        return answer

    def _news(self, ask: Ask) -> tuple[Bulletin, dict[str, object]]:
        if not ask.has_schema and self.schema is not None:
            return Bulletin(full_schema=self.schema), {}
        if not ask.has_schema:
            sites = [site for site in self.evidence if site not in ask.sites]
            parts = {
                f"{at}.{name}": part
                for at, site in enumerate(sites)
                for name, part in vars(self.evidence[site]).items()
            }
            return Bulletin(sites=sites), dict(parts)
        for number, message in self._posted.items():
            if number > ask.after_round:
                factors = {site: estimate.to_lists() for site, estimate in message.factors.items()}
                bulletin = Bulletin(round=number, digest=message.schema, degree=message.degree, factors=factors)
                return bulletin, {"mass": message.mass, **message.segments}
        return Bulletin(), {}

    def follow(self, name: str, stop: threading.Event, on_schema: Callable[[Schema], None]) -> None:
        """Poll one neighbour until `stop`."""
        bundle, neighbour = self._bundle, self.neighbours[name]
        client = Client(name, bundle.neighbours[name], bundle.credentials, bundle.max_bytes)
        while not stop.is_set():
            with self._changed:
                ask = Ask(sites=list(self.evidence), has_schema=self.schema is not None, after_round=neighbour.latest)
            try:
                answer = client.call(encode(bundle.federation, ask), CALL_SECONDS)
                if client.public_key in Members.read(bundle.folder).revoked_keys:
                    raise RefusedMessageError("Its key has been revoked.")
                news = decode(bundle.federation, answer, Bulletin)
                with self._changed:
                    self.take(neighbour, *news, on_schema)
                    self._changed.notify_all()
                neighbour.problem = None
            except (LinkError, RefusedMessageError, UserError) as error:
                neighbour.problem = str(error)
                stop.wait(RETRY_SECONDS)
        client.close()

    def take(
        self, neighbour: Neighbour, bulletin: Bulletin, arrays: Arrays, on_schema: Callable[[Schema], None]
    ) -> None:
        layout = self._bundle.scenario.layout
        shapes = Moments.shapes(len(layout.agents), Columns.of(layout))
        for at, site in enumerate(bulletin.sites):
            evidence = Moments(**checked(arrays, shapes, prefix=f"{at}."))
            if site not in self._bundle.sources or evidence.noise[:, 2].sum() < 1:
                raise RefusedMessageError("It sent evidence for an unknown site, or from no episodes.")
            self.evidence.setdefault(site, evidence)
        if bulletin.full_schema is not None and self.schema is None:
            on_schema(bulletin.full_schema)
        if bulletin.round is not None and self.schema is not None:
            if not neighbour.latest < bulletin.round <= self._bundle.settings.train.rounds + 1:
                raise RefusedMessageError(
                    f"Its message for round {bulletin.round} is a replay, or past the last round."
                )
            message = self._message(self.schema, bulletin, arrays)
            neighbour.messages = dict([*neighbour.messages.items(), (bulletin.round, message)][-ROUNDS_KEPT:])
            neighbour.latest = bulletin.round

    def _message(self, schema: Schema, bulletin: Bulletin, arrays: Arrays) -> PeerMessage:
        if not bulletin.factors or not bulletin.factors.keys() <= set(self._bundle.sources):
            raise RefusedMessageError("It sent factors for no site, or for an unknown one.")
        parts = checked(arrays, {name: array.shape for name, array in arrays.items()} | {"mass": (len(schema.roles),)})
        factors = {site: Estimate.from_lists(found) for site, found in bulletin.factors.items()}
        message = PeerMessage(bulletin.digest, schema.masks, bulletin.degree, parts.pop("mass"), parts, factors)
        message.require_sound(schema)
        return message
