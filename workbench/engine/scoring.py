"""Score a batch, computing only the logits that the metric reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..hooks.passes import Wiring
from ..inputs.rows import Row
from ..variables.names import PER_HEAD, Point, V
from .batches import Batch
from .engine import Engine
from .forward import Logits

_READERS_OF_LOGITS = (Point(V.LOGITS), Point(V.UNREDUCED_LOSS))


def _last(_: Row) -> int:
    return -1


@dataclass(frozen=True)
class Scorer:
    """`score(logits, samples, the clean run's logits)` gives one number a row.

    The logits are (rows, vocab) at each row's `position`, of just the ids in `vocabulary` if that is set. With
    `reads_all_positions` they are (rows, position, vocab).
    """

    name: str
    fingerprint: str
    score: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    vocabulary: Tensor | None = None
    reads_all_positions: bool = False
    needs_clean: bool = False
    position: Callable[[Row], int] = _last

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
        places = [slots[self.position(row)] for row, slots in zip(batch.rows, batch.slots, strict=True)]
        ends = torch.tensor(places) - (batch.packing.bank.size if batch.packing else 0)
        hooked = {point for wiring in (first, engine.wiring, last) if wiring is not None for point in wiring.sites}
        wanted = None
        if not self.reads_all_positions and hooked.isdisjoint(_READERS_OF_LOGITS) and engine.takes("few_positions"):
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
        return self.score(logits, torch.tensor([row.sample for row in batch.rows], device=logits.device), clean)


def _sees_last_mlp(engine: Engine, point: Point) -> bool:
    if point.layer is None:
        return point.variable not in (V.POST_TOK_EMBEDDINGS, V.POST_POS_EMBEDDINGS)
    return point.layer == len(engine.anatomy.blocks) - 1 and point.variable not in (V.PRE_BLOCK, *PER_HEAD)


def gradients_of(scores: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Rows do not touch one another, so the gradient of their sum is each row's own. No weight's `.grad` changes."""
    if not scores.requires_grad:
        raise ValueError("The metric has no gradient: compute it from the logits with torch operations.")
    return torch.autograd.grad(scores.sum(), tensors, materialize_grads=True)
