"""Finding features by the tokens of their examples. It holds a few numbers for each example, and no context."""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr


class FeatureIndex:
    """`examples` is one layer of a result of `wb.top_examples`, and `unit` the dim of its features."""

    def __init__(self, examples: xr.Dataset, unit: str) -> None:
        self.examples = examples = examples.assign(vocab_text=examples["vocab_text"].compute())
        self._unit, self.numbers = unit, examples[unit].values
        self._rows = pd.Index(self.numbers)
        self.density, self.maximum = examples["density"].values, examples["maximum"].values
        self._texts = examples["vocab_text"].values
        self._words = np.searchsorted(examples["vocab"].values, examples["token_id"].values)  # (feature, example)
        self._weights = np.nan_to_num(examples["value"].values) / self.maximum.clip(min=1e-30)[:, None]

    def row_of(self, number: int) -> int:
        return self._rows.get_loc(number)

    def of(self, number: int) -> xr.Dataset:
        return self.examples.isel({self._unit: self.row_of(number)}).compute()

    def tokens_of(self, number: int, count: int) -> list[str]:
        """The tokens that weigh most among a feature's examples. A feature that was not read has none."""
        if number not in self._rows:
            return []
        row, totals = self.row_of(number), dict[int, float]()
        for word, weight in zip(self._words[row].tolist(), self._weights[row].tolist(), strict=True):
            totals[word] = totals.get(word, 0) + weight
        return [self._texts[word] for word in sorted(totals, key=lambda word: -totals[word])[:count] if totals[word]]

    def firing_on(self, query: str) -> list[int]:
        """The features with examples on this token, in any case and with any spaces, or else on tokens that hold it."""
        wanted = _plain(query)
        is_match = np.array([text == wanted for text in self._plain_texts])
        if not is_match.any():
            is_match = np.array([wanted in text for text in self._plain_texts])
        return self._ranked((self._weights * is_match[self._words]).sum(1)).tolist()

    def alike(self, number: int, count: int) -> list[tuple[int, float]]:
        """The features whose examples lie on the same tokens, each with the cosine of the tokens' weights."""
        row = self.row_of(number)
        own = np.bincount(self._words[row], self._weights[row], len(self._texts))
        cosines = (self._weights * own[self._words]).sum(1) / (self._lengths * self._lengths[row]).clip(min=1e-30)
        cosines[row] = 0
        return [(other, float(cosines[self.row_of(other)])) for other in self._ranked(cosines)[:count].tolist()]

    def _ranked(self, scores: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(scores > 0)
        return self.numbers[rows[np.argsort(-scores[rows], kind="stable")]]

    @cached_property
    def _plain_texts(self) -> list[str]:
        return list(map(_plain, self._texts))

    @cached_property
    def _lengths(self) -> np.ndarray:
        """Of each feature's vector of weights over the vocabulary."""
        rows = np.arange(len(self.numbers))[:, None]
        pairs, which = np.unique((rows * len(self._texts) + self._words).ravel(), return_inverse=True)
        return np.sqrt(np.bincount(pairs // len(self._texts), np.bincount(which, self._weights.ravel()) ** 2))


def _plain(text: str) -> str:
    return text.strip().casefold() or text
