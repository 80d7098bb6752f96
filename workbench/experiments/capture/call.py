"""Capture activations, into memory or into a store."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import itertools
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import xarray as xr
from torch import nn

from ... import store
from ...execution.fitting import require_fit
from ...execution.session import Session, Work, count_tokens
from ...hooks.scope import Hooks
from ...inputs.samples import Inputs, Labels
from ...progress import Advance, Progress
from ...results.layout import EDITED, Layout
from ...results.origin import as_attrs, weights_digest
from ...results.sparse_rows import TO_DISK
from ...room import require_memory
from ...store.selection import LENGTH, SAMPLE_COUNT
from ...variables.names import V
from ...variables.selection import PARTS, Indices, Positions, TokenChoice
from ..metrics import AnyMetric, scorer_for
from .resuming import State
from .windows import Activity, InputsDigest, Plan, Window

if TYPE_CHECKING:
    from distributed import Client


def capture(
    model: nn.Module,
    inputs: Any,
    variables: str | Iterable[str],
    layers: Indices = None,
    *,
    tokens: Literal["all", "last", "mean"] | TokenChoice = "all",
    positions: TokenChoice = None,
    hooks: Hooks = None,
    metric: AnyMetric | None = None,
    column: str = "text",
    labels: Labels = None,
    max_length: int | None = None,
    dtype: str | torch.dtype | None = None,
    to: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Run the model over inputs, and return the values of variables for each token.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    inputs : str, list, table or iterable
        A text, a chat, token ids, a tokenizer's output, a table of these, or many of them (docs/capture.md).
    variables : str, Features or list of them
        Names such as "post_mlp", modules' paths, or dictionaries (`Features`), of which only active values are held.
    layers : int or list of int, optional
        By default, all that have each variable. A dictionary is always read at its own.
    tokens : "all", "last", "mean", "prompt", "response", int, list of int, span or role
        The tokens that are kept of each sample, or their mean. Negative positions count from its end.
    positions : "prompt", "response", int, list of int, span or role, optional
        The tokens that `tokens="mean"` averages. By default, all.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    metric : Metric or callable, optional
        With one, each variable comes with the metric's gradient, as `<variable>_grad`.
    column : str
        The column of a table that holds the prompts.
    labels : dict or list of str, optional
        One value for each sample by name, or the columns of the table to take. By default, a DataFrame's other columns.
    max_length : int, optional
        Only so many first tokens of each sample are run.
    dtype : str or torch.dtype, optional
        The precision to store. Values always read as float32 or wider.
    to : path or Run, optional
        A store to write while computing, in constant memory.
    resume, overwrite : bool
        Whether to go on in a store that exists, or to replace it.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    Dataset
        Each variable has the dims (layer, token, ...), as in docs/data-layout.md. A store is opened lazily.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["The cat sat", "Hello"], ["post_mlp", "attn_probs"], layers=[4, 5])
    >>> acts.post_mlp.shape
    (2, 4, 768)
    """
    if to is None and (resume or overwrite):
        raise ValueError("resume= and overwrite= are about a store. Name one with to=.")
    with Session(model, hooks, client, batch_tokens, progress) as session:
        layout, dtype = Layout(model, variables, layers), _storage_dtype(model, dtype)
        session.require_same(destinations=(to is None, resume, overwrite))
        source = Inputs(model, inputs, column=column, labels=labels, max_length=max_length)
        layout.check_labels(source.label_names)
        layout.mark_edits(session.engine.wiring, with_gradients=metric is not None)
        plan = _plan(session, layout, tokens, positions, metric, source)
        if source.can_be_read_twice:
            rows = (sample.row for sample in source)
            require_fit(session.hooks, rows if plan.scorer is None else map(plan.scorer.prepared, rows))
        shown = tokens if isinstance(tokens, str) else str(plan.positions)
        shown += "" if positions is None else f" over {plan.positions}"
        settings = session.origin(layout, tokens=shown, max_length=max_length, labels=source.label_names)
        settings |= {} if plan.scorer is None else {"metric": plan.scorer.fingerprint}
        if to is None:
            return _into_memory(session, plan, source, metric, dtype).assign_attrs(as_attrs(settings))
        state, to = State(model, session.engine.wiring, metric), to.store(resume=resume) if hasattr(to, "store") else to
        settings |= {"weights": weights_digest(model), "state": state.digests}
        writing = session.writer(to, settings, dtype=dtype, resume=resume, overwrite=overwrite)
        with writing as writer, state.watching(writer.path):
            _into_store(session, plan, source, metric, dtype, writer, state if resume else None)
    return store.open_store(writer.path)


