"""The parents of one effect: add causes while any shows in the residual, then drop each that the rest make needless."""

from collections.abc import Sequence

import numpy as np

from hfmarl.causal.logged.causes import Cause, Rows, Values, mean_square
from hfmarl.causal.logged.independence import Dependence
from hfmarl.causal.logged.regression import EXACT, Fit, Needs
from hfmarl.causal.logged.sample import Sample
from hfmarl.causal.logged.screening import Screen

# A cause must explain this share of what is new in the effect, or else a good part of all that is unexplained.
# Significance alone would make an edge of every misfit where a mechanism has no noise.
NEGLIGIBLE = 5e-4
SHARE_OF_UNEXPLAINED = 0.3
# A cause that explains this share of what is new in the effect is more than trees could explain away.
OBVIOUS = 0.03
FAINT = 0.005


class Search:
    def __init__(self, sample: Sample, screen: Screen, effect: Values, past: Values | None, level: float) -> None:
        """`past` is the effect one step earlier, and `level` the chance of a false edge in each test."""
        self._sample, self._screen, self._bar = sample, screen, -float(np.log(level))
        effect = (effect - effect.mean()) / effect.std()
        self._effect: Rows = effect.astype(np.float32)
        self._has_spread = len(np.unique(effect)) > 2
        # A slow variable is mostly its own past, which must not make its other causes look small.
        self._news = (
            1.0 if past is None or not past.std() else max(1 - float(np.corrcoef(effect, past)[0, 1]) ** 2, EXACT)
        )
        self._latest: Fit | None = None
        self._needs = Needs()

    def parents(self) -> list[Cause]:
        """Of causes that the data cannot tell apart, the earliest in the sample stays."""
        found: list[Cause] = []
        while new := self._additions(self._fit(found)):
            found += new
        self._needs = self._fit(found).helped
        site = self._sample.site_cause
        # A shift can be spread thinly over many functions, so the site always gets the full test.
        if site and site not in found and self._surprise(site, found) > self._bar:
            found.append(site)
        found = self._pruned(found)
        return self._without_borrowed_shift(site, found) if site and site in found else found

    def _without_borrowed_shift(self, site: Cause, found: list[Cause]) -> list[Cause]:
        """A faint shift may be that of several causes which shift, and are each too weak to be found."""
        others = [cause for cause in found if cause is not site]
        fit = self._fit(others)
        if not self._sample.roles_span_sites or self._shows(Dependence(fit, site), fit, FAINT * self._news):
            return found
        widened = [*others, *(cause for cause in self._screen.suspects(fit, fit.rough) if cause is not site)]
        return self._pruned(widened) if self._surprise(site, widened) <= self._bar else found

    def _shows(self, test: Dependence, fit: Fit, least_gain: float) -> bool:
        if test.surprise(fit.rough, least_gain) > self._bar:
            return True
        return self._has_spread and test.surprise(fit.rough_spread, least_gain) > self._bar

    def _pruned(self, found: list[Cause]) -> list[Cause]:
        surprise = {cause: self._surprise(cause, found) for cause in reversed(self._sample.causes) if cause in found}
        doubtful = [cause for cause in surprise if surprise[cause] <= self._bar]
        # One at a time: two causes that stand in for each other both fail while the other is given.
        for place, cause in enumerate(sorted(doubtful, key=lambda cause: max(surprise[cause], 0))):
            if place == 0 or self._surprise(cause, found) <= self._bar:
                found.remove(cause)
        return found

    def _fit(self, given: Sequence[Cause], needs: Needs | None = None) -> Fit:
        if self._latest is None or list(self._latest.given) != list(given):
            self._latest = Fit(self._sample, self._effect, tuple(given), needs or Needs())
        return self._latest

    def _least_gain(self, residual: Rows) -> float:
        return max(min(NEGLIGIBLE * self._news, SHARE_OF_UNEXPLAINED * float(mean_square(residual))), EXACT)

    def _obvious_gain(self, fit: Fit) -> float:
        return OBVIOUS * max(self._news, float(mean_square(fit.rough)))

    def _additions(self, fit: Fit) -> list[Cause]:
        """The cheapest looks come first."""
        screen, negligible = self._screen, NEGLIGIBLE * self._news
        if mean_square(fit.rough) < EXACT:
            return []
        found = (
            screen.plain(fit, fit.rough, self._obvious_gain(fit))
            or screen.plain(fit, fit.residual, self._least_gain(fit.residual))
            or screen.subtle(fit, fit.residual, self._least_gain(fit.residual))
        )
        if not found and self._has_spread and screen.plain(fit, fit.rough_spread, negligible):
            return screen.plain(fit, fit.spread, negligible)
        return found

    def _surprise(self, cause: Cause, found: Sequence[Cause]) -> float:
        """-log p for the effect's mean and spread being independent of the cause, given the others found."""
        sample, given = self._sample, [other for other in found if other is not cause]
        if cause is not sample.site_cause:
            fit = self._fit(given, self._needs)
        elif sample.roles_span_sites:
            fit = self._fit(given)
        else:
            fit = Fit(sample, self._effect, given, Needs(), by_role=False)
        test, negligible = Dependence(fit, cause), NEGLIGIBLE * self._news
        if (
            cause is not sample.site_cause
            and (surprise := test.surprise(fit.rough, self._obvious_gain(fit))) > self._bar
        ):
            return surprise
        surprise = test.surprise(fit.residual, self._least_gain(fit.residual))
        if surprise <= self._bar and self._has_spread and test.surprise(fit.rough_spread, negligible) > self._bar:
            return max(surprise, test.surprise(fit.spread, negligible))
        return surprise
