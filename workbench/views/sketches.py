"""What a visualizer draws, apart from how. Its figure is made from this, and so is a panel's view with hover."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr


@dataclass(frozen=True)
class Sketch:
    """`form` says what the dims of `array` are:

    grid: rows and columns; lines: any that tell lines apart, then the x axis; tokens and ranking: token;
    tiles: layer, head, and each small picture's rows and columns.
    """

    form: Literal["grid", "lines", "tokens", "ranking", "tiles"]
    array: xr.DataArray
    label: str
    limit: float | None = None  # of the colour scale; by default the largest magnitude
    signed: bool = False
    square: bool = False
    log: bool = False
    texts: np.ndarray | None = None  # to write in a grid's cells; NaN for a cell without one
    title: str = ""  # what the numbers are of, where a panel's controls do not tell
