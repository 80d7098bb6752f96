"""Figures that need no pyplot: any thread can make one, nothing keeps it alive, and a notebook still shows it."""

import functools
import io

from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

_PIXEL_RATIO = 2  # sharp on high-density screens


def new_figure(width: float = 7.5, height: float = 4.0) -> Figure:
    """Make an empty figure that pyplot does not track, so that any thread can draw on it.

    Parameters
    ----------
    width, height
        The size in inches.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> figure = wb.views.new_figure(5, 3)
    >>> lines = figure.subplots().plot([1, 4, 9])
    """
    return displayable(Figure(figsize=(width, height), layout="constrained"))


def displayable(figure: Figure) -> Figure:
    """Let a notebook show `figure`. IPython learns to show figures only once pyplot has made one."""
    figure._repr_png_ = functools.partial(_notebook_image, figure)  # type: ignore[attr-defined]
    return figure


def to_png(figure: Figure) -> bytes:
    """Render a figure as a PNG, at twice its own resolution.

    Parameters
    ----------
    figure
        A matplotlib figure.

    Returns
    -------
    bytes
        The content of a PNG file.

    Examples
    --------
    >>> wb.views.to_png(wb.views.new_figure(2, 1))[1:4]
    b'PNG'
    """
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=figure.dpi * _PIXEL_RATIO)
    return buffer.getvalue()


def _notebook_image(figure: Figure) -> tuple[bytes, dict[str, int]]:
    return to_png(figure), {"width": round(figure.get_figwidth() * figure.dpi)}
