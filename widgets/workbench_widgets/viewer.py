"""Choose an array, a visualizer that fits it, and the slice on show. It needs no model, and draws on its own thread."""

import contextlib
import functools
import io
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import workbench as wb

from . import drawing, graph
from .background import Worker
from .markup import Markup, Node, button, node, table
from .parts import ErrorBox, Part, PlainText, field, offer, row, sendable, set_visible
from .slicing import Slice, index_of, take

_PREFERRED = "head_overview attention_pattern activation_heatmap histogram_over_time array_heatmap history_lines"
_MOST_TEXTS = 50
Heads = list[list[int]]


class Source:
    """An array that is made when it is first shown, and the expression that gives it after the line `set_up`."""

    def __init__(self, load: Callable[[], Any], code: str, waiting: str = "", set_up: str = "") -> None:
        self.load, self.code, self.waiting, self.set_up = functools.cache(load), code, waiting, set_up

    @property
    def is_loaded(self) -> bool:
        return self.load.cache_info().currsize > 0


class Viewer(Part):
    """Draws one of the sources given to `show`. Choices outlast it, so a new result appears in the old one's view.

    With `on_ablate`, heads get a button for it. `on_token` hears the index of a clicked token in its sample,
    and `on_cell` the labels of a clicked cell, along the sliders' dims too.
    """

    def __init__(self, placeholder: str, on_ablate: Callable[[Heads], None] | None = None) -> None:
        self.variable = field(ipywidgets.Dropdown(description="Show"), 190)
        self.visualizer = field(ipywidgets.Dropdown(description="Visualizer"), 165)
        self.sliders: dict[str, ipywidgets.IntSlider] = {}
        self.errors, self.note = ErrorBox(), PlainText(style="wb-muted")
        self.on_token: Callable[[int], None] = lambda _: None
        self.on_cell: Callable[[dict[str, Any]], None] = lambda _: None
        self.on_drawn: Callable[[], None] = lambda: None
        self.token: int | None = None
        self._worker, self._on_ablate = Worker(self.errors), on_ablate
        actions: dict[str, Any] = {"token": self._click_token, "cell": self._choose_cell, "head": self.open_head}
        actions["node"] = self.choose_node
        actions |= {"view": lambda name: self.prefer(visualizer=name)} | ({"ablate": on_ablate} if on_ablate else {})
        self.toolbar = Markup(self.errors, export=self._export, **actions)
        self.view = Markup(self.errors, **actions)
        self._labels: dict[str, PlainText] = {}
        self._controls = row(self.variable, self.visualizer)
        self._image = ipywidgets.Image(format="png").add_class("wb-figure")
        super().__init__([self._controls, self.toolbar, self.note, self.errors, self.view, self._image])
        self.add_class("wb-stack")

        self._sources: Mapping[str, Source] = {}
        self._name: str | None = None
        self._chosen: dict[str | None, str] = {}  # source -> visualizer
        self._picks: dict[str, Any] = {}  # dim -> label
        self._shown: tuple[Source, Any, Slice] | None = None
        self._sketches: dict[Any, Any] = {}  # the last of each visualizer, so that going back to an overview is quick
        self._drawn: tuple[Any, Slice] | None = (
            None  # the sketch that clicks are about; it stays while the next is made
        )
        self._choices: Mapping[str, Sequence[Any]] = {}
        self.variable.observe(lambda change: self._on_control(variable=change.new), "value")
        self.visualizer.observe(lambda change: self._on_control(visualizer=change.new), "value")
        self.show({}, placeholder)

    def show(self, sources: Mapping[str, Source], placeholder: str = "") -> None:
        """Offer these. With none, show `placeholder`."""
        self._sources, self._placeholder, self._sketches = sources, placeholder, {}
        self.refresh()

    def choose(self, variable: str | None = None, visualizer: str | None = None, **picks: Any) -> None:
        """Set the controls: `choose("attn_probs", "attention_pattern", layer=5, head=5)`. What is not there is refused.

        While nothing is on offer, the choice is kept for what comes.
        """
        self.wait()
        sources, before = self._sources, (self._name, self._picks, dict(self._chosen))
        if sources and variable is not None and variable not in sources:
            raise ValueError(f"There is no {variable!r} to show, only {list(sources)}.")
        if visualizer is not None:
            wb.views.named(visualizer)
        self.prefer(variable, visualizer, **picks)
        self.wait()
        if fault := self._unmet(visualizer, picks):
            self._name, self._picks, self._chosen = before
            self.refresh()
            raise ValueError(fault)

    def _unmet(self, visualizer: str | None, picks: dict[str, Any]) -> str | None:
        if (shown := self._shown) is None:
            return None
        _, drawn_by, part = shown
        if visualizer not in (None, drawn_by and drawn_by.name):
            fitting = [name for _, name in self.visualizer.options]
            return f"{visualizer} cannot draw {self._current_name!r}. These can: {fitting}."
        drawn = {dim: part.array[dim].values.tolist() for dim in picks if dim in getattr(part.array, "dims", ())}
        for dim, labels in (drawn | part.choices).items():
            if dim in picks and (label := picks[dim]) not in labels:
                return f"{self._current_name!r} has no {dim} {label!r}, only {reprlib.repr(labels)}."
        return None

    def prefer(self, variable: str | None = None, visualizer: str | None = None, **picks: Any) -> None:
        """`choose` without waiting. Wherever a choice is not on offer, the first stands in for it."""
        self._name = self._name if variable is None else variable
        self._picks = self._picks | picks
        if visualizer is not None:
            self._chosen[self._current_name if variable is None else variable] = visualizer
        self.refresh()

    def choose_token(self, index: int) -> None:
        self.token = index
        self.refresh()
        self.on_token(index)

    def choose_node(self, name: str | None) -> None:
        """Outline a node of a graph, or none. `on_cell` hears its name."""
        self.on_cell({"node": name})
        self.prefer(node=name)

    def open_head(self, layer: int, head: int) -> None:
        self.prefer(visualizer="attention_pattern", layer=layer, head=head)

    def refresh(self) -> None:
        """Draw again, with the visualizers that are registered now."""
        self._worker.submit(self._draw)

    def wait(self) -> None:
        self._worker.wait()

    @property
    def is_drawing(self) -> bool:
        """Whether the caller is the viewer's own thread."""
        return self._worker.is_current

    @property
    def array(self) -> Any:
        """The slice on show, or None."""
        self.wait()
        return (shown := self._shown) and shown[2].array

    @property
    def sketch(self) -> wb.views.Sketch | None:
        """The one that clicks are about, or None. It does not wait for the next to be drawn."""
        return None if (drawn := self._drawn) is None else drawn[0]

    @property
    def figure(self) -> Figure | None:
        """What is on show, as a matplotlib figure."""
        self.wait()
        if (shown := self._shown) is None or shown[1] is None:
            return None
        figure = shown[1](shown[2].array)
        if figure.canvas.manager is not None:  # made with pyplot, which would keep it and show it under the next cell
            sys.modules["matplotlib.pyplot"].close(figure)
        return figure

    @property
    def code(self) -> str:
        """Code whose last line is an expression for what is on show."""
        if (shown := self._shown) is None:  # read once: the viewer's thread clears it as it starts to draw
            return ""
        source, visualizer, part = shown
        set_up = source.set_up and f"{source.set_up}\n"
        if visualizer is None:
            return set_up + source.code
        call = f"wb.views.{visualizer.name}" if _is_ours(visualizer) else f"wb.views.named({visualizer.name!r})"
        return f"{set_up}{call}({source.code}{part.code})"

    def close(self) -> None:
        if hasattr(self, "_sources"):
            self._worker.close()
            self._sources, self._sketches, self._shown, self._drawn = {}, {}, None, None
        super().close()

    @property
    def _current_name(self) -> str | None:
        return self._name if self._name in self._sources else next(iter(self._sources), None)

    def _on_control(self, **choices: Any) -> None:
        if not self._worker.is_current:
            self.prefer(**choices)

    def _on_slider(self, dim: str, change: Any) -> None:
        if not self._worker.is_current and dim in self._choices:
            self._picks = self._picks | {dim: self._choices[dim][change.new]}
            self.refresh()

    def _click_token(self, row: int) -> None:
        """A ranking may hold many samples, and a click then opens the token's own."""
        if (drawn := self._drawn) is None:
            return
        part = drawn[1]
        if part.has_several_samples:
            sample, row = part.place_of(row)
            self._picks, self._chosen[self._current_name] = self._picks | {"sample": sample}, "token_values"
        self.choose_token(row)

    def _choose_cell(self, row: int, column: int) -> None:
        if (drawn := self._drawn) is None:
            return
        array, part = drawn[0].array, drawn[1]
        indices = dict(zip(map(str, array.dims), (row, column), strict=True))
        labels = {dim: array[dim].values.tolist()[at] for dim, at in indices.items() if dim not in ("token", "key")}
        self._picks = self._picks | labels
        self.on_cell(part.labels | labels)
        if "token" in indices:
            self.choose_token(indices["token"])
        else:
            self.refresh()

    def _export(self, kind: str) -> None:
        def export() -> None:
            self._draw()  # this job may have replaced a drawing
            if (figure := self.figure) is not None:
                figure.savefig(content := io.BytesIO(), format=kind, dpi=2 * figure.dpi)
                self.toolbar.download(f"figure.{kind}", content.getvalue())

        self._worker.submit(export)

    def _draw(self) -> None:
        sources, name = self._sources, self._current_name
        nodes: list[Node] = []
        picture, note, self._shown = None, "", None
        try:
            offer(self.variable, [(each, each) for each in sources], name)
            set_visible(self.variable, len(sources) > 1)
            if name is None or name not in sources:
                self._offer([], None, None)
                note, self._drawn = self._placeholder, None
                return
            if not sources[name].is_loaded:
                self.note.text = sources[name].waiting
            nodes, picture, note = self._content(name, sources[name])
        finally:
            self.note.text = note
            self.view.show(*nodes)
            self._image.value = picture or b""
            set_visible(self._image, picture is not None)
            self.toolbar.show(self._tools())
            self.on_drawn()

    def _content(self, name: str, source: Source) -> tuple[list[Node], bytes | None, str]:
        """Nodes, a picture, and a note."""
        try:
            array = source.load()
        except Exception:
            self._offer([], None, None)  # or the controls of the last array would stay
            raise
        if isinstance(array, xr.DataArray) and not array.size:
            self._offer([], None, None)
            return [], None, f"{name} is empty: its shape is {array.shape}."
        fitting = wb.views.visualizers(array) if isinstance(array, xr.DataArray | xr.Dataset) else []
        if not fitting:
            self._offer([], None, None)
            self._shown = source, None, Slice(array, "", {}, {})
            if hasattr(array, "png"):
                self._image.layout.width = f"{int.from_bytes(array.png[16:20]) // 2}px"
                return [], array.png, ""
            return [_as_table(array)], None, f"The first {_MOST_TEXTS} of {array.size:,}." * (array.size > _MOST_TEXTS)
        visualizer = min(fitting, key=lambda each: _rank(each, array, self._chosen.get(name)))
        part = take(array, visualizer.dims_to_pick(array), self._picks, is_ranked=visualizer is wb.views.top_tokens)
        self._offer(fitting, visualizer, part)
        key = source, part.code
        if self._sketches.get(visualizer, (None,))[0] != key:
            self._sketches[visualizer] = key, visualizer.sketch(part.array)
        self._shown, sketch = (source, visualizer, part), self._sketches[visualizer][1]
        self._drawn = None if sketch is None else (sketch, part)
        if sketch is not None:
            return self._sketched(sketch, part), None, part.note
        try:
            figure = self.figure
        except Exception:
            self._shown = None
            raise
        assert figure is not None
        self._image.layout.width = f"{figure.get_figwidth() * figure.dpi:.0f}px"
        return [], wb.views.to_png(figure), part.note

    def _sketched(self, sketch: wb.views.Sketch, part: Slice) -> list[Node]:
        if sketch.form == "graph":
            return graph.drawn(sketch, self._picks.get("node"))
        array, marked = sketch.array, {}
        for dim in map(str, array.dims):
            if dim == "token" and (at := part.row_of(self._picks.get("sample"), self.token)) is not None:
                marked[dim] = at
            elif "token" not in array.dims and dim in self._picks and sketch.form == "grid":
                with contextlib.suppress(ValueError):
                    marked[dim] = array[dim].values.tolist().index(self._picks[dim])
        nodes = drawing.drawn(sketch, marked, self._on_ablate is not None)
        if array.dims == ("token", "key") and np.array_equal(
            array["key"], array.coords.get("position", array["token"])
        ):
            at, limit = marked.get("token", len(array) - 1), wb.views.scale_limit(array.values[-1], sketch.limit)
            hint = node("div.wb-muted", "What the outlined token attends to. Click another to follow it.")
            nodes = [drawing.strip(array, at, array.values[at], limit, False, sketch.label), hint, *nodes]
        return nodes

    def _tools(self) -> Node | None:
        if self._shown is None or self._shown[1] is None:
            return None
        _, visualizer, part = self._shown
        tools = []
        if visualizer is wb.views.attention_pattern and {"layer", "head"} <= part.picked.keys():
            layer, head = part.labels["layer"], part.labels["head"]
            tools.append(button("← All heads", "view", "head_overview"))
            if self._on_ablate is not None:
                tools.append(button(f"Ablate head {layer}.{head}", "ablate", [[layer, head]]))
        exports = (button(kind.upper(), "export", kind, tip="Download this figure") for kind in ("png", "svg"))
        if self._drawn is not None and (title := self._drawn[0].title):
            tools.append(node("span.wb-strong", title))
        return node("div.wb-wrap.wb-tools", *tools, node("span.wb-spacer"), node("span.wb-wrap", *exports))

    def _offer(self, fitting: Sequence[Any], visualizer: Any, part: Slice | None) -> None:
        offer(self.visualizer, [(each.title, each.name) for each in fitting], visualizer and visualizer.name)
        set_visible(self.visualizer, len(fitting) > 1)
        self._choices = choices = {} if part is None else part.choices
        for dim, labels in choices.items():
            if dim not in self.sliders:
                self._add_slider(dim)
            wanted = self._picks.get(dim)  # the latest, or a slider would jump back under the mouse
            index, is_counted = index_of(wanted, labels), _is_counted(labels)
            with self.sliders[dim].hold_sync():
                self.sliders[dim].max = len(labels) - 1
                self.sliders[dim].value, self.sliders[dim].readout = index, is_counted
            self._labels[dim].text = "" if is_counted else str(labels[index])[:30]
        for dim, slider in self.sliders.items():
            for widget in (slider, self._labels[dim]):
                set_visible(widget, len(choices.get(dim, ())) > 1)

    def _add_slider(self, dim: str) -> None:
        title = sendable(dim).replace("_", " ").replace("$", "\uff04").capitalize()  # a label typesets $...$
        self.sliders[dim] = ipywidgets.IntSlider(description=title).add_class("wb-slider")
        self.sliders[dim].observe(functools.partial(self._on_slider, dim), "value")
        self._labels[dim] = PlainText(style="wb-readout")
        self._controls.children += (self.sliders[dim], self._labels[dim])


