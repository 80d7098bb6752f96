"""Steps of the token loop as a CUDA graph. A GPU computes a step several times as fast as Python can ask for it.

A graph has fixed shapes and runs no Python. So a step is padded to a number of rows that seldom changes, reads all of
the cache's room under a mask, and learns its tokens and positions from one tensor, which is overwritten for each step.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..anatomy.sites import NotFoundError
from ..anatomy.trials import is_trial
from ..transfers import Constants
from . import graphs
from .cache import FixedAttention, SharedCache
from .continuation import Piece
from .passes import SharedPasses
from .pieces import Pieces
from .recording import Recording
from .suitability import Suitability

_FEWEST_ROWS = 8  # fewer would hardly be faster
_ROWS_FACTOR = 4  # between one number of rows and the next


class Replays:
    """The first step of a form runs as usual, the second becomes a graph, and later ones replay it."""

    def __init__(self, suits: Suitability, cache: SharedCache, passes: SharedPasses) -> None:
        self._suits, self._cache, self._passes = suits, cache, passes
        self.close()

    def close(self) -> None:
        self._form: Hashable = None
        self._graph: _Graph | None = None
        self._constants = Constants()

    def run(self, steps: Sequence[Piece]) -> tuple[Tensor, Recording | None] | None:
        """What `SharedPasses.run` gives for the newest token of every text, or None if that must run them."""
        if not self._suits.has_graphs:
            return None
        cache, (rows, _) = self._cache, self._cache.room
        while rows // _ROWS_FACTOR >= max(len(steps), _FEWEST_ROWS):
            rows //= _ROWS_FACTOR
        path = cache.paths[steps[0].text]
        if any(cache.paths[text].prefixes != path.prefixes or text.wiring.sites for text in cache.texts):
            return None
        form = rows, cache.moves, *path.prefixes, frozenset(text.layout for text in cache.texts)
        if form != self._form and not self._suits.may_replay(cache.texts):
            return None
        # A spare row writes to the first of its own columns, which the next text in that row overwrites.
        spare = [steps[0]._replace(start=path.held)] * (rows - len(steps))
        pieces = Pieces([*steps, *spare], False, cache.device, len(spare))
        if form != self._form:
            self.close()
            self._form = form
            logits, recording = self._forward(pieces)
            if is_trial.get() and graphs.makes_the_host_wait(partial(self._forward, pieces)):
                raise NotFoundError("the host waits for the GPU inside a pass")
        else:
            self._graph = self._graph or _Graph(pieces, self._forward, cache.device)
            logits, recording = self._graph.run(pieces)
            self._passes.reach(steps)
        return logits[: len(steps)], recording

    def _forward(self, pieces: Pieces) -> tuple[Tensor, Recording | None]:
        positions = pieces.tokens.positions
        with self._constants.kept():
            return self._passes.forward(pieces, FixedAttention(self._cache, positions), records=True)


class _Graph:
    def __init__(
        self, pieces: Pieces, forward: Callable[[Pieces], tuple[Tensor, Recording | None]], device: torch.device
    ) -> None:
        self._inputs, self._tokens = pieces.table_on_device, pieces.tokens  # the graph reads their memory
        (self._logits, self._recording), self._replay = graphs.make(partial(forward, pieces), device)

    def run(self, pieces: Pieces) -> tuple[Tensor, Recording | None]:
        self._inputs.copy_(torch.from_numpy(pieces.table), non_blocking=True)
        self._replay()
        if (recording := copy.copy(self._recording)) is not None:
            recording.values = {point: x.clone() for point, x in recording.values.items()}
        return self._logits.clone(), recording
