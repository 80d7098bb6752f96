"""Capture in transformers' loop: keep what each step computes, then follow each returned sequence back."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from torch import Tensor
from transformers import Cache, LogitsProcessorList

from ..anatomy.models import transformer_in
from ..anatomy.operations import items_of
from ..anatomy.signatures import parameters_of
from ..engine.padding import ONE_GREEDY_SEQUENCE, history_of
from ..hooks.context import HookContext
from ..hooks.hook import InternalHook
from ..hooks.passes import LOSS
from ..hooks.scope import for_this_call
from ..hooks.state import changed_state
from ..hooks.tokens import Tokens, cached_length
from ..inputs.samples import Sample
from ..results.layout import Layout
from ..results.table import Table
from ..transfers import to_device, to_host
from ..variables.names import V
from ..variables.variable import Point
from .recording import Sequences, unseen

_LOGITS = Point(V.LOGITS)


@dataclass(eq=False)
class _Step:
    """One forward pass, over the columns from `start` of the padded sequences. Values are (row, column, ...)."""

    tokens: Tokens
    start: int
    stop: int
    values: dict[Point, Tensor] = field(default_factory=dict)


class Recorder:
    def __init__(self, model: Any, layout: Layout, uses_cache: bool) -> None:
        self.model, self.layout, self._uses_cache = model, layout, uses_cache
        self.steps: list[_Step] = []
        self._is_paused = False
        # A token's loss needs the next token, which is not known yet: it is worked out from the logits afterwards.
        self._points = list(dict.fromkeys(_LOGITS if point == LOSS else point for point in layout.sites))

    @contextmanager
    def recording(self) -> Iterator[None]:
        layers: dict[str, list[int]] = defaultdict(list)
        for point in self._points:
            layers[point.variable] += [] if point.layer is None else [point.layer]
        readers = [InternalHook(variable, self._keep, layers[variable] or None) for variable in layers]
        with for_this_call(readers, self.model):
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

    def _keep(self, x: Tensor, ctx: HookContext) -> None:
        if self._is_paused:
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
        output: Any,
        prompts: dict[str, Tensor],
        first_number: int,
    ) -> xr.Dataset:
        """For each sequence in `generate`'s output, `results` has its prompt and its new tokens."""
        width, recorded, beams = prompts["input_ids"].shape[1], self.steps, output.get("beam_indices")
        ends = np.array([width + len(new) for _, new in results])
        finals = self._read_last_tokens([prompt for prompt, _ in results], output, prompts, int(ends.max()))
        # Assisted decoding takes tokens back, so a later step replaces an earlier one.
        step_of = {column: step for step in recorded for column in range(step.start, step.stop)}
        final_of = {column: step for step in finals for column in range(step.start, step.stop)}
        rows_at = None if beams is None else beams.cpu().numpy()

        sequences = Sequences(self.layout, results, itertools.count(first_number))
        samples, table = sequences.samples, sequences.table
        wanted: dict[_Step, list[tuple[int, int, int, int]]] = defaultdict(list)
        for row, sample in enumerate(samples):
            for position in range(len(sample.ids)):
                column = int(ends[row]) - len(sample.ids) + position
                is_final = column == ends[row] - 1 and column in final_of
                step = final_of[column] if is_final else step_of[column]
                source = row if is_final or rows_at is None else rows_at[row, max(0, column - width + 1)]
                following = sample.ids[position + 1] if position + 1 < len(sample.ids) else -1
                wanted[step].append((table.starts[row] + position, source, column - step.start, following))
        for step, entries in wanted.items():
            self._fill(table, step, *np.array(entries).T.copy())
        return _with_keys_to_each_end(sequences.dataset())

    def _fill(
        self,
        table: Table,
        step: _Step,
        rows: np.ndarray,
        sources: np.ndarray,
        columns: np.ndarray,
        following: np.ndarray,
    ) -> None:
        found = {}
        for point in self.layout.sites:
            kept = step.values[_LOGITS if point == LOSS else point]
            values = kept[to_device(sources, kept.device), to_device(columns, kept.device)]
            if point == LOSS:
                targets = to_device(following, values.device)
                values = F.cross_entropy(values.float(), targets, reduction="none", ignore_index=-1).where(
                    targets >= 0, torch.nan
                )
            found[point] = values
        for point, values in to_host(found).items():
            table.put(point, rows, values)

    def _read_last_tokens(
        self, samples: list[Sample], output: Any, prompts: dict[str, Tensor], stop: int
    ) -> list[_Step]:
        """Generation ends without reading its last token. These are the steps that do."""
        last, self.steps = self.steps[-1], []
        caches = {name: item for name, item in items_of(output) if isinstance(item, Cache)}
        takes_one_more = any(not x.is_compileable and cached_length(x) in (None, stop - 1) for x in caches.values())
        is_plain = "beam_indices" not in output and prompts.keys() == {"input_ids", "attention_mask"}
        if "beam_indices" not in output and last.stop == stop and _ends_as(last, output.sequences[:, :stop]):
            return []  # on MPS, transformers learns a step late that all texts have ended
        if takes_one_more and is_plain and last.stop == stop - 1:
            self._step_on(output.sequences[:, stop - 1 : stop], prompts["attention_mask"], caches, stop)
        else:
            # The cache of a finished beam is gone, and a static one is full: go through the sequences again.
            with changed_state(history=history_of([sample.row for sample in samples], prompts)):
                self._retrace(output.sequences.clamp(min=0), prompts, stop)
        return self.steps

    def _step_on(self, ids: Tensor, prompt_mask: Tensor, caches: dict[str, Any], stop: int) -> None:
        model, mask = transformer_in(self.model), F.pad(prompt_mask, (0, stop - prompt_mask.shape[1]), value=1)
        inputs = {"attention_mask": mask, "use_cache": True, **caches}
        if "position_ids" in parameters_of(model.forward):
            inputs["position_ids"] = mask.sum(1, keepdim=True) - 1
        model(**model.prepare_inputs_for_generation(ids, **inputs))

    def _retrace(self, sequences: Tensor, prompts: dict[str, Tensor], stop: int) -> None:
        def force(ids: Tensor, scores: Tensor) -> Tensor:
            token = sequences[:, min(ids.shape[1], stop - 1), None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, token, 0)

        self.model.generate(
            **prompts,
            max_new_tokens=stop - prompts["input_ids"].shape[1] + 1,
            logits_processor=LogitsProcessorList([force]),
            use_cache=self._uses_cache,
            **ONE_GREEDY_SEQUENCE,
        )


