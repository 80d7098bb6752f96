"""Choose an array, a visualizer that fits it and the slice on show. It needs no model, and sends only one image."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence

import ipywidgets
import xarray as xr
from matplotlib.figure import Figure

import workbench as wb

from .parts import ErrorBox, PlainText, field, row, set_visible


class Viewer(ipywidgets.VBox):
    """Draws one of the arrays given to `show`. `figure` is the matplotlib figure on show, or None.

    The choices outlast `show` wherever they still apply, so that a new result appears in the old one's view.
    """

    def __init__(self, placeholder: str) -> None:
        self.variable = field(ipywidgets.Dropdown(description="Show"), 200)
        self.visualizer = field(ipywidgets.Dropdown(description="Visualizer"), 170)
        self.sliders: dict[str, ipywidgets.SelectionSlider] = {}
        self.figure: Figure | None = None
        self.errors = ErrorBox()
        self._controls = row(self.variable, self.visualizer)
        self.note = PlainText(style="wb-muted")
        self._image = ipywidgets.Image(format="png").add_class("wb-figure")
        super().__init__([self._controls, self.note, self.errors, self._image])
        self.add_class("wb-stack")

        self._arrays: Mapping[str, xr.DataArray] = {}
        self._variable: str | None = None  # the user's choice; the dropdown forgets it when it is emptied
        self._chosen: dict[str, str] = {}  # variable -> visualizer
        self._placeholder = placeholder
        self._lock = threading.RLock()  # results arrive on a worker thread, clicks on the kernel's
        self._updating = False
        self.variable.observe(self._choose_variable, "value")
        self.visualizer.observe(self._choose_visualizer, "value")
        self.refresh()

    def show(self, arrays: Mapping[str, xr.DataArray], placeholder: str = "") -> None:
        """Offer these arrays. With none, show `placeholder`."""
        with self._lock:
            self._arrays, self._placeholder = arrays, placeholder
            with self._quietly():
                _offer(self.variable, list(arrays), self._variable)
            self.refresh()

    def _choose_variable(self, _: object) -> None:
        with self._lock:
            if not self._updating:
                self._variable = self.variable.value
                self.refresh()

    def _choose_visualizer(self, _: object) -> None:
        with self._lock:
            if not self._updating:
                self._chosen[self.variable.value] = self.visualizer.value
                self.refresh()

    def refresh(self) -> None:
        """Draw again, with the visualizers that are registered now."""
        with self._lock:
            if self._updating:
                return
            self.figure, self.note.text = None, ""
            with self._quietly(), self.errors.catching():
                self._draw()
            set_visible(self._controls, bool(self._arrays))
            set_visible(self._image, self.figure is not None)

    def _draw(self) -> None:
        if not self._arrays:
            self.note.text = self._placeholder
            return
        name = self.variable.value
        array = self._arrays[name]
        by_title = {each.title: each for each in wb.views.visualizers(array)}
        default = wb.views.attention_pattern if "key" in array.dims else wb.views.activation_heatmap
        _offer(self.visualizer, list(by_title), self._chosen.get(name, default.title))
        visualizer = by_title.get(self.visualizer.value)
        to_pick = visualizer.dims_to_pick(array) if visualizer else []
        self._offer_sliders({dim: array[dim].values.tolist() for dim in to_pick})
        if visualizer is None:
            dims = [str(dim) for dim in array.dims]
            self.note.text = f"No visualizer fits {name}. Write one with @wb.visualizer(dims={dims})."
            return

        array = array.assign_coords({dim: array[dim] for dim in to_pick})  # so that the title can name the head
        figure = visualizer(array.isel({dim: self.sliders[dim].index for dim in to_pick}))
        if figure.canvas.manager is not None:  # made with pyplot, which would keep it and show it under the next cell
            sys.modules["matplotlib.pyplot"].close(figure)
        self._image.value = wb.views.to_png(figure)
        self._image.layout.width = f"{figure.get_figwidth() * figure.dpi:.0f}px"
        self.figure = figure

    def _offer_sliders(self, choices: Mapping[str, Sequence[object]]) -> None:
        for dim, values in choices.items():
            if dim not in self.sliders:
                slider = ipywidgets.SelectionSlider(description=dim.replace("_", " ").capitalize(), options=values)
                slider.continuous_update = False  # one drawing for a drag, not a queue of them
                slider.observe(lambda _: self.refresh(), "index")
                self.sliders[dim] = slider.add_class("wb-slider")
                self._controls.children += (slider,)
            _offer(self.sliders[dim], values, self.sliders[dim].value)
        for dim, slider in self.sliders.items():
            set_visible(slider, len(choices.get(dim, ())) > 1)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """Set controls without a drawing for each."""
        self._updating = True
        try:
            yield
        finally:
            self._updating = False


def _offer(
    control: ipywidgets.Dropdown | ipywidgets.SelectionSlider, options: Sequence[object], wanted: object
) -> None:
    """Give `control` these options, and select `wanted` if it is one of them, else the first."""
    if list(control.options) != list(options):
        control.options = options
    control.value = wanted if wanted in options else next(iter(options), None)
