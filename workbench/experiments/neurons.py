"""Fit a predictor of each MLP's active neurons, and measure what using it costs and saves."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy.mlps import Mlp, find_mlps
from ..anatomy.models import input_device, transformer_in
from ..anatomy.readout import matrix_of
from ..anatomy.rounding import agree
from ..anatomy.running import evaluating, main_output, run_on
from ..engine.batches import Batch, plain_batch
from ..hooks.hook import Hook
from ..hooks.scope import for_this_call
from ..inputs.samples import Prompts
from ..progress import Progress, reporting
from ..results.origin import as_attrs, origin_of_model
from ..room import require_memory
from ..variables.names import V
from ..weights.neurons import choosing
from ..weights.predictor import Predictor, Rule, signature_of, to_dataset
from ..weights.report import offloading_of
from .capture.call import capture
from .generate import generate

_MOST_TOKENS = 32_768  # for the covariance; more would hardly move it
_FEW_TOKENS = 1_024  # for what is measured on every neuron
_RIDGE = 0.02  # of a usual variance, for the directions that the capture happens to lack
_LEAST_SPREAD = 0.01  # of a part's own, which covers the rounding of the predictor to 16 bits
_STEPS = 8  # of decoding, over which bytes are counted


@torch.no_grad()
def fit_predictor(model: nn.Module, acts: xr.Dataset, rank: int | None = None, progress: Progress = True) -> xr.Dataset:
    """Fit a low-rank predictor of every MLP's neurons, for `ActiveNeurons`. See docs/neurons.md.

    Parameters
    ----------
    model
        The model whose neurons are to be predicted.
    acts
        A capture of `pre_mlp` in all layers and at all tokens, of text like that which the model will read. Give it
        10,000 tokens or more; at most 32,768 are used.
    rank
        The predictor's rank, by default a quarter of the hidden size. A higher one is better, and takes more memory.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    xarray.Dataset
        The predictor. `run.save` keeps it, and `run.load` gives it back.

    Examples
    --------
    >>> model = wb.load("EleutherAI/pythia-70m")
    >>> acts = wb.capture(model, "The boats had gone north.", "pre_mlp")
    >>> wb.fit_predictor(model, acts, rank=16).sizes["rank"]
    16
    """
    mlps, root = find_mlps(model), transformer_in(model)
    if not isinstance(acts, xr.Dataset) or V.PRE_MLP not in acts or "token_id" not in acts.coords:
        raise TypeError("A predictor is fitted from a capture of 'pre_mlp': wb.capture(model, texts, 'pre_mlp').")
    if missing := sorted({mlp.layer for mlp in mlps} - set(acts["layer"].values.flat)):
        raise ValueError(f"The capture lacks the layers {missing}. Every MLP needs a predictor.")
    shapes = {matrix_of(root.get_submodule(mlp.output)).shape for mlp in mlps}
    if len(shapes) > 1:
        raise ValueError("The model's MLPs differ in width, and a predictor has one.")
    (hidden, width), tokens = shapes.pop(), acts.sizes["token"]
    if acts.sizes["hidden"] != hidden:
        raise ValueError(f"The capture is of another model: it is {acts.sizes['hidden']} wide, and this one {hidden}.")
    if tokens < 2:
        raise ValueError("A predictor cannot be fitted from one token. Capture some thousands.")
    rank = max(1, hidden // 4) if rank is None else rank
    if not (isinstance(rank, int | np.integer) and 0 < rank <= hidden):
        raise ValueError(f"rank is a whole number from 1 to the hidden size, {hidden}; got {rank!r}.")

    inputs, chosen, predictors = acts[V.PRE_MLP], _some(tokens, _MOST_TOKENS), []
    if input_device(model).type == "cpu":
        parts = sum(len(matrix_of(root.get_submodule(path))) for path in mlps[0].inputs)
        # `_fit` holds the input matrix five times over, beside the output matrix and the tokens.
        values = hidden * (5 * parts + width + len(chosen)) + (len(mlps) - 1) * rank * (hidden + parts)
        require_memory(4 * values, f"Fitting a predictor of rank {rank}", "Lower rank, or load with a smaller memory=.")

    with reporting(progress, "fit", len(mlps), unit="layer") as advance:
        lengths = _stream_lengths(model, acts, mlps[0].layer)
        for mlp in mlps:
            layer = inputs.sel(layer=mlp.layer).isel(token=chosen).transpose("token", "hidden")
            device = matrix_of(root.get_submodule(mlp.output)).device
            x = torch.tensor(layer.values, dtype=torch.float32, device=device)
            if not (x.isfinite().all() and x.std(0).median() > 1e-4):
                raise ValueError(f"In layer {mlp.layer}, the capture is not finite, or is the same for all tokens.")
            predictors.append(_fit(root, mlp, x, rank, lengths[mlp.layer]))
            advance(1)
    return to_dataset(predictors, model).assign_attrs(model=origin_of_model(model)["model"], tokens=len(x))


def _some(count: int, most: int) -> np.ndarray:
    """At random, since a stride could meet the same position in every text."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def _stream_lengths(model: nn.Module, acts: xr.Dataset, first_layer: int) -> dict[int, float]:
    """After each block, on the capture's first tokens. They put the effects of all layers on one scale."""
    start = acts.isel(token=slice(256))
    rows = start["token_id"].to_series().groupby(start["sample"].values, sort=False)
    again = capture(model, [ids.tolist() for _, ids in rows], [V.PRE_MLP, V.POST_MLP], progress=False)
    if not np.array_equal(again["position"], start["position"]):
        raise ValueError("A predictor is fitted on whole texts. Capture with tokens='all', and keep the order.")
    own, given = (each[V.PRE_MLP].sel(layer=first_layer).transpose("token", "hidden").values for each in (again, start))
    if not agree(
        torch.tensor(own, device="cpu"), torch.tensor(given, device="cpu"), 0.2
    ):  # loosely, so that any precision passes
        raise ValueError("The capture is of another model: this one gives other values for its first tokens.")
    streams = again[V.POST_MLP]
    return ((streams**2).sum("hidden") ** 0.5).median("token").to_series().to_dict()


