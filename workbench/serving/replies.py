"""A job's pieces as the JSON that OpenAI sends: one object, or a stream of events."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic_core import to_json

from ..decoding.continuation import Score
from ..decoding.recording import dataset_of
from .jobs import Choice, Job, Piece
from .protocol import Completion
from .transcript import Transcript
from .vocabulary import Vocabulary

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for a token that cannot be, since JSON has no infinity


class Reply:
    """What the two endpoints share. `marks` go into every object, to say how a model is approximated."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, job: Job, vocabulary: Vocabulary, marks: Json) -> None:
        self.job, self.request, self.vocabulary = job, job.request, vocabulary
        self._head = {"id": f"{self.prefix}-{job.key}", "created": job.created, "model": job.request.model, **marks}
        self._begun: set[Choice] = set()
        options = job.request.stream_options
        self._streams_usage = options is not None and options.include_usage

    def whole(self, pieces: Iterable[Piece]) -> bytes:
        parts: dict[Choice, list[Piece]] = {choice: [] for choice in self.job.choices}
        for piece in pieces:
            parts[piece.choice].append(piece)
        joined = (
            Piece(choice, "".join(piece.text for piece in own), range(own[-1].tokens.stop), own[-1].end)
            for choice, own in parts.items()
        )
        choices = [self._choice(piece) for piece in joined]
        return encode(self._head | {"object": self.whole_kind, "choices": choices} | self._usage() | self._captured())

    def first_chunks(self, pieces: Iterable[Piece]) -> bytes:
        return self.chunks(pieces)

    def chunks(self, pieces: Iterable[Piece]) -> bytes:
        """Events for those pieces that have something to tell."""
        has_scores = self.request.alternatives is not None
        telling = (piece for piece in pieces if piece.text or piece.end or (has_scores and piece.tokens))
        return b"".join(self._chunk([self._choice(piece)]) for piece in telling)

    def last_chunks(self) -> bytes:
        totals = (self._usage() if self._streams_usage else {}) | self._captured()
        return (self._chunk([], **totals) if totals else b"") + b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **more: Any) -> bytes:
        usage = {"usage": None} if self._streams_usage else {}
        return event(self._head | {"object": self.chunk_kind, "choices": choices} | usage | more)

    def _choice(self, piece: Piece) -> Json:
        choice, is_first = piece.choice, piece.choice not in self._begun
        self._begun.add(choice)
        found = {"index": choice.index, **self._text(piece, is_first), "finish_reason": piece.end}
        found["logprobs"] = None if self.request.alternatives is None else self._scores(piece, is_first)
        if self.request.return_token_ids and piece.end:
            found |= {"prompt_token_ids": choice.continuation.prompt.ids, "token_ids": choice.continuation.new}
        return found

    def _text(self, piece: Piece, is_first: bool) -> Json:
        raise NotImplementedError

    def _scores(self, piece: Piece, is_first: bool) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        texts = self.job.texts
        read, new = sum(len(text.prompt.ids) for text in texts[:: self.request.n]), sum(len(text.new) for text in texts)
        return {"usage": {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}}

    def _captured(self) -> Json:
        return {"activations": dataset_of(self.job.texts).to_dict(data="array")} if self.request.capture else {}


class CompletionReply(Reply):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    request: Completion

    def __init__(self, job: Job, vocabulary: Vocabulary, marks: Json) -> None:
        super().__init__(job, vocabulary, marks)
        self._prompts: dict[int, str] = {}

    def _text(self, piece: Piece, is_first: bool) -> Json:
        return {"text": self._prompt(piece.choice) + piece.text if is_first and self.request.echo else piece.text}

    def _scores(self, piece: Piece, is_first: bool) -> Json:
        choice, text, start = piece.choice, piece.choice.continuation, len(self._prompt(piece.choice))
        rows: list[tuple[int, Score | None, int]] = []
        if is_first and self.request.echo:
            rows += zip(text.prompt.ids.tolist(), [None, *text.prompt_scores], self._offsets(choice), strict=True)
        rows += [(text.new[at], text.scores[at], start + choice.transcript.offsets[at]) for at in piece.tokens]
        return {
            "tokens": [self.vocabulary.text_of(token) for token, _, _ in rows],
            "token_logprobs": [None if score is None else _finite(score.log_prob) for _, score, _ in rows],
            "top_logprobs": [None if score is None else self._likeliest(token, score) for token, score, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _likeliest(self, token: int, score: Score) -> dict[str, float]:
        """With the token itself. Of two tokens that have the same text, the likelier stands."""
        found: dict[str, float] = {}
        for other, log_prob in (*score.top, (token, score.log_prob)):
            found.setdefault(self.vocabulary.text_of(other), _finite(log_prob))
        return found

    def _prompt(self, choice: Choice) -> str:
        if (number := choice.continuation.prompt.number) not in self._prompts:
            given = choice.prompt
            self._prompts[number] = given if isinstance(given, str) else self.vocabulary.decode(given)
        return self._prompts[number]

    def _offsets(self, choice: Choice) -> list[int]:
        """Where the prompt's tokens start in its text, which lacks those that the tokenizer put before it."""
        transcript, prompt = Transcript(self.vocabulary.decode), self._prompt(choice)
        decoded = "".join(map(transcript.add, choice.continuation.prompt.ids.tolist())) + transcript.finish()
        added = max(0, decoded.rfind(prompt))
        return [min(max(0, offset - added), len(prompt)) for offset in transcript.offsets]


class ChatReply(Reply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self, pieces: Iterable[Piece]) -> bytes:
        """The role comes in a chunk of its own. OpenAI's client would count a first chunk's log-probabilities twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        roles = b"".join(self._chunk([{"index": choice.index} | opening]) for choice in self.job.choices)
        return roles + self.chunks(pieces)

    def _text(self, piece: Piece, is_first: bool) -> Json:
        content = {"content": piece.text}
        return {"delta": content} if self.request.stream else {"message": {"role": "assistant"} | content}

    def _scores(self, piece: Piece, is_first: bool) -> Json:
        text = piece.choice.continuation
        content = [
            self._entry(text.new[at], text.scores[at].log_prob)
            | {"top_logprobs": [self._entry(*other) for other in text.scores[at].top]}
            for at in piece.tokens
        ]
        return {"content": content}

    def _entry(self, token: int, log_prob: float) -> Json:
        text, own_bytes = self.vocabulary.text_of(token), self.vocabulary.bytes_of(token)
        return {"token": text, "logprob": _finite(log_prob), "bytes": list(own_bytes)}


def encode(value: Any) -> bytes:
    """JSON, with null for NaN. An array becomes Python's numbers only one row at a time."""
    return to_json(value, inf_nan_mode="null", fallback=_rows)


def event(value: Json) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def _rows(array: np.ndarray) -> Sequence[Any]:
    if array.ndim > 1:
        return list(array)
    return (np.nan_to_num(array, nan=np.nan) if array.dtype.kind == "f" else array).tolist()


def _finite(log_prob: float) -> float:
    return max(log_prob, _IMPOSSIBLE)
