"""Score a batch, computing only the logits that the metric reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..hooks.wiring import Wiring
from ..inputs.rows import Row
from ..variables.names import V
from ..variables.variable import Point
from .batches import Batch
from .engine import Engine
from .forward import Logits


def last_position(row: Row) -> int:
    return len(row.ids) - 1


@dataclass(frozen=True)
class Scorer:
    """`score(logits, samples, the clean run's logits)` gives one number a row.

    The logits are (rows, vocab) at each row's `position` (from 0), of just the ids in `vocabulary` if that is set. With
    `reads_all_positions` they are (rows, position, vocab).
    """

    name: str
    fingerprint: str
    score: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    vocabulary: Tensor | None = None
    reads_all_positions: bool = False
    needs_clean: bool = False
    position: Callable[[Row], int] = last_position

    def logits(
        self,
        engine: Engine,
        batch: Batch,
        first: Wiring | None = None,
        last: Wiring | None = None,
        last_mlp: bool = False,
        **options: Any,
    ) -> Tensor:
        """Run the batch, for the logits that `score` takes. `last_mlp` is for jobs that confirm shortcuts."""
        ends = batch.tokens_at(self.position)
        hooked = {point for wiring in (first, engine.wiring, last) if wiring is not None for point in wiring.sites}
        wanted = None
        if not self.reads_all_positions and may_trim_logits(engine, hooked):
            vocabulary = self.vocabulary if self.vocabulary is not None and engine.takes("few_logits") else None
            trims = last_mlp and not any(_sees_last_mlp(engine, point) for point in hooked) and engine.takes("last_mlp")
            wanted = Logits(ends, vocabulary, engine.shortcuts.last_mlp if trims else ())
        logits = engine.run(batch, first=first, last=last, logits=wanted, **options)
        assert logits is not None
        if not self.reads_all_positions:
            if wanted is None:
                logits = logits.flatten(0, 1)[ends]
            if self.vocabulary is not None and (wanted is None or wanted.vocabulary is None):
                logits = logits[:, self.vocabulary]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def of(self, logits: Tensor, batch: Batch, clean: Tensor | None = None) -> Tensor:
        return self.score(logits, torch.tensor([row.sample for row in batch.rows], device="cpu"), clean)


def may_trim_logits(engine: Engine, hooked: Iterable[Point]) -> bool:
    """Whether a pass with hooks at these points may unembed only some of its tokens."""
    return not any(_sees_logits(engine, point) for point in hooked) and engine.takes("few_positions")


def _sees_logits(engine: Engine, point: Point) -> bool:
    if point.variable.dims is None:  # any module outside the blocks might
        return not any(f"{point.variable}.".startswith(f"{block}.") for block in engine.anatomy.blocks)
    return point.variable in (V.LOGITS, V.UNREDUCED_LOSS)


def _sees_last_mlp(engine: Engine, point: Point) -> bool:
    if point.layer is None:
        return point.variable.dims is None or point.variable.is_after_blocks
    return point.layer == len(engine.anatomy.blocks) - 1 and not (
        point.variable == V.PRE_BLOCK or point.variable.has_heads
    )


def gradients_of(scores: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Rows do not touch one another, so the gradient of their sum is each row's own. No weight's `.grad` changes."""
    if not scores.requires_grad:
        raise ValueError("The metric has no gradient: compute it from the logits with torch operations.")
    # Given tensors in place of edges, torch would run the backward pass outside the mode that widens 16-bit weights.
    total = scores.sum()
    found = torch.autograd.grad([get_gradient_edge(total)], list(map(get_gradient_edge, tensors)), allow_unused=True)
    return tuple(torch.zeros_like(x) if slope is None else slope for x, slope in zip(tensors, found, strict=True))