def _plan(
    session: Session, layout: Layout, tokens: Any, averaged: Any, metric: AnyMetric | None, source: Inputs
) -> Plan:
    word = tokens if isinstance(tokens, str) else None
    if word not in (None, "all", "last", "mean", *PARTS):
        raise ValueError(
            f"`tokens` takes 'prompt', 'response', 'all', 'last', 'mean' or positions, not {tokens!r}. "
            f"For the tokens of that text, pass wb.span({tokens!r})."
        )
    if averaged is not None and word != "mean":
        raise ValueError("positions= says what tokens='mean' averages. To keep those tokens, pass them as tokens=.")
    if word == "mean" and layout.has_keys:
        raise ValueError("tokens='mean' does not apply to attention scores, whose keys differ from token to token.")
    given = {"all": None, "mean": averaged, "last": -1}.get(word or "", tokens)
    positions = Positions.of(given, "positions" if word == "mean" else "tokens")
    if metric is None:
        if any(hook.backward for hook in session.own_hooks):
            raise ValueError("A backward hook fires only if there is a backward pass. Pass metric= to capture.")
        return Plan(layout, positions, word == "mean", None)
    scorer = scorer_for(metric, session.model, sum(1 for _ in source) if source.can_be_read_twice else None)
    if scorer.needs_clean or V.UNREDUCED_LOSS in layout.variables:
        raise ValueError("A gradient needs a metric of this run's logits, and variables that come no later than those.")
    return Plan(layout, positions, word == "mean", scorer)


def _into_memory(session: Session, plan: Plan, source: Inputs, metric: AnyMetric | None, dtype: str) -> xr.Dataset:
    with session.on_all_ranks():
        total = plan.survey(session, source, dtype) if source.can_be_read_twice else None
    windows = [list(source)] if total and session.is_local else plan.windows(session, source, total)
    with session.map("capture", plan.begin, windows, count_tokens, total, metric) as pieces:
        return _joined(plan, pieces, dtype)


def _into_store(
    session: Session,
    plan: Plan,
    source: Inputs,
    metric: AnyMetric | None,
    dtype: str,
    writer: Any,
    resumed: State | None,
) -> None:
    """Workers write their shards into a drop box, and this process commits them in order."""
    with session.on_all_ranks():
        left = itertools.islice(source, writer.samples, None)
        total = plan.survey(session, left, dtype, writer.path) if source.can_be_read_twice else None
        stored = store.open_store(writer.path) if writer.samples else None
    plan.layout.has_lengths = stored is None or LENGTH in stored.coords
    if stored is not None and EDITED not in stored.coords:
        plan.layout.edited = []
    samples, seen = iter(source), InputsDigest()
    if stored is not None and seen.add(itertools.islice(samples, writer.samples)) != writer.digest:
        raise ValueError(
            f"Cannot resume: the store holds {writer.samples} samples, and the first {writer.samples} of these inputs, "
            "or their labels, are not the same. Pass the same inputs in the same order, or overwrite=True."
        )
    if resumed is not None:
        compute = plan.begin(session)
        with session.on_all_ranks():
            resumed.require_same(writer.path, stored, seen.ends, lambda sample: compute([sample], lambda _: None))

    with nullcontext() if session.is_local else writer.drop_box() as box:

        def begin(session: Session) -> Work[Window, tuple[Any, str, Activity, int]]:
            compute = plan.begin(session)
            if box is not None:
                box.check()

            def work(window: Window, advance: Advance) -> tuple[Any, str, Activity, int]:
                piece = compute(window[0], advance)
                return (
                    piece if box is None else box.write(piece),
                    window[1],
                    Activity.of(piece),
                    count_tokens(window[0]),
                )

            return work

        windows = ((window, seen.add(window)) for window in plan.windows(session, samples, total))
        commit = writer.append if box is None else partial(writer.adopt, box)
        with session.map("capture", begin, windows, lambda window: count_tokens(window[0]), total, metric) as pieces:
            for piece, digest, activity, tokens in pieces:
                if total and plan.latest is None:
                    with session.on_all_ranks():
                        activity.require_disk(total / tokens, dtype, writer.path)
                plan.latest = activity
                commit(piece, digest)


def _joined(plan: Plan, pieces: Iterable[xr.Dataset], dtype: str) -> xr.Dataset:
    """A stream's size is not known beforehand, so it is stopped as soon as its pieces could no longer be joined."""
    kept, size = list[xr.Dataset](), 0
    for piece in pieces:
        kept.append(store.narrow(piece, dtype))
        size, plan.latest = size + piece.nbytes, Activity.of(piece)
        if len(kept) > 1:
            require_memory(size, "Joining what is captured so far", TO_DISK)
    acts = store.concat(kept)
    acts.variables["sample"].encoding[SAMPLE_COUNT] = int(acts["sample"].values[-1]) + 1
    return acts


def _storage_dtype(model: nn.Module, dtype: Any) -> str:
    if dtype is None:
        return "float64" if any(weight.dtype == torch.float64 for weight in model.parameters()) else "float32"
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in store.STORAGE_DTYPES:
        raise ValueError(f"`dtype` is one of {', '.join(store.STORAGE_DTYPES)}, not {dtype!r}.")
    return name
