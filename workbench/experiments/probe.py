"""Linear probes: how well each layer's or head's activations tell a label, on samples that the probe has not seen."""

from typing import Any, Literal

import numpy as np
import xarray as xr
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..progress import Advance, Progress, reporting
from ..prompts.labels import are_missing
from ..results.labels import labelled_rows, mark_of
from ..room import free_memory, require_memory
from ..store.sparse import SparseArray
from ..store.sparse.captured import as_matrix
from ..variables.selection import Indices
from .layer_rows import each_layer, with_layers, without_added_layer

_COPIES = 4  # of one layer's values, that fitting holds at once
_MOST_MADE_DENSE = 64 << 20  # bytes of a sparse variable's layer. The dense solvers are the more exact.
_SPARSE_TOLERANCE = 1e-6


def probe(
    acts: Any,
    label: str,
    *,
    variable: str | None = None,
    layers: Indices = None,
    by: str | None = None,
    task: Literal["classify", "regress"] | None = None,
    folds: int = 5,
    groups: str = "sample",
    penalty: float = 1.0,
    max_rows: int | None = None,
    seed: int = 0,
    progress: Progress = True,
) -> xr.Dataset:
    """Cross-validate a linear probe for a label at each layer of a capture. See docs/steering-and-probes.md.

    Parameters
    ----------
    acts
        A capture, in memory or opened from a store, or one variable of it.
    label
        The name of the label to predict. Rows in which it is missing are left out.
    variable
        The variable to probe, if the capture holds several.
    layers
        The layers to probe, by default all. Negative ones count from the last that was captured.
    by
        A dim of the variable, such as "head", to fit a probe of its own to each index of it.
    task
        "regress" (ridge, scored by R²) or "classify" (logistic, scored by accuracy). By default, floats are regressed.
    folds
        The number of folds. All tokens of a sample fall in one fold.
    groups
        A label whose equal values also stay in one fold, such as the two sides of a pair.
    penalty
        The strength of the L2 penalty, on standardised features.
    max_rows
        Draw at most this many rows at random, and read only those.
    seed
        The seed of the folds and of that draw.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    xarray.Dataset
        `score` (layer, fold), the `baseline` of ignoring the activations, and the `weights` and `intercept` of a probe
        fitted to all rows, in the activations' units. With two classes, they are of the second against the first.
        With `by`, that dim follows `layer` in all three.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> texts, is_glad = ["A lovely day", "We won", "A dreadful day", "We lost"], [True, True, False, False]
    >>> acts = wb.capture(model, texts, "post_mlp", layers=[4, 8], tokens="last", labels={"glad": is_glad})
    >>> wb.probe(acts, "glad", folds=2)["score"].dims
    ('layer', 'fold')
    >>> heads = wb.capture(model, texts, "attn_weighted_values", layers=[8], tokens="last", labels={"glad": is_glad})
    >>> wb.probe(heads, "glad", by="head", folds=2)["score"].dims
    ('layer', 'head', 'fold')
    """
    array, rows, targets = labelled_rows(acts, label, variable)
    if not (is_labelled := ~are_missing(targets)).any():
        raise ValueError(f"The label {label!r} is missing in every row.")
    if not is_labelled.all():
        array, targets = array.isel({rows: np.flatnonzero(is_labelled)}), targets[is_labelled]
        if targets.dtype.kind == "f" and (targets % 1 == 0).all():  # the gaps made floats of integers and booleans
            targets = targets.astype(np.int64)
    task = task or ("regress" if targets.dtype.kind == "f" else "classify")
    if task not in ("classify", "regress") or penalty <= 0:
        raise ValueError(f"`task` is 'classify' or 'regress', and `penalty` is positive; got {task!r} and {penalty}.")
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"`max_rows` is a number of rows, or None for all; got {max_rows}.")
    classes, total_rows = None, len(targets)
    if task == "classify":  # before any draw, which might miss a class
        classes, targets = np.unique(targets, return_inverse=True)
    if max_rows is not None and total_rows > max_rows:
        drawn = np.sort(np.random.default_rng(seed).choice(total_rows, max_rows, replace=False))
        array, targets = array.isel({rows: drawn}), targets[drawn]
    array = with_layers(array, layers)
    features = [dim for dim in array.dims if dim not in ("layer", rows)]
    if by is not None and by not in features:
        raise ValueError(
            f"`by` is one of the dims {features} of {array.name}, not {by!r}. For heads, capture attn_weighted_values."
        )
    apart = [] if by is None else [by]
    features = [dim for dim in features if dim != by]
    by_layer, parts = each_layer(array), 1 if by is None else array.sizes[by]
    size = by_layer[0].size * by_layer[0].dtype.itemsize
    stays_sparse = array.wb.is_sparse and len(features) == 1 and by is None and size > _MOST_MADE_DENSE
    if stays_sparse:
        by_layer = [layer.compute() for layer in by_layer]
        size = max(layer.nbytes for layer in by_layer)
    needed = size + (_COPIES - 1) * size // parts
    fitting = len(targets) * free_memory() // max(1, needed) // 2  # with room to spare
    require_memory(needed, f"Probing {len(targets):,} rows of one layer", f"Pass max_rows={fitting}, or pool first.")

    grouped = np.unique(labelled_rows(array, groups, None)[2], return_inverse=True)[1]
    try:
        splits = _splits(grouped, targets, classes, label, folds, seed)
    except ValueError as error:
        if len(targets) == total_rows:
            raise
        raise ValueError(f"{error} Only max_rows={max_rows} of the {total_rows:,} rows were drawn.") from None
    estimator = Ridge(penalty) if classes is None else LogisticRegression(alpha=penalty, max_iter=1000)
    # The intercept is free, so centring changes only how soon the fit converges.
    pipeline = make_pipeline(StandardScaler(with_mean=not stays_sparse), estimator)
    if stays_sparse:
        estimator.set_params(tol=_SPARSE_TOLERANCE)
    results = []
    with reporting(progress, "probe", len(by_layer) * parts * (folds + 1), unit="fit") as advance:
        for layer in by_layer:
            held = layer.compute().transpose(*apart, rows, *features).data
            values = [held] if stays_sparse else np.asarray(held).reshape(parts, len(targets), -1)
            results += [_fit(pipeline, part, str(array.name), targets, splits, advance) for part in values]
            del held, values  # before the next layer is read

    scores, weights, intercepts = map(np.stack, zip(*results, strict=True))
    outputs = [] if weights.shape[1] == 1 else ["class"]
    probes = (len(by_layer), *(array.sizes[dim] for dim in apart))
    shape = (*probes, *weights.shape[1 : 1 + len(outputs)])
    guess = DummyRegressor() if classes is None else DummyClassifier()
    result = xr.Dataset(
        {
            "score": (("layer", *apart, "fold"), scores.reshape(*probes, folds)),
            "weights": (
                ("layer", *apart, *outputs, *features),
                weights.reshape(*shape, *(array.sizes[dim] for dim in features)),
            ),
            "intercept": (("layer", *apart, *outputs), intercepts.reshape(shape)),
        },
        {"fold": np.arange(folds), "baseline": cross_val_score(guess, targets[:, None], targets, cv=splits).mean()}
        | {dim: array[dim].variable for dim in array.dims if dim != rows and dim in (*array.coords, *apart)}
        | ({"class": classes} if outputs else {}),
        {"label": label, "variable": str(array.name), "rows": len(targets), "total_rows": total_rows},
    )
    result.attrs |= mark_of(array)
    result["score"].attrs["measure"] = "R²" if classes is None else "accuracy"
    return without_added_layer(result, array)


