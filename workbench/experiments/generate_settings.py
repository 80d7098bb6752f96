"""What one generation is asked for, and what of that is refused before it starts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import StopStringCriteria

from ..anatomy.attention import cache_among
from ..anatomy.variables import Point, V
from ..engine.shortcuts import context_length
from ..room import require_memory
from .footprint import float_size, require_pass
from .inputs import Sample
from .layout import Layout

_NEW_TOKENS = 20  # transformers' own default
_AS_IF_UNSET = {"guidance_scale": 1, "cache_implementation": "dynamic"}


class Settings:
    """The options of one call, over the model's own generation config."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"A {type(model).__name__} cannot generate text. Load a causal language model.")
        self.model, self.options = model, options
        if "attention_mask" in options:
            raise TypeError("Pass the mask with its ids, as the prompts: {'input_ids': ids, 'attention_mask': mask}.")
        if options.get("use_cache", True) is None:
            del options["use_cache"]  # transformers would keep a cache, and yet feed it every token again at each step
        self.cache = cache_among((), options)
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

    def stopping_criteria(self) -> list[Any]:
        return [*self.criteria, *([StopStringCriteria(self.tokenizer, self.stop_strings)] if self.stop_strings else [])]

    @property
    def counts_padding(self) -> bool:
        """Whether an option would take padding for tokens, and so make a text depend on the other prompts."""
        return bool(self.given("max_length") or self["min_length"] or self["no_repeat_ngram_size"])

    def new_tokens(self, prompt_length: int) -> int:
        """At most."""
        return self["max_new_tokens"] or (self.given("max_length") or 0) - prompt_length

    def uses(self, name: str) -> bool:
        return bool(self[name]) and self[name] != _AS_IF_UNSET.get(name)

    def refuse(self, name: str, reason: str) -> None:
        if self.uses(name):
            raise ValueError(f"{name} does not go with hooks or capture: {reason}.")

    def check(self, samples: Sequence[Sample], batch_size: int, layout: Layout | None) -> None:
        if self["token_healing"]:
            raise ValueError(
                "token_healing changes the prompt, so the new tokens cannot be told from it. Use model.generate."
            )
        if layout is not None and self.cache is not None:
            raise ValueError("Capture covers the whole prompt, so it cannot start from a cache. Leave the cache out.")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        if self.options.get("streamer") is not None and len(samples) > 1:
            raise ValueError(f"A streamer follows one prompt, and there are {len(samples)}. Generate them one by one.")
        context, longest = context_length(self.model), max(samples, key=lambda sample: len(sample.ids))
        new = self.new_tokens(len(longest.ids))
        if context is not None and len(longest.ids) + new > context:
            raise ValueError(
                f"Prompt {longest.number} has {len(longest.ids)} tokens, and {new} more would pass the model's context "
                f"of {context}. Shorten it, or ask for max_new_tokens={context - len(longest.ids)} at most."
            )
        if layout is not None:
            self._check_room(samples, longest, layout)

    def _check_room(self, samples: Sequence[Sample], longest: Sample, layout: Layout) -> None:
        remedy = (
            "Lower max_new_tokens, capture fewer layers, or generate first and then wb.capture(..., to=) the texts."
        )
        lengths = [len(sample.ids) + self.new_tokens(len(sample.ids)) for sample in samples]
        rows, itemsize = sum(lengths) * (self["num_return_sequences"] or 1), float_size(self.model)
        result = rows * layout.values_per_token(max(lengths)) * max(4, itemsize)
        # The result is a copy: of what the steps recorded, which lacks the keys yet to come, or of the batches.
        recorded = rows * layout.values_per_token(min(lengths) // 2) * itemsize
        require_memory(result + recorded, "The capture, with every sequence at its longest,", remedy)
        # The loss is worked out from recorded logits.
        points = {Point(V.LOGITS) if point.variable == V.UNREDUCED_LOSS else point for point in layout.sites}
        what = f"The pass over prompt {longest.number} ({len(longest.ids):,} tokens)"
        require_pass(self.model, layout.anatomy, points, len(longest.ids), what, "Shorten it, or capture fewer layers.")
