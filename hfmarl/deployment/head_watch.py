"""What a head knows of its site's factors since their first estimate. It has a file beside the checkpoint."""

from collections import deque
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from hfmarl.causal.drift import Pools
from hfmarl.causal.factors import Estimate
from hfmarl.causal.readings import Readings
from hfmarl.deployment.bundle import HeadBundle
from hfmarl.errors import UserError
from hfmarl.federation.head import Head
from hfmarl.runs import storage
from hfmarl.runs.results import factor_summary, factors_outside

SURVEYS_LISTED = 16


class WatchRecord(BaseModel):
    checks: int = 0
    drifts: int = 0
    last_drift_slot: int | None = None
    moved: list[str] = []
    """Factors that have drifted, and are not yet estimated again."""
    missed_by: list[str] = []
    """The devices that sent nothing for the last check or refit."""
    due_slot: int = 0
    version: int | None = None
    """Of the policy that played the reference."""
    estimate: list[list[float]] | None = None


class Watch:
    """`head.factors` keeps each site's first estimate, since that is what training covered."""

    def __init__(self, bundle: HeadBundle) -> None:
        self._bundle, self._path = bundle, bundle.state_folder / "watch.safetensors"
        self.record = WatchRecord()
        self.pools: Pools | None = None
        self.problem: str | None = None
        self.paused: str | None = None
        self.surveyed: deque[tuple[int, int]] = deque(maxlen=SURVEYS_LISTED)
        """The first and end slots of the latest surveys, in which the plant may not act as usual."""
        if self._path.exists():
            try:
                tensors, details = storage.read_tensors(self._path)
            except UserError as error:
                self.problem = f"{error} The site is not checked for drift until that file is restored."
            else:
                self.record = WatchRecord.model_validate(details["record"])
                parts: dict[str, dict[str, Tensor]] = {}
                for key, values in tensors.items():
                    pool, name = key.split(".")
                    parts.setdefault(pool, {})[name] = values
                self.pools = Pools(**{pool: Readings(**readings) for pool, readings in parts.items()})

    def keep(self, pools: Pools) -> None:
        self.pools = pools
        kept = {pool: vars(readings) for pool, readings in vars(pools).items() if readings}
        tensors = {f"{pool}.{name}": values for pool, parts in kept.items() for name, values in parts.items()}
        storage.write_tensors(self._path, tensors, {"record": self.record.model_dump()})

    def sources(self, head: Head) -> list[Estimate]:
        return [head.factors[site] for site in sorted(head.factors) if site in self._bundle.sources]

    def status(self, head: Head | None, given: Estimate | None, silent: list[str]) -> dict[str, Any]:
        if head is None or given is None:
            return {}
        estimate = Estimate.from_lists(self.record.estimate) if self.record.estimate else given
        drift = self.record.model_dump(include={"checks", "drifts", "last_drift_slot", "moved", "missed_by"})
        paused = f"{silent[0]} is out of contact." if silent else self.paused
        if self.pools is None:
            paused = f"They need the site's first readings in {self._path}. Restore it; release 0.1.0 kept none."
        return {
            "factors": factor_summary(head.schema, estimate),
            "outside": factors_outside(head.schema, estimate, self.sources(head)),
            "surveyed_slots": list(self.surveyed),
            "drift": drift | {"paused": paused} if self._bundle.settings.adapt.check_every else None,
        }
