"""Capture during generation: keep what each step computes, then follow each returned sequence back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from torch import Tensor
from transformers import LogitsProcessorList

from ..anatomy.attention import cache_among
from ..anatomy.models import transformer_in
from ..anatomy.overrides import wrapped
from ..engine.padding import ONE_GREEDY_SEQUENCE, history_of
from ..hooks.context import HookContext
from ..hooks.hook import InternalHook
from ..hooks.passes import LOSS
from ..hooks.scope import for_this_call
from ..hooks.state import changed_state, state
from ..hooks.tokens import Tokens, cached_length
from ..inputs.samples import Sample
from ..results.layout import Layout, Table
from ..variables.names import V
from ..variables.variable import Point
from ..weights.drafts import drafting

_LOGITS = Point(V.LOGITS)


@dataclass(eq=False)
class _Step:
    """One forward pass, over the columns from `start` of the padded sequences. Values are (row, column, ...)."""

    tokens: Tokens
    start: int
    stop: int
    values: dict[Point, Tensor] = field(default_factory=dict)


class Recorder:
    def __init__(self, model: Any, layout: Layout, speculates: bool) -> None:
        self.model, self.layout, self._speculates = model, layout, speculates
        self.steps: list[_Step] = []
        self._last_call: dict[str, Any] = {}
        self._is_paused = False
        # A token's loss needs the next token, which is not known yet: it is worked out from the logits afterwards.
        self._points = list(dict.fromkeys(_LOGITS if point == LOSS else point for point in layout.sites))

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._history = state.get().history
        layers: dict[str, list[int]] = defaultdict(list)
        for point in self._points:
            layers[point.variable] += [] if point.layer is None else [point.layer]
        readers = [InternalHook(variable, self._keep, layers[variable] or None) for variable in layers]
        with (
            for_this_call(readers, self.model),
            wrapped(transformer_in(self.model), "forward", self._note_call, outermost=True),
        ):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the user's code between two steps. If it runs the model, that is no step of this generation."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def paused_for(self, processors: Iterable[Any]) -> LogitsProcessorList:
        """The same for logits processors. They stay unwrapped, since transformers tells them apart by type."""

        def switch(is_paused: bool, _: Tensor, scores: Tensor) -> Tensor:
            self._is_paused = is_paused
            return scores

        return LogitsProcessorList([partial(switch, True), *processors, partial(switch, False)])

    def _note_call(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if state.get().history is self._history and not self._is_paused:  # another thread may be generating too
            self._last_call = kwargs
        return forward(*args, **kwargs)

    def _keep(self, x: Tensor, ctx: HookContext) -> None:
        if drafting.get() or self._is_paused:
            return
        tokens = ctx.tokens
        if not self.steps or self.steps[-1].tokens is not tokens:
            stop = tokens.key_positions.shape[1]
            start = stop - tokens.shape[1]
            # Without a cache, each step goes over all the columns again.
            self.steps.append(_Step(tokens, self.steps[-1].stop if self.steps and not start else start, stop))
        step = self.steps[-1]
        x = ctx.variable.to_rows(x, tokens.shape, self.layout.anatomy.token_axes).unflatten(0, tokens.shape)
        x = x[:, tokens.shape[1] - (step.stop - step.start) :]
        step.values[Point(ctx.variable, ctx.layer)] = _by_key_position(x, ctx) if ctx.variable.has_keys else x.clone()

    def dataset(
        self,
        results: Sequence[tuple[Sample, np.ndarray]],
        sequences: Tensor,
        prompts: dict[str, Tensor],
        beams: Tensor | None,
        first_number: int,
    ) -> xr.Dataset:
        """For each row of `sequences`: its prompt and new tokens in `results`, its row at each step in `beams`."""
        width, recorded = prompts["input_ids"].shape[1], self.steps
        ends = np.array([width + len(new) for _, new in results])
        finals = self._read_last_tokens(results, sequences, prompts, beams is not None, int(ends.max()))
        # Assisted decoding takes tokens back, so a later step replaces an earlier one.
        step_of = {column: step for step in recorded for column in range(step.start, step.stop)}
        final_of = {column: step for step in finals for column in range(step.start, step.stop)}
        rows_at = None if beams is None else beams.cpu().numpy()

        samples = [
            Sample(first_number + row, np.concatenate([prompt.ids, new]), prompt.labels)
            for row, (prompt, new) in enumerate(results)
        ]
        table = Table(self.layout, samples, [np.arange(len(sample.ids)) for sample in samples])
        wanted: dict[_Step, list[tuple[int, int, int, int]]] = defaultdict(list)
        for row, sample in enumerate(samples):
            for position in range(len(sample.ids)):
                column = ends[row] - len(sample.ids) + position
                is_final = column == ends[row] - 1 and column in final_of
                step = final_of[column] if is_final else step_of[column]
                source = row if is_final or rows_at is None else rows_at[row, max(0, column - width + 1)]
                following = sample.ids[position + 1] if position + 1 < len(sample.ids) else -1
                wanted[step].append((table.starts[row] + position, source, column - step.start, following))
        for step, entries in wanted.items():
            self._fill(table, step, *np.array(entries).T.copy())
        return table.dataset(
            generated=np.concatenate(
                [np.arange(len(s.ids)) >= len(p.ids) for s, (p, _) in zip(samples, results, strict=True)]
            ),
            prompt=np.repeat([prompt.number for prompt, _ in results], table.counts),
        ).pipe(_with_keys_to_each_end)

    def _fill(
        self,
        table: Table,
        step: _Step,
        rows: np.ndarray,
        sources: np.ndarray,
        columns: np.ndarray,
        following: np.ndarray,
    ) -> None:
        for point in self.layout.sites:
            values = step.values[_LOGITS if point == LOSS else point][sources, columns]
            if point == LOSS:
                targets = torch.tensor(following, device=values.device)
                values = F.cross_entropy(values.float(), targets, reduction="none", ignore_index=-1).where(
                    targets >= 0, torch.nan
                )
            table.put(point, rows, values)

    def _read_last_tokens(
        self,
        results: Sequence[tuple[Sample, np.ndarray]],
        sequences: Tensor,
        prompts: dict[str, Tensor],
        is_beam: bool,
        stop: int,
    ) -> list[_Step]:
        """Generation ends without reading its last token. These are the steps that do."""
        recorded, call, self.steps = self.steps, self._last_call, []
        last, cache, mask = recorded[-1], cache_among((), call), call.get("attention_mask")
        # Speculation may have read further, but shows the loop a cache that has not.
        is_one_short = last.stop == stop - 1 or self._speculates
        takes_one_more = not is_beam and is_one_short and cache is not None and not cache.is_compileable
        if (
            takes_one_more
            and not any(prompt.extras.keys() - {"position_ids", "attention_mask"} for prompt, _ in results)
            and "token_type_ids" not in call
            and cached_length(cache) in (None, stop - 1)
            and (mask is None or mask.ndim == 2)
        ):
            call = call | {"input_ids": sequences[:, stop - 1 : stop]}
            if mask is not None and mask.shape[1] == stop - 1:
                call["attention_mask"] = F.pad(mask, (0, 1), value=1)
            if call.get("position_ids") is not None:
                call["position_ids"] = call["position_ids"][..., -1:] + 1
            transformer_in(self.model)(**call)
        else:
            # The cache of a finished beam is gone, and a static one is full: go through the sequences again.
            with changed_state(history=history_of([prompt.row for prompt, _ in results], prompts)):
                self._retrace(sequences.clamp(min=0), prompts, stop)
        return self.steps

    def _retrace(self, sequences: Tensor, prompts: dict[str, Tensor], stop: int) -> None:
        def force(ids: Tensor, scores: Tensor) -> Tensor:
            token = sequences[:, min(ids.shape[1], stop - 1), None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, token, 0)

        self.model.generate(
            **prompts,
            max_new_tokens=stop - prompts["input_ids"].shape[1] + 1,
            logits_processor=LogitsProcessorList([force]),
            use_cache=self._last_call.get("use_cache", True),
            **ONE_GREEDY_SEQUENCE,
        )


def _by_key_position(scores: Tensor, ctx: HookContext) -> Tensor:
    """Scores (row, column, head, key) with each key at its position, whatever was padding or left the cache."""
    size = ctx.tokens.key_positions.shape[1]
    unseen = -torch.inf if ctx.variable == V.POST_MASK_ATTN_WEIGHTS else ctx.variable.past_end
    index = ctx.key_positions.where(ctx.key_positions >= 0, size)[:, None, None].expand_as(scores)
    return scores.new_full((*scores.shape[:-1], size + 1), unseen).scatter_(-1, index, scores)[..., :size]


def _with_keys_to_each_end(acts: xr.Dataset) -> xr.Dataset:
    """A key that did not exist yet is as good as masked. Past a sample's end there is none."""
    if V.POST_MASK_ATTN_WEIGHTS in acts:
        _, inverse, lengths = np.unique(acts["sample"], return_inverse=True, return_counts=True)
        keys, scores = np.arange(acts.sizes["key"]), acts[V.POST_MASK_ATTN_WEIGHTS].values
        is_there = ~np.isnan(scores[..., :1])  # not a layer or head that the model lacks
        scores[is_there & (keys > acts["position"].values[:, None, None])] = -np.inf
        np.copyto(scores, np.nan, where=keys >= lengths[inverse, None, None])
    return acts
