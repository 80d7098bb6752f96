"""What a visualizer draws, apart from how. Its figure is made from this, and so is a panel's view with hover."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr

from .graph_layout import Graph


@dataclass(frozen=True)
class Sketch:
    """The numbers that a visualizer draws, from which a panel makes a view with hover. See `visualizer`.

    Parameters
    ----------
    form
        What the dims of `array` are. "grid": rows and columns. "lines": any that tell lines apart, then the x axis.
        "tokens" and "ranking": token. "tiles": layer, head, and each small picture's rows and columns.
        "graph": edge, from the weakest to the strongest.
    array
        The values, with their labels.
    label
        What the values are, for the colour bar or the y axis.
    limit
        Where the colour scale ends, by default at the largest magnitude.
    signed
        Whether to centre the scale on zero even if no value is negative.
    square
        Whether a grid's cells are square.
    log
        Whether the y axis of lines is logarithmic.
    texts
        What to write in a grid's cells, with NaN for a cell without one, or before each token of a ranking.
    title
        What the numbers are of, where a panel's controls do not tell.
    graph
        Where the nodes and edges of a graph lie.

    Examples
    --------
    >>> def sketch(array):
    ...     return wb.views.Sketch("grid", abs(array), "magnitude")
    >>> @wb.visualizer(dims=["layer", "head"], sketch=sketch)
    ... def magnitudes(array):
    ...     return wb.views.heatmap(abs(array), label="magnitude")
    """

    form: Literal["grid", "lines", "tokens", "ranking", "tiles", "graph"]
    array: xr.DataArray
    label: str
    limit: float | None = None
    signed: bool = False
    square: bool = False
    log: bool = False
    texts: np.ndarray | None = None
    title: str = ""
    graph: Graph | None = None
