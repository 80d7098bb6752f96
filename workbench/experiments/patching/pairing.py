"""From clean and corrupt inputs to pairs of rows that a metric can score."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

from ...engine.pairs import Pair
from ...engine.scoring import Scorer
from ...execution.fitting import require_fit
from ...execution.session import Session
from ...inputs.samples import Inputs, Sample
from ...inputs.token_text import TokenTexts
from ...prompts.table import PAIR_NAMES
from ...results.labels import label_coords
from ..metrics import AnyMetric, scorer_for

type Align = Literal["end"] | None


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    scorer: Scorer
    texts: TokenTexts
    labels: dict[str, Any]  # those of the clean prompts, as coordinates along `sample`

    @classmethod
    def of(
        cls, session: Session, clean: Any, corrupt: Any, metric: AnyMetric, align: Align, taken: Collection[str] = ()
    ) -> Pairing:
        """The session's own hooks are those that corrupt. `taken` are the names that the result uses itself."""
        model = session.model
        texts = TokenTexts(getattr(model, "tokenizer", None))
        if clean is corrupt and isinstance(clean, pd.DataFrame) and not session.own_hooks:
            raise ValueError("`clean` and `corrupt` are one table. Pass its other prompts as a column: pairs.corrupt.")
        sides = [list(Inputs(model, source)) for source in (clean, corrupt)]
        _require_pairs(sides, texts, align)
        scorer = scorer_for(metric, model, len(sides[0]))
        pairs = [Pair(*(scorer.prepared(sample.row) for sample in both)) for both in zip(*sides, strict=True)]
        require_fit(session.outer_hooks, (pair.clean for pair in pairs))
        require_fit(session.hooks, (pair.corrupt for pair in pairs))
        return cls(pairs, scorer, texts, label_coords(list(map(_without_prompts, sides[0])), (*PAIR_NAMES, *taken)))


def _without_prompts(sample: Sample) -> Sample:
    """In a table of pairs, the other side's column is no label."""
    labels = {name: x for name, x in sample.labels.items() if not (name in PAIR_NAMES and isinstance(x, str))}
    return replace(sample, labels=labels)


def _require_pairs(sides: list[list[Sample]], texts: TokenTexts, align: Align) -> None:
    if align not in (None, "end"):
        raise ValueError(f"`align` is None or 'end', not {align!r}.")
    if len(sides[0]) != len(sides[1]):
        raise ValueError(f"There are {len(sides[0])} clean prompts and {len(sides[1])} corrupt ones. They go in pairs.")
    for clean, corrupt in zip(*sides, strict=True):
        if align is None and len(clean.ids) != len(corrupt.ids):
            raise ValueError(
                f"The two prompts of pair {clean.number} must have equally many tokens, so that positions line up. "
                "Or pass align='end' to match their tokens from the end.\n"
                f"  clean,   {len(clean.ids)} tokens: {texts(clean.ids).tolist()}\n"
                f"  corrupt, {len(corrupt.ids)} tokens: {texts(corrupt.ids).tolist()}"
            )
