"""Keeps each episode slot to one use, which is why ε does not grow with training."""

from hfmarl.errors import PrivacyError
from hfmarl.privacy.accounting import Guarantee
from hfmarl.privacy.mechanism import NoiseSource, Release


class Ledger:
    def __init__(self, guarantee: Guarantee | None, *, next_slot: int = 0) -> None:
        self.guarantee = guarantee
        self.next_slot = next_slot

    def charge(self, slots: range, *, noise: NoiseSource, releases: int = 1) -> Release:
        """Spend a range of fresh slots in full, on `releases` noised means."""
        if not slots or slots.step != 1:
            raise PrivacyError(f"A release needs a run of consecutive episode slots, not {slots}.")
        if slots.start < self.next_slot:
            raise PrivacyError(
                f"Episode slots below {self.next_slot} are spent; using slot {slots.start} again would exceed ε."
            )
        self.next_slot = slots.stop
        return Release.under(self.guarantee, episodes=len(slots), count=releases, noise=noise)
