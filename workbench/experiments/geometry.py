"""The shape of a capture: each layer's principal components, and how alike two layers are.

Both are exact and work in float64. A store is read in blocks, so the memory does not grow with the activations.
"""

import itertools
import math
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.decomposition import PCA
from sklearn.utils.extmath import svd_flip

from ..progress import Progress, reporting
from ..results.labels import labelled_rows, mark_of, variable_of
from ..room import require_memory
from ..variables.selection import Indices
from .layer_rows import CentredRows, each_layer, row_blocks, with_layers, without_added_layer

_COPIES = 4  # of a matrix, that its decomposition holds at once
_MOST_IN_A_TILE = 512  # rows


def pca(
    acts: Any,
    label: str | None = None,
    *,
    components: int = 2,
    variable: str | None = None,
    layers: Indices = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Find the principal components of each layer of a capture. See docs/steering-and-probes.md.

    Parameters
    ----------
    acts
        A capture, a store or its path, or a selection from one.
    label
        The label by which `wb.views.pca_scatter` colours the rows. It does not change the components.
    components
        How many components to keep.
    variable
        The variable to take, if the capture holds several.
    layers
        The layers to take, by default all. Negative ones count from the last that was captured.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    xarray.Dataset
        For each layer: the rows' `scores` along each component, with the capture's labels; the components' unit
        `directions`; the share of the variance that each has `explained`; and the `mean` that was subtracted.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> texts, is_glad = ["A lovely day", "We won", "A dreadful day", "We lost"], [True, True, False, False]
    >>> acts = wb.capture(model, texts, "post_mlp", layers=[4, 8], tokens="last", labels={"glad": is_glad})
    >>> dict(wb.pca(acts, "glad")["scores"].sizes)
    {'layer': 2, 'token': 4, 'component': 2}
    """
    if not isinstance(label, str | None):
        raise TypeError(f"`label` is the name of a label, not {label!r}. For a number of components, pass components=.")
    array, rows = variable_of(acts, variable) if label is None else labelled_rows(acts, label, variable)[:2]
    array = with_layers(array, layers)
    by_layer, count = each_layer(array), array.sizes[rows]
    features = {dim: size for dim, size in array.sizes.items() if dim not in ("layer", rows)}
    width = math.prod(features.values())
    if not isinstance(components, Integral) or not 1 <= components <= min(count - 1, width):
        raise ValueError(
            f"`components` is a whole number from 1 up, and {count} rows of {width} features have at most "
            f"{min(count - 1, width)}; got {components!r}."
        )
    needed = 8 * _COPIES * min(count, width) * width + 4 * len(by_layer) * count * components
    require_memory(needed, f"PCA of {count:,} rows of {width:,} features", "Select fewer rows or features first.")

    scores = np.full((len(by_layer), count, components), np.nan, np.float32)
    directions = np.full((len(by_layer), components, width), np.nan, np.float32)
    explained, means = np.full((len(by_layer), components), np.nan), np.empty((len(by_layer), width), np.float32)
    with reporting(progress, "pca", len(by_layer), unit="layer") as advance:
        for at, layer in enumerate(by_layer):
            centred = CentredRows.of(layer, rows)
            means[at], kept = centred.mean, min(components, centred.width)
            if kept and (found := _principal_axes(centred, kept)) is not None:
                axes, explained[at, :kept] = found
                directions[at, :kept][:, centred.is_present] = axes
                scores[at, :, :kept] = np.concatenate([block @ axes.T for block in centred.blocks()])
            else:
                scores[at, :, :kept] = 0
            advance(1)

    results = {
        "scores": (("layer", rows, "component"), scores),
        "directions": (("layer", "component", *features), directions.reshape(-1, components, *features.values())),
        "explained": (("layer", "component"), explained),
        "mean": (("layer", *features), means.reshape(-1, *features.values())),
    }
    if taken := sorted({*results, "component"}.intersection(array.coords)):
        raise ValueError(f"The result has a {taken[0]!r} of its own. Rename that label, as with acts.rename.")
    coords = {name: coord.variable.compute() for name, coord in array.coords.items() if coord.ndim}
    attrs = {"variable": str(array.name)} | ({} if label is None else {"label": label}) | mark_of(array)
    return without_added_layer(xr.Dataset(results, coords | {"component": np.arange(components)}, attrs), array)


def _principal_axes(centred: CentredRows, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The unit vectors (component, feature) and their shares of the variance, or None if nothing varies.

    It holds the rows or their covariance, whichever is smaller. scikit-learn's IncrementalPCA would be approximate.
    """
    if len(centred) <= centred.width:
        if not (values := centred[:]).any():
            return None
        fitted = PCA(count, svd_solver="full", copy=False).fit(values)
        return fitted.components_, fitted.explained_variance_ratio_
    if not (scatter := centred.cross_product(centred)).any():
        return None
    variances, vectors = np.linalg.eigh(scatter)
    _, axes = svd_flip(None, vectors.T[::-1][:count].copy(), u_based_decision=False)
    return axes, variances[::-1][:count].clip(0) / scatter.trace()


def similarity(
    acts: Any,
    other: Any = None,
    *,
    variable: str | None = None,
    layers: Indices = None,
    debiased: bool = False,
    progress: Progress = True,
) -> xr.DataArray:
    """Compare each layer of a capture with each layer of another, by linear centred kernel alignment (CKA).

    It is 1 for layers that differ only by a rotation, a shift and a scale. See docs/steering-and-probes.md.

    Parameters
    ----------
    acts
        A capture, a store or its path, or a selection from one.
    other
        Another with the same rows in the same order, from any model. By default it is `acts` itself.
    variable
        The variable to take from both. To compare two variables, pass them as in `similarity(a.post_mlp, a.post_act)`.
    layers
        The layers to take from both, by default all. Negative ones count from the last that each has.
    debiased
        Whether to use the unbiased estimator of HSIC. Without it, unrelated layers score high if the rows are few.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    xarray.DataArray
        The similarity, with the dims `layer` for `acts` and `other_layer` for `other`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[0, 4, 8])
    >>> alike = wb.similarity(acts.wb.select(position=slice(1, None)))
    >>> alike.dims, round(alike.sel(layer=4, other_layer=4).item(), 6)
    (('layer', 'other_layer'), 1.0)
    """
    sides = [variable_of(each, variable) for each in ([acts] if other is None else [acts, other])]
    sides = [(with_layers(array, layers), rows) for array, rows in sides]
    (first, rows), (second, other_rows) = sides[0], sides[-1]
    _require_paired(first[rows], second[other_rows])
    if (count := first.sizes[rows]) < (fewest := 4 if debiased else 2):
        raise ValueError(f"This similarity takes {fewest} rows or more, and there are {count}.")

    # The layers of both sides in one list, in which `own` and `others` are those of each.
    centred = [CentredRows.of(layer, dim) for array, dim in sides for layer in each_layer(array)]
    own = range(first.sizes.get("layer", 1))
    others = own if other is None else range(len(own), len(centred))
    pairs = sorted({(min(i, j), max(i, j)) for i in own for j in others} | {(i, i) for i in (*own, *others)})
    by_features = count * sum(centred[i].width * centred[j].width for i, j in pairs)
    by_rows = count**2 * (sum(each.width for each in centred) + len(centred) ** 2) / 2
    hsic = _over_rows(centred, progress) if by_rows <= by_features else _over_features(centred, pairs, progress)
    if debiased:
        hsic -= _bias(centred)
    sizes = np.sqrt(np.where(hsic.diagonal() > 0, hsic.diagonal(), np.nan))

    attrs = {"variable": str(first.name), "other_variable": str(second.name), "rows": count}
    name = "debiased CKA" if debiased else "CKA"
    values = (hsic / np.outer(sizes, sizes))[np.ix_(own, others)]
    result = xr.DataArray(
        values, dims=("layer", "other_layer"), name=name, attrs=attrs | mark_of(first) | mark_of(second)
    )
    for dim, array in (("layer", first), ("other_layer", second)):
        result = result if "layer" in array.dims else result.squeeze(dim)
        result = result.assign_coords({dim: array["layer"].values}) if "layer" in array.coords else result
    return result


def _require_paired(rows: xr.DataArray, other_rows: xr.DataArray) -> None:
    """Two captures may number their samples differently, as two halves of one do."""
    remedy = "If their tokenizers differ, capture one row for each sample, with tokens='mean' or 'last'."
    if len(rows) != len(other_rows):
        raise ValueError(
            f"Rows are compared in pairs, but the captures have {len(rows)} and {len(other_rows)}. {remedy}"
        )
    if "sample" not in rows.coords or "sample" not in other_rows.coords:
        return
    samples, others = (np.broadcast_to(each["sample"].values, len(rows)) for each in (rows, other_rows))
    if (differs := pd.factorize(samples)[0] != pd.factorize(others)[0]).any():
        raise ValueError(f"Sample {samples[differs.argmax() - 1]} has other rows in the second capture. {remedy}")
    names = [name for name in ("sample", "position") if name in rows.coords and name in other_rows.coords]
    for keys in (names[:1], names):
        places, other_places = (
            np.stack([np.broadcast_to(each[name].values, len(rows)) for name in keys]) for each in (rows, other_rows)
        )
        are_same = np.array_equal(places[:, np.lexsort(places)], other_places[:, np.lexsort(other_places)])
        if are_same and (places != other_places).any():
            raise ValueError(
                "The captures hold the same rows in different orders. Sort both, as with sortby('sample')."
            )


def _over_rows(centred: list[CentredRows], progress: Progress) -> np.ndarray:
    """The inner product of each two layers' Gram matrices, summed tile by tile. It is the quicker way for few rows."""
    width = max(len(centred) * _MOST_IN_A_TILE, *(len(each.mean) for each in centred))
    blocks = row_blocks(len(centred[0]), width)
    total = np.zeros((len(centred), len(centred)))
    with reporting(progress, "similarity", math.comb(len(blocks) + 1, 2), unit="tile") as advance:
        for down, across in itertools.combinations_with_replacement(blocks, 2):
            tiles = np.stack([(each[down] @ each[across].T).ravel() for each in centred])
            total += (1 if down == across else 2) * (tiles @ tiles.T)
            advance(1)
    return total


def _over_features(centred: list[CentredRows], pairs: list[tuple[int, int]], progress: Progress) -> np.ndarray:
    """The same for these pairs of layers, as the squared norm of their cross product. It suits many rows."""
    width = max(each.width for each in centred)
    require_memory(2 * 8 * width**2, f"Comparing layers of {width:,} features", "Select fewer rows or features first.")
    total = np.full((len(centred), len(centred)), np.nan)
    with reporting(progress, "similarity", len(pairs), unit="pair") as advance:
        for i, j in pairs:
            total[i, j] = total[j, i] = np.linalg.norm(centred[i].cross_product(centred[j])) ** 2
            advance(1)
    return total


def _bias(centred: list[CentredRows]) -> np.ndarray:
    """What the unbiased estimator of HSIC takes off each of those products. It depends only on the rows' lengths."""
    squares = np.stack([np.concatenate([(block**2).sum(1) for block in each.blocks()]) for each in centred])
    count, totals = squares.shape[1], squares.sum(1)
    return count / (count - 2) * (squares @ squares.T) - np.outer(totals, totals) / ((count - 1) * (count - 2))
