"""How well a dictionary fits a model on some texts: what it reconstructs, how sparsely, and what loss that costs."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ...anatomy.places import sites_of
from ...engine.reading import Reading, ScoreReader, VariableReader
from ...execution.fitting import require_fit
from ...execution.precision import Precision
from ...execution.session import Session, Work, count_tokens
from ...features.dictionary import block_rows
from ...features.variable import Features
from ...hooks.edits import ablate, splice
from ...hooks.scope import Hooks
from ...inputs.rows import Row
from ...inputs.samples import Inputs
from ...progress import Advance, Progress, reporting
from ...transfers import to_device, to_host, wide
from ...variables.spans import Span
from ...variables.variable import Point
from ..metrics import loss as loss_metric
from ..metrics import scorer_for

if TYPE_CHECKING:
    from distributed import Client

_ROWS_A_TASK = 64

type Sums = dict[str, np.ndarray]  # over some tokens, in float64


def evaluate_features(
    model: nn.Module,
    features: Features,
    inputs: Any,
    *,
    loss: bool = True,
    precision: Precision = "float32",
    hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Measure how well a dictionary fits a model. See docs/dictionaries.md.

    A text's first token is often many times as long as the others, and would decide every number. So it is left out
    of all but those with `first_token` in their name.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    features : Features
        The dictionary.
    inputs : str, list, table or iterable
        Texts, chats or token ids, as for `capture`.
    loss : bool
        Whether to measure the next-token loss too, which takes four whole passes of a causal model.
    precision : "float32" or "model"
        The type in which a 16-bit model computes, as in `score`.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in all passes, and cannot be on the dictionary itself.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    Dataset
        `variance_explained`, a token's mean `cosine_similarity` with its reconstruction and its mean number of
        `active_features`, the fraction of `dead_features`, which are active on no token, and each feature's `density`.
        `loss_recovered` is 1 if `loss_spliced` equals `loss`, and 0 if it equals `loss_ablated`, for which the
        variable is zero. `first_token_error` is the squared error over the squared length, beside
        `first_token_active_features`, and `loss_spliced_with_first_token` splices everywhere.

    Examples
    --------
    >>> model, text = wb.load("openai-community/gpt2"), "The cat sat on the mat"
    >>> sae = wb.train_features(wb.capture(model, text, "post_mlp", layers=[0]), "post_mlp", width=16, k=2, steps=50)
    >>> found = wb.evaluate_features(model, sae, text)
    >>> round(found["loss_recovered"].item(), 1), found["density"].shape
    (1.0, (16,))
    """
    if not isinstance(features, Features):
        raise TypeError(f"Pass a dictionary from load_features, train_features or Features, not {features!r}.")
    with Session(model, hooks, client, batch_tokens, precision=precision) as session:
        (point,) = sites_of(model, features)
        if any(hook.variable == features for hook in session.hooks):
            raise ValueError(
                f"A hook on {features} would change the values that its reconstruction is measured against. For the "
                "loss under an edit of features, use wb.score with wb.loss()."
            )
        rows = [sample.row for sample in Inputs(model, inputs)]
        require_fit(session.hooks, rows)
        if not (predicting := [row for row in rows if len(row.ids) > 1]):
            raise ValueError("The first token of each text is measured apart, so some text must have a second.")
        edits = _edits(point) if loss else {}
        scorer = scorer_for(loss_metric(), model, len(rows)) if loss else None
        with reporting(progress, "evaluate_features", 1 + len(edits), bar_format="{l_bar}{bar}| {elapsed}") as advance:

            def in_session(edit: Hooks = None) -> Session:
                """Each counts as one unit of the progress."""
                done = [0.0]

                def report(fraction: float) -> None:
                    advance(fraction - done[0])
                    done[0] = fraction

                return Session(model, edit, client, batch_tokens, report, precision)

            with in_session() as inner:
                found = _measures(*_sums(inner, point, rows))
            for name, edit in edits.items():
                with in_session(edit) as inner:
                    found[name] = _mean_loss(inner, scorer, predicting)
    if loss:
        found["loss_recovered"] = _ratio(*(found["loss_ablated"] - found[name] for name in ("loss_spliced", "loss")))
    found["density"] = ("feature", found["density"])
    attrs = {"name": features.name, "tokens": count_tokens(rows) - len(rows), **features.attrs}
    return session.marked(xr.Dataset(found, {"feature": np.arange(features.width)}, attrs))