def _is_ours(visualizer: Any) -> bool:
    return getattr(wb.views, visualizer.name, None) is visualizer


def _is_counted(labels: Sequence[Any]) -> bool:
    return labels == range(len(labels)) or (not isinstance(labels, range) and labels == list(range(len(labels))))


def _rank(visualizer: Any, array: Any, chosen: str | None) -> tuple[Any, ...]:
    """The user's choice; else what is made for this result; else the user's own; else what draws it most plainly."""
    preferred, name = _PREFERRED.split(), visualizer.name
    if set(array.dims) <= {"step", "run", "layer"} or (set(array.dims) == {"step", "layer", "repeat"}):
        preferred.insert(0, "history_lines")
    if "run" in array.dims:
        preferred.insert(preferred.index("array_heatmap"), "line_plot")
    is_own = not _is_ours(visualizer) and "token" not in array.dims
    return (
        name != chosen,
        bool(visualizer.dims),
        not is_own,
        preferred.index(name) if name in preferred else len(preferred),
    )


def _as_table(array: xr.DataArray) -> Node:
    """Texts, and single numbers."""
    head = array.isel({dim: slice(_MOST_TEXTS) for dim in array.dims})
    places = list(zip(range(_MOST_TEXTS), np.ndindex(head.shape), strict=False))
    labels, values = [head[dim].values for dim in head.dims], head.values
    rows = ([*(along[i] for along, i in zip(labels, at, strict=True)), str(values[at])] for _, at in places)
    return table([*head.dims, "value"], rows)
