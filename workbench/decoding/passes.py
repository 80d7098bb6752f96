"""Run the model's own `forward` on pieces of texts: many on the shared cache, or one on a cache of the model's own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from ..anatomy.attention import InterfaceCall
from ..anatomy.caches import PlainCache
from ..anatomy.operations import items_of
from ..anatomy.overrides import Wrapper
from ..anatomy.running import main_output, run_on
from ..anatomy.sites import Sites
from ..anatomy.taps import Steps
from ..engine.batches import Batch
from ..engine.engine import Engine
from ..engine.forward import Logits
from ..engine.kernels import faster_modules
from ..engine.placeholder import placeholder_mask
from ..engine.scoring import may_trim_logits
from ..hooks.context import HookContext
from ..hooks.passes import Pass
from ..hooks.wiring import Wiring, internal_wiring
from ..inputs.rows import Row
from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point
from .cache import CachedAttention, FixedAttention, SharedCache
from .continuation import Continuation, Piece
from .pieces import Pieces
from .prefill import Prefill
from .recording import Recording, recorded_sites


def own_sites(texts: Sequence[Continuation]) -> Sites:
    return {point: site for text in texts for point, site in text.wiring.sites.items()}


class SharedPasses:
    """Passes on a `SharedCache`. Their taps stay on between steps, as putting them on costs a sixth of a step."""

    def __init__(self, engine: Engine, cache: SharedCache) -> None:
        self._engine, self._cache, self._stack = engine, cache, ExitStack()
        self._pass: Pass | None = None
        self._tapped: Any = None
        self._longest = 0
        self._matrices = _matrices_by_block(engine)

    def close(self) -> None:
        if self._pass is not None:
            self._engine.note(self._pass.visited, self._longest)
        self._stack.close()
        self._pass = self._tapped = None

    def tap(self, texts: Sequence[Continuation]) -> None:
        """Get ready for the hooks and captures of these texts."""
        self._sites = own_sites(texts), recorded_sites({text.layout for text in texts})

    def run(self, steps: Sequence[Piece], prefill: Prefill | None, records: bool) -> tuple[Tensor, Recording | None]:
        """The logits (token, vocab) that the pieces want, in their order, and what was recorded."""
        prompts = prefill.pieces if prefill else []
        pieces = Pieces([*steps, *prompts], bool(prompts) and len(steps) + len(prompts) > 1, self._engine.device)
        wrappers = self._for_twins(len(steps), prefill) if prefill else {}
        return self.forward(pieces, CachedAttention(self._cache, steps, prefill), records, wrappers)

    def reach(self, pieces: Sequence[Piece]) -> None:
        """Note how far the texts have got, for the error about an edit at a position that none has reached."""
        self._longest = max(self._longest, *(piece.stop for piece in pieces))

    def forward(
        self,
        pieces: Pieces,
        attention: CachedAttention | FixedAttention,
        records: bool,
        wrappers: Mapping[str, Wrapper] | None = None,
    ) -> tuple[Tensor, Recording | None]:
        engine, self._pieces, self._attention = self._engine, pieces, attention
        self._recording = (
            Recording(pieces.tokens.shape, engine.anatomy.token_axes) if records and self._sites[1] else None
        )
        self.reach(pieces.pieces)
        tokens, run = pieces.tokens, self._standing_pass()
        is_all = all(piece.wanted == len(piece.ids) for piece in pieces.pieces)
        self._wanted = None if is_all else pieces.wanted
        mask = placeholder_mask(*tokens.shape, engine.device)
        assert tokens.ids is not None
        with ExitStack() as stack:
            for path, wrapper in (wrappers or {}).items():
                stack.enter_context(run.taps.around(path, "forward", wrapper, outermost=True))
            stack.enter_context(run.again(tokens))
            output = run_on(engine.model, tokens.ids, position_ids=tokens.positions, attention_mask=mask)
        run.require_visits()
        logits = main_output(output).flatten(0, 1)
        return (
            logits if self._trims or self._wanted is None else logits[self._wanted.to(logits.device)]
        ), self._recording

    def _standing_pass(self) -> Pass:
        engine, (own, recorded) = self._engine, self._sites
        if self._pass is None or self._tapped != (own.keys(), recorded.keys()):
            self.close()
            # Only a hook gets a derived variable. Any other is kept at less cost, after the hooks.
            derived = {point: site for point, site in recorded.items() if point.variable.is_derived}
            wiring = engine.wiring + internal_wiring(own, self._run_own_hooks)
            wiring += internal_wiring(derived, lambda x, ctx: self._keep(Point(ctx.variable, ctx.layer), x))
            wiring += Wiring({point: site for point, site in recorded.items() if point not in derived})
            self._pass, self._tapped = Pass(engine.model, wiring, self._pieces.tokens), (own.keys(), recorded.keys())
            self._pass.after_visit = self._keep
            taps, queries = self._pass.taps, engine.anatomy.sites_of(V.QUERY_STATES).items()
            taps.kernels = {site.path: partial(self._attend, point.layer or 0) for point, site in queries}
            taps.wrappers = faster_modules(engine.model) if engine.shortcuts.allows("faster_kernels") else {}
            self._trims = may_trim_logits(engine, wiring.sites)
            self._stack.enter_context(taps.standing())
            if self._trims and engine.anatomy.head is not None:
                self._stack.enter_context(taps.around(engine.anatomy.head, "forward", self._head, outermost=True))
        return self._pass

    def _attend(self, layer: int, call: InterfaceCall, scores: Collection[str], by_steps: Steps) -> Tensor:
        return self._attention.attend(layer, call, scores, by_steps)

    def _run_own_hooks(self, x: Tensor, ctx: HookContext) -> Tensor:
        return self._pieces.run_own_hooks(x, ctx)

    def _keep(self, point: Point, x: Tensor) -> None:
        if self._recording is not None and point in self._sites[1]:
            self._recording.keep(point, x)

    def _head(self, unembed: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
        return unembed(stream if self._wanted is None else stream.flatten(0, 1)[self._wanted.to(stream.device)][None])

    def _for_twins(self, steps: int, prefill: Prefill) -> dict[str, Wrapper]:
        """Wrappers that make the matrices of the early blocks multiply equal tokens once."""
        blocks, twins = prefill.twins()
        distinct, inverse = np.unique(np.concatenate([np.arange(steps), steps + twins]), return_inverse=True)
        if len(distinct) == len(inverse):
            return {}
        few, back = (to_device(x, self._engine.device) for x in (distinct, inverse))

        def once(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return multiply(x.index_select(1, few.to(x.device))).index_select(1, back.to(x.device))

        return {path: once for paths in self._matrices[:blocks] for path in paths}


def _matrices_by_block(engine: Engine) -> list[list[str]]:
    """The modules that are one matrix product for each token."""
    axes = engine.anatomy.token_axes
    return [
        [
            path
            for path, module in engine.model.get_submodule(block).named_modules(prefix=block)
            if type(module) in (nn.Linear, Conv1D) and axes.get(path) == 1
        ]
        for block in engine.anatomy.blocks
    ]


class OwnCache:
    """Passes over one text alone, on whatever cache the model makes: for all that cannot run on the shared one."""

    def __init__(self, engine: Engine, given: dict[str, Any] | None = None) -> None:
        """`given` has a cache to go on from, under the name of its argument."""
        self._engine, self._cache = engine, given or {}

    def cut(self, length: int) -> None:
        """Forget guesses. They are made only on a cache that can do so."""
        for cache in filter(None, map(PlainCache.of, self._cache.values())):
            cache.cut(length)

    def run(self, piece: Piece, records: bool) -> tuple[Tensor, Recording | None]:
        engine, text = self._engine, piece.text
        pieces, recorded = Pieces([piece], False, engine.device), recorded_sites([text.layout] if records else [])
        recording = Recording(pieces.tokens.shape, engine.anatomy.token_axes, piece.stop)
        wiring: Wiring = internal_wiring(own_sites([text]), pieces.run_own_hooks)
        wiring += internal_wiring(recorded, lambda x, ctx: recording.keep(Point(ctx.variable, ctx.layer), x))
        trims = may_trim_logits(engine, {*engine.wiring.sites, *wiring.sites})
        row = Row(text.prompt.number, np.empty(piece.stop))  # only its length is read
        batch = Batch([row], pieces.tokens, [], extras={"use_cache": True, **self._cache})
        wanted = Logits(pieces.wanted) if trims else None
        logits = engine.run(batch, last=wiring, logits=wanted, wrappers={"": self._keep_cache})
        assert logits is not None
        return (logits if trims else logits[0, -piece.wanted :]), recording if recorded else None

    def _keep_cache(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._cache = {name: item for name, item in items_of(output) if isinstance(item, Cache)}
        return output