def _fit(root: nn.Module, mlp: Mlp, x: Tensor, rank: int, stream_length: float) -> Predictor:
    """Reduced-rank regression of the parts on the input, each neuron weighted by how much an error in it matters."""
    modules: list[Any] = [root.get_submodule(path) for path in mlp.inputs]
    matrix = torch.cat([matrix_of(module).clone().float() for module in modules])
    bias = torch.cat([x.new_zeros(len(matrix_of(m))) if m.bias is None else m.bias.float() for m in modules])
    outputs = matrix_of(root.get_submodule(mlp.output)).T.clone().float()
    shape, reach = (-1, len(outputs)), outputs.norm(dim=1) / stream_length

    few = x[_some(len(x), _FEW_TOKENS)]
    parts = (few @ matrix.T + bias).view(len(few), *shape)
    neurons = mlp.activate(parts)
    slopes = neurons.std(0) / parts.std(0).clamp(min=1e-12)

    covariance = torch.cov(x.T).cpu().double()  # some devices have no float64
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().median() + 1e-12)
    root_of_covariance = torch.linalg.cholesky(covariance).float().to(x.device)
    whitened = matrix @ root_of_covariance
    weighted = whitened * (slopes * reach).view(-1, 1)
    directions = torch.linalg.eigh(weighted.T @ weighted).eigenvectors[:, -rank:]
    up = whitened @ directions
    spread = (whitened - up @ directions.T).norm(dim=1).maximum(_LEAST_SPREAD * whitened.norm(dim=1))

    def resting_nearest(values: Tensor) -> Tensor:
        return parts.gather(0, (neurons - values).abs().argmin(0).expand(1, *parts.shape[1:]))[0]

    predictor = Predictor(
        mlp,
        mean=x.mean(0),
        down=torch.linalg.solve_triangular(root_of_covariance.T, directions, upper=True),
        up=up.T.reshape(rank, *shape),
        offset=(matrix @ x.mean(0) + bias).view(shape),
        spread=spread.view(shape),
        resting=torch.zeros_like(parts[0]),
        reach=reach,
        signature=torch.cat([signature_of(matrix, bias), signature_of(outputs)]).view(shape),
    )
    if mlp.activation.startswith("relu"):  # at rest they are exactly 0
        return predictor
    # A neuron rests best at its mean over the tokens that skip it, which are known once it rests somewhere.
    median = neurons.median(0).values
    effects = replace(predictor, resting=resting_nearest(median)).predicted_effects(few)
    skipped = effects <= effects.median()
    return replace(predictor, resting=resting_nearest(((neurons * skipped).sum(0) + median) / (skipped.sum(0) + 1)))


