"""A bundle: the folder that holds everything one member needs, and only that member's secrets."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from hfmarl.causal.statistics import Columns
from hfmarl.deployment.credentials import Credentials, Kind
from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.status import MANIFEST
from hfmarl.errors import UserError
from hfmarl.learning.network import Architecture
from hfmarl.runs import storage
from hfmarl.runs.settings import Settings
from hfmarl.worlds.contract import Scenario
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.settings import Site

MEMBERS = "members.json"
BundleT = TypeVar("BundleT", bound="Bundle")


def _unchecked_unless_asked(stored: Any) -> Any:
    """An upgrade must not make a deployment release more, or act at random."""
    if isinstance(stored, dict) and isinstance(stored.get("adapt"), dict):
        return {**stored, "adapt": {"check_every": 0, **stored["adapt"]}}
    return stored


DeployedSettings = Annotated[Settings, BeforeValidator(_unchecked_unless_asked)]


class Bundle(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    folder: Path = Field(exclude=True)
    kind: Kind
    name: str
    federation: str
    """A random name for this federation, which every message carries."""
    site: str
    settings: DeployedSettings
    """Stored without the `sites` section: no member is told a site's true factors."""

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.folder / "keys")

    @property
    def state_folder(self) -> Path:
        return self.folder / "state"

    @cached_property
    def scenario(self) -> Scenario:
        return build_scenario(self.settings.scenario)

    def message_limit(self, rows: int) -> int:
        """Bytes in the largest honest message that carries weights or moments for `rows` followers or sites."""
        layout, model = self.scenario.layout, self.settings.model
        columns = Columns.of(layout)
        inputs = self.settings.scenario.slots_within(model.hops) * columns.variables
        constants = layout.context.shape[1] + columns.variables + 2
        gates = constants if model.gain_scheduling else 1
        network = Architecture(inputs, constants, model.hidden, layout.actions.size, gates)
        # A schema's factor model can have a base and a shift for each role, effect and cause.
        schema = len(layout.agents) * (64 + 24 * (columns.variables + 1) * (columns.causes + 4))
        return 2**20 + schema + 16 * rows * max(columns.with_bends**2, network.size)

    def save(self) -> None:
        self.state_folder.mkdir(parents=True, exist_ok=True)
        storage.write_json(self.folder / MANIFEST, self.model_dump(mode="json", exclude={"settings": {"sites"}}))


class Members(BaseModel):
    """Whose keys a head or a site accepts. It is read again while they run."""

    devices: dict[str, str] = {}
    """Each enrolled device's public key."""
    revoked_keys: list[str] = []
    """Of heads. Any other head that the authority signed may read this one's model."""

    @classmethod
    def read(cls, folder: Path) -> "Members":
        try:
            return cls.model_validate(storage.read_json(folder / MEMBERS))
        except ValidationError:
            raise storage.DamagedFileError(f"{folder / MEMBERS} is damaged. Copy it again from the operator.") from None

    def write(self, folder: Path) -> Path:
        storage.write_json(folder / MEMBERS, self.model_dump())
        return folder / MEMBERS


class HeadBundle(Bundle):
    kind: Literal["head"] = "head"
    trains: bool
    """False for a site that only joins: it takes its neighbour's policy, and estimates its own factors."""
    sources: list[str]
    fleet: Address
    peer: Address
    neighbours: dict[str, Address]
    devices: dict[str, list[int]]
    """The agents that each device hosts."""

    @property
    def max_bytes(self) -> int:
        return self.message_limit(self.settings.scenario.agent_count * max(len(self.sources), 1))


class DeviceBundle(Bundle):
    kind: Literal["device"] = "device"
    joins_late: bool
    """At a site that takes no part in training."""
    agents: list[int]
    head: Address
    hub: Address | None
    hub_name: str | None

    @property
    def max_bytes(self) -> int:
        return self.message_limit(len(self.agents))


class SiteBundle(Bundle):
    kind: Literal["site"] = "site"
    address: Address
    devices: dict[str, list[int]]
    trial: Site | None
    """The simulated world to serve; None where the plant is real and the hub only relays."""


_ANY_BUNDLE: TypeAdapter[Any] = TypeAdapter(
    Annotated[HeadBundle | DeviceBundle | SiteBundle, Field(discriminator="kind")]
)
_COMMANDS = {"head": "head", "device": "follower", "site": "site"}


def command_for(bundle: Bundle) -> str:
    return _COMMANDS[bundle.kind]


def load_bundle(folder: Path, expected: type[BundleT]) -> BundleT:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a bundle: it has no {MANIFEST}. `hfmarl deploy init` writes bundles.")
    stored = storage.read_json(folder / MANIFEST)
    del stored["format"]
    try:
        bundle = _ANY_BUNDLE.validate_python({**stored, "folder": folder})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:]))
        raise storage.DamagedFileError(f"{folder / MANIFEST} is damaged at {place}: {first['msg']}.") from None
    if not isinstance(bundle, expected):
        raise UserError(f"{folder} is the bundle of a {bundle.kind}. Run it with `hfmarl {command_for(bundle)}`.")
    return bundle


def load_all(folder: Path) -> list[Bundle]:
    """Every bundle of a deployment."""
    bundles = [load_bundle(path.parent, Bundle) for path in sorted(folder.glob(f"*/{MANIFEST}"))]
    if not bundles:
        raise UserError(f"{folder} holds no bundles. `hfmarl deploy init SCENARIO --out {folder}` writes them.")
    return bundles
