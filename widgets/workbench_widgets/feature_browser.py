"""The feature panel: one feature or neuron at a time, beside a list of all."""

import operator
import os
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from . import feature_cards as cards
from .background import Worker
from .feature_index import FeatureIndex
from .feature_list import FeatureList
from .feature_source import FeatureSet, FeatureSource
from .inputs import after_each_cell
from .markup import Markup, Node, button, code_box, node
from .parts import ErrorBox, Part, PlainText, Title, offer, row, section, set_visible

_Place = tuple[str, int | None, int]  # a variable, a layer and a feature


class FeatureBrowser(Part):
    """A panel in which to search features or neurons, read their examples, and label them. See docs/feature-panel.md.

    It shows what its arguments allow: examples need activations, and promoted tokens a model and a dictionary.
    `feature` is the number on show, `examples` what `wb.top_examples` gave for it, and `code` the Python for the page.

    Parameters
    ----------
    acts
        A store or its path, a capture or a selection from one, or a result of `wb.top_examples`.
    dictionary
        The `wb.Features` that was captured. Neurons need none.
    model
        The model that the activations came from.
    variable, layer, feature
        What to show first. By default it is the first of each.
    labels
        The folder of `wb.feature_labels`, in which labels are saved.

    Examples
    --------
    >>> from workbench_widgets import FeatureBrowser
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["The cat sat.", "A dog ran."], "post_act", layers=[0], to="acts")
    >>> panel = FeatureBrowser(acts, model=model, feature=80)  # as a cell's last value, it is shown
    >>> panel.wait()["token_text"].values[:2].tolist()
    [' dog', ' cat']
    >>> panel.close()
    """

    _stop_following: Callable[[], None]

    def __init__(
        self,
        acts: Any = None,
        dictionary: Any = None,
        model: Any = None,
        *,
        variable: str | None = None,
        layer: int | None = None,
        feature: int | None = None,
        labels: str | os.PathLike[str] = "feature_labels",
    ) -> None:
        self._source = FeatureSource(acts, dictionary, model, labels)
        self._sets: dict[tuple[str, int | None], FeatureSet] = {}
        self._label_files: dict[str, Any] = {}  # a field saves to those that it was drawn for, whatever is on show
        self._history, self._at = [self._checked(feature, variable, layer)], 0
        super().__init__()  # only now, since a widget that is refused would never be closed
        self._shows_code = self._is_offering = False
        self.on_summary: Callable[[], None] = lambda: None  # hears that labels or examples have changed
        self._being_read: FeatureSet | None = None
        self._drawn: tuple[FeatureSet, Any, int] | None = None
        self.errors, *boxes = (ErrorBox() for _ in range(4))
        self._boxes = self.errors, *boxes
        # Reading a store and unembedding may each take long, and neither must hold up the next page.
        self._drawer, self._reader, self._weigher = map(Worker, boxes)
        self._title, self.status = Title("Features"), PlainText(style="wb-status", role="status")
        actions: dict[str, Any] = {"open": self.show, "search": self.search, "step": self._step, "go": self._go}
        actions |= {"label": self._label, "entered": self._entered, "random": self._open_any}
        actions |= {"code": self._switch_code, "reload": self._reload}
        self.bar, self.header, self.activity, self.effects, self.view, self.footer = (
            Markup(self.errors, **actions) for _ in range(6)
        )
        self.list = FeatureList(self.errors, self._redraw, self.show)
        self.header.keeps_error = True
        self.variable = ipywidgets.Dropdown(tooltip="Variable", layout={"width": "auto"})
        self.layer = ipywidgets.Dropdown(tooltip="Layer", layout={"width": "auto"})
        for control in (self.variable, self.layer):
            control.observe(self._on_control, "value")
        facts = ipywidgets.HBox([self.activity, self.effects.add_class("wb-effects")]).add_class("wb-facts")
        page = ipywidgets.VBox([self.header, facts, self.view]).add_class("wb-feature")
        body = ipywidgets.HBox([self.list, page]).add_class("wb-features")
        top = row(self.bar.add_class("wb-feature-bar"), self.variable, self.layer, self.status)
        self.children = [self._title, section(top, *self._boxes), body, section(self.footer)]
        self.add_class("wb-panel").add_class("wb-keyed")
        self._stop_following = after_each_cell(self._cell_has_run)
        self._moved()

    @property
    def feature(self) -> int:
        """The number of the feature on show."""
        return self._history[self._at][2]

    @property
    def examples(self) -> Any:
        """The part of `wb.top_examples` that is on show, or None."""
        return None if (index := self.index) is None else index.of(self.feature)

    @property
    def index(self) -> FeatureIndex | None:
        """What the search and the list know of the examples, once there are any."""
        return self._features.index

    @property
    def code(self) -> str:
        """Python that gives what is on show."""
        return self._features.code(self.feature)

    def show(self, feature: int | None = None, variable: str | None = None, layer: int | None = None) -> None:
        """Go to a feature. Back returns to the one before.

        Parameters
        ----------
        feature, variable, layer
            What to show. Each stays as it is by default, where the others allow that.
        """
        if (place := self._checked(feature, variable, layer, self._history[self._at])) != self._history[self._at]:
            self._history, self._at = [*self._history[: self._at + 1], place], self._at + 1
        self._moved()

    def search(self, query: str) -> None:
        """List the features that match, as typing in the search field does.

        Parameters
        ----------
        query
            A feature's number, a part of a label, or a token. An empty text lists all.
        """
        self.list.search(query)

    def wait(self) -> Any:
        """Block until the store is read and the page is drawn. An error on show is raised here.

        Returns
        -------
        xarray.Dataset or None
            The examples of the feature on show, if there are activations.
        """
        for worker in (self._reader, self._drawer, self._weigher):
            worker.wait()
        for box in self._boxes:
            if box.error is not None:
                raise box.error
        return self.examples

    def close(self) -> None:
        """Stop any work, and free the examples and the widgets."""
        self.__dict__.pop("_stop_following", lambda: None)()
        for name in ("_reader", "_drawer", "_weigher"):
            if hasattr(self, name):
                getattr(self, name).close()
        super().close()
        self.__dict__.pop("_source", None)
        self._sets, self._being_read, self._drawn = {}, None, None

    @property
    def _features(self) -> FeatureSet:
        return self._set_of(*self._history[self._at][:2])

    def _set_of(self, variable: str, layer: int | None) -> FeatureSet:
        if (found := self._sets.get((variable, layer))) is None:
            found = self._sets[variable, layer] = self._source.features(variable, layer)
        return found

    def _checked(self, feature: Any, variable: str | None, layer: int | None, now: Any = (None,) * 3) -> _Place:
        layers = self._source.layers
        variable = _one_of(list(layers), variable, now[0], "variable")
        layer = _one_of(layers[variable], layer, now[1], "layer")
        features = self._set_of(variable, layer)
        feature = None if feature is None else operator.index(feature)
        return variable, layer, int(_one_of(features.numbers, feature, now[2], features.unit))

    def _moved(self) -> None:
        features, layers = self._features, self._source.layers
        self.list.follow()
        self._is_offering = True
        try:
            offer(self.variable, [(name, name) for name in layers], features.variable)
            offer(self.layer, [(f"layer {each}", each) for each in layers[features.variable]], features.layer)
        finally:
            self._is_offering = False
        for control in (self.variable, self.layer):
            set_visible(control, len(control.options) > 1)
        if self._being_read is not features:
            self._being_read, self.status.text = features, ""
            self._reader.stop()
            self._reader.submit(partial(self._read, features))
        self._redraw()

    def _read(self, features: FeatureSet) -> None:
        def progress(done: float) -> None:
            self._reader.check()
            self.status.text = f"Reading {features.tokens:,} tokens… {done:.0%}"

        for other in [each for each in self._sets.values() if each is not features and each.index is not None][:-2]:
            other.index = None  # a store keeps them, and many layers would fill the memory
        try:
            if not features.is_read:
                features.read(progress, self._redraw)
        finally:
            self.status.text = ""
        self._redraw()
        self.on_summary()

    def _on_control(self, change: Any) -> None:
        if not self._is_offering:
            with self.errors.catching():
                self.show(**{"variable" if change.owner is self.variable else "layer": change.new})

    def _go(self, steps: int) -> None:
        self._at = min(max(self._at + steps, 0), len(self._history) - 1)
        self._moved()

    def _step(self, steps: int) -> None:
        if numbers := self.list.numbers(self._features):
            at = numbers.index(self.feature) + steps if self.feature in numbers else 0
            self.show(numbers[min(max(at, 0), len(numbers) - 1)])

    def _open_any(self) -> None:
        numbers, index = self._features.numbers, self._features.index
        self.show(random.choice(numbers[index.density > 0] if index and index.density.any() else numbers))

    def _entered(self, field: str, *_: object) -> None:
        if field == "search" and self.list.query and (numbers := self.list.numbers(self._features)):
            self.show(numbers[0])

    def _label(self, key: str, number: int, text: str) -> None:
        labels = self._label_files[key]
        try:
            if text.strip() != labels.get(number, ""):
                labels[number] = text.strip()
        except OSError as error:
            error.add_note(f"The label of {number} is not saved: {text}")
            raise
        self.errors.clear()
        self.on_summary()
        self._redraw()

    def _switch_code(self) -> None:
        self._shows_code = not self._shows_code
        self._redraw()

    def _cell_has_run(self) -> None:
        with self.errors.catching(clear=False):
            if self._source.has_changed:
                self._reload()
            self._redraw()  # the cell may have changed labels

    def _reload(self) -> None:
        self._source.open()
        self._sets = {}
        self._history, self._at = [self._checked(None, None, None, self._history[self._at])], 0
        self._moved()

    def _redraw(self) -> None:
        self._drawer.submit(self._draw)

    def _draw(self) -> None:
        variable, layer, number = self._history[self._at]
        features = self._set_of(variable, layer)
        index, labels = features.index, features.labels_now()
        where = [variable, "" if layer is None else f"layer {layer}", f"{len(features.numbers):,} {features.unit}s"]
        self._title.describe(
            "  ·  ".join(filter(None, [*where, f"{features.tokens:,} tokens" * (features.tokens > 0)]))
        )
        self.bar.show(self._bar())
        self.header.show(self._header(features, number, labels.get(number, "")))
        if self._drawn != (features, index, number):
            self._drawn, found = (features, index, number), None if index is None else index.of(number)
            self.effects.show()  # or the last feature's tokens would stand under this one's number
            self.activity.show(None if found is None else cards.histogram(found))
            self.view.show(self._notice(features), *([] if found is None else cards.examples(found)))
        self._weigher.submit(partial(self._weigh, self._drawn, labels))
        self.list.draw(features, number)
        again = None if self._source.store is None else button("Read the store again", "reload")
        self.footer.show(*code_box(features.code(number) if self._shows_code else None, again))

    def _weigh(self, drawn: tuple[FeatureSet, Any, int], labels: dict[int, str]) -> None:
        features, _, number = drawn
        tokens, neighbours = features.effects(number)
        nodes = [] if tokens is None else cards.tokens_at_ends(tokens)
        title = "Closest directions" if features.has_directions else "On the same tokens"
        if self._drawn == drawn:
            named = partial(cards.summary, features.index, labels)
            self.effects.show(*nodes, cards.neighbours(title, neighbours, named) if neighbours else None)

    def _notice(self, features: FeatureSet) -> Node | None:
        if not features.tokens:
            text = "There are no examples without activations. Capture some with this dictionary, and pass that store."
        elif features.index is not None and not features.is_read:
            text = f"So far, these are from the first {features.index.examples.attrs['tokens_read']:,} tokens only."
        else:
            text = "The store is unfinished, and may hold more by now." * self._source.is_unfinished
        return node("div.wb-muted", text, role="note") if text else None

    def _bar(self) -> Node:
        hint = "Search by token, label or number  ( / )"
        return node(
            "div.wb-wrap",
            cards.key_button("←", "Back", "ArrowLeft", "go", -1, disabled=self._at == 0),
            cards.key_button("→", "Forward", "ArrowRight", "go", 1, disabled=self._at == len(self._history) - 1),
            cards.text_field("Search", ["search"], self.list.query, "/", 150, placeholder=hint),
            cards.key_button("↑", "Previous in the list", "ArrowUp k", "step", -1),
            cards.key_button("↓", "Next in the list", "ArrowDown j", "step", 1),
            cards.key_button("Random", "A random feature", "r", "random"),
        )

    def _header(self, features: FeatureSet, number: int, label: str) -> Node:
        name = node("span.wb-feature-name", f"{features.unit.capitalize()} {number}", role="heading", aria_level=3)
        if features.labels is None:
            return node("div.wb-wrap", name, node("span.wb-muted", "No labels", tip=features.labels_fault))
        self._label_files[key := str(id(features.labels))] = features.labels
        field = cards.text_field(
            "Label", ["label", key, number], label, "l", 1000, placeholder="Give it a label  ( l )"
        )
        return node("div.wb-wrap", name, field, node("span.wb-muted.wb-saved", "Saved" if label else ""))


def _one_of(held: Any, wanted: Any, before: Any, what: str) -> Any:
    """What is wanted, which must be there. Otherwise what was before if that is there, or else the first."""
    if wanted is not None and wanted not in held:
        there = f"{len(held):,}, from {min(held)} to {max(held)}" if len(held) > 8 else ", ".join(map(str, held))
        raise ValueError(f"There is no {what} {wanted!r} here. There are: {there}.")
    return wanted if wanted is not None else before if before is not None and before in held else held[0]
