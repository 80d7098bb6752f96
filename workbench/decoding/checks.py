"""Whether the token loop gives a model's own logits: on made-up tokens once, and on some real ones for each call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.models import is_encoder_decoder, transformer_in
from ..anatomy.overrides import own_method
from ..anatomy.parallel import true_on_all
from ..anatomy.rounding import agree, tolerance
from ..anatomy.sites import NotFoundError
from ..anatomy.trials import made_up_tokens, undisturbed
from ..engine.batches import plain_batch
from ..engine.engine import Engine
from ..engine.packing import Bank
from ..engine.padding import force_made_up_token, forced_logits, padded_inputs
from ..hooks.passes import LOSS
from ..inputs.rows import Row
from ..inputs.samples import Sample
from .choosing import Cohort
from .continuation import Continuation, Rules
from .suitability import FEWEST_REPLAYS, Suitability
from .token_loop import TokenLoop

_TAIL = 12  # tokens of a real prompt that are tried


def shares_cache(engine: Engine) -> bool:
    """Whether texts can run together. Hooks that could let a token see the cache's unused room rule it out."""
    is_allowed = engine.takes("packing") and not engine.demands.may_lift_the_mask
    return is_allowed and _fault(engine, shared=True) is None


def fault_of(engine: Engine) -> str | None:
    """Why not even one text at a time can run in the loop, or None."""
    if LOSS in engine.wiring.sites:
        return "a hook on unreduced_loss needs tokens that are yet to come"
    return None if shares_cache(engine) else fault_alone(engine)


def fault_alone(engine: Engine) -> str | None:
    """Why a text cannot run on a cache of the model's own, or None."""
    return _fault(engine, shared=False)


def mixed_loop(engine: Engine, rows: int | None = None) -> TokenLoop:
    """A loop for texts that come at any time, with hooks and captures of their own. `fault_of` must find no fault."""
    confirm = partial(packs_alike, engine, list(made_up_tokens(engine.model, 2, _TAIL).cpu().numpy()))
    return TokenLoop(Suitability(engine, shares_cache(engine), confirm, is_mixed=True), rows)


def packs_alike(engine: Engine, prompts: Sequence[np.ndarray]) -> bool:
    """Whether the end of one prompt gets the same logits alone as packed between others, on the model as it is now."""
    first, other = (Row(0, ids[-_TAIL:]) for ids in (max(prompts[:8], key=len), prompts[-1][-3:]))

    def trial() -> bool:
        bare = Engine(engine.model, ())
        alone, packed = bare.run(plain_batch([first], bare.device)), bare.run(bare.pack([other, first, other], Bank()))
        assert alone is not None
        assert packed is not None
        return bare.confirm([(packed[0, len(other.ids) : -len(other.ids)], alone[0])])

    fits = len(first.ids) + 2 * len(other.ids) <= engine.shortcuts.longest_packed
    return fits and true_on_all(engine.model, undisturbed(engine.model, trial))


def replays_alike(engine: Engine) -> bool:
    """Whether the model's step can be replayed as a graph, and then gives the same logits."""
    return engine.shortcuts.fault("replay", partial(_try, engine.model, [(0, FEWEST_REPLAYS + 1)], True, True)) is None


def _fault(engine: Engine, shared: bool) -> str | None:
    """On the shared cache, three texts take two rows, so that one starts while another runs."""
    trial = partial(_try, engine.model, [(0, 3), (1, 1), (1, 2)] if shared else [(0, 3)], shared)
    return engine.shortcuts.fault("shared_cache" if shared else "own_cache", trial)


def _try(model: Any, plans: Sequence[tuple[int, int]], shared: bool, replays: bool = False) -> bool:
    """Our loop against transformers'. All texts follow one sequence, as each pass counts on a large offloaded model.

    For each text, `plans` says how many of its new tokens come with the prompt, and how many steps follow.
    """
    if not hasattr(model, "generate") or is_encoder_decoder(model) or own_method(transformer_in(model), "generate"):
        raise NotFoundError("it is no plain decoder, or generates in a way of its own")
    ids, force = made_up_tokens(model, 1, 8)[0].cpu().numpy(), force_made_up_token(model)
    texts = [Continuation(Sample(0, np.append(ids, ids[:1].repeat(more)), {}), steps, Rules()) for more, steps in plans]
    seen: list[list[Tensor]] = [[] for _ in texts]

    def note(kept: list[Tensor], tokens: Tensor, scores: Tensor) -> Tensor:
        kept.append(scores[0].clone())
        return force(tokens, scores)

    for text, kept in zip(texts, seen, strict=True):
        Cohort([text], [partial(note, kept)])
    with TokenLoop(Suitability(Engine(model, ()), shared, replays_alike=lambda: replays), rows=2) as loop:
        loop.add(texts)
        while loop.is_busy:
            loop.step()
    logits = forced_logits(model, padded_inputs(model, [texts[0].prompt.row]), plans[0][1])
    expected = [logits[more:][:steps] for more, steps in plans]
    return agree(torch.stack([x for kept in seen for x in kept]), torch.cat(expected), tolerance(model))