def evaluate_predictor(
    model: Any,
    texts: Any,
    *,
    top_k: float | Sequence[float] | None = None,
    threshold: float | Sequence[float] | None = None,
    column: str = "text",
    progress: Progress = True,
) -> xr.Dataset:
    """Compare a model that computes only its active neurons with the dense one, and count the bytes that it moves.

    Parameters
    ----------
    model
        A model that was loaded with `neurons=`.
    texts
        Prompts as `capture` takes them, other than those that the predictor was fitted on.
    top_k, threshold
        A value or a list of values, as in `ActiveNeurons`. With neither, the model's own rule is evaluated.
    column
        The column that holds the prompts, if `texts` is a table.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    xarray.Dataset
        `agreement` (of the most likely token), `kl`, `recall`, `active`, `mlp_bytes` and `bytes_moved`, with an entry
        along `setting` for each pair of `top_k` and `threshold`. docs/neurons.md defines them.

    Examples
    --------
    >>> model = wb.load("EleutherAI/pythia-70m")
    >>> predictor = wb.fit_predictor(model, wb.capture(model, "The boats had gone north.", "pre_mlp"), rank=16)
    >>> model = wb.offload(model, neurons=wb.ActiveNeurons(predictor, top_k=0.5))
    >>> wb.evaluate_predictor(model, "She counted the letters twice.")["active"].item()
    0.5
    """
    offloading = offloading_of(model)
    if offloading is None or (sparse := offloading.sparse) is None:
        raise ValueError("This model computes all its neurons. Load it with neurons=wb.ActiveNeurons(predictor, ...).")
    streamer, width = offloading.streamer, len(sparse.predictors[0].reach)
    pairs = itertools.product(*(np.array(values, object).flat for values in (top_k, threshold)))
    settings = [sparse.rule] if top_k is None and threshold is None else [Rule.of(k, t, width) for k, t in pairs]
    if not settings:
        raise ValueError("top_k or threshold is an empty list, which leaves nothing to evaluate.")
    samples, totals = list(Prompts(model, texts, column=column)), []
    with evaluating(model), torch.no_grad(), reporting(progress, "evaluate", len(samples), unit="text") as advance:
        for sample in samples:
            totals.append(_compare(model, sparse.predictors, settings, plain_batch([sample.row], input_device(model))))
            advance(1)
        moved = [_bytes_for_a_token(model, streamer, setting, samples[0].ids[:4]) for setting in settings]
    same, kl, chosen, active, found = np.sum(totals, 0)
    tokens = sum(len(sample.ids) for sample in samples)
    dense = sum(weight.by_neuron.stored_bytes for weight in streamer.weights if weight.by_neuron is not None)
    share = chosen / (tokens * width * len(sparse.predictors))
    results = {
        "agreement": same / tokens,
        "kl": kl / tokens,
        "recall": np.where(active > 0, found / np.maximum(active, 1), 1),
        "active": share,
        "mlp_bytes": share * dense,
        "bytes_moved": moved,
    }
    labels = {name: np.array([getattr(each, name) for each in settings], float) for name in ("top_k", "threshold")}
    return xr.Dataset(
        {name: ("setting", values) for name, values in results.items()},
        {name: ("setting", values) for name, values in labels.items()},
        as_attrs(origin_of_model(model)) | {"tokens": tokens, "dense_mlp_bytes": dense},
    )


@contextmanager
def _choosing(choice: Rule | bool) -> Iterator[None]:
    token = choosing.set(choice)
    try:
        yield
    finally:
        choosing.reset(token)


def _compare(model: Any, predictors: list[Predictor], settings: list[Rule], batch: Batch) -> np.ndarray:
    """(5, setting) sums over one text. A neuron is truly active if the same rule would pick it from its true value."""
    by_layer, guesses = {predictor.mlp.layer: predictor for predictor in predictors}, []
    counts = np.zeros((3, len(settings)))

    def guess(x: Tensor, ctx: Any) -> None:
        guesses.append(by_layer[ctx.context["layer"]].predicted_effects(x[0]))

    def score(neurons: Tensor, ctx: Any) -> None:
        guessed, true = guesses.pop(), by_layer[ctx.context["layer"]].effects(neurons[0].float())
        for index, setting in enumerate(settings):
            chosen, active = setting.choose(guessed), setting.choose(true) & (true > 0)
            counts[:, index] += [int(mask.sum()) for mask in (chosen, active, chosen & active)]

    def log_probs(choice: Rule | bool) -> Tensor:
        with _choosing(choice):
            assert batch.tokens.ids is not None
            return main_output(run_on(model, batch.tokens.ids, **batch.extras))[0].float().log_softmax(-1)

    with for_this_call([Hook(V.PRE_MLP, guess, list(by_layer)), Hook(V.POST_ACT, score, list(by_layer))], model):
        dense = log_probs(False)
    differences = [
        [int((dense.argmax(-1) == own.argmax(-1)).sum()), float((dense.exp() * (dense - own)).nansum())]
        for own in map(log_probs, settings)
    ]
    return np.concatenate([np.transpose(differences), counts])


def _bytes_for_a_token(model: Any, streamer: Any, setting: Rule, prompt: np.ndarray) -> float:
    """Of all weights, past the caches, as counted once some steps of decoding have filled them."""
    if not transformer_in(model).can_generate():
        return np.nan

    def moved(tokens: int) -> int:
        streamer.empty_caches()
        before = streamer.bytes_moved
        generate(model, prompt.tolist(), max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, num_beams=1)
        return streamer.bytes_moved - before

    with _choosing(setting):
        return (moved(2 * _STEPS) - moved(_STEPS)) / _STEPS
