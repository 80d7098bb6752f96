"""The tab that generates: streaming text, the unhooked baseline beside it, and the activations."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets
import xarray as xr

import workbench as wb

from . import drawing
from .background import StoppedError
from .calls import Call
from .hook_list import Entry
from .markup import Markup, Node, node
from .parts import PlainText, field, row, section, sendable, visible
from .streaming import stream
from .tab import Bench, Tab
from .viewer import Source, Viewer

LENS = "logit lens"
_LENS_AT_ONCE = 1 << 26  # logits; beyond so many, the lens waits until it is asked for


class Generating(Tab):
    result: "wb.Generation | None" = None

    def __init__(self, bench: Bench, prompt: str) -> None:
        super().__init__(
            bench, "Generate", Viewer("Press Generate, and the model's insides appear here.", bench.ablate)
        )
        self.baseline: wb.Generation | None = None
        self._lens: Source | None = None
        self.prompt = field(ipywidgets.Textarea(prompt, description="Prompt", placeholder="Type a prompt", rows=2), 0)
        self.new_tokens = field(ipywidgets.BoundedIntText(10, min=1, max=100_000, description="New tokens"), 80)
        self.temperature = field(ipywidgets.BoundedFloatText(0, max=5, step=0.1, description="Temperature"), 80)
        self.temperature.tooltip = "At 0 the model always takes the likeliest token"
        self.top_k = field(ipywidgets.BoundedIntText(0, max=10**6, description="Top-k", tooltip="0 keeps all"), 65)
        self.top_p = field(ipywidgets.BoundedFloatText(1, min=0.01, max=1, step=0.05, description="Top-p"), 65)
        self.seed = field(ipywidgets.BoundedIntText(0, max=2**31 - 1, description="Seed"), 75)
        self.chat = bench.chat_box()
        self.temperature.observe(self._show_sampling, "value")
        self._show_sampling()
        self.output = PlainText(style="wb-output")
        self.texts = Markup(self.errors, token=self.viewer.choose_token)
        self.viewer.on_token = lambda _: self._show_texts()
        settings = [self.new_tokens, self.temperature, self.top_k, self.top_p, self.seed, self.chat]
        self.watch(self.prompt, *settings)
        controls = row(*settings, self.start_button, self.stop_button, self.status)
        self.children = [
            section(self.prompt, controls, self.errors, self.notice, self.output, self.texts),
            section(self.viewer),
            self.footer_section,
        ]

    def _show_sampling(self, _: object = None) -> None:
        for control in (self.top_k, self.top_p, self.seed):
            control.disabled = not self.temperature.value

    def settings(self) -> dict[str, Any]:
        captured = [entry.description for entry in self.bench.hooks.captures]
        return {"prompt": self.prompt.value, "chat_template": self.chat.value, "capture": captured} | self._options()

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"max_new_tokens": self.new_tokens.value, "do_sample": self.temperature.value > 0}
        if options["do_sample"]:
            options |= {name: getattr(self, name).value for name in ("temperature", "top_k", "top_p", "seed")}
        return options

    def job(self) -> Callable[[], None]:
        text, captures, edits = self.prompt.value, self.bench.hooks.captures, self.bench.hooks.edits
        if not text:
            raise ValueError("The prompt is empty. Type some text for the model to go on from.")
        options = self._options()
        prompt = [{"role": "user", "content": text}] if self.chat.value else text
        capturing = {
            "capture": [entry.variable for entry in captures] or None,
            "layers": self.bench.layers_of(captures),
        }
        call = Call("generate", self.bench.model, prompt, hooks=edits or None, **capturing, **options)
        plain = Call("generate", self.bench.model, prompt, **options) if edits else None
        return partial(self._generate, text, call, plain, captures)

    def _generate(self, text: str, call: Call, plain: Call | None, captures: list[Entry]) -> None:
        self.baseline, self._lens = None, None
        self.viewer.show({}, "Generating…")
        self.texts.show()
        self.status.text = "Reading the prompt…"
        gap = "\n\n" * isinstance(call.args[1], list)

        def on_text(new: str, count: int) -> None:
            self.output.spans = [(sendable(text) + gap, ""), (new, "wb-generated")]
            self.status.text = f"Token {count} of {call.kwargs['max_new_tokens']}…"

        try:
            result = stream(call, on_text, self.worker.stopping)
        finally:
            self.output.text = ""
        count, was_stopped = len(result.token_ids[0]), self.worker.stopping.is_set()
        if was_stopped:
            call.kwargs["max_new_tokens"] = count
        self.result, self._lines, self._text = result, lambda: [f"out = {call}"], text + gap
        acts = result.activations
        if acts is not None and (self.viewer.token is None or self.viewer.token >= acts.sizes["token"]):
            self.viewer.token = int((~acts["generated"]).sum()) - 1
        self.viewer.show(self._sources(acts, captures), "Nothing was captured. Add a hook that captures a variable.")
        self._show_texts()
        if plain is not None and not was_stopped:
            self.status.text = "Generating without the hooks…"
            baseline = stream(plain, lambda *_: None, self.worker.stopping)
            self.baseline = None if self.worker.stopping.is_set() else baseline
            self._show_texts()
        if self._lens is not None and acts is not None and not self.worker.stopping.is_set():
            logits = acts.sizes["layer"] * acts.sizes["token"] * self.bench.description.dims["logits"]["vocab"]
            if logits <= _LENS_AT_ONCE:
                with suppress(ValueError):  # a model without a lens says why when the lens is chosen
                    self._lens.load()
                self._show_texts()
        tokens, speed = f"{count} token{'s' * (count > 1)}", result.timing.tokens_per_second
        self.status.text = f"Stopped after {tokens}" if was_stopped else f"{tokens}, {speed:.3g} a second"

    def _sources(self, acts: xr.Dataset | None, captures: list[Entry]) -> dict[str, Source]:
        sources = {} if acts is None else self.bench.sources(acts, "out.activations", captures)
        if acts is not None and "post_mlp" in sources and "logits" in self.bench.description.variables:
            code = f"wb.logit_lens({self.bench.model}, out.activations)"
            sources[LENS] = self._lens = Source(partial(self._read_lens, acts), code, "Unembedding every layer…")
        return sources

    def _read_lens(self, acts: xr.Dataset) -> xr.Dataset:
        def progress(done: float) -> None:
            if self.result is None or self.result.activations is not acts:  # closed, or generated again
                raise StoppedError
            if self.viewer.is_drawing:
                self.viewer.note.text = f"Unembedding every layer… {done:.0%}"

        with wb.isolated():
            return wb.logit_lens(self.bench.model.value, acts, progress=progress)

    def _show_texts(self) -> None:
        result, baseline = self.result, self.baseline
        if result is None:
            return
        if result.activations is None:
            own = node("div.wb-output.wb-scroll", self._text, node("span.wb-generated", result.texts[0]))
        else:
            own = drawing.strip(result.activations["token_id"], self.viewer.token)
        sides = [own]
        if baseline is not None:
            same = "With the hooks" + " (the same text)" * (baseline.token_ids == result.token_ids)
            other = node("div.wb-output.wb-scroll", self._text, node("span.wb-baseline", baseline.texts[0]))
            sides = [
                node("div", node("div.wb-label", label), text) for label, text in ((same, own), ("Without", other))
            ]
        self.texts.show(node("div.wb-sides", *sides), self._token_card(result.activations))

    def _token_card(self, acts: xr.Dataset | None) -> Node | None:
        if acts is None or (at := self.viewer.token) is None or at >= acts.sizes["token"]:
            return None
        text, token_id = (acts[name].values[at] for name in ("token_text", "token_id"))
        parts = [node("span.wb-chip", visible(text)), node("span.wb-muted", f"position {at}, id {token_id}")]
        if self._lens is not None and self._lens.is_loaded:
            lens = self._lens.load().isel(token=at, layer=-1)
            parts.append(node("span.wb-muted", f"· next, by the lens at layer {int(lens['layer'])}:"))
            pairs = zip(lens["top_text"].values, lens["top_prob"].values, strict=True)
            parts += [node("span", node("span.wb-chip", visible(word)), f" {p:.0%}") for word, p in pairs]
        return node("div.wb-wrap.wb-card", *parts)

    def artifacts(self) -> dict[str, Any]:
        return {"generation": self.result} | ({} if self.baseline is None else {"baseline": self.baseline})

    def close(self) -> None:
        self.result = None
        super().close()
        self.result = self.baseline = self._lens = None
