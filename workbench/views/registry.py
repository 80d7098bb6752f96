"""The visualizers there are, and which arrays each can draw.

A visualizer names the dims that it draws. An array fits if it has them all, and whoever shows it picks one index of
each dim that is left over. That is all a panel needs to know to offer a visualizer and its sliders.

The visualizer of an experiment takes its result whole, and knows it by the variables and coordinates that it holds.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from .figures import displayable
from .sketches import Sketch

ANY_DIM = "*"
Sketcher = Callable[[Any], Sketch | None]

_registered: dict[str, Visualizer] = {}


class Visualizer:
    """A drawing function and the dims that it draws. `visualizer` makes one, and it is called as the function is.

    Parameters
    ----------
    draw
        The function from a DataArray to a matplotlib Figure.
    dims, optional, name, sketch, is_general
        As in `visualizer`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "attn_probs", layers=[0, 1])
    >>> wb.views.attention_pattern.fits(acts["attn_probs"])
    True
    >>> wb.views.attention_pattern.dims_to_pick(acts["attn_probs"])
    ['layer', 'head']
    """

    def __init__(
        self,
        draw: Callable[..., Figure],
        dims: Sequence[str],
        optional: Sequence[str],
        name: str,
        sketch: Sketcher | None,
        is_general: bool = False,
    ) -> None:
        functools.update_wrapper(self, draw)
        self._draw, self._sketch, self._is_general = draw, sketch, is_general
        self.dims = tuple(dims)
        self.optional = tuple(optional)
        self.name = name
        self.title = (name[:1].upper() + name[1:]).replace("_", " ")

    def __repr__(self) -> str:
        return f"<visualizer {self.name}({', '.join(self.dims)})>"

    def fits(self, array: xr.DataArray | xr.Dataset) -> bool:
        """Tell whether this can draw an array.

        Parameters
        ----------
        array
            A DataArray, or the result of an experiment.

        Returns
        -------
        bool
            Whether it can be drawn once one index is picked along each of `dims_to_pick(array)`.
        """
        if not isinstance(array, xr.DataArray) or array.dtype.kind not in "biuf":
            return False
        return self._drawn_dims(array) is not None and not (self._is_general and "token" in array.dims)

    def dims_to_pick(self, array: xr.DataArray) -> list[str]:
        """List the dims of an array that this does not draw.

        Parameters
        ----------
        array
            An array that fits.

        Returns
        -------
        list of str
            The dims along which one index must be picked first.
        """
        drawn = self._drawn_dims(array)
        if drawn is None:
            raise ValueError(
                f"{self.name} draws the dims ({', '.join(self.dims)}), but this array has "
                f"({', '.join(map(str, array.dims))}). wb.views.visualizers(array) lists the visualizers that fit."
            )
        return [str(dim) for dim in array.dims if dim not in drawn]

    def sketch(self, array: Any) -> Sketch | None:
        """Compute the numbers that this would draw, without drawing them.

        Parameters
        ----------
        array
            An array that is ready to be drawn.

        Returns
        -------
        Sketch or None
            None if the visualizer gives only a figure for it.
        """
        return None if self._sketch is None else self._sketch(self._arranged(array))

    def __call__(self, array: Any, **options: Any) -> Figure:
        figure = self._draw(self._arranged(array), **options)
        if not isinstance(figure, Figure):
            raise TypeError(f"{self.name} must return a matplotlib Figure, but returned {type(figure).__name__}.")
        return displayable(figure)

    def _arranged(self, array: Any) -> Any:
        if not isinstance(array, xr.DataArray):
            names = list(array.data_vars) if isinstance(array, xr.Dataset) else []
            remedy = f" Pick one variable, as in acts[{names[0]!r}]." if names else ""
            raise TypeError(f"{self.name} draws an xarray DataArray, not a {type(array).__name__}.{remedy}")
        self._refuse_empty(array)
        return self._picked(array).transpose(*self._drawn_dims(array) or ())

    def _picked(self, array: Any) -> Any:
        extra = self.dims_to_pick(array)
        if unpicked := [dim for dim in extra if array.sizes[dim] > 1]:
            example = ", ".join(f"{dim}={array[dim].values[:1].tolist()[0]!r}" for dim in unpicked)
            raise ValueError(
                f"{self.name} draws one {' and one '.join(unpicked)} at a time. Pick first, as in array.sel({example})."
            )
        return array.squeeze(extra)

    def _refuse_empty(self, array: xr.DataArray | xr.Dataset) -> None:
        if empty := [str(dim) for dim, size in array.sizes.items() if size == 0]:
            raise ValueError(f"{self.name} has nothing to draw: the array is empty along {', '.join(empty)}.")

    def _drawn_dims(self, array: xr.DataArray) -> list[str] | None:
        present = [str(dim) for dim in array.dims]
        unnamed = [dim for dim in present if dim not in (*self.dims, *self.optional)]
        # Features come last in every layout: the wildcard takes `hidden` or `head_dim`, and leaves `layer` and `head`.
        last = iter(unnamed[len(unnamed) - self.dims.count(ANY_DIM) :] if ANY_DIM in self.dims else ())
        drawn = [next(last, dim) if dim == ANY_DIM else dim for dim in self.dims]
        if not set(drawn) <= set(present):
            return None
        return [dim for dim in self.optional if dim in present] + drawn


class ResultVisualizer(Visualizer):
    """Draws what `source` returns: a `kind` that `holds` these variables and coordinates.

    It picks no dims, unless it draws what belongs to one value of the variable `one_of`. Where other arrays
    may hold the same, `offered` says for which it is listed.
    """

    def __init__(
        self,
        draw: Callable[..., Figure],
        source: str,
        kind: type,
        holds: Sequence[str],
        sketch: Sketcher | None,
        one_of: str | None = None,
        offered: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        super().__init__(draw, (), (), draw.__name__, sketch)
        self._source, self._kind, self._holds, self._one_of = source, kind, tuple(holds), one_of
        self._offered = offered

    def __repr__(self) -> str:
        return f"<visualizer {self.name}(result of {self._source})>"

    def fits(self, array: xr.DataArray | xr.Dataset) -> bool:
        return isinstance(array, self._kind) and not self._lacking(array) and self._offered(array)

    def dims_to_pick(self, array: xr.DataArray | xr.Dataset) -> list[str]:
        return list(map(str, array[self._one_of].dims)) if self._one_of in _held(array) else []

    def _arranged(self, array: Any) -> Any:
        rule = f"{self.name} draws the {self._kind.__name__} that {self._source} returns"
        if not isinstance(array, xr.DataArray | xr.Dataset) or not isinstance(array, self._kind):
            raise TypeError(f"{rule}, not a {type(array).__name__}.")
        if lacking := self._lacking(array):
            raise ValueError(f"{rule}, or a selection from it, but this one lacks {', '.join(lacking)}.")
        # A model without attention has no heads, yet its other parts are there to draw.
        self._refuse_empty(array.drop_dims("head", errors="ignore") if isinstance(array, xr.Dataset) else array)
        return self._picked(array)

    def _lacking(self, array: xr.DataArray | xr.Dataset) -> list[str]:
        return [name for name in self._holds if name not in _held(array)]


def _held(array: xr.DataArray | xr.Dataset) -> Container[Any]:
    return array.variables if isinstance(array, xr.Dataset) else array.coords


def result_visualizer(
    source: str, kind: type, holds: Sequence[str], sketch: Sketcher | None = None, **options: Any
) -> Callable[[Callable[..., Figure]], ResultVisualizer]:
    """Register a function that draws an experiment's result. No activation fits it, whatever its dims."""

    def register(draw: Callable[..., Figure]) -> ResultVisualizer:
        made = _registered[draw.__name__] = ResultVisualizer(draw, source, kind, holds, sketch, **options)
        return made

    return register


