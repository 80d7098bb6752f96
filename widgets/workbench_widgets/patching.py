"""The tab that patches: two prompts or a noised subject, a sweep's heatmap, and a clicked head's pattern."""

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

from .calls import Call, Given
from .pair_tab import EXAMPLE, PairTab, scores_of
from .pairs import Task
from .parts import field, row, section, set_visible
from .preparing import piped, repeated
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
_NARROWING = ("layers", "positions", "heads")
_PAIR, _TRACE = "Two prompts", "Causal tracing"
# What the fields hold at first. While they are untouched, they follow the experiment.
_EXAMPLES = {_PAIR: EXAMPLE, _TRACE: {"clean": "Tiger Woods plays the sport of", "correct": " golf", "wrong": ""}}
_SUBJECT = "Tiger Woods"


class Patching(PairTab):
    result: xr.DataArray | None = None

    def __init__(self, bench: Bench) -> None:
        hint = (
            "Press Patch to copy each part of the clean run into the corrupt one, and see which bring the answer back."
        )
        super().__init__(bench, "Patch", Viewer(hint), ["subject", *_NARROWING])
        experiments = [_PAIR, *[_TRACE] * (EMBEDDINGS in bench.description.variables)]
        self.experiment = field(ipywidgets.Dropdown(description="Experiment", options=experiments), 135)
        self.tracing = Tracing(self.errors, bench.model.value.tokenizer)
        self.window = field(ipywidgets.BoundedIntText(1, min=1, max=1000, description="Window"), 60)
        self.window.tooltip = "How many neighbouring layers each cell patches"
        sweeps = [name for name, (variable, _) in _SWEEPS.items() if variable in bench.description.variables]
        self.sweep = field(ipywidgets.Dropdown(description="Sweep", options=sweeps), 145)
        self.method = field(ipywidgets.Dropdown(description="Method", options=["exact", "attribution"]), 110)
        self.viewer.on_cell = self.open_head
        self.experiment.observe(self._experiment_changed, "value")
        self.show_typed()
        self.watch(self.sweep, self.method, self.experiment, self.window, *self.tracing.controls)
        choices = self.correct, self.wrong, self.sweep, self.window, self.method, self.precision
        controls = row(*choices, self.start_button, self.stop_button, self.status)
        typed = row(self.experiment, self.clean).add_class("wb-prompt"), self.corrupt, self.tracing, self.aligned
        self.children = [
            section(*typed, self.file_row, self.options, controls, self.errors, self.table, self.notice),
            section(self.viewer),
            self.pattern_section,
            self.footer_section,
        ]

    @property
    def has_corrupt(self) -> bool:
        return not self._is_tracing

    def settings(self) -> dict[str, Any]:
        pairs = self.pair_settings()
        if self._is_tracing:
            pairs = {"experiment": _TRACE} | pairs | self.tracing.settings(not self.has_file)
        return pairs | {"sweep": self.sweep.value, "method": self.method.value} | self.unusual(window=1)

    def job(self) -> Callable[[], None]:
        if self.sweep.value is None:
            raise ValueError("This model has none of the variables that this tab patches. See wb.describe(model).")
        (variable, axis), hooks = _SWEEPS[self.sweep.value], self.bench.hooks.edits or None
        options = {"over": ["layer", axis], "method": self.method.value, "hooks": hooks} | self.unusual(window=1)
        options |= self.options.keywords(*_NARROWING)
        if not self._is_tracing:
            return self.job_on_pairs(functools.partial(self._patch, variable, options))
        return (self._file_trace if self.has_file else self._typed_trace)(variable, options)

    def _typed_trace(self, variable: str, options: dict[str, Any]) -> Callable[[], None]:
        noise, subject = self.tracing.noise, as_given(self.tracing.subject.span)

        def trace(task: Task, keywords: dict[str, Any], _: list[str]) -> None:
            prompts = Given([task.clean] * noise.draws, "prompts")
            tracing = options | {"corrupt_hooks": noise.hook(self.bench.model, task.clean, subject)}
            self._patch(variable, tracing, task, keywords, [f"prompts = [{task.clean!r}] * {noise.draws}"], prompts)

        return self.job_on_pairs(trace)

    def _file_trace(self, variable: str, options: dict[str, Any]) -> Callable[[], None]:
        noise, path, column = self.tracing.noise, self.path.value.strip(), self._subject_column

        def trace(task: Task, keywords: dict[str, Any], lines: list[str]) -> None:
            subjects = subjects_of(task.table, path, column)
            tracing: dict[str, Any] = {"positions": by_meaning(subjects)} if "position" in options["over"] else {}
            tracing["corrupt_hooks"] = noise.hook(self.bench.model, task.corrupt, subjects)
            self._patch(variable, tracing | options, task, keywords, lines)

        return self.job_on_pairs(trace, piped(repeated, noise.draws))

    def check(self, table: pd.DataFrame) -> None:
        super().check(table)
        if self._is_tracing:
            subjects_of(table, self.path.value.strip(), self._subject_column)

    def first_columns(self) -> list[str]:
        return ["text", *[self._subject_column] * self._is_tracing]

    def artifacts(self) -> dict[str, Any]:
        return {"effect": self.result}

    def show_typed(self) -> None:
        set_visible(self.tracing, self._is_tracing)
        self.path.placeholder = "optional: text, subject, correct, wrong" if self._is_tracing else self.file_hint
        super().show_typed()

    def show_tokens(self) -> None:
        super().show_tokens()
        with self.errors.catching(clear=False):
            has_subject = self._is_tracing and not self.has_file
            self.tracing.subject.show(self.clean.value * has_subject, has_subject)

    @property
    def _is_tracing(self) -> bool:
        return self.experiment.value == _TRACE

    @property
    def _subject_column(self) -> str:
        return self.options.values.get("subject", "subject")

    def _experiment_changed(self, change: Any) -> None:
        if all(getattr(self, name).value == value for name, value in _EXAMPLES[change.old].items()):
            for name, value in _EXAMPLES[change.new].items():
                getattr(self, name).value = value
            self.tracing.subject.text.value = _SUBJECT * self._is_tracing
        if self._is_tracing and self.sweep.value == "Heads" and "Residual stream" in self.sweep.options:
            self.sweep.value = "Residual stream"
        self.show_typed()
        self.preview(again=False)

    def _patch(
        self,
        variable: str,
        options: dict[str, Any],
        task: Task,
        keywords: dict[str, Any],
        first_lines: list[str],
        draws: Given | None = None,
    ) -> None:
        """`draws` are copies of a typed prompt, which then stand on both sides."""
        self.begin("Patching…")
        metric = task.metric(self.bench.model.value.tokenizer, "prob" if "corrupt_hooks" in options else "log_prob")
        sides = draws or task.clean, draws or task.corrupt
        call = Call("patch", self.bench.model, *sides, variable, metric=metric, **options, **keywords)
        effect = call.run(progress=self.report("Patching"))
        if "head" in effect.dims:
            self.read_patterns(task, options["hooks"])
        self.result, self._lines = effect, lambda: [*first_lines, f"effect = {call}"]
        self.viewer.show({"effect": Source(lambda: effect, "effect")})
        self.status.text = scores_of(effect)
