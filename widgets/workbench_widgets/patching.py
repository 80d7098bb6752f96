"""The tab that patches: two prompts or a noised subject, a sweep's heatmap, and a clicked head's pattern."""

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

import workbench as wb

from .calls import Call, Given, evaluated
from .file_tab import FileTab
from .markup import Markup, Node, node
from .pairs import ANSWERS, Task, aligned, answer_tokens, as_answers, columns_of
from .parts import field, row, section, set_visible
from .preparing import piped, repeated
from .prompt_table import cells_of
from .spans import as_given
from .tab import Bench
from .tracing import EMBEDDINGS, Tracing, by_meaning, subjects_of
from .viewer import Source, Viewer

_SWEEPS = {
    "Heads": ("attn_weighted_values", "head"),
    "Residual stream": ("pre_block", "position"),
    "Attention outputs": ("attn_residual", "position"),
    "MLP outputs": ("mlp_residual", "position"),
}
_FOR_PATCH = ("layers", "positions", "heads", "align", "batch_tokens")
_MOST_PATTERNS = 8
_STORY = "When John and Mary went to the shops, {} gave the bag to"
_PAIR, _TRACE = "Two prompts", "Causal tracing"
# What the fields hold at first. While they are untouched, they follow the experiment.
_EXAMPLES = {
    _PAIR: {"clean": _STORY.format("John"), "correct": " Mary", "wrong": " John"},
    _TRACE: {"clean": "Tiger Woods plays the sport of", "correct": " golf", "wrong": ""},
}
_SUBJECT = "Tiger Woods"


