"""Whether a generation speculates, and with which draft."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import has_torch_hooks
from ..anatomy.probing import transformer_in
from ..anatomy.variables import V
from ..engine.shortcuts import Shortcuts, context_length
from ..engine.speculation import Drafted, Speculation
from ..hooks.hook import Edit
from ..hooks.scope import active_wiring
from ..weights.offload import streamer_of

_FEWEST_TOKENS = 8  # to be worth rounding the weights for
_OTHER_LOOPS = (
    "assistant_model assistant_early_exit prompt_lookup_num_tokens use_mtp custom_generate guidance_scale "
    "output_attentions output_hidden_states cache_implementation"
)
_SHAPING = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}


@dataclass(frozen=True)
class Drafter:
    model: nn.Module
    draft: nn.Module | None  # None: the model's own low-bit weights
    setting: Callable[[str], Any]
    tally: Drafted

    @classmethod
    def chosen(
        cls, model: nn.Module, draft: Any, setting: Callable[[str], Any], prompts: int, captured: Sequence[str]
    ) -> "Drafter | None":
        """`draft` is None (where it pays and nothing could tell), False, True (its own) or a model."""
        if not (draft is None or isinstance(draft, bool | nn.Module)):
            raise TypeError(f"`draft` is True, False or a model, such as wb.load({draft!r}).")
        bits = getattr(streamer_of(model), "draft_bits", 0)
        pays = bits and prompts == 1 and not setting("do_sample") and (setting("max_new_tokens") or 0) >= _FEWEST_TOKENS
        if draft is False or (draft is None and not pays):
            return None
        other = draft if isinstance(draft, nn.Module) else None
        fault = _fault(model, setting, captured) or (_fault_of(other, model) if other is not None else None)
        if other is None and not bits:
            fault = "it has no low-bit copy, which only an offloaded model on a CPU keeps, if its budget has room"
        elif other is None and torch.is_autocast_enabled("cpu"):
            fault = "autocast would read the true weights for each guess"
        if fault and draft is not None:
            raise ValueError(f"This generation cannot use a draft: {fault}.")
        by = f"its own {bits}-bit weights" if other is None else str(transformer_in(other).name_or_path)
        return None if fault else cls(model, other, setting, Drafted(by or type(other).__name__))

    @contextmanager
    def running(self, prompt: Sequence[int], ends: Sequence[int], reads_last: bool) -> Iterator[None]:
        total = len(prompt) + new if (new := self.setting("max_new_tokens")) else self.setting("max_length")
        limits = [total - (not reads_last), Shortcuts(self.model, anatomy_of(self.model)).longest_packed]
        limits += [] if self.draft is None else [context_length(self.draft) or total]
        with Speculation(self.model, self.draft, self._choice(), ends, self.tally).running(prompt, min(limits)):
            yield

    def _choice(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The loop's usual ways to pick a token. Any other only makes the guesses worse."""
        samples = self.setting("do_sample")
        given = {name: self.setting(name) for name in _SHAPING if samples or name == "repetition_penalty"}
        if samples and given["top_k"] is None:
            given["top_k"] = 50  # transformers' default
        active = {name: value for name, value in given.items() if value and (value != 1 or name == "top_k")}
        shape = transformers.LogitsProcessorList(_SHAPING[name](value) for name, value in active.items())

        def choose(tokens: Any, logits: Any) -> Tensor:
            scores = shape(tokens, logits)
            return torch.multinomial(scores.softmax(-1), 1) if samples else scores.argmax(-1)

        return choose


def _fault(model: nn.Module, setting: Callable[[str], Any], captured: Sequence[str]) -> str | None:
    if has_torch_hooks(model) or not all(isinstance(hook, Edit) for _, hook in active_wiring(model).hooks()):
        return "a function of your own is hooked in, and would see guessed tokens; steer and ablate are fine"
    if V.PRE_MASK_ATTN_WEIGHTS in captured:
        return "pre_mask_attn_weights would hold the scores of guessed tokens"
    if max(setting("num_beams") or 1, setting("num_return_sequences") or 1) > 1 or setting("use_cache") is False:
        return "it needs a KV cache, and one sequence for each prompt"
    if other := next((name for name in _OTHER_LOOPS.split() if setting(name)), None):
        return f"it does not go with {other}"
    return Shortcuts(model, anatomy_of(model)).fault("speculation")


def _fault_of(draft: nn.Module, model: nn.Module) -> str | None:
    own, other = (getattr(each, "tokenizer", None) for each in (model, draft))
    if draft is model:
        return "the draft is the model itself; for its low-bit copy, pass draft=True"
    if own is not None and other is not None and own.get_vocab() != other.get_vocab():
        return "the draft has another vocabulary"
    fault = Shortcuts(draft, anatomy_of(draft)).fault("speculation")
    return fault and f"in the draft, {fault}"
