"""The parents of one effect: add causes while any shows in the residual, then drop each that the rest make needless."""

from collections.abc import Sequence

import numpy as np

from hfmarl.causal.logged.causes import Cause, Rows, Values, mean_square
from hfmarl.causal.logged.independence import Dependence
from hfmarl.causal.logged.regression import EXACT, Fit
from hfmarl.causal.logged.sample import Sample
from hfmarl.causal.logged.screening import Screen

# A cause must explain this share of what is new in the effect, or else a good part of all that is unexplained.
# Significance alone would make an edge of every misfit where a mechanism has no noise.
NEGLIGIBLE = 5e-4
SHARE_OF_UNEXPLAINED = 0.3
# A cause that explains this share of what is new in the effect is more than trees could explain away.
OBVIOUS = 0.03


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

    def parents(self, start: Sequence[Cause] = ()) -> list[Cause]:
        """Of causes that the data cannot tell apart, the earliest in the sample stays."""
        found = list(start)
        while new := self._additions(self._fit(found)):
            found += new
        site = self._sample.site_cause
        # A shift can be spread thinly over many functions, so the site always gets the full test.
        if site and site not in found and self._surprise(site, found) > self._bar:
            found.append(site)
        doubtful = found
        while doubtful:
            surprise = {
                cause: self._surprise(cause, [kept for kept in found if kept is not cause]) for cause in doubtful
            }
            doubtful = [cause for cause in reversed(self._sample.causes) if surprise.get(cause, np.inf) <= self._bar]
            if doubtful:
                # One at a time: two causes that stand in for each other both fail while the other is given.
                weakest = min(doubtful, key=lambda cause: max(surprise[cause], 0))
                doubtful.remove(weakest)
                found.remove(weakest)
        return found

    def _fit(self, given: Sequence[Cause]) -> Fit:
        if self._latest is None or list(self._latest.given) != list(given):
            self._latest = Fit(self._sample, self._effect, tuple(given))
        return self._latest

    def _least_gain(self, residual: Rows) -> float:
        return max(min(NEGLIGIBLE * self._news, SHARE_OF_UNEXPLAINED * float(mean_square(residual))), EXACT)

    def _additions(self, fit: Fit) -> list[Cause]:
        """The cheapest looks come first."""
        screen = self._screen
        if mean_square(fit.rough) < EXACT:
            return []
        return (
            screen.plain(fit, fit.residual, self._least_gain(fit.residual))
            or screen.subtle(fit, fit.residual, self._least_gain(fit.residual))
            or (screen.plain(fit, fit.spread, NEGLIGIBLE * self._news) if self._has_spread else [])
        )

    def _surprise(self, cause: Cause, given: Sequence[Cause]) -> float:
        """-log p for the effect's mean and spread being independent of the cause."""
        sample, is_site = self._sample, cause is self._sample.site_cause
        if is_site and not sample.roles_span_sites:
            fit = Fit(sample, self._effect, given, by_role=False)
        else:
            fit = self._fit(given)
        test = Dependence(fit, cause)
        obvious = max(OBVIOUS * self._news, 0.1 * float(mean_square(fit.rough)))
        if not is_site and (surprise := test.surprise(fit.rough, obvious)) > self._bar:
            return surprise
        surprise = test.surprise(fit.residual, self._least_gain(fit.residual))
        if surprise <= self._bar and self._has_spread:
            surprise = max(surprise, test.surprise(fit.spread, NEGLIGIBLE * self._news))
        return surprise
