"""A model as a graph: groups of nodes in the order of a pass, and the edges between them.

Edges are numbered stage by stage, and within a stage receiver by receiver.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ...graphs import summed
from .receivers import Receivers
from .senders import Senders

_ENDS = ("sender", "receiver")


@dataclass(frozen=True)
class Stage:
    """A part of the model whose `senders` depend on nothing but its `receivers`.

    There is an edge to each of its receivers from each sender of the stages that it `reads`. The first stage is the
    embedding, which has no receivers, and the last is the logits, which have no senders.
    """

    receivers: Receivers | None
    senders: Senders | None
    reads: tuple[int, ...] = ()


@dataclass(frozen=True)
class Edges:
    """Some edges. Each has a stage, a receiver among that stage's, and a sender among all of the graph's."""

    stages: np.ndarray
    receivers: np.ndarray
    senders: np.ndarray

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, which: np.ndarray) -> Edges:
        return Edges(self.stages[which], self.receivers[which], self.senders[which])


@dataclass(frozen=True)
class Graph:
    stages: tuple[Stage, ...]
    hidden: int
    attrs: Mapping[str, Any] = field(default_factory=dict)  # what a result needs to tell which node an edge enters

    @cached_property
    def senders(self) -> dict[int, Senders]:
        return {at: stage.senders for at, stage in enumerate(self.stages) if stage.senders is not None}

    @cached_property
    def receivers(self) -> dict[int, Receivers]:
        return {at: stage.receivers for at, stage in enumerate(self.stages) if stage.receivers is not None}

    @cached_property
    def stage_of(self) -> np.ndarray:
        """For each sender."""
        return np.repeat(list(self.senders), [len(group.names) for group in self.senders.values()])

    def sent_by(self, stage: int) -> slice:
        return slice(*self.stage_of.searchsorted([stage, stage + 1]).tolist())

    def read_by(self, stage: int) -> np.ndarray:
        """The senders that have edges to a stage."""
        return np.flatnonzero(np.isin(self.stage_of, self.stages[stage].reads))

    @property
    def size(self) -> int:
        return sum(len(group.names) * len(self.read_by(stage)) for stage, group in self.receivers.items())

    def edges(self) -> Edges:
        blocks = [
            np.stack(np.meshgrid(stage, np.arange(len(group.names)), self.read_by(stage), indexing="ij")).reshape(3, -1)
            for stage, group in self.receivers.items()
        ]
        return Edges(*np.concatenate(blocks, axis=1))

    def coords(self, edges: Edges) -> dict[str, Any]:
        """The labels of an axis of these edges. An edge has the same number in every result."""
        places = edges.receivers + self._receiver_stages.searchsorted(edges.stages)
        senders, receivers = (names.to_numpy() for names in self._names)
        numbers = np.cumsum(self._connected).reshape(self._connected.shape)[places, edges.senders] - 1
        return {"edge": numbers, "sender": ("edge", senders[edges.senders]), "receiver": ("edge", receivers[places])}

    def find(self, given: Any) -> Edges:
        """The edges that the user names, in their order."""
        ends = ends_of(given)
        senders, places = (names.get_indexer(own) for names, own in zip(self._names, ends, strict=True))
        for end, names, own, found in zip(_ENDS, self._names, ends, (senders, places), strict=True):
            if (found < 0).any():
                raise ValueError(
                    f"This model's graph has no {end} {own[found.argmin()]!r}. Its {end}s are {names[0]!r}, "
                    f"{names[1]!r} and so on to {names[-1]!r}. Edges belong to the model and the hooks that they were "
                    "found with."
                )
        if not (exists := self._connected[places, senders]).all():
            sender, receiver = (own[exists.argmin()] for own in ends)
            raise ValueError(f"There is no edge from {sender!r} to {receiver!r}, which does not read what that adds.")
        stages = self._receiver_stages[places]
        return Edges(stages, places - self._receiver_stages.searchsorted(stages), senders)

    @cached_property
    def _receiver_stages(self) -> np.ndarray:
        return np.repeat(list(self.receivers), [len(group.names) for group in self.receivers.values()])

    @cached_property
    def _connected(self) -> np.ndarray:
        """(receiver, sender)."""
        return np.stack([np.isin(self.stage_of, stage.reads) for stage in self.stages])[self._receiver_stages]

    @cached_property
    def _names(self) -> list[pd.Index]:
        sides = (self.senders.values(), self.receivers.values())
        return [pd.Index([name for group in groups for name in group.names], dtype=object) for groups in sides]


def ends_of(given: Any) -> list[np.ndarray]:
    """The names of the senders, and of the receivers."""
    if isinstance(given, xr.DataArray | xr.Dataset):
        if "position" in given.dims:
            raise ValueError("An edge is patched at all positions alike. Sum the scores first: edges.sum('position').")
        if isinstance(given, xr.Dataset):
            return ends_of(given.to_dataframe())
        if set(_ENDS) <= set(given.coords):
            is_in = _is_present(given)
            return [given[end].values.astype(object).ravel()[is_in] for end in _ENDS]
    elif isinstance(given, pd.DataFrame):
        if set(_ENDS) <= set(given.columns):
            if (blank := given.select_dtypes("number").isna().any()).any():
                raise ValueError(
                    f"Some of these edges have no {blank.idxmax()}, so it is unclear whether they are in the circuit. "
                    "Leave them out with .dropna(), or pass only the columns sender and receiver."
                )
            return [given[end].to_numpy(object) for end in _ENDS]
    elif isinstance(given, list | tuple | set | frozenset) and all(map(_is_two_names, given)):
        return list(np.array(list(given), object).reshape(-1, 2).T)
    raise TypeError(
        "`edges` is a selection from the result of wb.edge_attribution, a table with the columns sender and receiver, "
        f"or a list such as [('embed', 'mlp 0'), ('mlp 0', 'logits')]. This {type(given).__name__} is none of them."
    )


def _is_present(edges: xr.DataArray) -> np.ndarray:
    """An edge is absent if `where` has blanked it, or if the array is a mask that rules it out."""
    edges = summed(edges) if edges.ndim > 1 else edges  # it refuses several circuits in one array
    return np.ravel(edges.values if edges.dtype == bool else edges.notnull().values)


def _is_two_names(edge: Any) -> bool:
    return isinstance(edge, list | tuple) and len(edge) == 2 and all(isinstance(name, str) for name in edge)
