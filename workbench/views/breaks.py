"""Where a line breaks. It breaks at a NaN that is a value, and goes on across one that only lines it up with others."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

PRESENT = "is_present"  # a coordinate that is False where an array was padded with NaN


def mark_present(array: xr.DataArray, parts: Sequence[xr.DataArray] = ()) -> xr.DataArray:
    """Say which of an array's NaNs are values, so that its lines break there and go on across the others.

    Parameters
    ----------
    array
        An array to draw as lines, such as a series of `run.history(name)` or `wb.histories`.
    parts
        If `array` joins several along `run`, each run's own array, in that order. Empty ones are skipped. Without
        parts, every NaN is a value.

    Returns
    -------
    xarray.DataArray
        `array` with the coordinate `is_present`, which is False at the steps and layers that only other runs have.

    Examples
    --------
    >>> with wb.Run({"lr": 0.1}) as run:
    ...     for step, loss in enumerate([0.9, 0.7, float("nan"), 0.6, 0.5]):
    ...         run.log(step, loss=loss)
    >>> figure = wb.views.history_lines(wb.views.mark_present(run.history("loss")["loss"]))
    """
    present = xr.Variable((), True)
    if parts := [part for part in parts if part.size] if "run" in array.dims else []:
        if len(parts) != array.sizes["run"]:
            raise ValueError(f"The array has {array.sizes['run']} runs, but {len(parts)} of the parts have values.")
        along = "step" if "step" in array.dims else array.dims[-1]
        for dim in {along, "layer"} & set(parts[0].dims):
            present = present & xr.Variable(("run", dim), [array[dim].isin(part[dim]).values for part in parts])
    return array.assign_coords({PRESENT: True if present.all() else present})


def unpadded(array: xr.DataArray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Take an array apart into lines along its last dim, without what `mark_present` has marked as padding.

    Parameters
    ----------
    array
        A DataArray. Along a dim whose labels are words, nothing is left out.

    Returns
    -------
    tuple of two lists of numpy.ndarray
        The values of each line, and their labels along the last dim.

    Examples
    --------
    >>> import xarray as xr
    >>> wb.views.unpadded(xr.DataArray([0.5, 0.7], dims="layer"))
    ([array([0.5, 0.7])], [array([0, 1])])
    """
    along = array[array.dims[-1]].values
    rows = list(array.values.reshape(-1, len(along)))
    if PRESENT not in array.coords or along.dtype.kind not in "iuf":
        return rows, [along] * len(rows)
    masks = array[PRESENT].variable.set_dims(dict(array.sizes)).values.reshape(-1, len(along))
    return [row[mask] for row, mask in zip(rows, masks, strict=True)], [along[mask] for mask in masks]


def line_points(x: np.ndarray, y: np.ndarray, log: bool, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose fewer points that draw the same line, with a NaN wherever the scale has no place for a value.

    Parameters
    ----------
    x, y
        1-D arrays of one length.
    log
        Whether the scale is logarithmic, so that the line also breaks at values of 0 or less.
    most
        About how many points to keep.

    Returns
    -------
    tuple of two numpy.ndarray
        The x and the y of those points.

    Examples
    --------
    >>> import numpy as np
    >>> wb.views.line_points(np.arange(4), np.array([1.0, 0, -1, 2]), log=True, most=100)[1].tolist()
    [1.0, nan, 2.0]
    """
    is_placed = np.isfinite(y) & (y > 0 if log else True)
    kept = thinned(np.where(is_placed, y, np.nan), most)
    breaks = np.flatnonzero(np.diff(np.cumsum(~is_placed)[kept])) + 1
    return np.insert(x[kept], breaks, x[kept[breaks]]), np.insert(y[kept].astype(float), breaks, np.nan)


def thinned(values: np.ndarray, most: int) -> np.ndarray:
    """Choose fewer points that draw the same line: the least and the greatest of each stretch, and no NaN.

    Parameters
    ----------
    values
        A 1-D array.
    most
        About how many points to keep.

    Returns
    -------
    numpy.ndarray
        The indices of those points, in ascending order.

    Examples
    --------
    >>> import numpy as np
    >>> wb.views.thinned(np.array([0.0, 1, 9, 1, 0, -5, 0, 1]), 2).tolist()
    [0, 2, 5, 7]
    """
    present = np.flatnonzero(~np.isnan(values))
    if len(present) <= most:
        return present
    width = -(-2 * len(present) // most)
    stretches = np.pad(present, (0, -len(present) % width), "edge").reshape(-1, width)
    found = values[stretches]
    extremes = np.take_along_axis(stretches, np.stack([found.argmin(1), found.argmax(1)], 1), 1)
    return np.union1d(extremes, present[[0, -1]])
