"""The tab for a file of prompts: pick or upload one, see it with its labels, and generate or capture over it."""

import ast
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

import workbench as wb

from .calls import Call, Given
from .hook_list import Entry
from .markup import Markup, Node, button, node, table
from .parts import field, row, section, sendable, set_visible
from .tab import Bench, Tab
from .upload import FOLDER, Upload
from .viewer import Viewer

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
_ROWS_A_PAGE, _MOST_LABELS, _MOST_CHARACTERS, _MOST_FILES = 8, 12, 300, 200
_STYLES = (".wb-generated", ".wb-baseline")
_AS_CHATS = "prompts['text'] = [[{'role': 'user', 'content': x}] if isinstance(x, str) else x for x in prompts['text']]"


@dataclass(frozen=True)
class Reading:
    """How to get the prompts. `first` is 0 for all of them."""

    call: Call
    first: int
    as_chats: bool

    @property
    def lines(self) -> list[str]:
        return [f"prompts = {self.call}" + f".head({self.first}).copy()" * bool(self.first), _AS_CHATS * self.as_chats]

    def run(self) -> pd.DataFrame:
        prompts = self.call.run().iloc[: self.first or None].copy()
        if self.as_chats:
            prompts["text"] = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in prompts["text"]]
        return prompts


class FromFile(Tab):
    result: "wb.Generation | xr.Dataset | None" = None

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, "Generate", Viewer("", bench.ablate))
        self.prompts: pd.DataFrame | None = None
        self.baseline: wb.Generation | None = None
        self._page, self._captures = 0, False
        hint = "a .txt, .csv, .tsv, .json, .jsonl or .parquet file"
        self.path = field(ipywidgets.Combobox(description="File", placeholder=hint, continuous_update=False), 320)
        hint = "none, or column='question', encoding='cp1252'"
        self.options = field(ipywidgets.Text(description="Options", placeholder=hint, continuous_update=False), 360)
        self.upload = Upload(self.errors, self._uploading, self._uploaded)
        self.first = field(ipywidgets.BoundedIntText(0, max=10**9, description="First rows (0: all)"), 110)
        self.new_tokens = field(ipywidgets.BoundedIntText(10, min=1, max=100_000, description="Tokens to add"), 80)
        self.tokens = field(ipywidgets.Dropdown(description="Keep tokens", options=["all", "last", "mean"]), 75)
        self.store = field(ipywidgets.Text(description="Capture into", placeholder="memory, or a folder"), 165)
        self.chat = bench.chat_box()
        self.capture_button = ipywidgets.Button(description="Capture", button_style="primary")
        self.capture_button.on_click(lambda _: self.press(captures=True))
        self.table = Markup(self.errors, page=self._turn, sample=lambda number: self.viewer.prefer(sample=number))
        for control in (self.path, self.options):
            control.observe(lambda _: self.preview(), "value")
        self.watch(self.path, self.options, self.first, self.chat, self.new_tokens, self.tokens, self.store)
        self._viewer_section = section(self.viewer)
        set_visible(self._viewer_section, False)
        generating, capturing = (self.new_tokens, self.start_button), (self.tokens, self.store, self.capture_button)
        self.children = [
            section(
                row(self.path, self.upload, self.options, self.first),
                row(self.chat, *generating, *capturing, self.stop_button, self.status),
                self.errors,
                self.notice,
                self.table,
            ),
            self._viewer_section,
            self.footer_section,
        ]

    @property
    def verb(self) -> str:
        return "Capture" if self._captures else "Generate"

    def list_files(self) -> None:
        found = itertools.chain(Path().glob("*"), FOLDER.glob("*"), Path("data").glob("*"))
        names = (sendable(str(path)) for path in found if path.suffix.lower() in _SUFFIXES)
        self.path.options = sorted(itertools.islice(names, _MOST_FILES))

    def preview(self) -> None:
        with self.errors.catching():
            if self.path.value.strip():
                reading = self._reading(whole=True)
                self.submit(lambda: self._read(reading))

    def press(self, captures: bool = False) -> None:
        """`start` then does the same again, as after a head is ablated."""
        self._captures = captures
        self.start()

    def settings(self) -> dict[str, Any]:
        reading = {name: getattr(self, name).value for name in ("options", "first", "chat")}
        found = {"prompts": self.path.value.strip(), **reading}
        if not self._captures:
            return found | {"new_tokens": self.new_tokens.value}
        captured = [entry.description for entry in self.bench.hooks.captures]
        return found | {"capture": captured, "tokens": self.tokens.value, "store": self.store.value.strip()}

    def job(self) -> Callable[[], None]:
        reading, hooks = self._reading(), self.bench.hooks.edits or None
        if not self._captures:
            options = {"max_new_tokens": self.new_tokens.value, "do_sample": False}
            return partial(self._generate, reading, hooks, options)
        if not (captures := self.bench.hooks.captures):
            raise ValueError("There is nothing to capture. Add a hook that captures a variable.")
        chosen = {"tokens": self.tokens.value, "layers": self.bench.layers_of(captures)}
        more = {"hooks": hooks, "to": self.store.value.strip() or None}
        return partial(self._capture, reading, captures, chosen | more)

    def show_busy(self, is_busy: bool) -> None:
        super().show_busy(is_busy)
        self.capture_button.disabled = is_busy

    def artifacts(self) -> dict[str, Any]:
        assert self.prompts is not None
        if isinstance(self.result, xr.Dataset):
            return {"activations": self.result}
        labels = {name: ("sequence", self.prompts[name].to_numpy()) for name in self.prompts.columns[1:]}
        found = {"generation": self.result, "labels": xr.Dataset(labels) if labels else None, "baseline": self.baseline}
        return {name: value for name, value in found.items() if value is not None}

    def close(self) -> None:
        super().close()
        self.prompts = self.baseline = None

    def _reading(self, whole: bool = False) -> Reading:
        if not (path := self.path.value.strip()):
            raise ValueError("There is no file yet. Pick one, type its path, or upload one.")
        call = Call("read_prompts", path, **_keywords(self.options.value))
        return Reading(call, 0, False) if whole else Reading(call, self.first.value, self.chat.value)

    def _uploading(self, done: float) -> None:
        self.status.text = f"Uploading… {done:.0%}"

    def _uploaded(self, path: Path) -> None:
        self.list_files()
        self.path.value = str(path)
        self.preview()  # the path may be the same as before

    def _read(self, reading: Reading) -> Given:
        self.prompts, self.baseline, self._page, self.status.text = None, None, 0, "Reading the file…"
        self.viewer.show({})
        set_visible(self._viewer_section, False)
        self.table.show()
        self.prompts = reading.run()
        self.status.text = f"{len(self.prompts):,} prompt{'s' * (len(self.prompts) > 1)}"
        self._show_table()
        return Given(self.prompts, "prompts")

    def _generate(self, reading: Reading, hooks: Any, options: dict[str, Any]) -> None:
        prompts = self._read(reading)
        call = Call("generate", self.bench.model, prompts, hooks=hooks, **options)
        result = call.run(stopping_criteria=[self._counting("Generating")])
        self.result = result
        self._lines = lambda: [*reading.lines, f"out = {call}", "prompts.assign(generated=out.texts)"]
        self._show_table()
        if hooks:
            plain = Call("generate", self.bench.model, prompts, **options)
            self.baseline = plain.run(stopping_criteria=[self._counting("Generating without the hooks")])
            self._show_table()
        self.status.text = f"{result.timing.tokens:,} tokens, {result.timing.tokens_per_second:.3g} a second"

    def _counting(self, what: str) -> Callable[..., Any]:
        """A stopping criterion that stops no row: it is how transformers lets us see each step."""
        count = 0

        def step(token_ids: Any, scores: Any, **_: Any) -> Any:
            nonlocal count
            self.worker.check()
            count += len(token_ids)
            self.status.text = f"{what}… {count:,} tokens"
            return token_ids.new_zeros(len(token_ids)).bool()

        return step

    def _capture(self, reading: Reading, captures: list[Entry], options: dict[str, Any]) -> None:
        call = Call("capture", self.bench.model, self._read(reading), [each.variable for each in captures], **options)
        counted = self.status.text
        acts = call.run(progress=self.report("Capturing"))
        self.result, self._lines = acts, lambda: [*reading.lines, f"acts = {call}"]
        self.viewer.show(self.bench.sources(acts, "acts", captures))
        set_visible(self._viewer_section, True)
        self._show_table()
        self.status.text = f"Captured {counted}"

    def _turn(self, page: int) -> None:
        self._page = page
        self._show_table()

    def _show_table(self) -> None:
        if (prompts := self.prompts) is None:
            return
        start, labels = self._page * _ROWS_A_PAGE, list(prompts.columns[1:][:_MOST_LABELS])
        page, result = prompts.iloc[start : start + _ROWS_A_PAGE], self.result
        sides = {"generated": result, "without the hooks": self.baseline}
        texts = {name: each.texts for name, each in sides.items() if isinstance(each, wb.Generation)}
        rows = (
            [
                button(str(at), "sample", at, tip="Show this sample") if isinstance(result, xr.Dataset) else at,
                *(_cell(page[name][at]) for name in (*labels, "text")),
                *(_cell(each[at], style) for each, style in zip(texts.values(), _STYLES, strict=False)),
            ]
            for at in page.index.tolist()
        )
        stop = start + len(page)
        turning = node(
            "div.wb-wrap",
            node("span.wb-muted", f"{start} to {stop - 1} of {len(prompts):,}"),
            button("← Previous", "page", self._page - 1) if start else None,
            button("Next →", "page", self._page + 1) if stop < len(prompts) else None,
        )
        shown = table(["sample", *labels, "text", *texts], rows, "wb-table.wb-prompts")
        self.table.show(shown, turning if len(prompts) > _ROWS_A_PAGE else None)


def _cell(value: Any, style: str = "") -> Node:
    is_chat = isinstance(value, list) and isinstance(value[0], dict)
    text = "\n".join(f"{turn['role']}: {turn['content']}" for turn in value) if is_chat else str(value)
    text = text.replace("\n", "↵") if style else text  # a model often begins with empty lines
    return node(f"span{style}", text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS))


def _keywords(text: str) -> dict[str, Any]:
    """Options as the messages of `read_prompts` spell them. Nothing in them is run."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(each.arg for each in call.keywords):
            return {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise ValueError(f"Write the options as in column='question', encoding='cp1252', not as {text}")
