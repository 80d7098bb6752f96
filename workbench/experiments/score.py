"""A metric for each prompt, as the model is or under hooks: the test of what an ablation does."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from ..anatomy.running import evaluating
from ..engine.batches import Batch
from ..engine.engine import Engine
from ..hooks.scope import Hooks, for_this_call
from ..inputs.samples import Inputs
from ..progress import Progress, reporting
from ..results.labels import label_coords
from ..results.origin import approximation
from .metrics import AnyMetric, scorer_for


def score(
    model: nn.Module,
    inputs: Any,
    metric: AnyMetric,
    *,
    hooks: Hooks = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """The metric of each sample, with its labels.

        score(model, prompts, logit_diff(right, wrong), hooks=ablate("attn_weighted_values", heads=[(9, 9)])).mean()

    `kl_divergence()` compares the run under `hooks` with the one without them.
    """
    samples = list(Inputs(model, inputs))
    scorer, labels = scorer_for(metric, model, len(samples)), label_coords(samples, ())
    if scorer.needs_clean and hooks is None:
        raise ValueError(f"{scorer.name} compares the run under hooks= with the one without. Pass some.")
    rows = sorted((sample.row for sample in samples), key=lambda row: row.form)
    scores = np.empty(len(rows), np.float32)

    def score_batch(batch: Batch, which: slice) -> tuple[slice, np.ndarray]:
        clean = None if unhooked is None else scorer.logits(unhooked, batch)
        return which, scorer.of(scorer.logits(engine, batch), batch, clean).cpu().numpy()

    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        unhooked = Engine(model, ()) if scorer.needs_clean else None  # an engine keeps the hooks that it is made under
        with for_this_call(hooks, model), reporting(progress, "score", len(rows), unit="sample") as advance:
            engine = Engine(model, (), batch_tokens)
            for which, values in engine.in_plain_batches(rows, score_batch):
                scores[[row.sample for row in rows[which]]] = values
                advance(len(values))
    coords = {"sample": np.arange(len(rows))} | labels
    return xr.DataArray(scores, coords, "sample", scorer.name, approximation(model))
