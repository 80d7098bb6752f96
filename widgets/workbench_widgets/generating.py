"""The tab that generates: streaming text, the unhooked baseline beside it, and the activations."""

from __future__ import annotations  # evaluating those of a class would import torch

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets
import xarray as xr

import workbench as wb

from .active_features import active_features, steer_by
from .background import StoppedError
from .calls import Call, Given, literal
from .hook_list import Entry
from .inputs import digest
from .markup import Markup, Node, node
from .parts import PlainText, field, row, section, sendable, set_visible, visible
from .remedies import reworded
from .streaming import stream
from .tab import Bench, Tab
from .transcript import Chat, Transcript
from .viewer import Source, Viewer

LENS = "logit lens"
_LENS_AT_ONCE = 1 << 26  # logits; beyond so many, the lens waits until it is asked for
_PROMPT = "lamp fig rope drum wool ink. lamp fig"  # it repeats itself, as induction heads need
_MESSAGE = "Describe the sea in one sentence."
_REMEDIES = {
    r"Split it, or have capture cut it with max_length=\d+": "Shorten the prompt",
    r"ask for max_new_tokens=(\d+) at most": r"set New tokens to \1 at most",
    r"Lower max_new_tokens, capture fewer layers, or [^\n]* the texts": "Lower New tokens, or capture fewer layers",
    r"\bmax_new_tokens\b": "New tokens",
    r"Generate with use_cache=False": "Untick the hook on it",
}


