"""Whether a generation speculates, and with which draft."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..anatomy.caches import PlainCache
from ..anatomy.models import transformer_in
from ..anatomy.parallel import is_split
from ..engine.engine import Engine
from ..hooks.passes import LOSS
from ..inputs.samples import Sample
from ..variables.names import V
from .checks import fault_alone, shares_cache
from .settings import Settings
from .speculation import Speculation
from .suitability import Suitability

_FEWEST_TOKENS = 8  # to be worth rounding the weights for


@dataclass(frozen=True)
class Drafter:
    model: nn.Module
    draft: nn.Module | None  # None: the model's own low-bit weights
    name: str

    @classmethod
    def chosen(
        cls, engine: Engine, draft: Any, settings: Settings, samples: Sequence[Sample], captured: Sequence[str]
    ) -> Drafter | None:
        """The drafter that `generate`'s argument `draft` asks for. By default there is one only where it pays."""
        model = engine.model
        if not (draft is None or isinstance(draft, bool | nn.Module)):
            raise TypeError(f"`draft` is True, False or a model, such as wb.load({draft!r}).")
        bits = getattr(engine.streamer, "draft_bits", 0)
        if draft is False or (draft is None and not (bits and _suits_a_default(model, settings, samples))):
            return None
        other = draft if isinstance(draft, nn.Module) else None
        fault = _fault(engine, settings, samples, captured) or (_fault_of(other, model) if other is not None else None)
        if other is None and not bits:
            fault = "it has no low-bit copy, which only an offloaded model on a CPU keeps, given room and no neurons="
        elif other is None and torch.is_autocast_enabled("cpu"):
            fault = "autocast would read the true weights for each guess"
        if fault and draft is not None:
            raise ValueError(f"This generation cannot use a draft: {fault}.")
        by = f"its own {bits}-bit weights" if other is None else str(transformer_in(other).name_or_path)
        return None if fault else cls(model, other, by or type(other).__name__)

    def speculation(self) -> Speculation:
        return Speculation(self.model, self.draft, self.name)


def _suits_a_default(model: nn.Module, settings: Settings, samples: Sequence[Sample]) -> bool:
    is_long = len(samples) == 1 and settings.new_tokens(len(samples[0].ids)) >= _FEWEST_TOKENS
    # A pass over several tokens rounds differently. In 16 bits the best logits often tie, so the text would change.
    is_precise = all(weight.dtype in (torch.float32, torch.float64) for weight in model.parameters())
    return is_long and is_precise and not settings["do_sample"]


def _fault(engine: Engine, settings: Settings, samples: Sequence[Sample], captured: Sequence[str]) -> str | None:
    if engine.demands.sees_every_pass:
        return "a function of your own is hooked in, and would see guessed tokens; steer and ablate are fine"
    if engine.demands.may_lift_the_mask:
        return "an edit of post_mask_attn_weights or attn_probs lifts the causal mask, so tokens would see guesses"
    if V.PRE_MASK_ATTN_WEIGHTS in captured:
        return "pre_mask_attn_weights would hold the scores of guessed tokens"
    if max(settings["num_beams"] or 1, settings["num_return_sequences"] or 1) > 1 or settings["use_cache"] is False:
        return "it needs a KV cache, and one sequence for each prompt"
    if settings.cache is not None and PlainCache.of(settings.cache) is None:
        return f"the {type(settings.cache).__name__} that was passed cannot be taken back; pass a plain DynamicCache"
    if other := settings.not_for_own_loop or next((name for sample in samples for name in sample.extras), None):
        return f"it does not go with {other}"
    if settings.cache is not None and len(samples) > 1:
        return "a cache of your own serves one prompt"
    if LOSS in engine.wiring.sites:
        return "a hook on unreduced_loss would see guessed tokens"
    if is_split(engine.model):
        return "the ranks of a split model would each guess for themselves"
    suits, longest = Suitability(engine, shares_cache(engine)), max(map(settings.longest, samples))
    if longest > suits.longest:
        return f"the model changes how it encodes positions after {suits.longest:,} tokens"
    if longest <= suits.longest_shared and settings.cache is None:
        return None
    return engine.shortcuts.fault("speculation") or fault_alone(engine)


def _fault_of(draft: nn.Module, model: nn.Module) -> str | None:
    own, other = (getattr(each, "tokenizer", None) for each in (model, draft))
    if transformer_in(draft) is transformer_in(model):
        return "the draft is the model itself; for its low-bit copy, pass draft=True"
    if not hasattr(transformer_in(draft), "generate"):
        return f"the draft is a {type(draft).__name__}, which has no language-model head; pass a causal language model"
    if own is not None and other is not None and own.get_vocab() != other.get_vocab():
        return "the draft has another vocabulary"
    engine = Engine(draft, ())
    fault = engine.shortcuts.fault("speculation") or fault_alone(engine)
    return fault and f"in the draft, {fault}"
