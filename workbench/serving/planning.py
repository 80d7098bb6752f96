"""From a request to the texts that the token loop runs. All that can be refused beforehand is refused here."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..decoding.choosing import Cohort
from ..decoding.continuation import Continuation, Rules, stream_of
from ..hooks.scope import Hooks, Scope, as_context
from ..hooks.wiring import Wiring
from ..inputs.samples import Sample
from ..results.layout import Layout
from .edits import read_edits, require_effect, try_edits
from .errors import Refusal, blaming
from .jobs import Choice, Job
from .limits import Limits
from .penalties import Bias, Penalties
from .protocol import Chat, Completion, Generating
from .transcript import Transcript
from .vocabulary import Vocabulary

_COLDEST = 1e-6  # a lower temperature counts as 0, since dividing by it could overflow


class Planner:
    """`hooks` has the hooks of each name, and `longest` is the most tokens that a prompt and its reply may have."""

    def __init__(self, model: Any, hooks: Mapping[str, Hooks], limits: Limits, longest: int) -> None:
        self.model, self.limits, self.longest = model, limits, longest
        self.wirings = {name: _wiring_of(each, model) for name, each in hooks.items()}
        self.vocabulary = Vocabulary(model, longest)
        ends = getattr(model.generation_config, "eos_token_id", None)
        self._ends = frozenset(np.atleast_1d([] if ends is None else ends).tolist())

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.wirings:
            message = f"There is no model {name[:100]!r}. This server has {', '.join(map(repr, self.wirings))}."
            raise Refusal(message, "model", 404, "model_not_found")

    def plan(self, request: Completion | Chat) -> Job:
        self.require_model(request.model)
        prompts, samples = self._prompts(request)
        for name in (name for sample in samples for name in sample.extras):
            raise Refusal(f"The tokenizer gives this prompt {name}, and the server passes on only ids.", "prompt")
        mosts = [self._most(request, sample) for sample in samples]
        wiring, layout = self._wiring(request, samples, max(mosts)), self._layout(request)
        if layout is not None:
            layout.mark_edits(wiring)
        scores_prompt = isinstance(request, Completion) and request.echo and request.alternatives is not None
        size = self._size(request, samples, mosts, layout, scores_prompt)
        rules, biases, vocabulary = self._rules(request), self._biases(request), self.vocabulary
        seed = secrets.randbits(63) if request.seed is None else request.seed

        choices: list[Choice] = []
        for prompt, sample, most in zip(prompts, samples, mosts, strict=True):
            for repeat in range(request.n):
                text = Continuation(
                    sample,
                    most=most,
                    rules=rules,
                    # Without a seed, a prompt that is sent twice gets two texts.
                    stream=stream_of(seed, sample.ids, len(choices) if request.seed is None else repeat),
                    wiring=wiring,
                    layout=layout,
                    alternatives=request.alternatives,
                    scores_prompt=scores_prompt,
                )
                if processors := _processors(request, biases, len(sample.ids)):
                    Cohort([text], processors)
                transcript = Transcript(vocabulary.decode, sample.ids.tolist(), request.stop, vocabulary.special_ids)
                choices.append(Choice(len(choices), prompt, text, transcript))
        return Job(request, choices, size)

    def _prompts(self, request: Completion | Chat) -> tuple[list[Any], list[Sample]]:
        prompts = request.prompts if isinstance(request, Completion) else [""]
        if (count := len(prompts) * request.n) > self.limits.max_queue:
            raise Refusal(
                f"The request asks for {count:,} texts, and this server's queue holds {self.limits.max_queue:,}.",
                "n" if request.n > 1 else "prompt",
            )
        if isinstance(request, Chat):
            return prompts, [self.vocabulary.of_chat(request.messages)]
        for ids in prompts:
            if isinstance(ids, list):
                self.vocabulary.require_known(ids, "prompt")
        return prompts, self.vocabulary.samples(prompts, "prompt")

    def _most(self, request: Generating, sample: Sample) -> int:
        length = len(sample.ids)
        most = max(1, self.longest - length) if request.most is None else request.most
        if length + most > self.longest:
            remedy = f", or ask for max_tokens={self.longest - length} at most" if length < self.longest else ""
            raise Refusal(
                f"Prompt {sample.number} has {length:,} tokens, and with {most:,} more it would pass this server's "
                f"context of {self.longest:,}. Shorten it{remedy}.",
                "messages" if isinstance(request, Chat) else "prompt",
                code="context_length_exceeded",
            )
        return most

    def _wiring(self, request: Generating, samples: Sequence[Sample], most: int) -> Wiring:
        wiring = self.wirings[request.model]
        with blaming("model"):
            try_edits(wiring, samples, most, self.model)
        if not request.edits:
            # Requests with one wiring go through its hooks together, and each numbers its prompts from 0. So an edit
            # that looks samples up on the host gets a wiring for each request.
            looks_up = any(not (hook.is_users or hook.is_replayable()) for _, hook in wiring.hooks())
            return wiring + Wiring() if looks_up else wiring
        with blaming("edits"):
            added = _wiring_of(read_edits(request.edits, self.model), self.model)
            require_effect(added, len(samples), self.model)
            try_edits(added, samples, most, self.model)
        return wiring + added

    def _layout(self, request: Generating) -> Layout | None:
        if not request.capture:
            return None
        with blaming("capture"):
            layout = Layout(self.model, request.capture, request.layers)
            for path in (variable for variable in layout.variables if variable.dims is None):
                raise ValueError(f"A request can capture only named variables, whose size is known, and not {path}.")
        layout.token_texts = self.vocabulary.token_texts
        return layout

    def _size(
        self,
        request: Generating,
        samples: Sequence[Sample],
        mosts: Sequence[int],
        layout: Layout | None,
        scores_prompt: bool,
    ) -> int:
        """In bytes, as float32, with every text at its longest."""
        lengths = [len(sample.ids) + most for sample, most in zip(samples, mosts, strict=True)]
        values = 0 if layout is None else sum(lengths) * layout.values_per_token(max(lengths))
        if request.alternatives is not None:
            values += sum(lengths if scores_prompt else mosts) * (request.alternatives + 1)
        if (size := 4 * values * request.n) > self.limits.max_capture_bytes:
            raise Refusal(
                f"With every text at its longest, the activations and log-probabilities would take {size:,} bytes, and "
                f"this server's limit is {self.limits.max_capture_bytes:,}. Lower max_tokens, or ask for less.",
                "logprobs" if layout is None else "capture",
            )
        return size

    def _rules(self, request: Generating) -> Rules:
        # A special token is not in the text, so as a stop string it is found by its id.
        special = self.vocabulary.special
        ends = frozenset(special[stop] for stop in request.stop if stop in special)
        ends |= frozenset() if request.ignore_eos else self._ends
        if request.temperature < _COLDEST:
            return Rules(ends=ends, samples=False, warpers=())
        warpers = [
            TemperatureLogitsWarper(request.temperature) if request.temperature != 1 else None,
            TopKLogitsWarper(request.top_k) if request.top_k > 0 else None,
            TopPLogitsWarper(request.top_p) if request.top_p < 1 else None,
            MinPLogitsWarper(request.min_p) if request.min_p else None,
        ]
        return Rules(ends=ends, samples=True, warpers=tuple(warper for warper in warpers if warper is not None))

    def _biases(self, request: Generating) -> dict[int, float]:
        for token, bias in request.logit_bias.items():
            if not (token.removeprefix("-").isdecimal() and type(bias) in (int, float) and -100 <= bias <= 100):
                raise Refusal("`logit_bias` maps token ids to numbers from -100 to 100.", "logit_bias")
        with blaming("logit_bias"):
            biases = {int(token): float(bias) for token, bias in request.logit_bias.items()}
        self.vocabulary.require_known(biases, "logit_bias")
        return biases


def _processors(request: Generating, biases: Mapping[int, float], prompt_length: int) -> list[Any]:
    processors: list[Any] = [Bias(biases)] if biases else []
    if request.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(request.repetition_penalty))
    if request.presence_penalty or request.frequency_penalty:
        processors.append(Penalties(request.presence_penalty, request.frequency_penalty, prompt_length))
    return processors


def _wiring_of(hooks: Hooks, model: nn.Module) -> Wiring:
    wiring = Scope(as_context(hooks, model), model).wiring(model)
    for point in (point for point in wiring.sites if point.variable.looks_ahead):
        raise ValueError(f"A hook on {point} needs tokens that are yet to come, and would change no token.")
    return wiring
