"""The private parts of torch and transformers that we rely on, in one place. A test fails when one of them moves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .overrides import Override, own_method

# The attributes through which transformers' layers, and torch's `checkpoint_wrapper`, call `checkpoint`.
CHECKPOINT_FUNCTION, WRAPPERS_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func", "checkpoint_fn"
REPLICATE = "_replicate_for_data_parallel"
ATTENTION_SETTING = "_attn_implementation"
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default  # behind F.grouped_mm

# Hooks from these packages are part of how the model runs (weight norm, tensor parallelism, hidden-state recording).
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "workbench"}
# Modules from these are part of the model too: code that came with a checkpoint, and quantised layers.
_MODEL_LIBRARIES = _LIBRARIES | {"transformers_modules", "bitsandbytes", "torchao", "compressed_tensors", "gptqmodel"}
_OF_EVERY_MODULE = set(vars(nn.Module()))
_lock = threading.Lock()


def _package(hook: Any) -> str:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").partition(".")[0]


def users_hooks(model: nn.Module) -> list[tuple[dict[int, Any], int]]:
    tables: list[Any] = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    for module in model.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    return [(table, key) for table in tables for key, hook in tuple(table.items()) if _package(hook) not in _LIBRARIES]


def has_torch_hooks(model: nn.Module) -> bool:
    """Whether the user watches this model with torch's own hooks, which could tell that a shortcut was taken."""
    return bool(users_hooks(model))


def runs_users_code(model: nn.Module) -> bool:
    """Whether a module in `model` has a `forward` that is not from one of the libraries that build models."""
    packages = {_package_of_forward(kind) for kind in set(map(type, model.modules()))}
    packages |= {_package(method) for module in model.modules() if (method := own_method(module, "forward"))}
    return not packages <= _MODEL_LIBRARIES


def _package_of_forward(kind: Any) -> str:
    return next(base.__module__ for base in kind.__mro__ if "forward" in vars(base)).partition(".")[0]


class _Muted:
    """Stands in for a user's hook while any thread runs a trial. Through `func` it still counts as theirs."""

    def __init__(self, hook: Any) -> None:
        self.hook, self.func = hook, getattr(hook, "func", hook)
        self.threads: list[int] = []

    def __call__(self, *args: Any) -> Any:
        return None if threading.get_ident() in self.threads else self.hook(*args)


@contextmanager
def torch_hooks_muted(model: nn.Module) -> Iterator[None]:
    """Keep our trials from the user's own torch hooks. Those still fire for other threads."""
    thread, muted = threading.get_ident(), []
    try:
        with _lock:
            for table, key in users_hooks(model):
                hook = table[key] = table[key] if isinstance(table[key], _Muted) else _Muted(table[key])
                hook.threads.append(thread)
                muted.append((table, key, hook))
        yield
    finally:
        with _lock:
            for table, key, hook in muted:
                hook.threads.remove(thread)
                if not hook.threads and key in table:
                    table[key] = hook.hook


def run_recorders_last(module: nn.Module) -> None:
    """Let `output_hidden_states=True` see the edits of the forward hooks registered so far."""
    hooks: Any = module._forward_hooks
    for key in [key for key, hook in tuple(hooks.items()) if _package(hook) == "transformers"]:
        hooks.move_to_end(key)


def is_compiled(model: nn.Module) -> bool:
    """Whether `torch.compile` was applied to the model, a part of it, or its forward method."""
    return any(
        module._compiled_call_impl is not None or hasattr(own_method(module, "forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    ) or isinstance(model, torch._dynamo.OptimizedModule)


def recording_checkpoint() -> Any:
    """What tells the innermost checkpoint with `use_reentrant=False` that this thread is in from others, or None."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def is_in_autograd_function() -> bool:
    """Whether this thread is in the `forward` of an autograd function, as under any reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides its weights, its children, and what torch keeps in every module."""
    return {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE and not isinstance(x, Override)}


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` by the kernel that torch's compiler uses on a CPU. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def attention_with_totals(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU's kernel behind `F.scaled_dot_product_attention`, which also gives each query's log-sum-exp of scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def is_onednn_linear(op: Any) -> bool:
    return op.name() == "mkldnn::_linear_pointwise"


def is_grouped_product(op: Any) -> bool:
    """Whether it is torch's product of rows with their experts, or what transformers uses where that is missing."""
    return op is GROUPED_PRODUCT or op.name() == "transformers::grouped_mm_fallback"


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold the values of a subclass, such as torchao's quantised weights; or the tensor itself."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    parts = [part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)]
    return [inner for part in parts for inner in inner_tensors(part)] or [tensor]


def gathered_dtype(module: Any) -> torch.dtype | None:
    """The type to which the mixed precision of a module under `fully_shard` casts its weights, if it has one."""
    return module._get_fsdp_state()._mp_policy.param_dtype


def placing_hook(module: nn.Module) -> Any:
    """The object through which accelerate brings a module's weights and inputs to its device, or None."""
    return vars(module).get("_hf_hook")


def int8_product(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """This and the next two are the weight-only kernels that torchao uses."""
    return torch._weight_int8pack_mm(x, values, scales)


def int4_packed(codes: torch.Tensor) -> torch.Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1)


def int4_product(x: torch.Tensor, packed: torch.Tensor, group: int, scales: torch.Tensor) -> torch.Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales)


class PlainResults(torch.Tensor):
    """A base for subclasses of Tensor whose operations give plain tensors, as those of a Parameter do."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def wrapper_tensor(kind: Any, like: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """An instance of a Tensor subclass that has the layout of `like` and no memory."""
    with torch.inference_mode(False):  # it may become a view of a tensor that was made outside
        return torch.Tensor._make_wrapper_subclass(
            kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype or like.dtype, device=device
        )


def writes_to(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operation changes."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip(argument_names(op), args, strict=False)) | kwargs
    return [given.get(a.name) for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]