def _splits(
    samples: np.ndarray, targets: np.ndarray, classes: np.ndarray | None, label: str, folds: int, seed: int
) -> list[Any]:
    count = len(np.unique(samples))
    if not 2 <= folds <= count:
        raise ValueError(
            f"{folds} folds need at least that many samples, and at least 2 folds; there are {count} samples."
        )
    if classes is None:
        if targets.dtype.kind not in "biuf" or not np.isfinite(targets).all():
            raise ValueError(f"To regress {label!r}, it must be a finite number in every row.")
        if len(targets) < 2 * folds:
            raise ValueError(
                f"R² needs two rows in each fold, and there are {len(targets)} for {folds} folds. Lower `folds`."
            )
        return list(GroupKFold(folds, shuffle=True, random_state=seed).split(targets, targets, samples))
    support = np.bincount(np.unique(np.stack([targets, samples]), axis=1)[0], minlength=len(classes))
    if len(classes) < 2 or support.min() < 2:
        raise ValueError(
            f"Classifying {label!r} takes two classes or more, each in two samples or more. Of its {len(classes)}, "
            f"{classes.tolist()[support.argmin()]!r} is in {support.min()}. For a quantity, pass task='regress'."
        )
    if np.bincount(targets).max() < folds:
        raise ValueError(f"No class has as many rows as the {folds} folds. Lower `folds`, or capture more samples.")
    return list(StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(targets, targets, samples))


def _fit(
    pipeline: Any, values: Any, name: str, targets: np.ndarray, splits: list[Any], advance: Advance
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The folds' scores, then the weights (output, feature) and intercepts of a fit to all rows."""
    present = ~np.isnan(values).all(0)  # a layer may be narrower than others, or lack the variable
    outputs = 1 if isinstance(pipeline[-1], Ridge) or targets.max() == 1 else targets.max() + 1
    weights = np.full((outputs, values.shape[1]), np.nan, np.float32)
    if not present.any():
        advance(len(splits) + 1)
        return np.full(len(splits), np.nan), weights, np.full(outputs, np.nan)
    values = values if present.all() else values[:, present]
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity in some rows. Select the others first.")
    values = as_matrix(values) if isinstance(values, SparseArray) else values
    scores = np.empty(len(splits))
    for fold, (train, test) in enumerate(splits):
        scores[fold] = clone(pipeline).fit(values[train], targets[train]).score(values[test], targets[test])
        advance(1)
    scaler, fitted = clone(pipeline).fit(values, targets)
    advance(1)
    weights[:, present] = fitted.coef_ / scaler.scale_
    return scores, weights, fitted.intercept_ - weights[:, present] @ (scaler.mean_ * scaler.with_mean)
