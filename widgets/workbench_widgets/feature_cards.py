"""The parts of a feature's page, as trees for the browser. A click on a token has the action "search"."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import xarray as xr

import workbench as wb

from .drawing import tint
from .feature_index import FeatureIndex
from .markup import Node, button, node
from .parts import visible

_IN_A_LINE = str.maketrans({"\n": "↵", "\t": "⇥", "\r": "␍"})


def share(density: float) -> str:
    return np.format_float_positional(100 * density, 2, fractional=False, trim="-") + "%"


def card(title: str, *content: Node | None, tip: str | None = None) -> Node:
    return node("div.wb-feature-card", node("div.wb-label", title, tip=tip), *content)


def histogram(feature: xr.Dataset) -> Node:
    """With the density and the maximum. The bars' heights are on a log scale, so that the rare large values show."""
    counts, width = np.trim_zeros(feature["histogram"].values, "b"), float(feature["bin_width"])
    if not counts.size:
        return card("Never active on these tokens")
    heights, bars = np.log1p(counts) / np.log1p(counts.max()), []
    for at, (count, height) in enumerate(zip(counts.tolist(), heights, strict=True)):
        tip = f"{at * width:.4g} to {(at + 1) * width:.4g}: {count:,} token{'s' * (count != 1)}"
        bars.append(node("span", node("i", style=f"height:{height:.0%}"), tip=tip))
    density, ends = float(feature["density"]), ("0", "log counts", f"{len(counts) * width:.3g}")
    return card(
        "Activity",
        node("div", node("span.wb-strong", share(density)), f" of tokens, or {counts.sum():,}"),
        node("div", node("span.wb-strong", f"{float(feature['maximum']):.4g}"), " at most"),
        node("div.wb-histogram", *bars, role="img", aria_label="Histogram of the values above 0"),
        node("div.wb-ends.wb-label", *(node("span", text) for text in ends)),
    )


def tokens_at_ends(tokens: xr.Dataset) -> list[Node]:
    """For the result of `wb.unembed`."""
    cards, tip = [], "The direct effect of one unit on the logits, with the final norm's gain but not its scale"
    for title, end in (("Promotes", "top"), ("Suppresses", "bottom")):
        pairs = zip(tokens[f"{end}_text"].values, tokens[f"{end}_logit"].values, strict=True)
        rows = (_row(node("span.wb-word", visible(text)), f"{logit:+.2f}", "search", text) for text, logit in pairs)
        cards.append(card(title, *rows, tip=tip))
    return cards


def summary(index: FeatureIndex | None, labels: Mapping[int, str], number: int) -> Node:
    """A feature's label, or else the tokens of its examples."""
    if label := labels.get(number):
        return node("span", label, tip=label)
    return node("span.wb-word.wb-muted", " ".join(map(visible, [] if index is None else index.tokens_of(number, 3))))


def neighbours(title: str, found: Iterable[tuple[int, float]], named: Callable[[int], Node]) -> Node:
    return card(title, *(feature_row(number, named(number), f"{cosine:.2f}") for number, cosine in found))


def feature_row(number: int, about: Node, figure: str, is_chosen: bool = False) -> Node:
    name = node("span", node("span.wb-number", number), about)
    return _row(name, figure, "open", number, aria_label=f"Open {number}", aria_current=is_chosen)


def _row(name: Node, figure: str, *action: object, **options: object) -> Node:
    return node("button.wb-entry", name, node("span.wb-muted", figure), action=list(action), **options)


def examples(feature: xr.Dataset) -> list[Node]:
    """One line for each, with the tokens of the peaks one below another."""
    tokens, limit = wb.views.example_tokens(feature), float(feature["maximum"])
    if not tokens.size:
        return []
    texts, names = (wb.views.readable_tokens(tokens, running=running) for running in (True, False))
    columns = (tokens[name].values.tolist() for name in ("sample", "offset", "position", "token_text"))
    sides: dict[int, tuple[list[Node], list[Node]]] = {}
    for example, offset, position, own, value, text, name, is_after_gap in zip(
        *columns, tokens.values.tolist(), texts, names, wb.views.jumps(tokens), strict=True
    ):
        before, after = sides.setdefault(example, ([], []))
        if is_after_gap:
            (before if offset <= 0 else after).append(node("small.wb-gap", "…"))
        tip = f"{visible(name)}  (position {position})\nvalue: {value:.4g}"
        style = tint(value, limit, True) if value and not np.isnan(value) else None
        span = node(
            "span" + ".wb-peak" * (offset == 0),
            text.translate(_IN_A_LINE),
            tip=tip,
            style=style,
            action=["search", own],
        )
        (before if offset < 0 else after).append(span)
    parts: dict[str, list[Node]] = {}
    facts = zip(
        *(feature[name].values.tolist() for name in ("example", "is_top", "value", "sample", "position")), strict=True
    )
    for example, is_top, value, sample, position in facts:
        if example in sides:
            where = node("span.wb-muted", f"{value:.3g}", tip=f"Sample {sample}, position {position}")
            halves = (node("div", node("div.wb-context", *side)) for side in sides[example])
            line = node("div.wb-example", where, *halves)
            parts.setdefault("Strongest examples" if is_top else "Weaker examples", []).append(line)
    return [card(title, *lines) for title, lines in parts.items()]


def text_field(name: str, action: list[object], value: str, key: str, pause: int, **options: object) -> Node:
    """`key` puts the caret into it."""
    return node(
        "input.wb-typed", typed=action, value=value, aria_label=name, aria_keyshortcuts=key, data_pause=pause, **options
    )


def key_button(label: str, name: str, keys: str, *action: object, disabled: bool = False) -> Node:
    tip = f"{name} ({' or '.join(key.removeprefix('Arrow') for key in keys.split())})"
    return button(
        label, *action, style="wb-key", aria_label=name, aria_keyshortcuts=keys, tip=tip, aria_disabled=disabled
    )
