"""The tab that finds a circuit: it scores every edge, tests the strongest alone, and opens the node that is clicked."""

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets
import xarray as xr

from .active_features import feature_ablation
from .background import StoppedError
from .calls import Call, Given
from .circuit_aside import curve_nodes, edge_nodes
from .hook_form import ablation_of
from .hook_list import Entry
from .inputs import digest
from .markup import Markup
from .numbers import parse_numbers
from .pair_tab import PairTab, scores_of
from .pairs import Task
from .parts import field, row, section, set_visible
from .remedies import reworded
from .tab import Bench
from .viewer import Source, Viewer

_SIZES, _ANY_SIZE, _MOST_SIZES = "20, 50, 100, 200, 500, 1000, 2000", range(1_000_001), 50
_FIRST_SIZE = 200  # the slider starts at the smallest circuit of at least this size
_RESTS = (("corrupt", "corrupt"), ("at their mean", "mean"))
_REMEDIES = {r"Leave out the hook or the dictionary": "Untick the hook, or set Features to 0"}


class CircuitTab(PairTab):
    """`result` has the score of every edge, `circuits` the circuit of each size, and `curve` their faithfulness."""

    result: xr.DataArray | None = None
    circuits: xr.DataArray | None = None
    curve: xr.DataArray | None = None

    def __init__(self, bench: Bench) -> None:
        hint = "Press Find circuit to score every edge between heads and MLPs, and to run the strongest alone."
        super().__init__(bench, "Find circuit", Viewer(hint), [])
        self.steps = field(ipywidgets.BoundedIntText(5, max=1000, description="Steps"), 60)
        self.steps.tooltip = "Of integrated gradients. With 0, the gradient of the corrupt run is used."
        self.sizes = field(ipywidgets.Text(_SIZES, description="Sizes, in edges"), 250)
        self.rest = field(ipywidgets.Dropdown(description="Other edges are", options=_RESTS), 110)
        self.held_out = field(ipywidgets.BoundedIntText(0, max=10**9, description="Hold out the last"), 100)
        self.held_out.tooltip = "So many pairs test the circuits, and take no part in finding them"
        self.keep = field(ipywidgets.BoundedIntText(32, max=1000, description="Features"), 60)
        self.keep.tooltip = "So many features of each dictionary become nodes. With 0, none do."
        set_visible(self.keep, bool(bench.features.dictionaries))
        self.aside = Markup(self.errors, node=self.viewer.choose_node, ablate=self._ablate)
        self._size: int | None = None  # of the circuit on show
        self._node: Any = None  # the one that was clicked
        self._tested_on = ""
        self.viewer.on_cell, self.viewer.on_drawn = self._open_node, self._show_aside
        bench.features.on_summary.append(self.viewer.refresh)
        self.show_typed()
        self.watch(self.steps, self.sizes, self.rest, self.held_out, self.keep)
        choices = self.correct, self.wrong, self.held_out, self.keep, self.steps, self.sizes, self.rest, self.precision
        controls = row(*choices, self.start_button, self.stop_button, self.status)
        typed = self.clean, self.corrupt, self.aligned
        self.children = [
            section(*typed, self.file_row, self.options, controls, self.errors, self.table, self.notice),
            section(self.viewer, self.aside).add_class("wb-circuit"),
            self.pattern_section,
            self.footer_section,
        ]

    @property
    def _dictionaries(self) -> list[Any]:
        """Those whose features are to be nodes."""
        return self.bench.features.dictionaries if self.keep.value else []

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name).value for name in ("steps", "sizes", "rest", *["held_out"] * self.has_file)}
        if self._dictionaries:
            own |= {"features": self.keep.value, "dictionaries": list(map(digest, self._dictionaries))}
        return self.pair_settings() | own | self.unusual()

    def job(self) -> Callable[[], None]:
        sizes = list(parse_numbers(self.sizes.value, "size", _ANY_SIZE) or ())
        if not 0 < len(sizes) <= _MOST_SIZES:
            raise ValueError(f"Give from 1 to {_MOST_SIZES} sizes, such as {_SIZES}. These are {len(sizes):,}.")
        features = list(map(self.bench.features.given, self._dictionaries)) or None
        self.uses_features = features is not None
        options = {"features": features, "hooks": self.bench.hooks.edits or None} | self.unusual()
        finding = options | {"steps": self.steps.value or None, "keep": self.keep.value if features else None}
        testing = options | {"sizes": sizes, "rest": None if self.rest.value == "corrupt" else self.rest.value}
        split = functools.partial(_split, self.held_out.value * self.has_file, self.path.value.strip(), self.chosen)

        def experiment(task: Task, keywords: dict[str, Any], lines: list[str]) -> None:
            found_on, tested_on, splitting = split(task)
            self._find(found_on, finding | keywords, sizes, [*lines, *splitting])
            try:
                self._test(tested_on, testing | keywords, "held-out pairs" if splitting else "the same pairs")
            except ValueError as error:
                if splitting:
                    error.add_note("This is about the held-out pairs, which are counted from the first of them.")
                raise

        return self.job_on_pairs(experiment)

    def artifacts(self) -> dict[str, Any]:
        found = {"edges": self.result, "circuits": self.circuits, "faithfulness": self.curve}
        return {name: value for name, value in found.items() if value is not None}

    def outcome(self) -> dict[str, Any]:
        return {"tested": False} if self.curve is None else {}

    def show_typed(self) -> None:
        super().show_typed()
        set_visible(self.held_out, self.has_file)

    def close(self) -> None:
        super().close()
        self.circuits = self.curve = None

    def _call(self, function: str, task: Task, *more: Given, **options: Any) -> Call:
        metric = task.metric(self.bench.model.value.tokenizer)
        return Call(function, self.bench.model, task.clean, task.corrupt, *more, metric=metric, **options)

    def _find(self, task: Task, options: dict[str, Any], sizes: list[int], first_lines: list[str]) -> None:
        self.circuits = self.curve = self._node = None
        self.begin("Scoring the edges…")
        scoring = self._call("edge_attribution", task, **options)
        with reworded(_REMEDIES):
            edges = scoring.run(progress=self.report("Scoring the edges"))
        picking = Call("top_edges", Given(edges, "edges"), sizes)
        circuits = picking.run()
        self.read_patterns(task, options["hooks"])
        self.result, self.circuits = edges, circuits
        self._lines = lambda: [*first_lines, f"edges = {scoring}", f"circuits = {picking}"]
        size = self._size if self._size in sizes else next((x for x in sizes if x >= _FIRST_SIZE), sizes[-1])
        self.viewer.prefer(size=size, node=None)
        if circuits.size:
            self.viewer.show({"circuits": Source(lambda: circuits, "circuits")})
        else:
            self.viewer.show({}, "At these sizes no path leads from the embedding to the logits. Add larger ones.")

    def _test(self, task: Task, options: dict[str, Any], tested_on: str) -> None:
        """The graph is on show by now, and stays if this is stopped."""
        assert self.result is not None
        testing, lines = self._call("faithfulness", task, Given(self.result, "edges"), **options), self._lines
        self.status.text = "Testing the circuits…"
        try:
            self.curve, self._tested_on = testing.run(progress=self.report("Testing the circuits")), tested_on
        except StoppedError:
            self.status.text = "Stopped before the circuits were tested"
            return
        self._lines, self.status.text = lambda: [*lines(), f"curve = {testing}"], scores_of(self.result)
        self.viewer.refresh()

    def _show_aside(self) -> None:
        """It runs on the viewer's thread, after each drawing."""
        sketch, curve = self.viewer.sketch, None if self.result is None else self.curve
        is_graph = sketch is not None and sketch.graph is not None
        if is_graph:
            self._size = self.viewer.array["size"].item()
        tested = [] if curve is None else curve_nodes(curve, self._size if is_graph else None, self._tested_on)
        self.aside.show(
            *tested, *(edge_nodes(sketch, self._node, self._ablation, self._label) if sketch and is_graph else ())
        )

    def _open_node(self, labels: dict[str, Any]) -> None:
        graph = (sketch := self.viewer.sketch) and sketch.graph
        node: Any = next((each for each in graph.nodes if each.name == labels.get("node")), None) if graph else None
        self._node = node
        if node is not None and node.kind == "head":
            self.open_head({"layer": node.layer, "head": node.index})
        if node is not None and node.kind == "feature":
            self.bench.features.show(node.group, node.index)

    def _label(self, node: Any) -> str:
        """What the user has called a feature."""
        return self.bench.features.label(node.group, node.index) if node.kind == "feature" else ""

    def _ablation(self, node: Any) -> Entry | None:
        """The hook that takes a node out, if there is one."""
        if node.kind == "head":
            return ablation_of([[node.layer, node.index]])
        if node.kind == "mlp" and "mlp_residual" in self.bench.description.variables:
            call = Call("ablate", "mlp_residual", layers=[node.layer])
            return Entry("ablate", "mlp_residual", (node.layer,), call, form={"layers": str(node.layer)})
        if node.kind == "feature":
            return feature_ablation(self.bench.features, node.group, node.index)
        return None

    def _ablate(self, name: str) -> None:
        node = self._node  # the second click of a double click finds it gone
        if node is not None and node.name == name and (entry := self._ablation(node)) is not None:
            self._node = None
            self.bench.hooks.add(entry)
            self.start()


def _split(count: int, path: str, chosen: dict[str, Any], task: Task) -> tuple[Task, Task, list[str]]:
    """The pairs that find the circuits, the last `count` that test them, and the code that parts the two."""
    if not count:
        return task, task, []
    if count >= len(pairs := task.table):
        raise ValueError(f"Holding out {count:,} of {len(pairs):,} pairs leaves none to find a circuit with.")
    held_out = Task.of_table(pairs.tail(count).reset_index(drop=True), path, chosen, "held_out")
    line = f"pairs, held_out = pairs.head(-{count}), pairs.tail({count}).reset_index(drop=True)"
    return Task.of_table(pairs.head(-count), path, chosen), held_out, [line]