class _AfterFirst(Span):
    """All of a sample's tokens but the first."""

    covers_new_tokens = True

    def mask(self, wording: object, sample: int, prompt_length: int, length: int) -> np.ndarray:
        return np.arange(length) > 0

    def _arguments(self) -> dict[str, Any]:
        return {"after": 0}


def _edits(point: Point) -> dict[str, Hooks]:
    return {
        "loss": None,
        "loss_spliced": splice(point.variable, positions=_AfterFirst()),
        "loss_ablated": ablate(point.written.variable, point.layer, positions=_AfterFirst()),
        "loss_spliced_with_first_token": splice(point.variable),
    }


def _mean_loss(session: Session, scorer: Any, rows: Sequence[Row]) -> float:
    """Over all predicted tokens, so that a long text counts for more."""
    prepared = list(map(scorer.prepared, rows))
    losses = session.results_by_sample("loss", lambda session: ScoreReader(session.engine, scorer), prepared)["score"]
    return float(np.average(losses, weights=[len(row.ids) - 1 for row in rows]))


def _sums(session: Session, point: Point, rows: Sequence[Row]) -> tuple[Sums, Sums]:
    """Over the first tokens, and over the later ones."""

    def begin(session: Session) -> Work[tuple[Row, ...], tuple[Sums, Sums]]:
        layers = None if point.layer is None else (point.layer,)
        sites = [sites_of(session.model, part.variable, layers) for part in (point.source, point.written)]
        reader = VariableReader(session.engine, sites[0] | sites[1])

        def of_reading(reading: Reading, advance: Advance) -> tuple[Sums, Sums]:
            first, later = (np.concatenate([own[part] for own in reading.slots]) for part in (slice(1), slice(1, None)))
            found = _of_tokens(point, reading, first), _of_tokens(point, reading, later)
            advance(count_tokens(reading.rows))
            return found

        return lambda part, advance: _added(of_reading(reading, advance) for reading in reader.read(part))

    parts = itertools.batched(rows, _ROWS_A_TASK, strict=False)
    with session.map("evaluate_features", begin, parts, count_tokens, count_tokens(rows)) as results:
        return _added(results)


def _of_tokens(point: Point, reading: Reading, slots: np.ndarray) -> Sums:
    features: Any = point.variable
    total: Sums = {}
    step = block_rows(features.width, reading.values[point.source].device)
    for start in range(0, len(slots), step):
        x, y = (_rows(reading.values[part], slots[start : start + step]) for part in (point.source, point.written))
        values = features.encode(x)
        guess = to_device(features.decode(values, x), y.device)
        if features.centre:
            guess, y = (
                guess - (y.mean(-1, keepdim=True) if features.writes is None else 0),
                y - y.mean(-1, keepdim=True),
            )
        # Squares are summed about the block's own mean, since float32 would lose a small spread beside a large mean.
        mean = y.mean(0)
        on_device = {"mean": mean, "spread": (y - mean).square().sum(), "error": (guess - y).square().sum()}
        on_device |= {"cosine": torch.cosine_similarity(guess, y).sum(), "active": (values != 0).sum(0)}
        own = {name: x.double().numpy() for name, x in to_host(on_device).items()}
        squares = own.pop("spread") + len(y) * np.square(own["mean"]).sum()
        total = _sum(total, {"sum": len(y) * own.pop("mean"), "squares": squares, "tokens": np.array(len(y)), **own})
    return total


def _rows(values: Tensor, slots: np.ndarray) -> Tensor:
    return wide(values[to_device(slots, values.device)].flatten(1))


def _sum(one: Sums, other: Sums) -> Sums:
    return one | {name: one.get(name, 0) + value for name, value in other.items()}


def _added(pairs: Iterable[tuple[Sums, Sums]]) -> tuple[Sums, Sums]:
    first: Sums = {}
    later: Sums = {}
    for pair in pairs:
        first, later = _sum(first, pair[0]), _sum(later, pair[1])
    return first, later


def _measures(first: Sums, later: Sums) -> dict[str, Any]:
    density = later["active"] / later["tokens"]
    variance = later["squares"] - np.square(later["sum"]).sum() / later["tokens"]
    return {
        "variance_explained": 1 - _ratio(later["error"], variance),
        "cosine_similarity": later["cosine"] / later["tokens"],
        "active_features": density.sum(),
        "dead_features": (density == 0).mean(),
        "density": density,
        "first_token_error": _ratio(first["error"], first["squares"]),
        "first_token_active_features": first["active"].sum() / first["tokens"],
    }


def _ratio(part: Any, whole: Any) -> float:
    return float(part / whole) if whole else math.nan
