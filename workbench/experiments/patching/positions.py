"""The position axis of a patching grid: which tokens each of its cells patches in each pair, and how it is labelled.

Positions and spans are looked up in a pair's clean prompt. A clean token goes to the corrupt token that is equally far
from the end, which in prompts of one length is the token at the same position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine.pairs import Pair
from ...inputs.token_text import TokenTexts
from ...variables.selection import Positions, TokenChoice, in_range
from ...variables.spans import Span

type PositionChoice = TokenChoice | Mapping[str, TokenChoice]


@dataclass(frozen=True)
class PositionAxis:
    """`targets` is (cell, pair, token): ascending positions in the corrupt prompt, with -1 in the places left over."""

    labels: list[Any]
    targets: np.ndarray
    coords: dict[str, Any]  # the tokens of each (position, sample)


def position_axis(
    given: PositionChoice, pairs: Sequence[Pair], texts: TokenTexts, is_swept: bool, from_end: bool
) -> PositionAxis:
    """One cell for each name or position if the axis `is_swept`, and otherwise one cell for all that is chosen."""
    if isinstance(given, Mapping):
        if not is_swept:
            raise ValueError(
                "Named positions are the cells of a sweep, so they need wb.patch with 'position' in `over`."
            )
        return _by_name(given, pairs, texts)
    chosen = Positions.of(given)
    chosen.require_samples(len(pairs))
    longest = max(pair.clean.prompt_length for pair in pairs)
    in_range(chosen.listed, longest, "position")
    shared = max(min(pair.clean.prompt_length, pair.corrupt.prompt_length) for pair in pairs)
    listed = chosen.listed or (range(-shared, 0) if from_end else range(longest))
    clean, corrupt = _on_both_sides(listed, pairs)
    if (lacking := (corrupt < 0).all(1)).any():
        raise ValueError(
            f"Position {listed[lacking.argmax()]} of the clean prompts has no counterpart: with the ends aligned, it "
            "lies before the start of every corrupt prompt."
        )
    targets = [_targets(chosen, pair, np.flatnonzero(chosen.in_row(pair.clean))) for pair in pairs]
    if not is_swept:
        return PositionAxis([], _padded([targets]), {})
    is_chosen = np.stack([np.isin(own, some) for own, some in zip(corrupt.T, targets, strict=True)], 1)
    if not is_chosen.any():
        raise ValueError(f"positions={chosen} selects no token of the prompts, so there is nothing to sweep over.")
    coords: dict[str, Any] = {}
    for prefix, side, places in (("", "clean", clean), ("corrupt_", "corrupt", corrupt)):
        ids = np.stack([getattr(pair, side).ids[own] for pair, own in zip(pairs, places.T, strict=True)], 1)
        ids[places < 0] = -1
        coords |= {f"{prefix}token_id": _of_cells(ids), f"{prefix}token_text": _of_cells(texts.padded(ids))}
    return PositionAxis(list(listed), np.where(is_chosen, corrupt, -1)[..., None], coords)


def _by_name(given: Mapping[str, TokenChoice], pairs: Sequence[Pair], texts: TokenTexts) -> PositionAxis:
    if not given or not all(isinstance(name, str) for name in given):
        raise ValueError(f"Named `positions` look like {{'subject': wb.span(...), 'last': -1}}, not {given!r}.")
    targets = []
    for name, choice in given.items():
        chosen = Positions.of(choice, f"positions[{name!r}]")
        chosen.require_samples(len(pairs))
        targets.append([_targets(chosen, pair, chosen.indices_in(pair.clean), is_named=True) for pair in pairs])

    def joined(pair: Pair, places: np.ndarray) -> list[str]:
        places = places[places < pair.corrupt.prompt_length]
        return ["".join(texts(ids)) for ids in (pair.clean.ids[places + pair.shift], pair.corrupt.ids[places])]

    both = np.array([list(map(joined, pairs, cell, strict=True)) for cell in targets], object)
    coords = {"token_text": _of_cells(both[..., 0]), "corrupt_token_text": _of_cells(both[..., 1])}
    return PositionAxis(list(given), _padded(targets), coords)


def _on_both_sides(listed: Sequence[int], pairs: Sequence[Pair]) -> tuple[np.ndarray, np.ndarray]:
    """(position, pair): where each lies in the clean and in the corrupt prompt, or -1 if that prompt lacks it."""
    lengths, shifts = np.array([(pair.clean.prompt_length, pair.shift) for pair in pairs]).T
    clean = Positions(tuple(listed)).absolute(lengths).T
    exists = (clean >= 0) & (clean < lengths)
    return np.where(exists, clean, -1), np.where(exists & (clean >= shifts), clean - shifts, -1)


def _targets(chosen: Positions, pair: Pair, places: np.ndarray, is_named: bool = False) -> np.ndarray:
    """The counterparts of these clean tokens. A span, or a position with a name, is patched whole or not at all.

    A listed position is one of the prompt, and never an appended token of the answer.
    """
    targets = (places[places < pair.clean.prompt_length] if chosen.listed else places) - pair.shift
    if (targets < 0).any() and (isinstance(chosen.given, Span) or (is_named and chosen.listed)):
        raise ValueError(
            f"In pair {pair.sample}, {chosen} starts {pair.clean.prompt_length - places[0]} tokens before the end "
            f"of the clean prompt, and the corrupt one has only {pair.corrupt.prompt_length}. Choose fewer tokens."
        )
    return targets[targets >= 0]


def _padded(cells: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    width = max(1, *(len(places) for cell in cells for places in cell))
    return np.array(
        [[np.pad(places, (0, width - len(places)), constant_values=-1) for places in cell] for cell in cells]
    )


def _of_cells(values: np.ndarray) -> tuple[tuple[str, str], np.ndarray]:
    return ("position", "sample"), values
