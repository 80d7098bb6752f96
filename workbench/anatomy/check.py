"""Check what discovery found on the model at hand, and refuse whatever fails. It costs two tiny forward passes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..variables.names import PER_HEAD, SCORES, V
from ..variables.variable import Point, Variable
from .rounding import agree, tolerance
from .running import is_out_of_memory
from .sites import Anatomy, AttentionFunction, Loss
from .trials import run_tapped


class Check:
    """`ids` are two rows that differ in their last two tokens, and `output` is what the plain model makes of them."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, ids: Tensor, output: Tensor) -> None:
        self.model, self.anatomy, self.ids, self.output = model, anatomy, ids, output
        self.tolerance = tolerance(model)
        self.seen: dict[Point, Tensor] = {}

    def run(self) -> None:
        output = self.output
        self.anatomy.causal = output.ndim == 3 and agree(output[0, :-2], output[1, :-2], self.tolerance / 4)
        self._read_all()
        # Weak or zero weights can hide from the output that a token sees later ones, but not from the pattern.
        self.anatomy.causal &= not any(
            x.triu(1).any() for point, x in self.seen.items() if point.variable == V.ATTN_PROBS
        )
        if not self.anatomy.causal:
            self.anatomy.refuse(Point(V.UNREDUCED_LOSS), "the model does not predict the next token")
        for layer in range(len(self.anatomy.blocks)):
            self._check_sums(layer)
            self._check_attention(layer)
        self._check_head()
        self._check_edits()

    def _tappable(self) -> list[Point]:
        return [point for point, site in self.anatomy.sites.items() if not isinstance(site, Loss)]

    def _refuse(self, variables: Iterable[Variable], layer: int | None, reason: str) -> None:
        for variable in variables:
            self.anatomy.refuse(Point(variable, layer), f"failed the check: {reason}")

    def _read(self, points: list[Point]) -> str | None:
        """Read the points in one pass. Says what went wrong, if anything."""

        def keep(point: Point, x: Tensor) -> Tensor:
            self.seen[point] = x.to("cpu", torch.float32, copy=True)
            return x

        try:
            output = run_tapped(self.model, self.ids, {point: self.anatomy.sites[point] for point in points}, keep)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"reading it raised {error!r}"
        return None if agree(output, self.output, self.tolerance) else "reading it changed the output"

    def _read_all(self) -> None:
        points = self._tappable()
        if self._read(points) is not None:  # find out which variables are to blame
            for variable in V:
                own = [point for point in points if point.variable == variable]
                if own and (fault := self._read(own)) is not None:
                    for point in own:
                        self._refuse([variable], point.layer, fault)
        for point in points:
            if point not in self.seen:
                self._refuse([point.variable], point.layer, "a pass without a KV cache never reached it")
        self.seen = {point: x for point, x in self.seen.items() if point in self.anatomy.sites}

    def _at(self, layer: int | None) -> dict[str, Tensor]:
        return {point.variable: x for point, x in self.seen.items() if point.layer == layer}

    def _check_sums(self, layer: int) -> None:
        x = self._at(layer)
        if layer not in self.anatomy.plain_layers or V.PRE_BLOCK not in x or V.POST_MLP not in x:
            return
        middle = x[V.PRE_BLOCK] + x.get(V.ATTN_RESIDUAL, 0)
        # A large residual may cancel a large stream, and leave the rounding error of both.
        scale = x[V.PRE_BLOCK].abs() + middle.abs()
        holds = agree(middle + x.get(V.MLP_RESIDUAL, 0) - x[V.POST_MLP] + scale, scale, self.tolerance)
        if not holds or not agree(x.get(V.POST_ATTN, middle), middle, self.tolerance):
            self.anatomy.plain_layers.remove(layer)
            self._refuse(
                [V.ATTN_RESIDUAL, V.POST_ATTN, V.MLP_RESIDUAL], layer, "the residuals do not sum to the stream"
            )

    def _check_attention(self, layer: int) -> None:
        x = self._at(layer)
        if {V.ATTN_PROBS, V.VALUE_STATES, V.ATTN_WEIGHTED_VALUES} <= x.keys():
            probs, values = x[V.ATTN_PROBS], x[V.VALUE_STATES]
            values = values.repeat_interleave(probs.shape[1] // values.shape[1], dim=1)
            if not agree(probs @ values, x[V.ATTN_WEIGHTED_VALUES], self.tolerance):
                # What goes into an attention function, and comes out, is right whatever it does inside.
                in_function = isinstance(self.anatomy.sites[Point(V.ATTN_PROBS, layer)], AttentionFunction)
                self._refuse(
                    SCORES if in_function else PER_HEAD,
                    layer,
                    "the pattern times the values is not what attention returns",
                )
        if set(SCORES) <= x.keys():
            before, after = x[V.PRE_MASK_ATTN_WEIGHTS], x[V.POST_MASK_ATTN_WEIGHTS]
            visible = x[V.ATTN_PROBS] > 0
            if not agree(before * visible, after.where(visible, 0), self.tolerance):
                self._refuse(
                    [V.PRE_MASK_ATTN_WEIGHTS], layer, "more than a mask comes between the scores and the softmax"
                )

    def _check_head(self) -> None:
        x = self._at(None)
        if V.LOGITS in x and not agree(x[V.LOGITS], self.output, self.tolerance):
            self._refuse([V.LOGITS], None, "it is not what the model returns")
        if V.POST_FINAL_LAYER_NORM in x and self.anatomy.head is not None:
            head = self.model.get_submodule(self.anatomy.head)
            like = next(head.parameters(), self.output)
            logits = head(
                x[V.POST_FINAL_LAYER_NORM].to(self.output.device, like.dtype if like.is_floating_point() else None)
            )
            # A scale or a soft cap may follow, so it is the ranking that must agree.
            ranked = self.output.gather(-1, logits[..., : self.output.shape[-1]].argsort(-1).to(self.output.device))
            if not agree(ranked, self.output.sort(-1).values, self.tolerance) and self.output.isfinite().all():
                self._refuse([V.POST_FINAL_LAYER_NORM], None, "the unembedding does not make the logits of it")

    def _check_edits(self) -> None:
        """Each variable is spoilt in a batch row of its own. NaN gets through any weights, even zeros."""
        points = self._tappable()
        rows = {variable: row for row, variable in enumerate(dict.fromkeys(p.variable for p in points), start=1)}

        def spoil(point: Point, x: Tensor) -> Tensor:
            # Fused kernels and routers may drop a NaN. The output then moves all the same.
            return x.index_fill(0, torch.tensor(rows[point.variable], device=x.device), torch.nan)

        ids = self.ids[:1, :3].repeat(len(rows) + 1, 1)
        output = run_tapped(self.model, ids, {point: self.anatomy.sites[point] for point in points}, spoil)
        for point in points:
            if output[0].isnan().any():
                self._refuse([point.variable], point.layer, "an edit of one batch row reached another")
            elif torch.equal(output[rows[point.variable]], output[0]):
                self._refuse([point.variable], point.layer, "an edit does not move the output")
