"""The tab that patches: two prompts side by side, a sweep's heatmap, and the pattern of the head that is clicked."""

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

import workbench as wb

from .calls import Call
from .file_tab import FileTab
from .markup import Markup, Node, node
from .pairs import ANSWERS, Task, aligned, answer_tokens, as_answers, columns_of
from .parts import field, row, section, set_visible
from .prompt_table import cells_of
from .tab import Bench
from .viewer import Source, Viewer

_SWEEPS = {
    "Heads": ("attn_weighted_values", "head"),
    "Residual stream": ("pre_block", "position"),
    "Attention outputs": ("attn_residual", "position"),
    "MLP outputs": ("mlp_residual", "position"),
}
_FOR_PATCH = ("layers", "positions", "heads", "batch_tokens")
_MOST_PATTERNS = 8
_STORY = "When John and Mary went to the shops, {} gave the bag to"


class Patching(FileTab):
    result: xr.DataArray | None = None

    def __init__(self, bench: Bench) -> None:
        hint = (
            "Press Patch to copy each part of the clean run into the corrupt one, and see which bring the answer back."
        )
        super().__init__(bench, "Patch", Viewer(hint), "pair", ["corrupt", *ANSWERS, "answers", *_FOR_PATCH])
        self.clean = field(ipywidgets.Textarea(_STORY.format("John"), description="Clean prompt", rows=1), 0)
        self.corrupt = field(ipywidgets.Textarea(_STORY.format("Mary"), description="Corrupt prompt", rows=1), 0)
        self.correct = field(ipywidgets.Text(" Mary", description="Correct token"), 95)
        self.wrong = field(ipywidgets.Text(" John", description="Wrong token", placeholder="none"), 95)
        sweeps = [name for name, (variable, _) in _SWEEPS.items() if variable in bench.description.variables]
        self.sweep = field(ipywidgets.Dropdown(description="Sweep", options=sweeps), 145)
        self.method = field(ipywidgets.Dropdown(description="Method", options=["exact", "attribution"]), 110)
        self.precision = field(ipywidgets.Dropdown(description="Precision", options=["float32", "model"]), 90)
        set_visible(self.precision, any(weight.element_size() < 4 for weight in bench.model.value.parameters()))
        self.path.description, self.path.placeholder = "Pairs file", "optional: clean, corrupt, correct, wrong"
        self.first.description = "First pairs (0: all)"
        self.aligned = Markup(self.errors)
        self.pattern = Viewer("", bench.ablate)
        self._pattern_section = section(self.pattern)
        self._patterns: Callable[[int], Source] | None = None  # of some clean prompts, from this one on
        self.viewer.on_cell = self._open_head
        self.path.observe(self._show_typed, "value")
        for control in (self.clean, self.corrupt, self.correct, self.wrong):
            control.observe(self._align, "value")
        self._show_typed()
        self._align()
        self.watch(self.clean, self.corrupt, self.correct, self.wrong, self.sweep, self.method, self.precision)
        set_visible(self._pattern_section, False)
        choices = self.correct, self.wrong, self.sweep, self.method, self.precision
        controls = row(*choices, self.start_button, self.stop_button, self.status)
        typed = self.clean, self.corrupt, self.aligned
        self.children = [
            section(*typed, self.file_row, self.options, controls, self.errors, self.table, self.notice),
            section(self.viewer),
            self._pattern_section,
            self.footer_section,
        ]

    def settings(self) -> dict[str, Any]:
        pairs = self.file_settings() if self.path.value.strip() else self._typed() | self.options.values
        return pairs | {"sweep": self.sweep.value, "method": self.method.value} | self._chosen_precision()

    def job(self) -> Callable[[], None]:
        if self.sweep.value is None:
            raise ValueError("This model has none of the variables that this tab patches. See wb.describe(model).")
        (variable, axis), hooks = _SWEEPS[self.sweep.value], self.bench.hooks.edits or None
        options = {"over": ["layer", axis], "method": self.method.value, "hooks": hooks} | self._chosen_precision()
        patch = functools.partial(self._patch, variable, options | self.options.keywords(*_FOR_PATCH))
        path, chosen = self.path.value.strip(), self.options.values
        if not path:
            if "max_length" in chosen:
                raise ValueError("Max length cuts the prompts of a file. Set it to 0, and shorten the typed ones.")
            return functools.partial(patch, Task(**self._typed()), [])
        reading = self.reading(self.shortening("text", columns_of(chosen)["corrupt"]))

        def work() -> None:
            whole = self.read(reading)
            Task.of_table(whole.head(1), path, chosen)  # a missing column is named before a step looks for it
            task = Task.of_table(reading.prepared(whole), path, chosen)
            with task.naming_rows(path):
                patch(task, reading.lines)

        return work

    def check(self, table: pd.DataFrame) -> None:
        Task.of_table(table, self.path.value.strip(), self.options.values).metric.run()

    def show_tables(self) -> None:
        if (pairs := self.previewed) is None:
            return self.table.fill(None, {})
        chosen, columns = self.options.values, {"text": cells_of(pairs, "text")}
        for role, name in columns_of(chosen).items():
            if name in pairs and (role == "corrupt" or (pairs[name].dtype.kind in "biu" and "answers" not in chosen)):
                columns[name] = cells_of(pairs, name)
            elif name in pairs:
                answers = as_answers(pairs[name], chosen.get("answers")).value.tolist()
                columns[name] = functools.partial(self._answer_at, answers)
        self.table.fill(pairs, columns)

    def artifacts(self) -> dict[str, Any]:
        return {"effect": self.result}

    def close(self) -> None:
        super().close()
        self._patterns = None

    def _chosen_precision(self) -> dict[str, Any]:
        return {} if self.precision.value == "float32" else {"precision": self.precision.value}

    def _typed(self) -> dict[str, Any]:
        return {name: getattr(self, name).value for name in ("clean", "corrupt", *ANSWERS)}

    def _answer_at(self, answers: list[Any], at: int) -> Node:
        return answer_tokens(self.bench.model.value.tokenizer, answers[at])

    def _show_typed(self, _: object = None) -> None:
        has_file = bool(self.path.value.strip())
        for part in (self.clean, self.corrupt, self.aligned, self.correct, self.wrong):
            set_visible(part, not has_file)
        for part in (self.first, self.options.switch):
            set_visible(part, has_file)

    def _align(self, _: object = None) -> None:
        with self.errors.catching():
            tokenizer, typed = self.bench.model.value.tokenizer, self._typed()
            answers = (
                node("span", node("span.wb-muted", f"{role} "), answer_tokens(tokenizer, typed[role]))
                for role in ANSWERS
                if typed[role]
            )
            self.aligned.show(*aligned(tokenizer, typed["clean"], typed["corrupt"]), node("div.wb-wrap", *answers))

    def _patch(self, variable: str, options: dict[str, Any], task: Task, first_lines: list[str]) -> None:
        self._patterns, self.status.text = None, "Patching…"
        self.viewer.show({}, "Patching…")
        self.pattern.show({})
        set_visible(self._pattern_section, False)
        call = Call("patch", self.bench.model, task.clean, task.corrupt, variable, metric=task.metric, **options)
        effect = call.run(progress=self.report("Patching"))
        if "head" in effect.dims and "attn_probs" in self.bench.description.variables:
            patterns = functools.lru_cache(2)(functools.partial(self._patterns_from, task, options["hooks"]))
            self.status.text = "Reading the clean prompt…"
            patterns(0).load()
            self._patterns = patterns
            self.pattern.show({}, "Click a head to see its pattern on the clean prompt, or to ablate it.")
            set_visible(self._pattern_section, True)
        self.result, self._lines = effect, lambda: [*first_lines, f"effect = {call}"]
        self.viewer.show({"effect": Source(lambda: effect, "effect")})
        clean, corrupt = (float(effect[name].mean()) for name in ("clean", "corrupt"))
        self.status.text = f"{effect.name}: clean {clean:.2f}, corrupt {corrupt:.2f}"

    def _patterns_from(self, task: Task, hooks: Any, first: int) -> Source:
        prompts = task.clean_prompts(range(first, first + _MOST_PATTERNS))
        call = Call("capture", self.bench.model, prompts, "attn_probs", hooks=hooks)

        def load() -> xr.DataArray:
            with wb.isolated():
                return call.run(progress=False)["attn_probs"].assign_coords(sample=lambda x: x["sample"] + first)

        renumbered = f".assign_coords(sample=lambda x: x['sample'] + {first})" * bool(first)
        return Source(load, f"{call}['attn_probs']{renumbered}", "Reading the clean prompt…")

    def _open_head(self, labels: dict[str, Any]) -> None:
        if self._patterns is not None and "head" in labels:
            self.pattern.prefer("attn_probs", "attention_pattern", **labels)
            self.pattern.show({"attn_probs": self._patterns(max(0, labels.get("sample", 0) + 1 - _MOST_PATTERNS))})
