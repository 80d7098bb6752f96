"""The tab that patches: two prompts side by side, a sweep's heatmap, and the pattern of the head that is clicked."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets
import xarray as xr

from .calls import Call, Given
from .markup import Markup, node
from .parts import field, row, section, set_visible, visible
from .tab import Bench, Tab
from .viewer import Source, Viewer

_SWEEPS = {
    "Heads": ("attn_weighted_values", "head"),
    "Residual stream": ("pre_block", "position"),
    "Attention outputs": ("attn_residual", "position"),
    "MLP outputs": ("mlp_residual", "position"),
}
_MOST_PATTERNS = 8
_STORY = "When John and Mary went to the shops, {} gave the bag to"


@dataclass(frozen=True)
class _Task:
    """Each is a text, or a part of the table that `code` reads. `shown` has the prompts whose patterns are offered."""

    clean: str | Given
    corrupt: str | Given
    correct: str | Given
    wrong: str | Given
    shown: str | Given
    code: str = ""

    @classmethod
    def from_file(cls, path: str) -> "_Task":
        pairs = (reading := Call("read_prompts", path)).run()
        if not {"corrupt", "correct"} <= set(pairs):
            raise ValueError(f"{path} needs the columns clean, corrupt and correct, and may have wrong.")
        unused = [name for name in pairs if "wrong" in name.lower() or "incorrect" in name.lower()]
        if unused and "wrong" not in pairs:
            raise ValueError(
                f"{path} has the column {unused[0]!r}. If it holds the wrong answers, call it wrong; if not, drop it."
            )
        corrupt, correct, wrong = (
            Given(pairs[name], f"pairs[{name!r}]") if name in pairs else "" for name in ("corrupt", "correct", "wrong")
        )
        shown = Given(pairs.head(_MOST_PATTERNS)["text"], f"pairs.head({_MOST_PATTERNS})['text']")
        return cls(Given(pairs, "pairs"), corrupt, correct, wrong, shown, f"pairs = {reading}")

    @property
    def metric(self) -> Call:
        return Call("logit_diff", self.correct, self.wrong) if self.wrong else Call("log_prob", self.correct)


class Patching(Tab):
    result: xr.DataArray | None = None

    def __init__(self, bench: Bench) -> None:
        hint = (
            "Press Patch to copy each part of the clean run into the corrupt one, and see which bring the answer back."
        )
        super().__init__(bench, "Patch", Viewer(hint))
        self.clean = field(ipywidgets.Textarea(_STORY.format("John"), description="Clean prompt", rows=1), 0)
        self.corrupt = field(ipywidgets.Textarea(_STORY.format("Mary"), description="Corrupt prompt", rows=1), 0)
        self.correct = field(ipywidgets.Text(" Mary", description="Correct token"), 95)
        self.wrong = field(ipywidgets.Text(" John", description="Wrong token", placeholder="none"), 95)
        sweeps = [name for name, (variable, _) in _SWEEPS.items() if variable in bench.description.variables]
        self.sweep = field(ipywidgets.Dropdown(description="Sweep", options=sweeps), 145)
        self.method = field(ipywidgets.Dropdown(description="Method", options=["exact", "attribution"]), 100)
        hint = "optional; with columns clean, corrupt, correct"
        self.file = field(ipywidgets.Text(description="Pairs file", placeholder=hint), 360)
        self.file.observe(self._show_prompts, "value")
        self.aligned = Markup(self.errors)
        self.pattern = Viewer("", bench.ablate)
        self._pattern_section = section(self.pattern)
        self._patterns: Source | None = None
        self.viewer.on_cell = self._open_head
        for control in (self.clean, self.corrupt, self.correct, self.wrong):
            control.observe(self._align, "value")
        self._align()
        self.watch(self.clean, self.corrupt, self.correct, self.wrong, self.sweep, self.method, self.file)
        set_visible(self._pattern_section, False)
        controls = row(
            self.correct, self.wrong, self.sweep, self.method, self.start_button, self.stop_button, self.status
        )
        self.children = [
            section(self.clean, self.corrupt, self.aligned, self.file, controls, self.errors, self.notice),
            section(self.viewer),
            self._pattern_section,
            self.footer_section,
        ]

    def _show_prompts(self, _: object) -> None:
        for part in (self.clean, self.corrupt, self.aligned, self.correct, self.wrong):
            set_visible(part, not self.file.value.strip())

    def _align(self, _: object = None) -> None:
        with self.errors.catching():
            tokenizer = self.bench.model.value.tokenizer
            clean, corrupt = (tokenizer(box.value)["input_ids"] for box in (self.clean, self.corrupt))
            columns = (
                node(
                    "span.wb-pair" + ".wb-differs" * (pair[0] != pair[1]),
                    *(
                        node("span", "\u00a0" if token is None else visible(tokenizer.decode([token])))
                        for token in pair
                    ),
                    tip=f"position {position}",
                )
                for position, pair in enumerate(itertools.zip_longest(clean, corrupt))
            )
            uneven = f"The clean prompt has {len(clean)} tokens and the corrupt one {len(corrupt)}. They must be equal."
            warning = node("div.wb-warning", uneven) if len(clean) != len(corrupt) else None
            self.aligned.show(node("div.wb-aligned.wb-scroll", *columns), warning)

    def settings(self) -> dict[str, Any]:
        path = self.file.value.strip()
        typed = {name: getattr(self, name).value for name in ("clean", "corrupt", "correct", "wrong")}
        return ({"pairs": path} if path else typed) | {"sweep": self.sweep.value, "method": self.method.value}

    def job(self) -> Callable[[], None]:
        if self.sweep.value is None:
            raise ValueError("This model has none of the variables that this tab patches. See wb.describe(model).")
        (variable, axis), model, hooks = _SWEEPS[self.sweep.value], self.bench.model, self.bench.hooks.edits or None
        path, options = self.file.value.strip(), {"over": ["layer", axis], "method": self.method.value}
        typed = {name: getattr(self, name).value for name in ("clean", "corrupt", "correct", "wrong")}
        has_patterns = axis == "head" and "attn_probs" in self.bench.description.variables

        def work() -> None:
            task = _Task.from_file(path) if path else _Task(**typed, shown=typed["clean"])
            call = Call("patch", model, task.clean, task.corrupt, variable, metric=task.metric, hooks=hooks, **options)
            patterns = Call("capture", model, task.shown, "attn_probs", hooks=hooks) if has_patterns else None
            self._patch(call, patterns, task.code)

        return work

    def _patch(self, call: Call, patterns: Call | None, first_line: str) -> None:
        self._patterns, self.status.text = None, "Patching…"
        self.viewer.show({}, "Patching…")
        self.pattern.show({})
        set_visible(self._pattern_section, False)
        effect = call.run(progress=self.report("Patching"))
        if patterns is not None:
            found = patterns.run(progress=self.report("Reading the clean prompt"))["attn_probs"]
            self._patterns = Source(lambda: found, f"{patterns}['attn_probs']")
        self.result, self._lines = effect, lambda: [first_line, f"effect = {call}"]
        self.viewer.show({"effect": Source(lambda: effect, "effect")})
        clean, corrupt = (float(effect[name].mean()) for name in ("clean", "corrupt"))
        self.status.text = f"{effect.name}: clean {clean:.2f}, corrupt {corrupt:.2f}"
        if patterns is not None:
            self.pattern.show({}, "Click a head to see its pattern on the clean prompt, or to ablate it.")
            set_visible(self._pattern_section, True)

    def _open_head(self, labels: dict[str, Any]) -> None:
        if self._patterns is not None and "head" in labels:
            self.pattern.prefer("attn_probs", "attention_pattern", **labels)
            self.pattern.show({"attn_probs": self._patterns})

    def artifacts(self) -> dict[str, Any]:
        return {"effect": self.result}

    def close(self) -> None:
        super().close()
        self._patterns = None