class Patching(FileTab):
    result: xr.DataArray | None = None

    def __init__(self, bench: Bench) -> None:
        hint = (
            "Press Patch to copy each part of the clean run into the corrupt one, and see which bring the answer back."
        )
        super().__init__(bench, "Patch", Viewer(hint), "pair", ["corrupt", "subject", *ANSWERS, "answers", *_FOR_PATCH])
        experiments = [_PAIR, *[_TRACE] * (EMBEDDINGS in bench.description.variables)]
        self.experiment = field(ipywidgets.Dropdown(description="Experiment", options=experiments), 135)
        example = _EXAMPLES[_PAIR]
        self.clean = field(ipywidgets.Textarea(example["clean"], description="Clean prompt", rows=1), 0)
        self.corrupt = field(ipywidgets.Textarea(_STORY.format("Mary"), description="Corrupt prompt", rows=1), 0)
        self.correct = field(ipywidgets.Text(example["correct"], description="Correct answer"), 105)
        self.wrong = field(ipywidgets.Text(example["wrong"], description="Wrong answer", placeholder="none"), 105)
        self.tracing = Tracing(self.errors, bench.model.value.tokenizer)
        self.window = field(ipywidgets.BoundedIntText(1, min=1, max=1000, description="Window"), 60)
        self.window.tooltip = "How many neighbouring layers each cell patches"
        sweeps = [name for name, (variable, _) in _SWEEPS.items() if variable in bench.description.variables]
        self.sweep = field(ipywidgets.Dropdown(description="Sweep", options=sweeps), 145)
        self.method = field(ipywidgets.Dropdown(description="Method", options=["exact", "attribution"]), 110)
        self.precision = field(ipywidgets.Dropdown(description="Precision", options=["float32", "model"]), 90)
        set_visible(self.precision, any(weight.element_size() < 4 for weight in bench.model.value.parameters()))
        self.path.description = "Pairs file"
        self.first.description = "First pairs (0: all)"
        self.aligned = Markup(self.errors)
        self.pattern = Viewer("", bench.ablate)
        self._pattern_section = section(self.pattern)
        self._patterns: Callable[[int], Source] | None = None  # of some clean prompts, from this one on
        self.viewer.on_cell = self._open_head
        self.path.observe(self._show_typed, "value")
        self.experiment.observe(self._experiment_changed, "value")
        for control in (self.clean, self.corrupt, self.correct, self.wrong):
            control.observe(self._align, "value")
        self._show_typed()
        self.watch(self.clean, self.corrupt, self.correct, self.wrong, self.sweep, self.method, self.precision)
        self.watch(self.experiment, self.window, *self.tracing.controls)
        set_visible(self._pattern_section, False)
        choices = self.correct, self.wrong, self.sweep, self.window, self.method, self.precision
        controls = row(*choices, self.start_button, self.stop_button, self.status)
        typed = row(self.experiment, self.clean).add_class("wb-prompt"), self.corrupt, self.tracing, self.aligned
        self.children = [
            section(*typed, self.file_row, self.options, controls, self.errors, self.table, self.notice),
            section(self.viewer),
            self._pattern_section,
            self.footer_section,
        ]

    def settings(self) -> dict[str, Any]:
        is_typed = not self.path.value.strip()
        pairs = self._typed() | self.options.values if is_typed else self.file_settings()
        if self._is_tracing:
            pairs = {"experiment": _TRACE} | {name: value for name, value in pairs.items() if name != "corrupt"}
            pairs |= self.tracing.settings(is_typed)
        return pairs | {"sweep": self.sweep.value, "method": self.method.value} | self._unusual()

    def prompt_text(self) -> str:
        return super().prompt_text() if self.path.value.strip() else self.clean.value

    def job(self) -> Callable[[], None]:
        if self.sweep.value is None:
            raise ValueError("This model has none of the variables that this tab patches. See wb.describe(model).")
        (variable, axis), hooks = _SWEEPS[self.sweep.value], self.bench.hooks.edits or None
        options = {"over": ["layer", axis], "method": self.method.value, "hooks": hooks} | self._unusual()
        work = self._file_job if self.path.value.strip() else self._typed_job
        return work(variable, options | self.options.keywords(*_FOR_PATCH))

    def _typed_job(self, variable: str, options: dict[str, Any]) -> Callable[[], None]:
        if "max_length" in self.options.values:
            raise ValueError("Max length cuts the prompts of a file. Set it to 0, and shorten the typed ones.")
        task, model = Task(**self._typed()), self.bench.model
        if not self._is_tracing:
            lengths = {len(model.value.tokenizer(text)["input_ids"]) for text in (task.clean, task.corrupt)}
            return functools.partial(
                self._patch, variable, options | ({"align": "end"} if len(lengths) > 1 else {}), task, []
            )
        noise, subject = self.tracing.noise, as_given(self.tracing.subject.span)

        def trace() -> None:
            prompts = Given([task.clean] * noise.draws, "prompts")
            tracing = options | {"corrupt_hooks": noise.hook(model, task.clean, subject)}
            self._patch(variable, tracing, task, [f"prompts = [{task.clean!r}] * {noise.draws}"], prompts)

        return trace

    def _file_job(self, variable: str, options: dict[str, Any]) -> Callable[[], None]:
        path, chosen = self.path.value.strip(), self._chosen
        noise = self.tracing.noise if self._is_tracing else None
        prompts = dict.fromkeys(["text", columns_of(chosen)["corrupt"]])
        reading = self.reading(self.shortening(*prompts), None if noise is None else piped(repeated, noise.draws))

        def work() -> None:
            whole = self.read(reading)
            Task.of_table(whole.head(1), path, chosen)  # a missing column is named before a step looks for it
            task = Task.of_table(pairs := reading.prepared(whole), path, chosen)
            tracing: dict[str, Any] = {}
            if noise is not None:
                subjects = subjects_of(pairs, path, chosen.get("subject", "subject"))
                tracing = {"positions": by_meaning(subjects)} if "position" in options["over"] else {}
                tracing["corrupt_hooks"] = noise.hook(self.bench.model, task.corrupt, subjects)
            with task.naming_rows(path):
                self._patch(variable, tracing | options, task, reading.lines)

        return work

    def check(self, table: pd.DataFrame) -> None:
        path, chosen = self.path.value.strip(), self._chosen
        evaluated(Task.of_table(table, path, chosen).metric(self.bench.model.value.tokenizer))
        if self._is_tracing:
            subjects_of(table, path, chosen.get("subject", "subject"))

    def show_tables(self) -> None:
        if (pairs := self.previewed) is None:
            return self.table.fill(None, {})
        chosen, columns = self._chosen, {"text": cells_of(pairs, "text")}
        if self._is_tracing and (subject := chosen.get("subject", "subject")) in pairs:
            columns[subject] = cells_of(pairs, subject)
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

    @property
    def _is_tracing(self) -> bool:
        return self.experiment.value == _TRACE

    @property
    def _chosen(self) -> dict[str, Any]:
        """The options for a file. A trace runs each prompt against itself."""
        return self.options.values | ({"corrupt": "text"} if self._is_tracing else {})

    def _unusual(self) -> dict[str, Any]:
        """The keywords that are shown only where they differ from the call's defaults."""
        defaults = {"window": 1, "precision": "float32"}
        return {name: value for name, usual in defaults.items() if (value := getattr(self, name).value) != usual}

    def _typed(self) -> dict[str, Any]:
        return {name: getattr(self, name).value for name in ("clean", "corrupt", *ANSWERS)}

    def _answer_at(self, answers: list[Any], at: int) -> Node:
        return answer_tokens(self.bench.model.value.tokenizer, answers[at])

    def _experiment_changed(self, change: Any) -> None:
        if all(getattr(self, name).value == value for name, value in _EXAMPLES[change.old].items()):
            for name, value in _EXAMPLES[change.new].items():
                getattr(self, name).value = value
            self.tracing.subject.text.value = _SUBJECT * self._is_tracing
        if self._is_tracing and self.sweep.value == "Heads" and "Residual stream" in self.sweep.options:
            self.sweep.value = "Residual stream"
        self._show_typed()
        self.preview(again=False)

    def _show_typed(self, _: object = None) -> None:
        has_file = bool(self.path.value.strip())
        for part in (self.clean, self.aligned, self.correct, self.wrong):
            set_visible(part, not has_file)
        for part in (self.first, self.options.switch):
            set_visible(part, has_file)
        set_visible(self.corrupt, not has_file and not self._is_tracing)
        set_visible(self.tracing, self._is_tracing)
        self.path.placeholder = f"optional: {'text, subject' if self._is_tracing else 'clean, corrupt'}, correct, wrong"
        self._align()

    def _align(self, _: object = None) -> None:
        with self.errors.catching():
            tokenizer, typed = self.bench.model.value.tokenizer, self._typed()
            answers = (
                node("span", node("span.wb-muted", f"{role} "), answer_tokens(tokenizer, typed[role]))
                for role in ANSWERS
                if typed[role]
            )
            pair = [] if self._is_tracing else aligned(tokenizer, typed["clean"], typed["corrupt"])
            self.aligned.show(*pair, node("div.wb-wrap", *answers))
            has_subject = self._is_tracing and not self.path.value.strip()
            self.tracing.subject.show(typed["clean"] * has_subject, has_subject)

    def _patch(
        self, variable: str, options: dict[str, Any], task: Task, first_lines: list[str], draws: Given | None = None
    ) -> None:
        """`draws` are copies of a typed prompt, which then stand on both sides."""
        self._patterns, self.status.text = None, "Patching…"
        self.viewer.show({}, "Patching…")
        self.pattern.show({})
        set_visible(self._pattern_section, False)
        metric = task.metric(self.bench.model.value.tokenizer, "prob" if "corrupt_hooks" in options else "log_prob")
        sides = draws or task.clean, draws or task.corrupt
        call = Call("patch", self.bench.model, *sides, variable, metric=metric, **options)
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
        self.status.text = f"{effect.name}: clean {clean:.3g}, corrupt {corrupt:.3g}"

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
