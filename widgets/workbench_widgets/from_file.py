"""The tab for a file of prompts: see it with its labels, and generate or capture over it."""

from __future__ import annotations  # evaluating those of a class would import torch

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

import workbench as wb

from .background import StoppedError
from .calls import Call, Given
from .file_tab import FileTab, counted
from .hook_list import Entry
from .markup import Node, cut
from .parts import field, row, section, set_visible
from .preparing import Reading, as_chats, piped
from .prompt_table import PromptTable, cells_of
from .tab import Bench
from .upload import numbered
from .viewer import Heads, Viewer

_FOR_CAPTURE = ("existing", "dtype", "batch_tokens")


class FromFile(FileTab):
    result: wb.Generation | xr.Dataset | None = None

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, "Generate", Viewer("", self._ablate), "prompt", _FOR_CAPTURE)
        self.baseline: wb.Generation | None = None
        self._used: tuple[Reading, pd.DataFrame] | None = None  # by the last work
        self._captures = False
        self.path.description, self.path.placeholder = "File", ".txt, .csv, .tsv, .json, .jsonl or .parquet"
        self.first.description = "First rows (0: all)"
        self.new_tokens = field(ipywidgets.BoundedIntText(10, min=1, max=100_000, description="Tokens to add"), 80)
        self.tokens = field(ipywidgets.Dropdown(description="Keep tokens", options=["all", "last", "mean"]), 75)
        self.store = field(ipywidgets.Text(description="Capture into", placeholder="memory, or a folder"), 165)
        self.store.observe(lambda _: self._if_it_exists(""), "value")  # the choice was about another store
        self.chat = bench.chat_box()
        self.capture_button = ipywidgets.Button(description="Capture", button_style="primary")
        self.capture_button.on_click(lambda _: self.press(captures=True))
        self.earlier = PromptTable(self.errors, lambda number: self.viewer.prefer(sample=number))
        self.watch(self.chat, self.new_tokens, self.tokens, self.store)
        self._viewer_section = section(self.viewer)
        set_visible(self._viewer_section, False)
        generating, capturing = (self.new_tokens, self.start_button), (self.tokens, self.store, self.capture_button)
        controls = row(self.chat, *generating, *capturing, self.stop_button, self.status)
        self.children = [
            section(self.file_row, self.options, controls, self.errors, self.table, self.notice, self.earlier),
            self._viewer_section,
            self.footer_section,
        ]

    @property
    def verb(self) -> str:
        return "Capture" if self._captures else "Generate"

    @property
    def prompts(self) -> pd.DataFrame | None:
        """Those that the result was made from, or without a result those of the file."""
        return self.previewed if self.result is None or self._used is None else self._used[1]

    def press(self, captures: bool = False) -> None:
        """`start` then does the same again, as after a head is ablated."""
        self._captures = captures
        self.start()

    def settings(self) -> dict[str, Any]:
        found = self.file_settings() | {"chat": self.chat.value}
        if not self._captures:
            return found | {"new_tokens": self.new_tokens.value}
        captured = [entry.description for entry in self.bench.hooks.captures]
        return found | {"capture": captured, "tokens": self.tokens.value, "store": self.store.value.strip()}

    def job(self) -> Callable[[], None]:
        chats, hooks = piped(as_chats) if self.chat.value else None, self.bench.hooks.edits or None
        if not self._captures:
            options = {"max_new_tokens": self.new_tokens.value, "do_sample": False}
            return partial(self._generate, self.reading(chats, self.shortening("text")), hooks, options)
        reading = self.reading(chats)
        if not (captures := self.bench.hooks.captures):
            raise ValueError("There is nothing to capture. Add a hook that captures a variable.")
        chosen = {"tokens": self.tokens.value, "layers": self.bench.layers_of(captures)}
        more = {"hooks": hooks, "to": self.store.value.strip() or None}
        return partial(
            self._capture, reading, captures, chosen | more | self.options.keywords("max_length", *_FOR_CAPTURE)
        )

    def show_busy(self, is_busy: bool) -> None:
        super().show_busy(is_busy)
        self.capture_button.disabled = is_busy

    def show_tables(self) -> None:
        """A result stands in the file's table. Once the controls name another file, it gets a table of its own."""
        result, used, previewed = self.result, self._used, self.previewed
        if result is None or used is None or not self.is_on_show(used[0]):
            self.table.fill(previewed, {} if previewed is None else {"text": cells_of(previewed, "text")})
        if result is None or used is None:
            return self.earlier.fill(None, {})
        reading, prompts = used
        columns: dict[str, Any] = {"text": cells_of(prompts, "text")}
        for name, side, style in (("generated", result, "generated"), ("without the hooks", self.baseline, "baseline")):
            if isinstance(side, wb.Generation):
                columns[name + " (new)" * (name in prompts)] = partial(_new_text, side.texts, style)
        if self.is_on_show(reading):
            self.earlier.fill(None, {})
            self.table.fill(prompts, columns, isinstance(result, xr.Dataset))
        else:
            self.earlier.fill(prompts, columns, isinstance(result, xr.Dataset), f"From {reading.call.args[0]}")

    def artifacts(self) -> dict[str, Any]:
        assert self.prompts is not None
        if isinstance(self.result, xr.Dataset):
            return {"activations": self.result}
        labels = {name: ("sequence", self.prompts[name].to_numpy()) for name in self.prompts.columns[1:]}
        found = {"generation": self.result, "labels": xr.Dataset(labels) if labels else None, "baseline": self.baseline}
        return {name: value for name, value in found.items() if value is not None}

    def close(self) -> None:
        super().close()
        self._used = self.baseline = None

    def _if_it_exists(self, how: str) -> None:
        self.options.controls["existing"].value = how

    def _ablate(self, heads: Heads) -> None:
        """The ablated run goes into a new store beside the one on show."""
        if (name := self.store.value.strip()) and Path(name).expanduser().exists():
            wanted = Path(re.sub(r"-ablated(-\d+)?$", "", str(Path(name))) + "-ablated")
            self.store.value = str(next(path for path in numbered(wanted, "") if not path.expanduser().exists()))
        self.bench.ablate(heads)

    def _prompts(self, reading: Reading) -> Given:
        self._used, self.baseline, self.status.text = None, None, ""
        self.viewer.show({})
        set_visible(self._viewer_section, False)
        self.show_tables()
        whole = self.read(reading)
        prompts = reading.prepared(whole)
        self._used = reading, prompts.assign(text=whole["text"])  # the table shows them as the file has them
        return Given(prompts, "prompts")

    def _generate(self, reading: Reading, hooks: Any, options: dict[str, Any]) -> None:
        prompts = self._prompts(reading)
        call = Call("generate", self.bench.model, prompts, hooks=hooks, **options)
        result = call.run(progress=self.report("Generating"))
        self._lines = lambda: [*reading.lines, f"out = {call}", "prompts.assign(generated=out.texts)"]
        self.result = result
        self.show_tables()
        speed = f"{result.timing.tokens:,} tokens, {result.timing.tokens_per_second:.3g} a second"
        if hooks:
            plain = Call("generate", self.bench.model, prompts, **options)
            try:
                self.baseline = plain.run(progress=self.report("Generating without the hooks"))
            except StoppedError:
                speed = "Stopped before the texts without the hooks were done"
            self.show_tables()
        self.status.text = speed

    def _capture(self, reading: Reading, captures: list[Entry], options: dict[str, Any]) -> None:
        prompts = self._prompts(reading)
        call = Call("capture", self.bench.model, prompts, [each.variable for each in captures], **options)
        try:
            acts = call.run(progress=self.report("Capturing"))
        except StoppedError:
            if options["to"] == self.store.value.strip() and self.is_on_show(reading):
                self._if_it_exists("resume")
            raise
        lines = _into_a_new_store(call) if options["to"] else [f"acts = {call}"]
        self.result, self._lines = acts, lambda: [*reading.lines, *lines]
        self.viewer.show(self.bench.sources(acts, "acts", captures))
        set_visible(self._viewer_section, True)
        self.show_tables()
        where = f" into {options['to']}" if options["to"] else ""
        self.status.text = f"Captured {counted(len(prompts.value), 'prompt')}{where}"


def _into_a_new_store(capture: Call) -> list[str]:
    """Code for a capture whose store exists by now. It can be run any number of times, and leaves that store alone."""
    store = Path(capture.kwargs["to"]).expanduser().absolute()
    options = capture.kwargs | {"to": Given(None, "folder"), "resume": None, "overwrite": None}
    return [
        f"# To read the panel's own store instead: acts = wb.open_store({str(store)!r})",
        f"import tempfile\nfolder = tempfile.mkdtemp(prefix={store.name + '-'!r}, dir={str(store.parent)!r})",
        f"acts = {Call('capture', *capture.args, **options)}",
    ]


def _new_text(texts: list[str], style: str, at: int) -> Node:
    return cut(texts[at].replace("\n", "↵"), style=f".wb-{style}")  # a model often begins with empty lines
