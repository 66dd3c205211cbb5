"""How heads reach one schema with no central server: each learns every site's evidence, then derives it."""

from collections.abc import Mapping, Sequence

from hfmarl.causal.evidence import Evidence
from hfmarl.causal.factor_fit import fit_factors
from hfmarl.causal.masks import discover
from hfmarl.causal.statistics import Moments
from hfmarl.federation.schema import Schema, shifting_effects
from hfmarl.federation.settings import SegmentScopes
from hfmarl.learning.settings import ModelSettings
from hfmarl.worlds.contract import Layout


class Agreement:
    """One head's side of it."""

    def __init__(self, known: Mapping[str, Moments], *, all_sites: Sequence[str]) -> None:
        self._all_sites = all_sites
        self.known = dict(known)
        self.news = dict(self.known)
        """What to pass on in the next round: the evidence first heard in the last one."""

    def hear(self, messages: Sequence[Mapping[str, Moments]]) -> None:
        self.news = {site: heard for message in messages for site, heard in message.items() if site not in self.known}
        self.known |= self.news

    @property
    def complete(self) -> bool:
        return self.known.keys() >= set(self._all_sites)

    def schema(
        self, layout: Layout, model: ModelSettings, scopes: SegmentScopes, public_masks: Mapping[str, Sequence[str]]
    ) -> Schema:
        # One fixed order of sites gives every head the same sums, and so the same digest.
        sites = [self.known[site] for site in self._all_sites]
        discovery = discover([Evidence.of_site(site) for site in sites], layout, public_masks)
        factor_model = fit_factors(
            sites, discovery, shifting_effects(discovery.masks, acr=model.acr, steps=model.policy_steps), layout
        )
        return Schema.build(layout, discovery.masks, factor_model, model, scopes)
