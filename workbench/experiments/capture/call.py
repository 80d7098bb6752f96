"""Capture activations, into memory or into a store."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal

import torch
import xarray as xr
from torch import nn

from ... import store
from ...anatomy.parallel import failing_together, is_split, keep_in_step
from ...anatomy.running import evaluating
from ...engine.engine import Engine
from ...engine.reading import Reader
from ...execution.shared_writer import shared_writer
from ...hooks.scope import Hooks, for_this_call, hooks_of_call
from ...inputs.samples import Inputs, Labels
from ...progress import Progress
from ...results.layout import Layout
from ...results.origin import as_attrs, origin, weights_digest
from ...room import require_memory
from ...store.selection import LENGTH
from ...variables.selection import Indices
from ..metrics import AnyMetric, scorer_for
from .on_workers import OnWorkers
from .resuming import State
from .windows import TO_DISK, Choice, Job, Target

if TYPE_CHECKING:
    from distributed import Client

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
    to: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    client: "Client | None" = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.Dataset:
    """The values of `variables` for every token of `inputs`, with dims (layer, token, ...).

        acts = capture(model, texts, ["post_mlp", "attn_probs"], layers=[4, 5])
        acts = capture(model, dataset, "post_mlp", layers=6, to="acts")     # streams to disk; opens lazily

    `inputs` is a text, a chat, token ids, a table with a `column` of these, or any iterable of them. `labels` maps
    names to one value a sample, or lists columns of the table. `tokens` keeps all tokens, the last, chosen positions
    or each sample's mean. `dtype` is the precision to store; values always read as float32 or wider. `to` is a
    folder or a `Run`. An existing store needs `resume=True` or `overwrite=True`. `batch_tokens` replaces the engine's
    own choice of batch size. With a Dask `client`, its workers compute the values and write the shards.

    With a `metric`, such as `logit_diff(correct, wrong)`, each variable comes with its gradient, `<variable>_grad`.
    """
    if to is None and (resume or overwrite):
        raise ValueError("resume= and overwrite= are about a store. Name one with to=.")
    layout, choice = Layout(model, variables, layers), Choice.of(tokens)
    if split := is_split(model):
        keep_in_step(destinations=(to is None, resume, overwrite))
    on_all_ranks = failing_together if split else nullcontext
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
        if batch_tokens is None and engine.streamer is None:
            engine.batch_tokens = max(1, min(engine.batch_tokens, _BATCH_BYTES // (4 * layout.values_per_token(256))))
        job = Job(Reader(engine, layout.sites, scorer), layout, choice, source, progress)
        settings = origin(model, layout, tokens=choice.text, max_length=max_length, labels=source.label_names)
        settings |= {} if scorer is None else {"metric": scorer.fingerprint}
        workers = None if client is None else OnWorkers(client, job, metric)
        if to is None:
            with on_all_ranks():
                job.survey(dtype, workers is None)
            pieces = workers.pieces() if workers else (x for x, _ in job.pieces(at_once=source.can_be_read_twice))
            return _joined(pieces, dtype).assign_attrs(as_attrs(settings))
        to = to.store(resume=resume) if hasattr(to, "store") else to
        state = State(model, metric)
        settings |= {"weights": weights_digest(model), "state": state.digests}
        writing: Any = shared_writer if split else store.StoreWriter
        with (
            writing(to, settings, dtype=dtype, resume=resume, overwrite=overwrite) as writer,
            state.watching(writer.path),
        ):
            with on_all_ranks():
                job.survey(dtype, workers is None, writer.path, writer.samples)
                stored = store.open_store(writer.path) if writer.samples else None
            target = Target(writer.path, state, resume, writer.samples, writer.digest, stored)
            layout.has_lengths = stored is None or LENGTH in stored.coords
            if workers:
                workers.write(writer, target)
            else:
                for piece, digest in job.pieces(target):
                    writer.append(piece, digest)
    return store.open_store(writer.path)


def _joined(pieces: Iterable[xr.Dataset], dtype: str) -> xr.Dataset:
    """A stream's size is not known beforehand, so it is stopped as soon as its pieces could no longer be joined."""
    kept, size = list[xr.Dataset](), 0
    for piece in pieces:
        kept.append(store.narrow(piece, dtype))
        size += piece.nbytes
        if len(kept) > 1:
            require_memory(size, "Joining what is captured so far", TO_DISK)
    return store.concat(kept)


def _storage_dtype(model: nn.Module, dtype: Any) -> str:
    if dtype is None:
        return "float64" if any(weight.dtype == torch.float64 for weight in model.parameters()) else "float32"
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in store.STORAGE_DTYPES:
        raise ValueError(f"`dtype` is one of {', '.join(store.STORAGE_DTYPES)}, not {dtype!r}.")
    return name
