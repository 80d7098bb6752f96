"""Which rows along `token` belong together. A capture may be partial, shuffled or joined, so order does not tell."""

import numpy as np
import pandas as pd
import xarray as xr

GAP = "…"  # stands for tokens that an array does not hold


def positions_of(array: xr.DataArray) -> np.ndarray:
    """Each token's position in its sample. An array without that coordinate counts as consecutive."""
    count = array.sizes["token"]
    return np.broadcast_to(array["position"].values, count) if "position" in array.coords else np.arange(count)


def samples_of(array: xr.DataArray) -> np.ndarray:
    """Number the rows so that only those of one sample share a number.

    Captures that were joined use the same sample numbers. So where a sample has a position twice, its rows count as
    one sample only for as long as their positions rise.

    Parameters
    ----------
    array
        An array along `token`, with or without the coordinates `sample` and `position`.

    Returns
    -------
    numpy.ndarray
        One integer for each row.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["The cat sat", "A dog"], "post_mlp", layers=[0])
    >>> wb.views.samples_of(acts["post_mlp"]).tolist()
    [0, 0, 0, 1, 1]
    """
    positions = positions_of(array)
    named = np.broadcast_to(array.coords.get("sample", 0), positions.shape)
    order = np.argsort(named, kind="stable")
    named, positions = named[order], positions[order]
    has_repeats = np.isin(named, named[pd.MultiIndex.from_arrays([named, positions]).duplicated()])
    starts = (named[1:] != named[:-1]) | (has_repeats[1:] & (np.diff(positions) <= 0))
    numbers = np.zeros(len(order), int)
    numbers[order[1:]] = np.cumsum(starts)
    return numbers


def sample_rows(array: xr.DataArray) -> list[np.ndarray]:
    """The rows of each sample, in the order of their positions."""
    samples = samples_of(array)
    order = np.lexsort((positions_of(array), samples))
    return np.split(order, np.flatnonzero(np.diff(samples[order])) + 1)


def jumps(array: xr.DataArray) -> np.ndarray:
    """Find where tokens are left out between one row and the next.

    Parameters
    ----------
    array
        An array along `token`, with or without the coordinates `sample` and `position`.

    Returns
    -------
    numpy.ndarray
        For each row, whether the row above it is of the same sample and yet not the token before it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[0])
    >>> wb.views.jumps(acts["post_mlp"].wb.select(position=[0, 1, 5])).tolist()
    [False, False, True]
    """
    found = np.zeros(array.sizes["token"], bool)
    found[1:] = (np.diff(samples_of(array)) == 0) & (np.diff(positions_of(array)) != 1)
    return found