def visualizer(
    dims: Sequence[str],
    *,
    optional: Sequence[str] = (),
    name: str | None = None,
    sketch: Sketcher | None = None,
    is_general: bool = False,
) -> Callable[[Callable[..., Figure]], Visualizer]:
    """Register a function that draws an array, so that panels offer it wherever it fits. See docs/visualizers.md.

    The function gets a DataArray with exactly its dims, in their order, and returns a matplotlib Figure.

    Parameters
    ----------
    dims
        The dims that it draws. Each "*" takes one of the array's last dims that are not named.
    optional
        Dims that it also draws, placed first, where the array has them.
    name
        By default the function's. It replaces an earlier visualizer of that name, so a cell can be run again.
    sketch
        A function from the array to a `Sketch`. Panels then show an interactive view in place of the figure.
    is_general
        Whether it is meant for any array, and so not offered for those along tokens, which have better views.

    Returns
    -------
    callable
        A decorator, which turns the function into a `Visualizer`.

    Examples
    --------
    >>> @wb.visualizer(dims=["layer"])
    ... def bars(array):
    ...     figure = wb.views.new_figure()
    ...     figure.subplots().bar(array["layer"], array)
    ...     return figure
    >>> bars
    <visualizer bars(layer)>
    """
    for names in (dims, optional):
        if isinstance(names, str) or not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
            raise TypeError(
                f'Expected a list of dim names, as in @visualizer(dims=["token", "hidden"]): got {names!r}.'
            )
    if len({*dims, *optional} - {ANY_DIM}) < len(dims) + len(optional) - dims.count(ANY_DIM):
        raise ValueError(f"A visualizer names each dim once, but got {[*dims, *optional]}.")

    def register(draw: Callable[..., Figure]) -> Visualizer:
        made = Visualizer(
            draw, dims, optional, name or str(getattr(draw, "__name__", type(draw).__name__)), sketch, is_general
        )
        _registered[made.name] = made
        return made

    return register


def visualizers(array: xr.DataArray | xr.Dataset | None = None) -> list[Visualizer]:
    """List the visualizers, in the order of their first registration.

    Parameters
    ----------
    array
        A DataArray, or the result of an experiment, to list only those that can draw it.

    Returns
    -------
    list of Visualizer
        Each has a `name`, a `title` and `dims`, and is called with the array.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "attn_probs", layers=[0])
    >>> wb.views.attention_pattern in wb.views.visualizers(acts["attn_probs"])
    True
    """
    return [each for each in _registered.values() if array is None or each.fits(array)]


def named(name: str) -> Visualizer:
    """Look a visualizer up by its name.

    Parameters
    ----------
    name
        The name that it was registered under.

    Returns
    -------
    Visualizer
        It is called with the array to draw.

    Examples
    --------
    >>> wb.views.named("attention_pattern")
    <visualizer attention_pattern(token, key)>
    """
    if name not in _registered:
        raise KeyError(f"There is no visualizer {name!r}. There are: {', '.join(_registered)}.")
    return _registered[name]
