"""What the Workbench's tabs share: one job at a time on the model, Stop, the result's code, and saving it.

A result keeps the settings that it was made with. They are compared with the controls whenever those may have changed,
and they are the config under which the result is saved.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets
import xarray as xr

import workbench as wb

from .background import StoppedError, Worker
from .calls import Given
from .definitions import Definitions
from .feature_shelf import FeatureShelf
from .hook_list import Entry, HookList
from .inputs import file_version, model_digest, records_among
from .markup import Markup, button, code_box, node
from .parts import ErrorBox, Part, PlainText, section, set_visible
from .request import Request
from .viewer import Heads, Source, Viewer

_SHOWN_INPUTS = Path("panel_inputs")  # for the files that code on show reads


@dataclass
class Bench:
    """`run` is a Run, or a root for one. `digests` are those of the model and the inputs when they were last read."""

    model: Given
    description: Any
    hooks: HookList
    ablate: Callable[[Heads], None]
    run: Any
    features: FeatureShelf
    digests: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._first_digest = model_digest(self.model.value)

    def definitions(self, with_features: bool = False) -> Definitions:
        """For the code of a result that is started now, which may use the dictionaries."""
        self.read_inputs()
        inputs = (self.features.inputs() if with_features else {}) | self.hooks.inputs()
        return Definitions.of(self.model.value, self.digests["model"] != self._first_digest, inputs)

    def read_inputs(self) -> None:
        """They change only with the hooks or in a cell, and may be large, so they are not read at every keystroke."""
        self.digests = self.hooks.digests() | {"model": model_digest(self.model.value)}

    def layers_of(self, captures: list[Entry]) -> list[int] | None:
        """One call captures all its variables in the same layers: those that any of them asks for."""
        layers = [entry.layers for entry in captures if self.description.layers.get(entry.variable)]
        return sorted({layer for own in layers for layer in own or ()}) if layers and all(layers) else None

    def sources(self, acts: xr.Dataset, name: str, captures: list[Entry]) -> dict[str, Source]:
        """Each captured variable in its own layers. `name` is what the code calls `acts`."""
        sources = {}
        for entry in captures:
            array, code = acts[entry.variable], f"{name}[{entry.variable!r}]"
            own = list(entry.layers or self.description.layers.get(entry.variable, ()))
            if own and own != array["layer"].values.tolist():
                array, code = array.sel(layer=own), f"{code}.sel(layer={own})"
            sources[entry.variable] = Source(partial(xr.DataArray.copy, array, deep=False), code)
        return sources

    def chat_box(self) -> ipywidgets.Checkbox:
        has_template = bool(self.model.value.tokenizer.chat_template)
        box = ipywidgets.Checkbox(has_template, description="Chat template", indent=False)
        set_visible(box, has_template)
        return box


class Tab(Part):
    """A subclass gives `settings`, `job`, `artifacts` and `prompt_text`, and lays out `notice`.

    It calls `watch` on its controls, and `on_controls` then hears of each change.
    """

    result: Any = None
    uses_features = False  # whether its code names the dictionaries

    def __init__(self, bench: Bench, verb: str, viewer: Viewer) -> None:
        super().__init__()
        self.bench, self.viewer = bench, viewer
        self.errors, self.status = ErrorBox(), PlainText(style="wb-status", role="status")
        self.start_button = ipywidgets.Button(description=verb, button_style="primary")
        self.stop_button = ipywidgets.Button(description="Stop", disabled=True)
        self.start_button.on_click(lambda _: self.press())
        self.stop_button.on_click(lambda _: self.stop())
        self.worker = Worker(self.errors)
        self._footer_errors = ErrorBox()
        self.footer = Markup(self._footer_errors, code=self._switch_code, save=self._press_save)
        self.footer_section = section(self.footer, self._footer_errors)
        self._lines: Callable[[], list[str]] = list
        self.notice = PlainText(style="wb-notice", role="note")
        self._request: Request | None = None  # of the result on show, or of the work under way
        self._definitions: Definitions | None = None
        self._comparing = threading.Lock()
        self._shows_code = False
        self.on_controls: Callable[[], None] = lambda: None
        self._saved: tuple[str, Any] | None = None  # the view that was saved last, and the run that has it
        viewer.view.observe(lambda _: self._show_footer(), "tree")
        viewer.toolbar.observe(lambda _: self._show_footer(), "tree")

    def settings(self) -> dict[str, Any]:
        """All in the controls that the result depends on, as plain data. It is quick, and never raises."""
        raise NotImplementedError

    def job(self) -> Callable[[], None]:
        """Read the controls now, and give the work to do in the background."""
        raise NotImplementedError

    def artifacts(self) -> dict[str, Any]:
        raise NotImplementedError

    def prompt_text(self) -> str:
        """The text of a prompt that the tab would run, for picking a span from. It may be empty."""
        raise NotImplementedError

    def outcome(self) -> dict[str, Any]:
        """What sets the result apart from others with its settings, such as where it was stopped."""
        return {}

    @property
    def verb(self) -> str:
        """The button that makes the result."""
        return self.start_button.description

    def press(self) -> None:
        self.start()

    def start(self) -> None:
        with self.errors.catching():
            self.submit(self.job())

    def submit(self, work: Callable[[], object]) -> None:
        """Work under way is stopped first."""
        self.stop()
        definitions = self.bench.definitions(self.uses_features)
        self.worker.submit(partial(self._run, work, self._request_now(), definitions))

    def show_busy(self, is_busy: bool) -> None:
        self.start_button.disabled, self.stop_button.disabled = is_busy, not is_busy

    def stop(self) -> None:
        self.worker.stop()

    def wait(self) -> Any:
        """Block until all is done and drawn, and return the result. An error on show is raised here."""
        self.worker.wait()
        self.viewer.wait()
        for box in (self.errors, self.viewer.errors, self._footer_errors):
            if box.error is not None:
                raise box.error
        return self.result

    def report(self, what: str) -> Callable[[float], None]:
        """For `progress=`. It is also where Stop takes effect."""

        def progress(done: float) -> None:
            self.worker.check()
            self.status.text = f"{what}… {done:.0%}"

        return progress

    def watch(self, *controls: ipywidgets.ValueWidget) -> None:
        """Compare the result with the settings whenever one of these controls changes."""
        for control in controls:
            control.observe(lambda _: self.compare(), "value")
            control.observe(lambda _: self.on_controls(), "value")

    def compare(self) -> None:
        """Mark what is on show as out of date if it was made with other settings, and unmark it if not."""
        with self._comparing:
            changes = [] if self._request is None else self._request.changes(self._request_now())
            self.notice.text = f"Out of date: {'; '.join(changes)}. Press {self.verb} again." if changes else ""
            (self.add_class if changes else self.remove_class)("wb-out-of-date")

    @property
    def code(self) -> str:
        """It runs in a new kernel. The files that it reads are written beside the notebook."""
        return self._code(_SHOWN_INPUTS, with_large=False)

    def _code(self, folder: Path, with_large: bool) -> str:
        if self.result is None or self._definitions is None:
            return ""
        return self._definitions.before([*self._lines(), self.viewer.code], folder, with_large)

    def save(self, run: Any = None) -> Any:
        """Keep the result, its code and the figure on show in a run, and return that."""
        if self.result is None or self._request is None:
            raise ValueError(f"There is no result to save yet. Press {self.verb} first.")
        found = self.artifacts()
        found |= {} if (figure := self.viewer.figure) is None else {"figure": figure}
        run = self.bench.run if run is None else run
        config = {"model": self.bench.model.value.name_or_path, **self._request.config, **self.outcome()}
        target = run if isinstance(run, wb.Run) else wb.Run(config, run)
        with nullcontext() if target is run else target:
            for name, value in found.items():
                target.save(name, value)
            target.save("code", self._code(target.path / "inputs", with_large=True))
        return target

    def close(self) -> None:
        if hasattr(self, "worker"):
            self.worker.close()
            self.result, self._request, self._definitions, self._lines = None, None, None, list
        super().close()

    def _request_now(self) -> Request:
        settings = self.settings()
        version = file_version(settings["file"]) if settings.get("file") else ""
        return Request(settings, self.bench.hooks.edit_labels, self.bench.digests, version)

    def _run(self, work: Callable[[], object], request: Request, definitions: Definitions) -> None:
        self.result, self._request, self._definitions, self._saved = None, request, definitions, None
        records = records_among(self.bench.hooks.inputs())
        self.compare()
        self._show_footer()
        self.show_busy(True)
        try:
            with wb.isolated():
                work()
        except Exception as error:
            self.status.text = "Stopped" * isinstance(error, StoppedError)
            if self.result is None:
                self.viewer.show({})
            raise
        finally:
            self.bench.read_inputs()
            now = self._request_now()
            written = records.intersection(now.inputs, request.changed_inputs(now))  # by the hooks themselves
            self._request = None if self.result is None else request.without(written)
            self.compare()
            self.show_busy(False)
            self._show_footer()

    def _switch_code(self) -> None:
        self._shows_code = not self._shows_code
        self._show_footer()

    def _press_save(self) -> None:
        def save() -> None:
            self.viewer.wait()
            if self._saved_in() is None:  # the second click of a double click finds it saved
                self._saved = self.viewer.code, self.save()
            self._show_footer()

        self.worker.submit(save)

    def _saved_in(self) -> Any:
        """The run that has the result and the view on show, or None."""
        view, run = self._saved or (None, None)
        return run if view == self.viewer.code else None

    def _show_footer(self) -> None:
        if self.result is None:
            return self.footer.show()
        run = self._saved_in()
        saving = button("Save to a run", "save"), None if run is None else node("span.wb-muted", f"Saved in {run.path}")
        code = None
        with self._footer_errors.catching(clear=False):
            code = self.code if self._shows_code else None
        self.footer.show(*code_box(code, *saving))
