"""What the token loop may do with a model and its hooks: which texts run together, and how many."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from ..anatomy.models import context_length, float_size, text_config, vocabulary_size
from ..anatomy.parallel import from_all, is_split
from ..engine.engine import Engine
from ..hooks.demands import Demands
from ..room import free_memory_on
from ..variables.names import KEYS_AND_VALUES, V
from ..variables.variable import Point
from . import graphs
from .continuation import Continuation
from .recording import recorded_sites
from .sharing import Path

# On a CPU, more rows only take longer. Elsewhere, and with streamed weights, a step costs about the same for many.
_MOST_ROWS, _MOST_ROWS_ELSEWHERE = 128, 512
_SHARE_OF_MEMORY = 0.4  # of what is free, for the cache. It may grow to half as many rows again.
_COPIES_OF_LOGITS = 4
FEWEST_REPLAYS = 6  # making a graph takes about as long as two steps


@dataclass
class Suitability:
    """`shares_cache` is whether the model passed the check of the shared cache, and `confirm` checks packed prompts.

    `given_cache` has a user's cache under its argument's name. In a `mixed` loop, texts bring hooks and layouts of
    their own, and one that needs scores of attention would slow the others, so it runs alone.
    `replays_alike` checks a replayed step.
    """

    engine: Engine
    shares_cache: bool
    confirm: Callable[[], bool] = lambda: True
    is_mixed: bool = False
    given_cache: dict[str, Any] = field(default_factory=dict)
    replays_alike: Callable[[], bool] = lambda: False

    @cached_property
    def longest(self) -> int:
        return min(context_length(self.engine.model) or sys.maxsize, self.engine.shortcuts.longest_in_company)

    @cached_property
    def longest_packed(self) -> int:
        return self.engine.shortcuts.longest_packed

    @cached_property
    def most_rows(self) -> int:
        is_cpu = self.engine.device.type == "cpu" and self.engine.streamer is None
        return _MOST_ROWS if is_cpu else _MOST_ROWS_ELSEWHERE

    @cached_property
    def longest_shared(self) -> int:
        """The longest text that the shared cache takes: as far as it is known which keys each layer sees."""
        return (self.longest_packed if self._windows is None else self.longest) if self.shares_cache else 0

    @cached_property
    def earliest(self) -> Mapping[int, np.ndarray]:
        """As `Shortcuts.earliest`, but up to `longest_shared`."""
        if not self.shares_cache or self._windows is None:
            return self.engine.shortcuts.earliest
        tables = {size: _window(size, self.longest) for size in set(self._windows.values())}
        return {layer: tables[size] for layer, size in self._windows.items()}

    @cached_property
    def _windows(self) -> dict[int, int] | None:
        """The sliding windows by layer, if the model's own cache tells the same as its masks do as far as they go."""
        config, measured = text_config(self.engine.model), self.engine.shortcuts.earliest
        if self.longest <= self.longest_packed or getattr(config, "attention_chunk_size", None):
            return None
        layers = DynamicCache(config=config).layers
        sizes = {layer: size for layer, held in enumerate(layers) if (size := getattr(held, "sliding_window", None))}
        if sizes and (len(layers) != len(self.engine.anatomy.blocks) or self.longest == sys.maxsize):
            return None
        for layer in {*sizes, *measured}:
            told = _window(sizes.get(layer, self.longest_packed), self.longest_packed)
            if not (told == measured.get(layer, 0)).all():
                return None
        return sizes

    def may_join(self, text: Continuation) -> bool:
        """Whether a text can run on the shared cache."""
        if text.longest > self.longest_shared or self.given_cache:
            return False
        if not self.is_mixed:
            return True
        # A recording holds all rows of its pass, so in company a capture would grow with the other texts.
        is_plain = self._stand_alone(list(text.wiring.sites)) and not recorded_sites([text.layout])
        return is_plain and Demands(self.engine.model, text.wiring).allows_row_by_row

    def may_pack(self, texts: Collection[Continuation]) -> bool:
        """Whether several prompts can be read as one row."""
        read = [point for point in self._recorded(texts) if not point.variable.has_keys]
        is_allowed = self._stand_alone([*self.engine.wiring.sites, *read]) and self.engine.demands.allows_row_by_row
        return is_allowed and self._is_confirmed

    @cached_property
    def _is_confirmed(self) -> bool:
        return self.confirm()

    def may_mix(self, texts: Collection[Continuation]) -> bool:
        """Whether that row may have tokens whose earlier ones it lacks. Their scores could not be shown."""
        return not any(point.variable.has_keys for point in self._recorded(texts))

    def may_share(self, texts: Collection[Continuation]) -> bool:
        return self.may_pack(texts) and self.may_mix(texts)

    def may_replay(self, texts: Collection[Continuation]) -> bool:
        """Whether it is worth making a graph of a step for these texts, and nothing could tell."""
        if max(text.most - len(text.new) for text in texts) < FEWEST_REPLAYS:
            return False
        points = (*self.engine.wiring.sites, *self._recorded(texts))
        return not any(point.variable.has_keys for point in points) and self.replays_alike()

    @cached_property
    def has_graphs(self) -> bool:
        engine, device = self.engine, self.engine.device
        if not graphs.are_available(device) or torch.is_autocast_enabled(device.type):
            return False
        is_whole = all(weight.device == device for weight in engine.model.parameters()) and not is_split(engine.model)
        return is_whole and engine.streamer is None and engine.demands.allows_replay

    def fit_in_memory(self, paths: Mapping[Continuation, Path]) -> bool:
        """Whether the cache could hold all these texts at their longest."""
        prefixes = {prefix for path in paths.values() for prefix in path.prefixes}
        tokens = len(paths) * max(text.longest - path.held for text, path in paths.items())
        tokens += sum(prefix.stop - prefix.start for prefix in prefixes)
        return tokens * self._token_bytes + len(paths) * self._row_bytes <= self._budget

    @cached_property
    def _budget(self) -> float:
        free = free_memory_on(self.engine.device)
        return _SHARE_OF_MEMORY * (min(from_all(free)) if is_split(self.engine.model) else free)

    @cached_property
    def _row_bytes(self) -> int:
        return _COPIES_OF_LOGITS * 4 * (vocabulary_size(self.engine.model) or 0)

    @cached_property
    def _token_bytes(self) -> int:
        """A layer whose keys are not known is taken to have as many as queries."""
        anatomy = self.engine.anatomy
        widths = (
            anatomy.widths.get(Point(variable, layer)) or anatomy.widths.get(Point(V.QUERY_STATES, layer), (0,))
            for layer in range(len(anatomy.blocks))
            for variable in KEYS_AND_VALUES
        )
        return sum(map(math.prod, widths)) * float_size(self.engine.model)

    def _stand_alone(self, points: Sequence[Point]) -> bool:
        return all(point.variable.stands_alone(self.engine.anatomy.token_axes) for point in points)

    def _recorded(self, texts: Collection[Continuation]) -> Collection[Point]:
        return recorded_sites({text.layout for text in texts})


def _window(size: int, length: int) -> np.ndarray:
    return np.maximum(np.arange(length) - size + 1, 0)
