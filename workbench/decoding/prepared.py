"""The logits processors and stopping criteria that transformers makes of a call's options, for our loop to run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from ..anatomy.trials import made_up_tokens, undisturbed
from ..engine.padding import padded_inputs
from ..inputs.samples import Sample
from .continuation import Processor
from .settings import Settings

# The options of sampling, and their processors. These come after all others, and read nothing but the scores.
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_h": transformers.TopHLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
_KEPT_BY_THE_LOOP = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


class Prepared(NamedTuple):
    """`processors` and `criteria` are for one batch of prompts. `warpers` follow the processors, and serve any row."""

    processors: list[Processor]
    warpers: tuple[Processor, ...]
    criteria: list[Any]


def prepared_for(settings: Settings, prompts: Sequence[Sample], repeats: int) -> Prepared:
    """For so many sequences of each prompt."""
    inputs = padded_inputs(settings.model, [prompt.row for prompt in prompts])
    options = settings.options_for(prompts, inputs["attention_mask"]) | {"streamer": None}
    options |= {"num_return_sequences": repeats} if repeats != settings.repeats else {}
    if not settings.uses("sequence_bias"):  # which might be infinite
        options |= {"min_length": 0, "min_new_tokens": None}  # the loop keeps these itself
    return _prepared(settings.model, inputs, options)


def warpers_of(settings: Settings) -> tuple[Processor, ...]:
    """They depend on no prompt. An encoder runs before they are made, so that is on a token that no hook sees."""
    model, options = settings.model, {name: settings[name] for name in WARPERS if settings.is_set(name)}
    options |= {"do_sample": True, "num_beams": 1, "max_new_tokens": 1, "max_length": None, "stop_strings": None}
    options |= {"min_length": None, "min_new_tokens": None, "pad_token_id": 0, "renormalize_logits": False}
    return undisturbed(model, lambda: _prepared(model, {"input_ids": made_up_tokens(model, 1, 1)}, options)).warpers


def _prepared(model: Any, inputs: dict[str, Tensor], options: dict[str, Any]) -> Prepared:
    def hand_over(model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, **_: Any) -> Any:
        raise _HandedOver(list(logits_processor), stopping_criteria)

    try:
        model.generate(**inputs, **options, custom_generate=hand_over)
    except _HandedOver as handed:
        processors, criteria = handed.args
    warpers: list[Processor] = []
    while processors and type(processors[-1]) in WARPERS.values():
        warpers.insert(0, processors.pop())
    others = [criterion for criterion in criteria if type(criterion) not in _KEPT_BY_THE_LOOP]
    return Prepared(processors, tuple(warpers), others)


class _HandedOver(BaseException):
    """It leaves `generate` at once, as a model's own may go on to read the sequences that a loop returns."""