class Generating(Tab):
    result: wb.Generation | None = None
    uses_features = True

    def __init__(self, bench: Bench, prompt: str | None) -> None:
        super().__init__(
            bench, "Generate", Viewer("Press Generate, and the model's insides appear here.", bench.ablate)
        )
        self.baseline: wb.Generation | None = None
        self._lens: Source | None = None
        self.earlier: Chat = []  # the turns before the prompt
        self._transcript: Transcript | None = None
        self._stopped_after: int | None = None
        self.chat = bench.chat_box()
        example, count = (_MESSAGE, 60) if self.chat.value else (_PROMPT, 10)
        prompt = example if prompt is None else prompt
        self.prompt = field(ipywidgets.Textarea(prompt, description="Prompt", placeholder="Type a prompt", rows=2), 0)
        self.new_tokens = field(ipywidgets.BoundedIntText(count, min=1, max=100_000, description="New tokens"), 80)
        self.temperature = field(ipywidgets.BoundedFloatText(0, max=5, step=0.1, description="Temperature"), 80)
        self.temperature.tooltip = "At 0 the model always takes the likeliest token"
        self.top_k = field(ipywidgets.BoundedIntText(0, max=10**6, description="Top-k", tooltip="0 keeps all"), 65)
        self.top_p = field(ipywidgets.BoundedFloatText(1, min=0.01, max=1, step=0.05, description="Top-p"), 65)
        self.seed = field(ipywidgets.BoundedIntText(0, max=2**31 - 1, description="Seed"), 75)
        self.temperature.observe(self._show_sampling, "value")
        self._show_sampling()
        self.output = PlainText(style="wb-output").add_class("wb-streaming")
        on_features: dict[str, Any] = {"feature": bench.features.show, "steer": self.steer}
        on_features["more"] = self._show_more_features
        self.texts = Markup(self.errors, token=self.viewer.choose_token, fold=self._fold, **on_features)
        self._shows_all_features = False
        bench.features.on_summary.append(self._show_texts)
        self.reply_box = field(ipywidgets.Textarea(description="Reply", placeholder="Your next message", rows=1), 0)
        self.send_button = ipywidgets.Button(description="Send", button_style="primary")
        self.new_chat_button = ipywidgets.Button(description="New chat")
        self.send_button.on_click(lambda _: self.reply())
        self.new_chat_button.on_click(lambda _: self.new_chat())
        self._replying = row(self.reply_box, self.send_button).add_class("wb-reply")
        self.chat.observe(lambda _: self._show_chat_controls(), "value")
        self._show_chat_controls()
        self.viewer.on_token = lambda _: self._show_texts()
        settings = [self.new_tokens, self.temperature, self.top_k, self.top_p, self.seed, self.chat]
        for control in (self.new_tokens, self.top_k, self.seed):
            control.continuous_update = True  # or the notice would appear, and move buttons, in the midst of a click
        self.watch(self.prompt, *settings)
        controls = row(*settings, self.start_button, self.stop_button, self.new_chat_button, self.status)
        self.children = [
            section(self.prompt, controls, self.errors, self.notice, self.texts, self.output, self._replying),
            section(self.viewer),
            self.footer_section,
        ]

    def _show_sampling(self, _: object = None) -> None:
        for control in (self.top_k, self.top_p, self.seed):
            control.disabled = not self.temperature.value

    def _show_chat_controls(self) -> None:
        goes_on = self.chat.value and bool(self.earlier)
        self.prompt.description = f"Your last message, after {len(self.earlier)} turns" if goes_on else "Prompt"
        set_visible(self.new_chat_button, goes_on)
        set_visible(self._replying, self.chat.value and self._answered is not None)

    @property
    def _answered(self) -> Chat | None:
        """The chat on show with the model's answer, if there is one."""
        if self.result is None or self._transcript is None or isinstance(chat := self._transcript.prompt, str):
            return None
        return [*chat, {"role": "assistant", "content": self.result.texts[0]}]

    def reply(self) -> None:
        """Press Send: the chat on show becomes the earlier turns, and the reply the prompt."""
        if self.worker.is_busy and not self.reply_box.value:  # the second click of a double click
            return
        with self.errors.catching():
            if (chat := self._answered) is None or not self.chat.value:
                raise ValueError("There is no chat to reply to. Tick Chat template, and press Generate.")
            if not (text := self.reply_box.value).strip():
                raise ValueError("The reply is empty. Type your next message.")
            self.earlier, self.prompt.value, self.reply_box.value = chat, text, ""
            self._show_chat_controls()
            self.submit(self.job())

    def new_chat(self) -> None:
        """Forget the turns before the prompt."""
        self.earlier = []
        self._show_chat_controls()
        self.compare()

    def show_busy(self, is_busy: bool) -> None:
        super().show_busy(is_busy)
        self.send_button.disabled = is_busy
        self._show_chat_controls()

    def settings(self) -> dict[str, Any]:
        found = {"prompt": self.prompt.value, "chat_template": self.chat.value}
        found |= {"earlier_turns": self.earlier} if self.chat.value and self.earlier else {}
        found |= {"dictionaries": list(map(digest, shelved))} if (shelved := self.bench.features.dictionaries) else {}
        return found | {"capture": [entry.description for entry in self.bench.hooks.captures]} | self._options()

    def prompt_text(self) -> str:
        if not self.chat.value:
            return self.prompt.value
        tokenizer = self.bench.model.value.tokenizer
        return tokenizer.apply_chat_template(self._as_chat(), add_generation_prompt=True, tokenize=False)

    def _as_chat(self) -> Chat:
        return [*self.earlier, {"role": "user", "content": self.prompt.value}]

    def outcome(self) -> dict[str, Any]:
        return {} if self._stopped_after is None else {"stopped_after": self._stopped_after}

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
        prompt = self._as_chat() if self.chat.value else text
        dictionaries, layers = self.bench.features.dictionaries, self.bench.layers_of(captures)
        capturing = {
            "capture": [*(entry.variable for entry in captures), *map(self.bench.features.given, dictionaries)] or None,
            # The result has the dictionaries' layers anyway, and the lens would find NaN in them.
            "layers": layers and sorted({*layers, *(each.layer for each in dictionaries if each.layer is not None)}),
        }
        arguments = self.bench.model, Given(prompt, "prompt")
        call = Call("generate", *arguments, hooks=edits or None, **capturing, **options)
        plain = Call("generate", *arguments, **options) if edits else None
        return partial(self._generate, prompt, call, plain, captures)

    def _generate(self, prompt: str | Chat, call: Call, plain: Call | None, captures: list[Entry]) -> None:
        if self._transcript is not None and self._transcript.prompt != prompt:
            self.viewer.token = None
        transcript = Transcript(prompt, self.bench.model.value.tokenizer)
        self.baseline, self._lens, self._transcript = None, None, transcript
        self.viewer.show({}, "Generating…")
        self._show_texts()
        self.status.text = "Reading the prompt…"

        def on_text(new: str, count: int) -> None:
            self.output.spans = [(sendable(prompt) if isinstance(prompt, str) else "", ""), (new, "wb-generated")]
            self.status.text = f"Token {count} of {call.kwargs['max_new_tokens']}…"

        try:
            with reworded(_REMEDIES):
                result = stream(call, on_text, self.worker.stopping)
        finally:
            self.output.text = ""
        count, was_stopped = len(result.token_ids[0]), self.worker.stopping.is_set()
        if was_stopped:
            call.kwargs["max_new_tokens"] = count
        self.result = transcript.result = result
        self._lines, self._stopped_after = partial(self._calls_as_code, call, plain), count if was_stopped else None
        acts = result.activations
        if acts is not None and (self.viewer.token is None or self.viewer.token >= acts.sizes["token"]):
            first_new = int((~acts["generated"]).sum())
            self.viewer.token = first_new - 1 if isinstance(prompt, str) else first_new  # the one before is folded away
        what = "Nothing" if acts is None else "Nothing else"
        self.viewer.show(self._sources(acts, captures), f"{what} was captured. Add a hook that captures a variable.")
        self._show_texts()
        tokens, speed = f"{count} token{'s' * (count > 1)}", result.timing.tokens_per_second
        status = f"Stopped after {tokens}" if was_stopped else f"{tokens}, {speed:.3g} a second"
        if plain is not None and not was_stopped:
            self.status.text = "Generating without the hooks…"
            baseline = stream(plain, lambda *_: None, self.worker.stopping)
            if self.worker.stopping.is_set():
                status = f"Stopped before the text without the hooks was done. With them: {tokens}"
            else:
                self.baseline = transcript.baseline = baseline
            self._show_texts()
        if self._lens is not None and acts is not None and not self.worker.stopping.is_set():
            logits = acts.sizes["layer"] * acts.sizes["token"] * self.bench.description.dims["logits"]["vocab"]
            if logits <= _LENS_AT_ONCE:
                with suppress(ValueError):  # a model without a lens says why when the lens is chosen
                    self._lens.load()
                self._show_texts()
        self.status.text = status

    def _calls_as_code(self, call: Call, plain: Call | None) -> list[str]:
        without = [] if self.baseline is None else [f"plain = {plain}", 'print("Without the hooks:", plain.texts[0])']
        return [f"prompt = {literal(call.args[1].value)}", f"out = {call}", "print(out.texts[0])", *without]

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

    def _fold(self) -> None:
        if self._transcript is not None:
            self._transcript.is_unfolded = not self._transcript.is_unfolded
            self._show_texts()

    def _show_texts(self) -> None:
        if (transcript := self._transcript) is not None:
            acts = None if transcript.result is None else transcript.result.activations
            self.texts.show(*transcript.nodes(self.viewer.token), *self._token_cards(acts))

    def _show_more_features(self) -> None:
        self._shows_all_features = not self._shows_all_features
        self._show_texts()

    def steer(self, dictionary: wb.Features, number: int, value: float) -> None:
        """Steer by a feature and generate, now and whenever its slider is let go."""
        steer_by(self.bench.features, self.bench.hooks, dictionary, number, value, self._start_if_shown)
        self.start()

    def _start_if_shown(self) -> None:
        if self.layout.display != "none":
            self.start()

    def _token_cards(self, acts: xr.Dataset | None) -> list[Node]:
        if acts is None or (at := self.viewer.token) is None or at >= acts.sizes["token"]:
            return []
        text, token_id = wb.views.readable_tokens(acts["token_id"])[at], acts["token_id"].values[at]
        parts = [node("span.wb-chip", visible(text)), node("span.wb-muted", f"position {at}, id {token_id}")]
        if self._lens is not None and self._lens.is_loaded:
            lens = self._lens.load().isel(token=at, layer=-1)
            parts.append(node("span.wb-muted", f"· next, by the lens at layer {int(lens['layer'])}:"))
            pairs = zip(lens["top_text"].values, lens["top_prob"].values, strict=True)
            parts += [node("span", node("span.wb-chip", visible(word)), f" {p:.0%}") for word, p in pairs]
        features = active_features(self.bench.features, acts, at, self._shows_all_features)
        return [node("div.wb-wrap.wb-card", *parts), *features]

    def artifacts(self) -> dict[str, Any]:
        return {"generation": self.result} | ({} if self.baseline is None else {"baseline": self.baseline})

    def close(self) -> None:
        self.result = None
        super().close()
        self.result = self.baseline = self._lens = self._transcript = None
