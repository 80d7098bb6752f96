"""Capture activations, into memory or into a store.

Samples are taken a window at a time. The engine may run a window's samples in any order; their values go into one
table in input order, which becomes one shard while the next window is computed.
"""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
import torch
import xarray as xr
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import store
from ..anatomy.probing import evaluating
from ..engine.batches import Row
from ..engine.engine import Engine
from ..engine.reading import Reader, Reading
from ..hooks.hook import Indices, integers
from ..hooks.scope import Hooks, for_this_call, hooks_of_call
from .inputs import Inputs, Labels, Sample
from .layout import GRADIENT, Layout, Table
from .metrics import AnyMetric, scorer_for
from .origin import as_attrs, origin, weights_digest

# A window ends at either limit. A kill loses the work on one window at most.
_WINDOW_BYTES = 64 << 20
_WINDOW_TOKENS = 1 << 15
_BATCH_BYTES = 256 << 20  # of values read in one pass


def capture(
    model: nn.Module,
    inputs: Any,
    variables: str | Iterable[str],
    layers: Indices = None,
    *,
    tokens: Literal["all", "last", "mean"] | Indices = "all",
    hooks: Hooks = None,
    metric: AnyMetric | None = None,
    column: str = "text",
    labels: Labels = None,
    max_length: int | None = None,
    dtype: str | torch.dtype | None = None,
    to: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The values of `variables` for every token of `inputs`, with dims (layer, token, ...).

        acts = capture(model, texts, ["post_mlp", "attn_probs"], layers=[4, 5])
        acts = capture(model, dataset, "post_mlp", layers=6, to="acts")     # streams to disk; opens lazily

    `inputs` is a text, a chat, token ids, a table with a `column` of these, or any iterable of them. `labels` maps
    names to one value a sample, or lists columns of the table. `tokens` keeps all tokens, the last, chosen positions
    or each sample's mean. `dtype` is the precision to store; values always read as float32 or wider. An existing
    store needs `resume=True` or `overwrite=True`. `batch_tokens` replaces the engine's own choice of batch size.

    With a `metric`, such as `logit_diff(correct, wrong)`, each variable comes with its gradient, `<variable>_grad`.
    """
    if to is None and (resume or overwrite):
        raise ValueError("resume= and overwrite= are about a store. Name one with to=.")
    layout, choice = Layout(model, variables, layers), _Choice.of(tokens)
    source = Inputs(model, inputs, column=column, labels=labels, max_length=max_length)
    layout.check_labels(source.label_names)
    if choice.is_mean and layout.has_keys:
        raise ValueError("tokens='mean' does not apply to attention scores, whose keys differ from token to token.")
    dtype = _storage_dtype(model, dtype)
    scorer = (
        None
        if metric is None
        else scorer_for(metric, model, sum(1 for _ in source) if source.can_be_read_twice else None)
    )
    if scorer is not None and (scorer.needs_clean or "unreduced_loss" in layout.variables):
        raise ValueError("A gradient needs a metric of this run's logits, and variables that come no later than those.")

    with for_this_call(hooks, model), evaluating(model):
        engine = Engine(model, layout.sites, batch_tokens)
        if scorer is None and any(hook.backward for hook in hooks_of_call()):
            raise ValueError("A backward hook fires only if there is a backward pass. Pass metric= to capture.")
        if batch_tokens is None:
            engine.batch_tokens = max(1, min(engine.batch_tokens, _BATCH_BYTES // (4 * layout.values_per_token(256))))
        job = _Job(Reader(engine, layout.sites, scorer), layout, choice, source, progress)
        settings = origin(model, layout, tokens=choice.text, max_length=max_length, labels=source.label_names)
        settings |= {} if scorer is None else {"metric": scorer.fingerprint}
        if to is None:
            job.survey(4, psutil.virtual_memory().available, "memory", "Write it to disk with to=")
            pieces = [store.narrow(piece, dtype) for piece, _ in job.pieces()]
            return store.concat(pieces).assign_attrs(as_attrs(settings))
        settings["weights"] = weights_digest(model)
        with store.StoreWriter(to, settings, dtype=dtype, resume=resume, overwrite=overwrite) as writer:
            size, free = getattr(torch, dtype).itemsize, shutil.disk_usage(Path(to).expanduser()).free
            job.survey(size, free, f"space on the disk of {to}", "Free some, choose a narrower dtype=", writer.samples)
            for piece, digest in job.pieces(writer.samples, writer.digest):
                writer.append(piece, digest)
    return store.open_store(to)


@dataclass(frozen=True)
class _Choice:
    """Which tokens of each sample are kept."""

    positions: tuple[int, ...] | None
    is_mean: bool
    text: str

    @classmethod
    def of(cls, tokens: Any) -> "_Choice":
        if not isinstance(tokens, str):
            positions = integers(tokens, "tokens")
            return cls(positions, False, "all" if positions is None else str(list(positions)))
        if tokens not in ("all", "last", "mean"):
            raise ValueError(f"`tokens` takes 'all', 'last', 'mean' or positions, not {tokens!r}.")
        return cls((-1,) if tokens == "last" else None, tokens == "mean", tokens)

    def within(self, sample: Sample) -> np.ndarray:
        length = len(sample.ids)
        if self.positions is None:
            return np.arange(length)
        for position in self.positions:
            if not -length <= position < length:
                raise ValueError(f"Sample {sample.number} has {length} tokens, and so no position {position}.")
        return np.unique(np.array(self.positions) % length)

    def rows(self, sample: Sample) -> int:
        return 1 if self.is_mean else len(self.within(sample))


@dataclass
class _Job:
    reader: Reader
    layout: Layout
    choice: _Choice
    source: Inputs
    progress: bool
    total_tokens: int | None = None

    def survey(self, itemsize: int, free: int, of_what: str, remedy: str, done: int = 0) -> None:
        """Where the inputs can be read twice, meet bad ones and a lack of room before any long work."""
        if not self.source.can_be_read_twice:
            return
        self.total_tokens = rows = longest = 0
        for sample in itertools.islice(self.source, done, None):
            self.total_tokens += len(sample.ids)
            rows, longest = rows + self.choice.rows(sample), max(longest, len(sample.ids))
        size = rows * self._values_per_token(longest) * itemsize
        if size > free:
            raise OSError(
                f"The result needs up to {size / 1e9:,.1f} GB, and there is {free / 1e9:,.1f} GB of free {of_what}. "
                f"{remedy}, or capture fewer layers or tokens."
            )

    def pieces(self, done: int = 0, done_digest: str = "") -> Iterator[tuple[xr.Dataset, str]]:
        """Each window's Dataset, with a digest of the inputs so far. The first `done` samples are only compared."""
        samples, seen = iter(self.source), hashlib.sha256()

        def note(window: Iterable[Sample]) -> str:
            for sample in window:
                seen.update(ascii((len(sample.ids), sample.labels)).encode() + sample.ids.tobytes())
            return seen.hexdigest()

        if done and note(itertools.islice(samples, done)) != done_digest:
            raise ValueError(
                f"Cannot resume: the store holds {done} samples, and the first {done} of these inputs, or their labels, "
                "are not the same. Pass the same inputs in the same order, or overwrite=True."
            )
        with tqdm(
            desc="capture", total=self.total_tokens, unit="token", unit_scale=True, delay=1, disable=not self.progress
        ) as bar:
            for window in self._windows(samples):
                yield self._compute(window, bar), note(window)

    def _values_per_token(self, keys: int) -> int:
        return self.layout.values_per_token(keys) * (1 if self.reader.objective is None else 2)

    def _windows(self, samples: Iterator[Sample]) -> Iterator[list[Sample]]:
        window: list[Sample] = []
        tokens = rows = longest = 0
        width = self._values_per_token(0)
        try:
            for sample in samples:
                rows += self.choice.rows(sample)
                window.append(sample)
                tokens, longest = tokens + len(sample.ids), max(longest, len(sample.ids))
                width = self._values_per_token(longest) if self.layout.has_keys else width
                if tokens >= _WINDOW_TOKENS or 4 * rows * width >= _WINDOW_BYTES:
                    yield window
                    window, tokens, rows, longest = [], 0, 0, 0
        except Exception:
            if window:  # a stream cannot be read again, so what came before its fault is kept
                yield window
            raise
        if window:
            yield window

    def _compute(self, window: Sequence[Sample], bar: tqdm) -> xr.Dataset:
        positions = [self.choice.within(sample) for sample in window]
        table = Table(self.layout, window, None if self.choice.is_mean else positions)
        for reading in self.reader.read([Row(sample.number, sample.ids) for sample in window]):
            self._fill(table, reading, positions, window[0].number)
            bar.update(sum(len(row.ids) for row in reading.rows))
        return table.dataset()

    def _fill(self, table: Table, reading: Reading, positions: list[np.ndarray], first: int) -> None:
        indices = [row.sample - first for row in reading.rows]
        rows = np.concatenate([np.arange(*table.starts[index : index + 2]) for index in indices])
        slots = [own[positions[index]] for own, index in zip(reading.slots, indices, strict=True)]
        wanted = torch.from_numpy(np.concatenate(slots))
        for suffix, tensors in (("", reading.values), (GRADIENT, reading.gradients)):
            for point, values in tensors.items():
                values = values.index_select(0, wanted.to(values.device))
                if self.choice.is_mean:
                    values = torch.stack([_mean(point.variable, part) for part in values.split(list(map(len, slots)))])
                table.put(point, rows, values, suffix)


def _mean(variable: str, values: Tensor) -> Tensor:
    values = values[:-1] if variable == "unreduced_loss" else values  # the last token has none
    return values.mean(0, dtype=torch.promote_types(values.dtype, torch.float32))


def _storage_dtype(model: nn.Module, dtype: Any) -> str:
    if dtype is None:
        return "float64" if any(weight.dtype == torch.float64 for weight in model.parameters()) else "float32"
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in store.STORAGE_DTYPES:
        raise ValueError(f"`dtype` is one of {', '.join(store.STORAGE_DTYPES)}, not {dtype!r}.")
    return name