def _ends_as(step: _Step, sequences: Tensor) -> bool:
    """Whether a step read these last tokens, and not guesses in their place."""
    return step.tokens.ids is not None and torch.equal(step.tokens.ids[:, -1], sequences[:, -1])


def _by_key_position(scores: Tensor, ctx: HookContext) -> Tensor:
    """Scores (row, column, head, key) with each key at its position, whatever was padding or left the cache."""
    size = ctx.tokens.key_positions.shape[1]
    index = ctx.key_positions.where(ctx.key_positions >= 0, size)[:, None, None].expand_as(scores)
    return scores.new_full((*scores.shape[:-1], size + 1), unseen(ctx.variable)).scatter_(-1, index, scores)[..., :size]


def _with_keys_to_each_end(acts: xr.Dataset) -> xr.Dataset:
    """A key that did not exist yet is as good as masked. Past a sample's end there is none."""
    if V.POST_MASK_ATTN_WEIGHTS in acts:
        _, inverse, lengths = np.unique(acts["sample"], return_inverse=True, return_counts=True)
        keys, scores = np.arange(acts.sizes["key"]), acts[V.POST_MASK_ATTN_WEIGHTS].values
        is_there = ~np.isnan(scores[..., :1])  # not a layer or head that the model lacks
        scores[is_there & (keys > acts["position"].values[:, None, None])] = -np.inf
        np.copyto(scores, np.nan, where=keys >= lengths[inverse, None, None])
    return acts
