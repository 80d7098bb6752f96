"""The heatmap that other views build on: labelled axes, and a colour scale that outliers cannot wash out."""

import math
from itertools import pairwise

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from .figures import new_figure
from .labels import MOST_LABELS, label_axis, plain_text, set_title, slice_title

MISSING_COLOUR = "#cfcfcf"  # darker than zero, which on the diverging scale is a light grey

_MOST_CELLS = 1024  # along one axis; a figure has no more pixels than about this
_MOST_VALUES = 2**27  # half a gigabyte of float32
_INCHES_A_LABEL = 0.17


def heatmap(
    array: xr.DataArray, *, limit: float | None = None, label: str = "", square: bool = False, signed: bool = False
) -> Figure:
    """Draw a 2-D array, with its first dim downwards, labelled by its tokens or coordinates.

    Signed values go from blue through white to red, others from white to blue, and NaN is grey.

    Parameters
    ----------
    array
        A DataArray with two dims.
    limit
        Where the colour scale ends, by default at the largest magnitude. An arrow shows that values lie beyond it.
    label
        The text on the colour bar.
    square
        Whether to make the cells square, for a pattern of tokens against tokens.
    signed
        Whether to centre the scale on zero even if no value is negative.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> effects = xr.DataArray([[0.1, 0.9], [-0.4, 0.0]], dims=["layer", "head"])
    >>> figure = wb.views.heatmap(effects, limit=1, label="effect")
    """
    if array.ndim != 2:
        raise ValueError(f"A heatmap needs two dims, but this array has ({', '.join(map(str, array.dims))}).")
    values = read_values(array)
    rows, columns = values.shape

    height = 1.3 + _INCHES_A_LABEL * np.clip(rows, 10, MOST_LABELS) + (0.5 if square else 0)
    width = 2.7 + _INCHES_A_LABEL * np.clip(columns, 10, MOST_LABELS) if square else 7.5
    figure = new_figure(width, height)
    axes = figure.subplots()
    image = draw_cells(
        axes, values, scale_limit(values, limit), signed or bool((values[np.isfinite(values)] < 0).any())
    )
    label_axis(axes.yaxis, array, str(array.dims[0]))
    label_axis(axes.xaxis, array, str(array.dims[1]))
    set_title(axes, slice_title(array))
    add_colour_bar(figure, image, values, label)
    return figure


def scale_limit(values: np.ndarray, limit: float | None) -> float:
    """Find where a colour scale ends.

    Parameters
    ----------
    values
        The values to be drawn.
    limit
        The user's choice, which must be a positive number, or None.

    Returns
    -------
    float
        `limit` if it is given, or else the largest finite magnitude, or 1 if that is zero.

    Examples
    --------
    >>> import numpy as np
    >>> wb.views.scale_limit(np.array([0.5, -2.0, np.nan]), None)
    2.0
    """
    if limit is not None and not 0 < limit < math.inf:
        raise ValueError(f"limit is where the colour scale ends, so it must be a positive number, not {limit}.")
    return limit or float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def draw_cells(axes: Axes, values: np.ndarray, limit: float, signed: bool) -> AxesImage:
    """Colour a cell for each value, with row i at y = i and column j at x = j."""
    rows, columns = values.shape
    axes.tick_params(length=2, color="#999999")
    axes.spines[:].set_visible(False)
    return axes.imshow(
        keep_peaks(keep_peaks(values).T).T,
        cmap=mpl.colormaps["RdBu_r" if signed else "Blues"].with_extremes(bad=MISSING_COLOUR if signed else "#e9e9e9"),
        vmin=-limit if signed else 0,
        vmax=limit,
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )


def write_in_cells(image: AxesImage, texts: np.ndarray) -> None:
    """Write each text that is not empty in its cell, in white where the cell is dark."""
    lightness = image.to_rgba(np.ma.asarray(image.get_array()))[..., :3] @ (0.3, 0.59, 0.11)
    for row, column in np.argwhere(texts != "").tolist():
        colour = "white" if lightness[row, column] < 0.5 else "#1a1a1a"
        style = {"ha": "center", "va": "center", "fontsize": 8, "color": colour, **plain_text()}
        image.axes.text(column, row, texts[row, column], in_layout=False, **style)


def add_colour_bar(figure: Figure, image: AxesImage, values: np.ndarray, label: str) -> Colorbar:
    """The scale of `image`, to the right of all axes, with an arrow at each end that some of `values` lie beyond."""
    finite, (low, high) = values[np.isfinite(values)], image.get_clim()
    beyond = ("neither", "max", "min", "both")[int((finite > high).any()) + 2 * int((finite < low).any())]
    bar = figure.colorbar(image, ax=figure.axes, extend=beyond, fraction=0.04, pad=0.02, aspect=30)
    bar.set_label(label, **plain_text())
    bar.ax.tick_params(labelsize=9, length=2, color="#999999")
    bar.ax.spines[:].set_visible(False)
    return bar


def read_values(array: xr.DataArray) -> np.ndarray:
    """The values as float32. A lazy array that is far too large to draw is refused before it is read."""
    if array.size > _MOST_VALUES:
        raise ValueError(
            f"This array has {array.size:,} values, too many to draw. "
            "Take a part first, as in array.wb.select(sample=0) or array.isel(token=slice(200))."
        )
    return np.asarray(array.values, dtype=np.float32)


def robust_limit(values: np.ndarray, quantile: float) -> float | None:
    """This quantile of the magnitudes that are finite and not zero, or None if there are none."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.quantile(magnitudes, quantile)) if magnitudes.size else None


def keep_peaks(values: np.ndarray) -> np.ndarray:
    """Reduce an array to at most 1,024 rows. Unlike plain resampling, this keeps a lone active neuron.

    Parameters
    ----------
    values
        A 2-D array.

    Returns
    -------
    numpy.ndarray
        For each group of neighbouring rows and each column, the value with the largest magnitude.

    Examples
    --------
    >>> import numpy as np
    >>> wb.views.keep_peaks(np.eye(5000, 2)).sum(axis=0).tolist()
    [1.0, 1.0]
    """
    return values if len(values) <= _MOST_CELLS else np.take_along_axis(values, _peak_rows(values), 0)


def peak_places(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the value that each cell of a heatmap shows. Beyond 1,024 rows or columns, it is the largest of a group.

    Parameters
    ----------
    values
        A 2-D array.

    Returns
    -------
    tuple of numpy.ndarray
        The row and the column in `values` of each cell, as two arrays in the shape of the heatmap.

    Examples
    --------
    >>> import numpy as np
    >>> values = np.eye(5000, 2)
    >>> values[wb.views.peak_places(values)].shape
    (1024, 2)
    """
    rows = _peak_rows(values)
    columns = _peak_rows(keep_peaks(values).T).T
    return np.take_along_axis(rows, columns, 1), columns


def _peak_rows(values: np.ndarray) -> np.ndarray:
    if len(values) <= _MOST_CELLS:
        return np.broadcast_to(np.arange(len(values))[:, None], values.shape)
    edges = np.arange(_MOST_CELLS + 1) * len(values) // _MOST_CELLS
    # fmax turns NaN into -1, so that a missing value stands for its group only if all are missing.
    largest = []
    for start, stop in pairwise(edges.tolist()):
        sizes = np.abs(values[start:stop])
        sizes = np.fmax(sizes, -1)
        largest.append(start + sizes.argmax(0))
    return np.stack(largest)
