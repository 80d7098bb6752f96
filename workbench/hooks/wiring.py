"""Hooks resolved against one model: where each point is, and which hooks are called there.

A wiring has only the model's own points. A hook on a derived variable stands in the chain of that variable's source.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..anatomy.sites import DerivedSite, Site, Sites
from ..variables.variable import Point
from .context import HookContext, SharedState
from .hook import Hook, InternalHook, LazyHook

Link = tuple[Hook, SharedState]

NO_STATE = SharedState()


@dataclass(frozen=True)
class Wiring:
    """`chains` has the hooks at each point in their order, each with the state that it shares."""

    sites: Mapping[Point, Site] = field(default_factory=dict)
    chains: Mapping[Point, tuple[Link, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, sites: Sites, link_at: Callable[[Point], Link]) -> Wiring:
        own: Sites = {}
        chains: dict[Point, tuple[Link, ...]] = defaultdict(tuple)
        for point, site in sites.items():
            own |= dict(site.parts) if isinstance(site, DerivedSite) else {point: site}
            chains[point.source] += (link_at(point),)
        return cls(own, {point: chains[point] for point in own})

    def __add__(self, later: Wiring) -> Wiring:
        sites = {**self.sites, **later.sites}
        return Wiring(sites, {point: self.chains.get(point, ()) + later.chains.get(point, ()) for point in sites})

    def only(self, keep: Callable[[Point], bool]) -> Wiring:
        sites = {point: site for point, site in self.sites.items() if keep(point)}
        return Wiring(sites, {point: self.chains[point] for point in sites})

    def of_tokenwise_hooks(self) -> Wiring:
        chains = {point: tuple(link for link in chain if link[0].tokenwise) for point, chain in self.chains.items()}
        return Wiring(self.sites, chains)

    def hooks(self) -> list[tuple[Point, Hook]]:
        return [(point, hook) for point, chain in self.chains.items() for hook, _ in chain]


def internal_wiring(sites: Sites, fn: Callable[[Any, HookContext], Tensor | None], lazy: bool = False) -> Wiring:
    """A function of the library's own, at each of these sites.

    If `lazy`, it gets a derived variable as a `DerivedValue`, through which it also makes any change.
    """
    kind = LazyHook if lazy else InternalHook
    return Wiring.of(sites, lambda point: (kind(point.variable, fn), NO_STATE))
