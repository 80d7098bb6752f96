"""The Workbench panel: it lays the parts out, and runs a generation on a thread of its own."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ipywidgets
import xarray as xr

import workbench as wb

from .hook_form import HookForm
from .hook_list import Capture, HookList
from .parts import ErrorBox, PlainText, close_all, field, row, section, set_visible
from .streaming import stream
from .viewer import Viewer

_CAPTURED_AT_FIRST = ("attn_probs", "post_mlp")


class Workbench(ipywidgets.VBox):
    """Type a prompt, attach hooks, generate, and look inside the model.

        panel = Workbench(model, hooks=[wb.Hook("post_mlp", fn)], vectors={"cheerful": direction})
        panel.result   # the latest wb.Generation, or None

    `hooks` and `capture` are attached from the start; by default attn_probs and post_mlp are captured. `vectors`
    names the directions that the form offers for steering. The panel runs with its own hooks only, and they never
    reach a cell that uses the model meanwhile.
    """

    def __init__(
        self,
        model: Any,
        *,
        prompt: str = "",
        hooks: Iterable["wb.Hook"] = (),
        capture: str | Iterable[str] | None = None,
        vectors: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.result: wb.Generation | None = None
        self._worker: threading.Thread | None = None
        self._stop = threading.Event()
        if getattr(model, "tokenizer", None) is None:
            raise ValueError("The panel needs a model with a tokenizer: Workbench(wb.load(name_or_model)).")
        if not isinstance(vectors, Mapping | None):
            raise TypeError('vectors maps names to vectors, as in vectors={"cheerful": direction}.')
        self.model = model
        self._description = wb.describe(model)

        self.hook_list = HookList()
        self.hook_form = HookForm(self._description, vectors or {}, self.hook_list.add)
        if capture is None:
            capture = [name for name in _CAPTURED_AT_FIRST if name in self._description.variables]
        for variable in [capture] if isinstance(capture, str) else capture:
            is_variable = variable.upper() in wb.HookVariableNames.__members__  # else it is a module's path
            self.hook_list.add(Capture(variable.lower() if is_variable else variable))
        for hook in hooks:
            self.attach(hook)

        self.prompt = ipywidgets.Textarea(prompt, placeholder="Type a prompt", rows=2).add_class("wb-prompt")
        self.new_tokens = field(ipywidgets.BoundedIntText(20, min=1, max=100_000, description="New tokens"), 95)
        self.temperature = field(ipywidgets.BoundedFloatText(0, max=5, step=0.1, description="Temperature"), 95)
        self.temperature.tooltip = "At 0 the model always takes the likeliest token"
        self.seed = field(ipywidgets.BoundedIntText(0, max=2**31 - 1, description="Seed"), 95)
        has_template = bool(model.tokenizer.chat_template)
        self.chat = ipywidgets.Checkbox(has_template, description="Chat template", indent=False)
        set_visible(self.chat, has_template)
        self.generate_button = ipywidgets.Button(description="Generate", button_style="primary")
        self.stop_button = ipywidgets.Button(description="Stop", disabled=True)
        self.generate_button.on_click(lambda _: self.generate())
        self.stop_button.on_click(lambda _: self.stop())
        self.status = PlainText(style="wb-status", role="status")
        self.output = PlainText(style="wb-output")
        self.errors = ErrorBox()
        self.viewer = Viewer("Press Generate, and the captured activations appear here.")

        title = PlainText(style="wb-title")
        title.spans = [("Workbench  ", "wb-strong"), (model.name_or_path or type(model).__name__, "wb-muted")]
        settings = [self.new_tokens, self.temperature, self.seed, self.chat]
        controls = row(*settings, self.generate_button, self.stop_button, self.status)
        self.children = [
            title,
            section("Hooks", self.hook_list, self.hook_form),
            section("Prompt", self.prompt, controls, self.errors, self.output),
            section("Activations", self.viewer),
        ]
        self.add_class("wb-panel")

    @property
    def hooks(self) -> list["wb.Hook"]:
        """The attached edits, ready for `wb.generate(..., hooks=)`."""
        return self.hook_list.edits

    def attach(self, hook: "wb.Hook") -> None:
        """Add a hook from the notebook to the list. It applies from the next generation on."""
        if not isinstance(hook, wb.Hook):
            raise TypeError(f"Expected a Hook, as in wb.Hook('post_mlp', fn), but got a {type(hook).__name__}.")
        self.hook_list.add(hook)

    def generate(self) -> None:
        """Press Generate: start in the background, unless a generation is under way."""
        if self.generate_button.disabled:
            return
        options: dict[str, Any] = {"hooks": self.hooks, "max_new_tokens": self.new_tokens.value, "do_sample": False}
        if self.temperature.value > 0:
            options.update(do_sample=True, temperature=self.temperature.value, seed=self.seed.value)
        self._stop.clear()
        self._set_running(True)
        arguments = (self.prompt.value, self.chat.value, self.hook_list.captures, options)
        self._worker = threading.Thread(target=self._run, args=arguments, name="workbench-panel", daemon=True)
        self._worker.start()

    def stop(self) -> None:
        """Press Stop: end after the token under way, and keep the text and activations so far."""
        self._stop.set()

    def wait(self) -> "wb.Generation | None":
        """Block until the generation is done and drawn, and return `result`. An error on show is raised here."""
        if self._worker is not None:
            self._worker.join()
        for box in (self.errors, self.viewer.errors, self.hook_form.errors):
            if box.error is not None:
                raise box.error
        return self.result

    def close(self) -> None:
        """Stop any generation, and free the result and the widgets."""
        self.stop()
        if self._worker is not None and self._worker is not threading.current_thread():
            self._worker.join()
        if self.children and self.comm is not None:
            self.result = None
            self.viewer.show({})
        close_all(self)

    def _set_running(self, running: bool) -> None:
        self.stop_button.disabled = not running
        self.generate_button.disabled = running

    def _run(self, text: str, chat: bool, captures: Sequence[Capture], options: dict[str, Any]) -> None:
        self.result, self.output.text, self.status.text = None, "", "Generating…"
        try:
            with self.errors.catching():
                result = self._stream(text, chat, **self._capture_options(captures), **options)
                self.status.text = _summary(result, stopped=self._stop.is_set())
                self.viewer.show(_captured(result, captures), "Attach a capture and generate again to see activations.")
                self.result = result
        finally:
            if self.result is None:  # plots of an earlier run would pass for this one's
                self.status.text = ""
                self.viewer.show({}, "There is nothing to show until a generation succeeds.")
            self._set_running(False)

    def _stream(self, text: str, chat: bool, **options: Any) -> "wb.Generation":
        def show(new: str) -> None:
            self.output.spans = [(text + "\n" if chat else text, ""), (new, "wb-generated")]

        if not text:
            raise ValueError("The prompt is empty. Type some text for the model to continue.")
        show("")
        result = stream(self.model, [{"role": "user", "content": text}] if chat else text, show, self._stop, **options)
        show(result.texts[0])
        return result

    def _capture_options(self, captures: Sequence[Capture]) -> dict[str, Any]:
        """One generation has one list of layers, so ask for every layer that any capture wants."""
        if not captures:
            return {}
        all_layers = {str(variable): layers for variable, layers in self._description.layers.items()}
        layers = {layer for each in captures for layer in each.layers or all_layers.get(each.variable, ())}
        return {"capture": [each.variable for each in captures], "layers": sorted(layers) or None}


def _captured(result: "wb.Generation", captures: Sequence[Capture]) -> dict[str, xr.DataArray]:
    """Each captured variable, in just the layers that were asked of it."""
    if result.activations is None:
        return {}
    arrays = {}
    for each in captures:
        array = result.activations[each.variable]
        arrays[each.variable] = array if each.layers is None else array.sel(layer=list(each.layers))
    return arrays


def _summary(result: "wb.Generation", stopped: bool) -> str:
    count = len(result.token_ids[0])
    tokens = "1 token" if count == 1 else f"{count} tokens"
    return f"Stopped after {tokens}" if stopped else f"{tokens} in {result.timing.total:.1f} s"
