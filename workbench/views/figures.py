"""Figures that need no pyplot: any thread can make one, nothing keeps it alive, and a notebook still shows it."""

import functools
import io

from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

_PIXEL_RATIO = 2  # sharp on high-density screens


def new_figure(width: float = 7.5, height: float = 4.0) -> Figure:
    """An empty figure of this size in inches, which shows as an image when it is a cell's last value."""
    return displayable(Figure(figsize=(width, height), layout="constrained"))


def displayable(figure: Figure) -> Figure:
    """Let a notebook show `figure`. IPython learns to show figures only once pyplot has made one."""
    figure._repr_png_ = functools.partial(_notebook_image, figure)  # type: ignore[attr-defined]
    return figure


def to_png(figure: Figure) -> bytes:
    """`figure` as a PNG, at twice its own resolution."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=figure.dpi * _PIXEL_RATIO)
    return buffer.getvalue()


def _notebook_image(figure: Figure) -> tuple[bytes, dict[str, int]]:
    return to_png(figure), {"width": round(figure.get_figwidth() * figure.dpi)}
