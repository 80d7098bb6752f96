"""Hooks resolved against one model: where each point is, and which hooks are called there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..anatomy.sites import Site, Sites
from ..variables.variable import Point
from .context import SharedState
from .hook import Hook, HookFunction, InternalHook

Link = tuple[Hook, SharedState]

_NO_STATE = SharedState()


@dataclass(frozen=True)
class Wiring:
    """`chains` has the hooks at each point in their order, each with the state that it shares."""

    sites: Mapping[Point, Site] = field(default_factory=dict)
    chains: Mapping[Point, tuple[Link, ...]] = field(default_factory=dict)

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


def internal_wiring(sites: Sites, fn: HookFunction) -> Wiring:
    """A function of the library's own, at each of these sites."""
    return Wiring(sites, {point: ((InternalHook(point.variable, fn), _NO_STATE),) for point in sites})
