"""What one generation is asked for, and what of that is refused before it starts."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, MaxLengthCriteria, StopStringCriteria

from ..anatomy.attention import cache_among
from ..anatomy.models import context_length, float_size, is_encoder_decoder, transformer_in
from ..execution.session import Session
from ..hooks.tokens import cached_length, for_each_row
from ..inputs.samples import Sample
from ..results.layout import Layout
from ..room import require_memory
from ..variables.names import V
from ..variables.variable import Point
from .choosing import NO_TOKEN

_NEW_TOKENS = 20  # transformers' own default
_AS_IF_UNSET = {
    "guidance_scale": 1,
    "cache_implementation": "dynamic",
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "num_beams": 1,
}
_NOT_WITH_HOOKS = {
    "assistant_early_exit": "its drafts skip layers that may be hooked",
    "guidance_scale": "it runs the model on a second prompt in between",
}
# Each of these needs a loop of transformers'.
_OTHER_LOOPS = (
    *("num_beams", "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp", "custom_generate"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
)
# And these ask for what only its plain loop does.
_OTHER_STEPS = (
    *("guidance_scale", "cache_implementation", "prefill_chunk_size", "synced_gpus"),
    *("output_attentions", "output_hidden_states", "output_scores"),
)
_NO_INPUTS = {"generation_config", "logits_processor", "prefix_allowed_tokens_fn", "streamer", *_OTHER_LOOPS}
# Prompts of different lengths share a batch only under these options. Any other might count or read the padding.
_BLIND_TO_PADDING = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens", "renormalize_logits", "remove_invalid_values"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_eos_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "disable_compile", "compile_config", "streamer"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("generation_config", "prefix_allowed_tokens_fn", "transformers_version", "_from_model_config"),
}
# In an encoder-decoder model these read the decoder's tokens, which have no padding.
_OF_THE_DECODER = {
    *("max_length", "min_length", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "forced_bos_token_id"),
    *("logits_processor", "decoder_input_ids"),
}


class Settings:
    """The options of one call on so many `prompts`, over the model's own generation config."""

    def __init__(
        self, model: Any, options: dict[str, Any], prompts: int, batch_size: int | None = None, log_probs: bool = False
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        if not hasattr(model, "generate"):
            raise TypeError(f"A {type(model).__name__} cannot generate text. Load a causal language model.")
        self.model, self.options, self.has_encoder = model, options, is_encoder_decoder(model)
        if (
            reads := getattr(transformer_in(model), "main_input_name", "input_ids")
        ) != "input_ids" and self.has_encoder:
            raise TypeError(f"This model reads {reads}, not text. Call model.generate with pctx= for your hooks.")
        if "attention_mask" in options:
            raise TypeError("Pass the mask with its ids, as the prompts: {'input_ids': ids, 'attention_mask': mask}.")
        if options.get("use_cache", True) is None:
            del options["use_cache"]  # transformers would keep a cache, and yet feed it every token again at each step
        self.cache, self._prompts = cache_among((), options), prompts
        self.batch_size, self.gives_log_probs, self.repeats = batch_size, log_probs, self["num_return_sequences"] or 1
        self.rows = None if batch_size is None else batch_size * self.repeats
        self.criteria = list(options.pop("stopping_criteria", None) or ())
        self.stop_strings = self["stop_strings"]
        self.tokenizer: Any = options.pop("tokenizer", None) or getattr(model, "tokenizer", None)
        options["stop_strings"] = None
        if self.given("max_length") is None:
            options["max_new_tokens"] = next(n for n in (self["max_new_tokens"], _NEW_TOKENS) if n is not None)
        self.ends = np.atleast_1d([] if self["eos_token_id"] is None else self["eos_token_id"])
        if self["pad_token_id"] is None:
            options["pad_token_id"] = int(self.ends[0]) if len(self.ends) else 0

    def given(self, name: str) -> Any:
        return self.options.get(name, getattr(self.options.get("generation_config"), name, None))

    def __getitem__(self, name: str) -> Any:
        is_given = name in self.options or self.given(name) is not None
        return self.given(name) if is_given else getattr(self.model.generation_config, name, None)

    def is_set(self, name: str) -> bool:
        """Whether it has a value of its own, even None, in place of transformers' default."""
        return name in self.options or self[name] is not None

    @property
    def not_for_own_loop(self) -> str | None:
        """The first option that only transformers' loop can follow, apart from a cache to go on from."""
        known = {*GenerationConfig().to_dict(), *_NO_INPUTS, *_OTHER_STEPS}
        inputs = (
            name for name, x in self.options.items() if name not in known and x is not None and x is not self.cache
        )
        no_cache = ["use_cache=False"] if self["use_cache"] is False else []
        return next(itertools.chain(filter(self.uses, _OTHER_LOOPS + _OTHER_STEPS), inputs, no_cache), None)

    @property
    def needs_batches(self) -> bool:
        """Whether there is code that expects the same rows from step to step, and may keep a state of them."""
        options = ("logits_processor", "max_time", "watermarking_config")
        return bool(self.criteria) or self.options.get("streamer") is not None or any(map(self.uses, options))

    @property
    def samples_by_streams(self) -> bool:
        """Whether each sequence can draw from its own stream in a batch of transformers' loop."""
        return bool(self["do_sample"]) and not any(map(self.uses, (*_OTHER_LOOPS, "watermarking_config")))

    @cached_property
    def at_string(self) -> StopStringCriteria | None:
        return StopStringCriteria(self.tokenizer, self.stop_strings) if self.stop_strings else None

    def stopping_criteria(self, mask: Tensor) -> list[Any]:
        if (at_string := self.at_string) is None:
            return self.criteria
        is_padding = (mask == 0) & (not self.has_encoder)

        def at_string_of_own_tokens(ids: Any, scores: Any, **options: Any) -> Tensor:
            hidden = F.pad(for_each_row(is_padding, ids), (0, ids.shape[1] - mask.shape[1]))
            return at_string(ids.masked_fill(hidden, NO_TOKEN), scores, **options)

        return [*self.criteria, at_string_of_own_tokens]

    @property
    def counts_padding(self) -> bool:
        """Whether an option might take padding for tokens, and so make a text depend on the other prompts."""
        names = {*GenerationConfig().to_dict(), *self.options} - _BLIND_TO_PADDING
        names -= _OF_THE_DECODER if self.has_encoder else set()
        is_in_use = any(self.given(name) if name == "max_length" else self.uses(name) for name in names)
        return is_in_use or any(isinstance(criterion, MaxLengthCriteria) for criterion in self.criteria)

    def options_for(self, batch: Sequence[Sample], mask: Tensor) -> dict[str, Any]:
        """The options for some of the prompts. Those that are about each prompt are told which these are."""
        numbers, options = [sample.number for sample in batch], dict(self.options)
        options |= {name: x[numbers] for name, x in options.items() if _has_rows(x, self._prompts)}
        if (allowed := options.get("prefix_allowed_tokens_fn")) is not None:
            starts = [0] * len(batch) if self.has_encoder else (mask == 0).sum(1).tolist()
            options["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(numbers[row], ids[starts[row] :])
        return options

    def first_new_column(self, options: dict[str, Any], width: int) -> int:
        """Of what `generate` returns for prompts that are `width` wide. A decoder starts from tokens of its own."""
        if not self.has_encoder or (given := options.get("decoder_input_ids")) is None:
            return 1 if self.has_encoder else width
        start = next(token for token in (self["decoder_start_token_id"], self["bos_token_id"]) if token is not None)
        return given.shape[1] + bool((given[:, 0] != start).all())

    def new_tokens(self, prompt_length: int) -> int:
        """At most."""
        if (most := self["max_new_tokens"]) is not None:
            return most
        return (self.given("max_length") or 0) - (1 if self.has_encoder else prompt_length)

    def uses(self, name: str) -> bool:
        value = self[name]
        if isinstance(value, Tensor) or name.endswith("_token_id"):
            return value is not None
        return bool(value) and value != _AS_IF_UNSET.get(name)

    @property
    def users_objects(self) -> list[Any]:
        return [self.criteria, self.options.get("logits_processor"), self.options.get("prefix_allowed_tokens_fn")]

    def check(self, session: Session, samples: Sequence[Sample], layout: Layout | None) -> None:
        if layout is not None or session.engine.wiring.sites:
            self.options["disable_compile"] = True
            for name in filter(self.uses, _NOT_WITH_HOOKS):
                raise ValueError(f"{name} does not go with hooks or capture: {_NOT_WITH_HOOKS[name]}.")
        if self["token_healing"]:
            raise ValueError(
                "token_healing changes the prompt, so the new tokens cannot be told from it. Use model.generate."
            )
        if self.repeats > 1 and not (self["do_sample"] or self.uses("num_beams") or self.uses("custom_generate")):
            raise ValueError(
                f"num_return_sequences={self.repeats} needs do_sample=True or num_beams: greedy texts are all the same."
            )
        if layout is not None and self.cache is not None:
            raise ValueError("Capture covers the whole prompt, so it cannot start from a cache. Leave the cache out.")
        held, shortest = cached_length(self.cache) or 0, min(samples, key=lambda sample: len(sample.ids))
        if held >= len(shortest.ids) and not self.has_encoder:
            raise ValueError(
                f"The cache holds {held} tokens, and prompt {shortest.number} has {len(shortest.ids)}. A prompt must "
                "repeat the cache's tokens and go on. Generation adds to a cache, so pass a copy to use it again."
            )
        if layout is not None and self.has_encoder:
            raise ValueError(
                "An encoder-decoder model has two sequences of tokens, and a capture has one. Read its modules "
                "with a Hook."
            )
        if self.options.get("streamer") is not None and len(samples) > 1:
            raise ValueError(f"A streamer follows one prompt, and there are {len(samples)}. Generate them one by one.")
        context, longest = context_length(self.model), max(samples, key=lambda sample: len(sample.ids))
        new = self.new_tokens(len(longest.ids))
        read = 1 if self.has_encoder else len(longest.ids)
        if context is not None and read + new > context:
            raise ValueError(
                f"Prompt {longest.number} has {len(longest.ids)} tokens, and {new} more would pass the model's context "
                f"of {context}. Shorten it, or ask for max_new_tokens={context - read} at most."
            )
        if new < 1:
            raise ValueError(
                f"Prompt {longest.number} has {len(longest.ids)} tokens, and no room for more under max_length or "
                "max_new_tokens. Ask for max_new_tokens=1 at least."
            )

    def longest(self, sample: Sample) -> int:
        """The most tokens of a prompt and its reply."""
        return len(sample.ids) + self.new_tokens(len(sample.ids))

    def require_room(self, session: Session, samples: Sequence[Sample], layout: Layout, remedy: str) -> None:
        """For the capture of these prompts in memory."""
        lengths, longest = list(map(self.longest, samples)), max(samples, key=lambda sample: len(sample.ids))
        rows, itemsize = sum(lengths) * self.repeats, float_size(self.model)
        result = rows * layout.values_per_token(max(lengths)) * max(4, itemsize)
        # The result is a copy: of what the steps recorded, which lacks the keys yet to come, or of the batches.
        recorded = rows * layout.values_per_token(min(lengths) // 2) * itemsize
        require_memory(result + recorded, "The capture, with every sequence at its longest,", remedy)
        # The loss is worked out from recorded logits.
        points = {Point(V.LOGITS) if point.variable == V.UNREDUCED_LOSS else point for point in layout.sites}
        session.require_pass(points, longest.row, "Shorten it, or capture fewer layers.")


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) == count
