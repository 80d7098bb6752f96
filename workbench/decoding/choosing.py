"""From logits to the next token of each text, by transformers' logits processors and stopping criteria."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import StoppingCriteriaList

from ..transfers import to_device, to_host
from .continuation import Continuation, Processor, Rules, Score

NO_TOKEN = 1 << 30  # beyond any vocabulary, so it is part of no stop string
_STRIDE = 0x9E3779B97F4A7C15  # odd, so that the steps of a stream differ in the low bits that seed a CPU's generator
_SCORED_AT_ONCE = 256


class Cohort:
    """Texts that logits processors, stopping criteria and a streamer see as one batch, as under transformers.

    Its texts start together. Prompts are padded on the left, and a finished text goes on with the token `pad`.
    """

    def __init__(
        self,
        texts: Sequence[Continuation],
        processors: Sequence[Processor] = (),
        criteria: Sequence[Any] = (),
        streamer: Any = None,
        pad: int = 0,
    ) -> None:
        self.processors, self._criteria = list(processors), StoppingCriteriaList(criteria)
        self._rows, self._streamer, self._pad = {id(text): row for row, text in enumerate(texts)}, streamer, pad
        width = max(len(text.ids) for text in texts)
        self._ids: Any = torch.tensor(
            [text.ids[:1] * (width - len(text.ids)) + text.ids for text in texts], device="cpu"
        )
        for text in texts:
            text.cohort = self

    def processed(self, texts: Sequence[Continuation], scores: Tensor) -> Tensor:
        self._ids = to_device(self._ids, scores.device)
        rows = [self._rows[id(text)] for text in texts]
        if rows == list(range(len(self._rows))):
            return self._through_processors(scores)
        batch, index = scores.new_zeros(len(self._rows), scores.shape[1]), to_device(rows, scores.device)
        batch[index] = scores
        return self._through_processors(batch)[index]

    def _through_processors(self, scores: Tensor) -> Tensor:
        return functools.reduce(lambda so_far, processor: processor(self._ids, so_far), self.processors, scores)

    def went_on(self, texts: Sequence[Continuation]) -> None:
        """These texts have got a token each."""
        tokens = [self._pad] * len(self._rows)
        for text in texts:
            tokens[self._rows[id(text)]] = text.ids[-1]
        self._ids = torch.cat([self._ids, to_device(tokens, self._ids.device)[:, None]], 1)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        if self._criteria:
            is_done = self._criteria(self._ids, None).tolist()
            for text in texts:
                text.end = "stop" if is_done[self._rows[id(text)]] else text.end


def go_on(texts: Sequence[Continuation], logits: Tensor) -> None:
    """Give each text its next token, from its row of the logits, and end those that are done."""
    cohorts = _rows_by(texts, lambda text: text.cohort)
    too_short = [row for row, text in enumerate(texts) if len(text.new) < text.least]
    is_changed = bool(too_short) or any(cohort is not None and cohort.processors for cohort in cohorts)
    scores = logits.to(torch.float32, copy=is_changed)
    for row in too_short:
        rule_out_ends(scores[row], texts[row].rules)
    for cohort, rows in cohorts.items():
        if cohort is not None and cohort.processors:
            index = to_device(rows, scores.device)
            scores[index] = cohort.processed([texts[row] for row in rows], scores[index]).float()
    for rules, rows in _rows_by(texts, lambda text: text.rules).items():
        alike = [texts[row] for row in rows]
        tokens, is_sound = picked(_of_rows(scores, rows), rules, [(text.stream, len(text.new)) for text in alike])
        for text, (token, sound) in zip(alike, torch.stack([tokens, is_sound], 1).tolist(), strict=True):
            if sound or not (rules.samples or text.wiring.sites):  # greedy decoding takes NaN as transformers does
                text.append(token)
            else:
                text.error = no_token_error(text.prompt.number)
        if rules.at_string is not None:
            _end_at_strings(alike, rules.at_string)
    rows = [row for row, text in enumerate(texts) if text.alternatives is not None and text.error is None]
    if rows:
        most = max(texts[row].alternatives or 0 for row in rows)
        found = scored(_of_rows(logits, rows), [texts[row].ids[-1] for row in rows], most)
        for row, score in zip(rows, found, strict=True):
            texts[row].scores.append(Score(score.log_prob, score.top[: texts[row].alternatives]))
    for cohort, rows in cohorts.items():
        if cohort is not None:
            cohort.went_on([texts[row] for row in rows])


def rule_out_ends(scores: Tensor, rules: Rules) -> None:
    """In place. transformers' processors for a least length take a hundred times as long for one row."""
    for token in rules.ends:
        scores[..., token : token + 1] = -torch.inf


def picked(scores: Tensor, rules: Rules, draws: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Each row's token, and whether it had a finite score. A row samples by its stream and step in `draws`.

    Sampling takes the best score after adding Gumbel noise. That needs no state, so a draft can draw the very same, and
    unlike a walk along the cumulative probabilities it hardly ever turns on rounding.
    """
    for warper in rules.warpers:
        scores = warper(None, scores)
    if rules.samples:
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for row, (stream, step) in zip(noise, draws, strict=True):
            row.uniform_(generator=generator.manual_seed((stream + (step + 1) * _STRIDE) % (1 << 63)))
        scores = scores - noise.log_().neg_().clamp_(1e-10, 1e10).log_()
    best, tokens = scores.max(-1)
    return tokens, best > -torch.inf


def no_token_error(prompt: int) -> ValueError:
    return ValueError(
        f"No token can follow prompt {prompt}: the scores are NaN, or rule every token out. An edit may be too strong."
    )


def scored(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Score]:
    """The score of each token under its row of the logits."""
    scores: list[Score] = []
    for part, own in zip(
        logits.split(_SCORED_AT_ONCE), torch.tensor(tokens, device="cpu").split(_SCORED_AT_ONCE), strict=True
    ):
        log_probs = part.log_softmax(-1, dtype=torch.promote_types(part.dtype, torch.float32))
        found = {"chosen": log_probs.gather(1, to_device(own[:, None], part.device))[:, 0]}
        if alternatives:
            found["values"], found["ids"] = log_probs.topk(min(alternatives, part.shape[1]))
        lists = {name: x.tolist() for name, x in to_host(found).items()}
        tops: list[Any] = [[] for _ in own]
        if alternatives:
            tops = [list(zip(*row, strict=True)) for row in zip(lists["ids"], lists["values"], strict=True)]
        scores += map(Score, lists["chosen"], tops, strict=True)
    return scores


def _end_at_strings(texts: Sequence[Continuation], at_string: Any) -> None:
    width = at_string.maximum_token_len
    tails = [torch.tensor(text.ids[-width:], device="cpu") for text in texts]
    ids = torch.stack([F.pad(tail, (width - len(tail), 0), value=NO_TOKEN) for tail in tails])
    for text, is_done in zip(texts, at_string(ids, None).tolist(), strict=True):
        text.end = "stop" if is_done else text.end


def _of_rows(x: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend, so as many as `x` has are all of them."""
    return x if len(rows) == len(x) else x[to_device(rows, x.device)]


def _rows_by[K: Hashable](texts: Sequence[Continuation], key: Callable[[Continuation], K]) -> dict[K, list[int]]:
    rows = defaultdict(list)
    for row, text in enumerate(texts):
        rows[key(text)].append(row)
    return rows
