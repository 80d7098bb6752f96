"""The precision of a call: float32 on a 16-bit model, or the reason why that cannot be had."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NoReturn, get_args
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.overrides import TorchFunctionMode

from ..anatomy import anatomy_of, require_eager
from ..anatomy.internals import ATTENTION_SETTING, gathered_dtype, inner_tensors
from ..anatomy.models import input_device, text_config, transformer_in
from ..anatomy.operations import name_of, tensors_in
from ..anatomy.running import is_out_of_memory, run_on
from ..anatomy.sites import Anatomy
from ..anatomy.taps import Taps
from ..anatomy.trials import made_up_tokens, undisturbed
from ..anatomy.widening import NARROW, as_stored, is_narrow, placed_as_stored, widening
from .tf32 import without_tf32

Precision = Literal["float32", "model"]

_tried: WeakSet[Anatomy] = WeakSet()  # of the models that were seen to stay in float32


@contextmanager
def computing_in(precision: Precision, model: nn.Module) -> Iterator[str]:
    """Inside, this thread runs the model in that precision. Gives the name of the narrowest type that it then uses."""
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ValueError(f"`precision` is 'float32' or 'model', not {precision!r}.")
    require_eager(model)
    with ExitStack() as stack:
        stack.enter_context(widening(False))  # a hook in a widened call may make a call of its own
        kinds = {(weight.dtype, weight.device.type) for weight in model.parameters()}
        dtypes = {dtype for dtype, _ in kinds if dtype.is_floating_point and dtype.itemsize > 1} | _cast_by_fsdp(model)
        devices = {kind for _, kind in kinds} | {input_device(model).type}
        casting = [
            kind for kind in devices if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ]
        if precision == "model":
            dtypes |= {torch.get_autocast_dtype(kind) for kind in casting if dtypes != {torch.float64}}
        else:
            if not devices <= {"cpu", "mps", "meta"}:
                stack.enter_context(without_tf32())
            for kind in casting:
                stack.enter_context(torch.autocast(kind, enabled=False))
            if getattr(transformer_in(model), "is_quantized", False) or not dtypes.isdisjoint(NARROW):
                stack.enter_context(_widened(model))
                dtypes = {torch.float32}
        narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        yield str(narrowest).removeprefix("torch.")


def _cast_by_fsdp(model: nn.Module) -> set[torch.dtype]:
    modules = list(model.modules()) if dist.is_initialized() else []
    dtypes = [gathered_dtype(module) for module in modules if isinstance(module, FSDPModule)]
    dtypes += [each.mixed_precision.param_dtype for each in modules if isinstance(each, FullyShardedDataParallel)]
    return set(filter(None, dtypes))


@contextmanager
def _widened(model: nn.Module) -> Iterator[None]:
    _require_plain_weights(model)
    with ExitStack() as stack:
        stack.enter_context(placed_as_stored(model))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.dtype in NARROW and not buffer.is_meta:
                    stack.callback(_put_back, module, name, buffer)
        stack.enter_context(widening())
        if (anatomy := anatomy_of(model)) not in _tried:
            undisturbed(model, partial(_require_float32_throughout, model))
            _tried.add(anatomy)
        yield


def _put_back(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Some models, such as CTRL, replace a buffer in each pass by its cast to the type of the stream."""
    now = getattr(module, name, None)
    if (
        isinstance(now, Tensor)
        and now.dtype != buffer.dtype
        and torch.equal(now.to(buffer.device), buffer.to(now.dtype))
    ):
        setattr(module, name, buffer)


def _refuse(reason: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"This model cannot compute in float32: {reason}. {remedy}, or pass precision='model' to compute in the "
        "model's own precision, whose rounding can be as large as the effect of a head."
    )


def _require_plain_weights(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and any(x.dtype.itemsize == 1 and x.dtype != torch.bool for x in inner_tensors(weight)):
            _refuse(f"{name} is quantised", "Load it without quantisation")
    if getattr(transformer_in(model), "is_quantized", False):
        _refuse("it is quantised", "Load it without quantisation")
    if "flash" in (kernel := str(getattr(text_config(model), ATTENTION_SETTING, ""))):
        _refuse(f"its attention ({kernel}) takes only 16 bits", "Call model.set_attn_implementation('sdpa')")
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        _refuse("FSDP gathers its 16-bit weights by itself", "Load it whole or with tensor parallelism")
    if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in model.modules()):
        _refuse("DataParallel runs it on threads of its own", "Pass the model that it wraps, `model.module`")


def _require_float32_throughout(model: nn.Module) -> None:
    """One pass on made-up tokens shows the code that narrows values by itself, or that takes no float32."""
    ids, watch = made_up_tokens(model, 1, 3), _Narrowing()
    taps = Taps(model, {}, (1, 3), lambda _, x: x)
    taps.wrappers = {path: partial(watch.inside, path) for path, _ in model.named_modules()}
    try:
        with taps.installed(), watch:
            run_on(model, ids)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if _runs_as_stored(model, ids):
            _refuse(f"{watch.place} raised {error!r}", "Replace that layer")
    if watch.found is not None:
        _refuse(watch.found, "Load it with dtype='float32'")


def _runs_as_stored(model: nn.Module, ids: Tensor) -> bool:
    """A model that needs more than token ids fails in any precision, which says nothing about float32."""
    try:
        as_stored(run_on, model, ids)
    except Exception:
        return False
    return True


class _Narrowing(TorchFunctionMode):
    """Notes the first operation that makes a 16-bit tensor of wider ones."""

    def __init__(self) -> None:
        super().__init__()
        self.found: str | None = None
        self._paths = [""]

    @property
    def place(self) -> str:
        return self._paths[-1] or "its forward method"

    def inside(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._paths.append(path)
        result = forward(*args, **kwargs)
        self._paths.pop()  # after an error, the path stays
        return result

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        operands = args[:1] if name in ("view_as", "reshape_as", "expand_as") else args
        has_wide = (x.is_floating_point() and not is_narrow(x) for x in tensors_in(operands))
        if self.found is None and any(map(is_narrow, tensors_in(result))) and any(has_wide):
            self.found = f"{self.place} rounds its values to 16 bits, in `{name}`"
        return result
