"""What a device keeps on its disk beside its ledger: saved policies and the operator's wishes. Never an episode."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from hfmarl.deployment.bundle import DeviceBundle, load_bundle
from hfmarl.deployment.status import read_status
from hfmarl.errors import UserError
from hfmarl.runs import storage

POLICIES_KEPT = 8


class Control(BaseModel):
    """Set by `hfmarl policy`. A frozen device acts on fixed weights, and neither learns nor explores."""

    frozen: bool = False
    version: int | None = None
    """A saved policy to go back to."""

    @staticmethod
    def _path(bundle: DeviceBundle) -> Path:
        return bundle.state_folder / "control.json"

    @classmethod
    def read(cls, bundle: DeviceBundle) -> "Control":
        try:
            return cls.model_validate(storage.read_json(cls._path(bundle))) if cls._path(bundle).exists() else cls()
        except (UserError, ValidationError):
            # The operator wanted something, and holding still is the safe guess.
            return cls(frozen=True)

    def write(self, bundle: DeviceBundle) -> None:
        storage.write_json(self._path(bundle), self.model_dump())


class Policies:
    """The last few states of a device's followers, by the head's version."""

    def __init__(self, bundle: DeviceBundle) -> None:
        self._folder = bundle.state_folder / "policies"

    def versions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.safetensors") if path.stem.isdecimal())

    def save(self, version: int, tensors: dict[str, Tensor], details: dict[str, Any]) -> None:
        """Later versions, which a rollback left behind, go: a restart takes the highest."""
        storage.write_tensors(self._path(version), tensors, details)
        saved = self.versions()
        kept = [other for other in saved if other <= version][-POLICIES_KEPT:]
        for old in set(saved) - set(kept):
            self._path(old).unlink(missing_ok=True)

    def load(self, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return storage.read_tensors(self._path(version))

    def _path(self, version: int) -> Path:
        return self._folder / f"{version:09}.safetensors"


def set_frozen(folder: Path, *, frozen: bool) -> None:
    bundle = load_bundle(folder, DeviceBundle)
    Control(frozen=frozen, version=Control.read(bundle).version if frozen else None).write(bundle)


def roll_back(folder: Path, version: int | None) -> int:
    """Freeze on a saved policy: the given one, or the one before that which is in use."""
    bundle = load_bundle(folder, DeviceBundle)
    saved, control = Policies(bundle).versions(), Control.read(bundle)
    if version is None:
        # A running device saves only now and then, so it may be past the last that it saved.
        status = read_status(folder)
        running = status.get("version") if status["running"] else None
        in_use = max([*saved, running or 0]) if control.version is None else control.version
        earlier = [other for other in saved if other < in_use]
        if not earlier:
            raise UserError(f"{bundle.name} has no earlier policy saved. It has versions {saved}.")
        version = earlier[-1]
    if version not in saved:
        raise UserError(f"{bundle.name} has no policy of version {version} saved. It has versions {saved}.")
    Control(frozen=True, version=version).write(bundle)
    return version
