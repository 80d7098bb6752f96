"""Causal tracing in the Patching tab: the corrupt run is the clean prompt, with noise on its subject's embeddings."""

import math
from dataclasses import dataclass
from typing import Any

import ipywidgets
import pandas as pd

import workbench as wb

from .calls import Call, Given
from .pairs import as_answers
from .parts import ErrorBox, Part, field, row
from .spans import SpanPicker

EMBEDDINGS = "post_tok_embeddings"


@dataclass(frozen=True)
class Noise:
    """`scale` is in standard deviations of the subjects' embeddings. Each prompt is run with `draws` samples of it."""

    scale: float
    draws: int
    seed: int

    def hook(self, model: Given, prompts: Any, subject: Given) -> Call:
        """It runs the model's embedding, to put the noise's own standard deviation into the call."""
        if not 0 < self.scale < math.inf:
            raise ValueError(f"Noise is a positive number, such as 3, and not {self.scale}.")
        embedded = Call("capture", model, prompts, EMBEDDINGS, tokens=subject).run(progress=False)[EMBEDDINGS]
        std = float(f"{self.scale * float(embedded.std()):.3g}")
        return Call("noise", EMBEDDINGS, std=std, positions=subject, seed=self.seed)


class Tracing(Part):
    """The controls of the subject and its noise."""

    def __init__(self, errors: ErrorBox, tokenizer: Any) -> None:
        self.subject = SpanPicker(errors, tokenizer, "Subject")
        self.scale = field(ipywidgets.FloatText(3, step=0.5, description="Noise"), 70)
        self.scale.tooltip = "In standard deviations of the subject's embeddings"
        self.draws = field(ipywidgets.BoundedIntText(10, min=1, max=1000, description="Draws"), 70)
        self.seed = field(ipywidgets.BoundedIntText(0, max=2**31 - 1, description="Seed"), 70)
        self.controls = self.subject.text, self.subject.occurrence, self.scale, self.draws, self.seed
        super().__init__([self.subject, row(*self.controls)])
        self.add_class("wb-stack")

    @property
    def noise(self) -> Noise:
        return Noise(self.scale.value, self.draws.value, self.seed.value)

    def settings(self, is_typed: bool) -> dict[str, Any]:
        subject = {"subject": self.subject.text.value, "occurrence": self.subject.occurrence.value} if is_typed else {}
        return subject | {"noise": self.scale.value, "draws": self.draws.value, "seed": self.seed.value}


def subjects_of(pairs: pd.DataFrame, path: str, column: str) -> Given:
    if column not in pairs:
        raise ValueError(
            f"{path} has no column subject{f' called {column!r}' * (column != 'subject')}, only the prompts and "
            f"{list(pairs.columns[1:])[:30]}. Tracing needs each prompt's subject and its correct answer."
        )
    subjects = as_answers(pairs[column], "words")  # a subject may be a number, such as a year
    return Given(wb.span(subjects.value), f"wb.span({subjects})")


def by_meaning(subjects: Given) -> dict[str, Any]:
    """The positions over which prompts of different wording can be averaged."""
    ends = {"subject start": 0, "subject end": -1}
    return {name: Given(subjects.value[at], f"{subjects}[{at}]") for name, at in ends.items()} | {"last": -1}
