"""What the tabs that compare two runs share: pairs that are typed or read from a file, and a clicked head's pattern."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
import pandas as pd
import xarray as xr

import workbench as wb

from .calls import Call, evaluated
from .file_tab import FileTab
from .markup import Markup, Node, node
from .pairs import ANSWERS, Task, aligned, answer_tokens, as_answers, columns_of
from .parts import field, section, set_visible
from .preparing import Step
from .prompt_table import cells_of
from .tab import Bench
from .viewer import Source, Viewer

_STORY = "When John and Mary went to the shops, {} gave the bag to"
EXAMPLE = {"clean": _STORY.format("John"), "correct": " Mary", "wrong": " John"}
_MOST_PATTERNS = 8

# It gets the pairs, the keywords that they need, and the lines of code that make their table.
type Experiment = Callable[[Task, dict[str, Any], list[str]], None]


class PairTab(FileTab):
    """A subclass lays out the typed fields, `aligned`, `precision` and `pattern_section`, and calls `show_typed`."""

    file_hint = "optional: clean, corrupt, correct, wrong"

    def __init__(self, bench: Bench, verb: str, viewer: Viewer, options: Sequence[str]) -> None:
        super().__init__(
            bench, verb, viewer, "pair", ["corrupt", *ANSWERS, "answers", "align", "batch_tokens", *options]
        )
        self.clean = field(ipywidgets.Textarea(EXAMPLE["clean"], description="Clean prompt", rows=1), 0)
        self.corrupt = field(ipywidgets.Textarea(_STORY.format("Mary"), description="Corrupt prompt", rows=1), 0)
        self.correct = field(ipywidgets.Text(EXAMPLE["correct"], description="Correct answer"), 105)
        self.wrong = field(ipywidgets.Text(EXAMPLE["wrong"], description="Wrong answer", placeholder="none"), 105)
        self.precision = field(ipywidgets.Dropdown(description="Precision", options=["float32", "model"]), 90)
        set_visible(self.precision, any(weight.element_size() < 4 for weight in bench.model.value.parameters()))
        self.path.description, self.path.placeholder = "Pairs file", self.file_hint
        self.first.description = "First pairs (0: all)"
        self.aligned = Markup(self.errors)
        self.pattern = Viewer("", bench.ablate)
        self.pattern_section = section(self.pattern)
        set_visible(self.pattern_section, False)
        self._patterns: Callable[[int], Source] | None = None  # of some clean prompts, from this one on
        self.path.observe(lambda _: self.show_typed(), "value")
        for control in (self.clean, self.corrupt, self.correct, self.wrong):
            control.observe(lambda _: self.show_tokens(), "value")
        self.watch(self.clean, self.corrupt, self.correct, self.wrong, self.precision)

    @property
    def has_file(self) -> bool:
        return bool(self.path.value.strip())

    @property
    def has_corrupt(self) -> bool:
        """Whether the corrupt run has a prompt of its own. If not, it runs the clean one."""
        return True

    @property
    def chosen(self) -> dict[str, Any]:
        """The options for a file."""
        return self.options.values | ({} if self.has_corrupt else {"corrupt": "text"})

    def pair_settings(self) -> dict[str, Any]:
        pairs = self.file_settings() if self.has_file else self._typed() | self.options.values
        return {name: value for name, value in pairs.items() if self.has_corrupt or name != "corrupt"}

    def unusual(self, **defaults: Any) -> dict[str, Any]:
        """The values of these controls and of `precision`, where they differ from the call's defaults."""
        defaults |= {"precision": "float32"}
        return {name: value for name, usual in defaults.items() if (value := getattr(self, name).value) != usual}

    def prompt_text(self) -> str:
        return super().prompt_text() if self.has_file else self.clean.value

    def job_on_pairs(self, experiment: Experiment, step: Step | None = None) -> Callable[[], None]:
        """The work of running `experiment` on the typed pair, or on the file's pairs after this last step."""
        keywords = self.options.keywords("align", "batch_tokens")
        if not self.has_file:
            if "max_length" in self.options.values:
                raise ValueError("Max length cuts the prompts of a file. Set it to 0, and shorten the typed ones.")
            task, tokenizer = Task(**self._typed()), self.bench.model.value.tokenizer
            lengths = {len(tokenizer(text)["input_ids"]) for text in (task.clean, task.corrupt)}
            align = {"align": "end"} if len(lengths) > 1 and self.has_corrupt else {}
            return functools.partial(experiment, task, keywords | align, [])
        path, chosen = self.path.value.strip(), self.chosen
        reading = self.reading(self.shortening(*dict.fromkeys(["text", columns_of(chosen)["corrupt"]])), step)

        def work() -> None:
            whole = self.read(reading)
            Task.of_table(whole.head(1), path, chosen)  # a missing column is named before a step looks for it
            task = Task.of_table(reading.prepared(whole), path, chosen)
            with task.naming_rows(path):
                experiment(task, keywords, reading.lines)

        return work

    def check(self, table: pd.DataFrame) -> None:
        evaluated(Task.of_table(table, self.path.value.strip(), self.chosen).metric(self.bench.model.value.tokenizer))

    def show_tables(self) -> None:
        if (pairs := self.previewed) is None:
            return self.table.fill(None, {})
        chosen, columns = self.chosen, {name: cells_of(pairs, name) for name in self.first_columns() if name in pairs}
        for role, name in columns_of(chosen).items():
            if name in pairs and (role == "corrupt" or (pairs[name].dtype.kind in "biu" and "answers" not in chosen)):
                columns[name] = cells_of(pairs, name)
            elif name in pairs:
                answers = as_answers(pairs[name], chosen.get("answers")).value.tolist()
                columns[name] = functools.partial(self._answer_at, answers)
        self.table.fill(pairs, columns)

    def first_columns(self) -> list[str]:
        """Those that the table shows before the corrupt prompts and the answers."""
        return ["text"]

    def show_typed(self) -> None:
        """Show the controls for a typed pair, or those for a file."""
        for part in (self.clean, self.aligned, self.correct, self.wrong):
            set_visible(part, not self.has_file)
        for part in (self.first, self.options.switch):
            set_visible(part, self.has_file)
        set_visible(self.corrupt, not self.has_file and self.has_corrupt)
        self.show_tokens()

    def show_tokens(self) -> None:
        with self.errors.catching():
            tokenizer, typed = self.bench.model.value.tokenizer, self._typed()
            answers = (
                node("span", node("span.wb-muted", f"{role} "), answer_tokens(tokenizer, typed[role]))
                for role in ANSWERS
                if typed[role]
            )
            pair = aligned(tokenizer, typed["clean"], typed["corrupt"]) if self.has_corrupt else []
            self.aligned.show(*pair, node("div.wb-wrap", *answers))

    def begin(self, doing: str) -> None:
        """Take the last result off show, and say what is under way."""
        self._patterns, self.status.text = None, doing
        self.viewer.show({}, doing)
        self.pattern.show({})
        set_visible(self.pattern_section, False)

    def read_patterns(self, task: Task, hooks: Any) -> None:
        """Have the heads' patterns ready for `open_head`, if the model has any."""
        if "attn_probs" in self.bench.description.variables:
            patterns = functools.lru_cache(2)(functools.partial(self._patterns_from, task, hooks))
            self.status.text = "Reading the clean prompt…"
            patterns(0).load()
            self._patterns = patterns
            self.pattern.show({}, "Click a head to see its pattern on the clean prompt, or to ablate it.")
            set_visible(self.pattern_section, True)

    def open_head(self, labels: dict[str, Any]) -> None:
        """`labels` has a layer and a head, and may have a sample."""
        if self._patterns is not None and "head" in labels:
            self.pattern.prefer("attn_probs", "attention_pattern", **labels)
            self.pattern.show({"attn_probs": self._patterns(max(0, labels.get("sample", 0) + 1 - _MOST_PATTERNS))})

    def close(self) -> None:
        super().close()
        self._patterns = None

    def _typed(self) -> dict[str, Any]:
        return {name: getattr(self, name).value for name in ("clean", "corrupt", *ANSWERS)}

    def _answer_at(self, answers: list[Any], at: int) -> Node:
        return answer_tokens(self.bench.model.value.tokenizer, answers[at])

    def _patterns_from(self, task: Task, hooks: Any, first: int) -> Source:
        prompts = task.clean_prompts(range(first, first + _MOST_PATTERNS))
        call = Call("capture", self.bench.model, prompts, "attn_probs", hooks=hooks)

        def load() -> xr.DataArray:
            with wb.isolated():
                return call.run(progress=False)["attn_probs"].assign_coords(sample=lambda x: x["sample"] + first)

        renumbered = f".assign_coords(sample=lambda x: x['sample'] + {first})" * bool(first)
        return Source(load, f"{call}['attn_probs']{renumbered}", "Reading the clean prompt…")


def scores_of(result: xr.DataArray) -> str:
    clean, corrupt = (float(result[name].mean()) for name in ("clean", "corrupt"))
    return f"{result.name}: clean {clean:.3g}, corrupt {corrupt:.3g}"
