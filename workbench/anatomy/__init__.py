"""Where each variable lives in a model, found by watching it run and checked on its own numbers."""

import threading
from collections.abc import Container
from functools import partial
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn

from ..variables.names import V
from ..variables.variable import Point
from .check import Check
from .discovery import discover
from .head_check import check_head_outputs, propose_head_outputs
from .internals import ATTENTION_SETTING, is_compiled
from .models import is_encoder_decoder, text_config
from .overrides import own_method
from .parallel import is_split
from .running import is_out_of_memory, main_output, run_on
from .sites import Anatomy
from .tracing import Trace
from .trials import made_up_tokens, undisturbed
from .widening import is_widening

# By whether the model is widened to float32, since its code may then take other branches.
_known: dict[bool, WeakKeyDictionary[nn.Module, tuple[int, Anatomy]]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}
_lock = threading.RLock()


def anatomy_of(model: nn.Module) -> Anatomy:
    """The checked anatomy of a model. It is worked out once, and again if its modules, config or dtype change."""
    require_eager(model)
    with _lock:
        build, known = _build_of(model), _known[is_widening()]
        if model not in known or known[model][0] != build:
            known[model] = build, undisturbed(model, lambda: _examine(model))
        return known[model][1]


def anatomy_with(model: nn.Module, variables: Container[str]) -> Anatomy:
    """The same, for a caller who asks about these variables. Until one asks, `head_output` is not computed at all."""
    anatomy = anatomy_of(model)
    if V.HEAD_OUTPUT not in variables:
        return anatomy
    # Its check measures a scale, which the model may keep in an attribute that the user changes.
    numbers = [repr(x) for module in model.modules() for x in vars(module).values() if type(x) in (int, float)]
    with _lock:
        if anatomy.head_outputs_checked_with != numbers:
            undisturbed(model, partial(check_head_outputs, model, anatomy))
            anatomy.head_outputs_checked_with = numbers
    return anatomy


def require_eager(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a model (a torch.nn.Module), not a {type(model).__name__}. Load one with wb.load.")
    if is_compiled(model):
        raise ValueError("Hooks cannot fire in a compiled model. Use the model as it was before torch.compile.")


def _build_of(model: nn.Module) -> int:
    weight = next(model.parameters(), None)
    kernel = getattr(text_config(model), ATTENTION_SETTING, None)
    settings = repr(getattr(text_config(model), "__dict__", None))
    forwards = (id(own_method(module, "forward")) for module in model.modules())
    return hash(
        (
            *map(id, model.modules()),
            *forwards,
            settings,
            kernel,
            is_split(model),
            None if weight is None else (weight.dtype, weight.device),
        )
    )


def _examine(model: nn.Module) -> Anatomy:
    if is_encoder_decoder(model):
        return Anatomy(
            reasons={Point(v): "an encoder-decoder model has two streams; hook its modules by path" for v in V}
        )
    # The position axis is recognised by its size, so that must be none of the model's own.
    sizes = {value for value in vars(text_config(model) or model).values() if isinstance(value, int)}
    split = is_split(model)
    sizes |= {size // dist.get_world_size() for size in sizes if split}
    length = next(n for n in (7, 11, 13, 17, 19, 23, 29) if sizes.isdisjoint((n, 2 * n)))
    ids = made_up_tokens(model, 2, length)
    ids[1, :-2] = ids[0, :-2]
    outputs: list[Tensor] = []

    def run(use_cache: bool, ids: Tensor) -> None:
        outputs.append(main_output(run_on(model, ids, use_cache=use_cache)))

    for use_cache in (True, False):  # the cache only serves to find where keys and values enter it
        try:
            trace = Trace(model, ids, partial(run, use_cache), split)
            break
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"a forward pass on {length} token ids raised {error!r}"
    else:
        return Anatomy(reasons={Point(v): reason for v in V})
    anatomy = discover(model, trace)
    Check(model, anatomy, ids, outputs[0]).run()
    propose_head_outputs(anatomy)
    return anatomy
