"""The filter that every release passes: a slot is used once, and no unit costs more than the budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hfmarl.errors import PrivacyError
from hfmarl.privacy.guarantee import WHOLE_BUDGET, Guarantee
from hfmarl.privacy.mechanism import NoiseSource, Release
from hfmarl.privacy.settings import Stage


@dataclass(frozen=True)
class Account:
    """What has been released of one site's data."""

    surveys: int = 0
    batches: int = 0
    spent: float = 0.0
    """The largest part of the budget that any one unit has cost."""


class Ledger:
    """For the followers in `roles` (all, by default) at each of `sites`, in that order."""

    def __init__(
        self,
        guarantee: Guarantee | None,
        *,
        sites: Sequence[str] = ("",),
        roles: Sequence[int] | None = None,
    ) -> None:
        self.guarantee, self.next_slot = guarantee, 0
        self.accounts = dict.fromkeys(sites, Account())
        self._roles = slice(None) if roles is None else list(roles)
        if guarantee and guarantee.unit == "device" and len(guarantee.parts[self._roles]) < len(guarantee.parts):
            raise PrivacyError("The device unit holds only for a device that hosts its whole site.")

    def affords(self, stages: Sequence[Stage], slots: range) -> bool:
        """Whether every site's budget has room for one batch of each of these stages."""
        return all(self.affords_at(site, stages, slots) for site in self.accounts)

    def affords_at(self, site: str, stages: Sequence[Stage], slots: range) -> bool:
        return self._spent_after(site, [self._cost(stage, site, slots) for stage in stages]) <= WHOLE_BUDGET

    def charge(self, slots: range, *, noise: NoiseSource, stage: Stage = "training", releases: int = 1) -> Release:
        """Spend a range of fresh slots on `releases` noised means. A site with no room left is not `allowed`."""
        if not slots or slots.step != 1:
            raise PrivacyError(f"A release needs a run of consecutive episode slots, not {slots}.")
        if slots.start < self.next_slot:
            raise PrivacyError(
                f"Episode slots below {self.next_slot} are spent; using slot {slots.start} again would exceed ε."
            )
        costs = [self._cost(stage, site, slots) for site in self.accounts]
        if stage != "training" and not self.affords([stage], slots):
            raise PrivacyError(f"The privacy budget has no room left for {stage}.")
        self.next_slot = slots.stop
        allowed = [self._book(site, stage, cost) for site, cost in zip(self.accounts, costs, strict=True)]
        guarantee = self.guarantee
        if guarantee is None:
            return Release(len(slots), releases, noise)
        parts = guarantee.parts[self._roles]
        return Release(
            len(slots),
            releases,
            noise,
            multipliers=torch.as_tensor(guarantee.multiplier_for(np.outer(costs, parts).ravel() / releases, stage)),
            allowed=torch.tensor(allowed).repeat_interleave(len(parts)),
            laplace=guarantee.uses_laplace(stage),
            gradients=stage == "training",
            device_size=len(parts) if guarantee.unit == "device" else None,
        )

    def _cost(self, stage: Stage, site: str, slots: range) -> float:
        if self.guarantee is None:
            return 0.0
        return self.guarantee.cost(stage, site, slots, batches_before=self.accounts[site].batches)

    def _spent_after(self, site: str, costs: Sequence[float]) -> float:
        """Every batch is of the same device, but of other episodes."""
        combine = sum if self.guarantee and self.guarantee.unit == "device" else max
        return combine([self.accounts[site].spent, *costs])

    def _book(self, site: str, stage: Stage, cost: float) -> bool:
        account, spent, training = self.accounts[site], self._spent_after(site, [cost]), stage == "training"
        if spent <= WHOLE_BUDGET:
            self.accounts[site] = Account(account.surveys + (not training), account.batches + training, spent)
        return spent <= WHOLE_BUDGET
