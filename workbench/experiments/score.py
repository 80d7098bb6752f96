"""A metric for each prompt, as the model is or under hooks: the test of what an ablation does."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from torch import nn

from ..engine.reading import Reader, ScoreReader
from ..execution.precision import Precision
from ..execution.session import Session
from ..hooks.scope import Hooks
from ..inputs.samples import Inputs
from ..progress import Progress
from ..results.labels import label_coords
from .metrics import AnyMetric, scorer_for

if TYPE_CHECKING:
    from distributed import Client


def score(
    model: nn.Module,
    inputs: Any,
    metric: AnyMetric,
    *,
    precision: Precision = "float32",
    hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Compute a metric for each sample.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    inputs : str, list, table or iterable
        A text, a chat, token ids, a tokenizer's output, a table of these, or many of them (docs/capture.md).
    metric : Metric or callable
        Such as `log_prob(answer)` (docs/metrics.md). `kl_divergence()` compares the run under `hooks` with one without.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        One number along `sample`, with a table's other columns as labels. The attribute `precision` names the type
        in which the model computed.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> prompt = "When John and Mary went to the shops, John gave the bag to"
    >>> round(wb.score(model, prompt, wb.logit_diff(" Mary", " John")).item(), 1)
    2.9
    """
    with Session(model, hooks, client, batch_tokens, progress, precision) as session:
        samples = list(Inputs(model, inputs))
        scorer, labels = scorer_for(metric, model, len(samples)), label_coords(samples, ())
        if scorer.needs_clean and hooks is None:
            raise ValueError(f"{scorer.name} compares the run under hooks= with the one without. Pass some.")

        def reader(session: Session) -> Reader:
            return ScoreReader(
                session.engine, scorer, session.engine_without_own_hooks() if scorer.needs_clean else None
            )

        rows = [scorer.prepared(sample.row) for sample in samples]
        scores = session.results_by_sample("score", reader, rows, metric)["score"]
    coords = {"sample": np.arange(len(samples))} | labels
    return session.marked(xr.DataArray(scores.astype(np.float32), coords, "sample", scorer.name))
