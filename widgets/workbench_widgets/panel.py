"""The Workbench panel: it loads a model if it has none, and lays out the hooks and the tabs."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import workbench as wb

from .active_features import feature_ablation
from .background import Worker
from .calls import Given, evaluated
from .circuit_tab import CircuitTab
from .feature_shelf import FeatureShelf, dictionaries_in
from .from_file import FromFile
from .generating import Generating
from .hook_form import HookForm, ablation_of
from .hook_list import Entry
from .inputs import Input, after_each_cell, name_in_notebook
from .loader import Loader
from .markup import Markup, button, node
from .parts import ErrorBox, Part, Title, close_all, section, set_visible
from .patching import Patching
from .tab import Bench, Tab

_CAPTURED_AT_FIRST = ("attn_probs", "post_mlp")


class Workbench(Part):
    """A panel in which to attach hooks, generate, patch, find circuits and look inside a model. See docs/panels.md.

    It runs with its own hooks only, and they never reach a cell that uses the model meanwhile. `result` is its latest
    `Generation`, `effect` its latest result of patching, `edges` its latest scores of edges, and `code` the Python that
    reproduces what is on show.

    Parameters
    ----------
    model
        A model from `wb.load`. Without one, the panel offers to load one.
    prompt
        The text to start with, by default an example.
    hooks
        Hooks that are attached from the start.
    capture
        The variables that are captured from the start, by default attn_probs and post_mlp.
    vectors
        Directions to steer with, by name, besides those in the notebook.
    run
        The `Run` to save results in, or a folder in which each gets a new run.
    features
        A `wb.Features` or a list of them, whose active features a click on a token lists. A mapping from each to a
        store of its activations gives their pages examples too.
    labels
        The folder of `wb.feature_labels`, in which the features' labels are saved.

    Examples
    --------
    >>> from workbench_widgets import Workbench
    >>> panel = Workbench(wb.load("openai-community/gpt2"), capture="post_mlp")  # as a cell's last value, it is shown
    >>> panel.generate("One, two, three,", new_tokens=1)
    >>> panel.wait().texts
    [' four']
    >>> panel.close()
    """

    generating: Generating
    from_file: FromFile
    patching: Patching
    circuit: CircuitTab
    hook_form: HookForm
    loader: Loader
    _stop_following: Callable[[], None]

    def __init__(
        self,
        model: Any = None,
        *,
        prompt: str | None = None,
        hooks: Iterable[wb.Hook] = (),
        capture: str | Iterable[str] | None = None,
        vectors: Mapping[str, Any] | None = None,
        run: wb.Run | str | os.PathLike[str] = "runs",
        features: Any = (),
        labels: str | os.PathLike[str] = "feature_labels",
    ) -> None:
        super().__init__()
        if model is not None and getattr(model, "tokenizer", None) is None:
            raise ValueError("The panel needs a model with a tokenizer: Workbench(wb.load(name_or_model)).")
        if not isinstance(vectors, Mapping | None):
            raise TypeError('vectors maps names to vectors, as in vectors={"cheerful": direction}.')
        self.model, self._tab = model, ""
        self._start = (
            prompt,
            list(map(_entry_of, hooks)),
            capture,
            vectors or {},
            run,
            dictionaries_in(features),
            labels,
        )
        self._title, self.errors = Title("Workbench"), ErrorBox()
        self._worker = Worker(self.errors)
        self.add_class("wb-panel")
        if model is None:
            self.loader = Loader(self._worker, self._loaded)
            self.children = [self._title, section(self.loader, self.errors)]
        else:
            self._lay_out()

    @property
    def result(self) -> wb.Generation | None:
        """The latest result of the Generate tab, or None."""
        return self.generating.result if self._tab else None

    @property
    def effect(self) -> Any:
        """The latest result of the Patching tab, or None."""
        return self.patching.result if self._tab else None

    @property
    def edges(self) -> Any:
        """The latest result of the Circuit tab, which is the score of every edge, or None."""
        return self.circuit.result if self._tab else None

    @property
    def tab(self) -> Tab:
        """The one on show."""
        if not self._tab:
            raise ValueError("The panel has no model yet. Press Load, or pass one: Workbench(wb.load(name)).")
        return self._named_tabs[self._tab]

    @property
    def viewer(self) -> Any:
        """The viewer of the tab on show."""
        return self.tab.viewer

    @property
    def code(self) -> str:
        """Python that reproduces the result and the figure on show."""
        self.viewer.wait()
        return self.tab.code

    @property
    def hooks(self) -> list[wb.Hook]:
        """The edits that are switched on, ready for `wb.generate(..., hooks=)`."""
        with wb.isolated():
            return evaluated(self.tab.bench.hooks.edits)

    def attach(self, hook: wb.Hook) -> None:
        """Add a hook from the notebook to the list.

        Parameters
        ----------
        hook
            A `wb.Hook`, or an edit such as `wb.steer(...)`.
        """
        self.tab.bench.hooks.add(_entry_of(hook))

    def generate(self, prompt: str | None = None, new_tokens: int | None = None) -> None:
        """Press Generate. It works in the background, and `wait` gives the result.

        Parameters
        ----------
        prompt, new_tokens
            What to put in these fields first. By default they stay as they are.
        """
        self.show_tab("Generate")
        for control, value in ((self.generating.prompt, prompt), (self.generating.new_tokens, new_tokens)):
            control.value = control.value if value is None else value
        self.generating.start()

    def run_file(self, path: str | os.PathLike[str] | None = None, capture: bool = False) -> None:
        """Press Generate, or Capture, over a file of prompts. It works in the background.

        Parameters
        ----------
        path
            A file that `wb.read_prompts` reads. By default it is the one that is chosen in the tab.
        capture
            Whether to press Capture, and not Generate.
        """
        self.show_tab("Prompts file")
        self.from_file.path.value = self.from_file.path.value if path is None else os.fspath(path)
        self.from_file.press(capture)

    def reply(self, text: str) -> None:
        """Answer the chat on show, and generate the model's next turn in the background.

        Parameters
        ----------
        text
            The user's next message.
        """
        self.show_tab("Generate")
        self.wait()
        self.generating.reply_box.value = text
        self.generating.reply()

    def patch(self) -> None:
        """Press Patch. It works in the background."""
        self.show_tab("Patching")
        self.patching.start()

    def find_circuit(self) -> None:
        """Press Find circuit. It works in the background."""
        self.show_tab("Circuit")
        self.circuit.start()

    def stop(self) -> None:
        """Stop the work of the tab on show."""
        self.tab.stop()

    def wait(self) -> Any:
        """Block until the tab on show is done. An error on show is raised here.

        Returns
        -------
        Generation, xarray object or None
            The tab's result, if it has one.
        """
        self._worker.wait()
        for box in (self.errors, self.hook_form.errors if self._tab else self.errors):
            if box.error is not None:
                raise box.error
        return self.tab.wait() if self._tab else None

    def save(self, run: wb.Run | str | os.PathLike[str] | None = None) -> wb.Run:
        """Keep the result on show, its code and its figure in a run.

        Parameters
        ----------
        run
            A `Run`, or a folder in which to make a new one. By default it is the panel's own `run`.

        Returns
        -------
        Run
            The run that holds them.
        """
        self.wait()
        return self.tab.save(run)

    def show_tab(self, name: str) -> None:
        """Switch to a tab.

        Parameters
        ----------
        name
            "Generate", "Prompts file", "Patching" or "Circuit".
        """
        if self._tab and name not in self._named_tabs:
            raise ValueError(f"The tabs are {list(self._named_tabs)}, and none is {name!r}.")
        self._tab = self._tab and name
        shown, tabs = self.tab, self._named_tabs
        for tab in tabs.values():
            set_visible(tab, tab is shown)
        buttons = (button(each, "tab", each, style="wb-tab", role="tab", aria_selected=each == name) for each in tabs)
        self._tabs.show(node("div.wb-tabs", *buttons, role="tablist"))
        self.hook_form.refresh()

    def close(self) -> None:
        """Stop any work, and free the results and the widgets."""
        if hasattr(self, "_worker"):
            self._worker.close()
        self.__dict__.pop("_stop_following", lambda: None)()
        super().close()
        for name in ("generating", "from_file", "patching", "circuit", "hook_form", "loader", "_start"):
            self.__dict__.pop(name, None)
        self.model, self._tab = None, ""

    @property
    def _named_tabs(self) -> dict[str, Tab]:
        tabs = self.generating, self.from_file, self.patching, self.circuit
        return dict(zip(("Generate", "Prompts file", "Patching", "Circuit"), tabs, strict=True))

    def _loaded(self, model: Any) -> None:
        self.model, offer = model, self.children[1]
        self._lay_out()
        offer.children = [self.loader]
        close_all(offer)

    def _lay_out(self) -> None:
        model = Given(self.model, "model")
        prompt, entries, capture, vectors, run, features, labels = self._start
        description, name = wb.describe(self.model), self.model.name_or_path or type(self.model).__name__
        budget = f", in {self.model.offloading.budget / 1e6:,.0f} MB" if hasattr(self.model, "offloading") else ""
        where = "" if self.model.device.type == "cpu" else f", on {self.model.device}"
        self._title.describe(
            f"{name}  ·  {description.parts['parameters'].sum() / 1e6:,.0f}M parameters{budget}{where}"
        )
        self.hook_form = HookForm(model, description, vectors, self._hooks_changed, self._prompt_text)
        bench = Bench(model, description, self.hook_form.list, self._ablate, run, FeatureShelf(model, features, labels))
        self.generating, self.from_file, self.patching = Generating(bench, prompt), FromFile(bench), Patching(bench)
        self.circuit = CircuitTab(bench)
        bench.features.on_steer, bench.features.on_ablate = self._steer_by_feature, self._ablate_feature
        for tab in self._named_tabs.values():
            tab.on_controls = self.hook_form.refresh
        if capture is None:
            capture = [variable for variable in _CAPTURED_AT_FIRST if variable in description.variables]
        for variable in [capture] if isinstance(capture, str) else capture:
            is_named = variable.upper() in wb.HookVariableNames.__members__  # else it is a module's path
            bench.hooks.add(
                Entry("capture", variable.lower() if is_named else variable, None, form={} if is_named else None)
            )
        for entry in entries:
            bench.hooks.add(entry)
        self._tabs, self._tab = Markup(self.errors, tab=self.show_tab), "Generate"
        bench.features.on_hide = self._tabs.reveal
        self.show_tab(self._tab)
        self.children = [
            self._title,
            self.hook_form,
            self.errors,
            self._tabs,
            *self._named_tabs.values(),
            bench.features,
        ]
        self._stop_following = after_each_cell(self._cell_has_run)

    def _prompt_text(self) -> str:
        return self.tab.prompt_text() if self._tab else ""

    def _cell_has_run(self) -> None:
        with self.errors.catching(clear=False):
            self.hook_form.refresh()
            self._hooks_changed()

    def _hooks_changed(self) -> None:
        self.generating.bench.read_inputs()
        for tab in self._named_tabs.values():
            tab.compare()

    def _ablate(self, heads: list[list[int]]) -> None:
        self.hook_form.list.add(ablation_of(heads))
        self.tab.start()

    def _steer_by_feature(self, dictionary: wb.Features, number: int, strength: float) -> None:
        self.show_tab("Generate")
        self.generating.steer(dictionary, number, strength)
        self.hook_form.list.reveal()

    def _ablate_feature(self, dictionary: wb.Features, number: int) -> None:
        self.hook_form.list.add(feature_ablation(self.tab.bench.features, dictionary, number))
        self.tab.start()
        self.hook_form.list.reveal()


def _entry_of(hook: wb.Hook) -> Entry:
    if not isinstance(hook, wb.Hook):
        raise TypeError(f"Expected a Hook, as in wb.Hook('post_mlp', fn), but got a {type(hook).__name__}.")
    return Entry(
        "hook", str(hook.variable), None, Input(name_in_notebook(hook) or "hook", lambda: hook), repr(hook), form=None
    )
