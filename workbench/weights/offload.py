"""Give a model a memory budget: keep what fits on the compute device, and stream the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from dask.utils import parse_bytes
from torch import Tensor, nn
from transformers import Conv1D, DynamicCache, PreTrainedModel

from ..anatomy import require_eager
from ..anatomy.caches import PlainCache
from ..anatomy.models import transformer_in
from ..anatomy.overrides import keep_wrapped
from ..progress import Progress, reporting
from ..room import free_memory
from .checkpoint import PIECE
from .drafts import draft_size
from .neurons import SparseMlps
from .plan import ALIGNMENT, Candidate, Plan, make_plan, with_draft
from .predictor import ActiveNeurons
from .recipes import Deferred, Recipe
from .refusals import refuse_changes
from .report import Offloading, offloading_of
from .skeleton import Unread, skeleton
from .slots import size_in_slot
from .spill import spill
from .streamed import Streamed
from .streamer import Streamer, Weight, whole

_SHARE_OF_FREE = 0.7  # the rest is for activations and the KV cache

Owners = list[tuple[nn.Module, str]]


def compute_device(device: torch.device | str | None) -> torch.device:
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"An offloaded model computes on 'cpu' or 'cuda', not on {device.type!r}.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU here. Pass device='cpu' to stream from disk to the CPU.")
    return torch.empty(0, device=device).device  # with its index


def streamer_of(model: nn.Module) -> Streamer | None:
    """The model's streamer, if any of its weights are streamed."""
    return found.streamer if (found := offloading_of(model)) and found.streamer.weights else None


def place_weights(
    model: nn.Module,
    memory: int | str,
    device: torch.device,
    draft: bool,
    neurons: ActiveNeurons | None,
    progress: Progress,
) -> None:
    """Nothing of the model is changed until the budget is known to be enough."""
    require_eager(model)
    owners: dict[Tensor, Owners] = defaultdict(list)
    parameter: Tensor
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.is_meta or type(parameter) not in (nn.Parameter, Unread, Streamed):
                raise ValueError(
                    f"{names[parameter]} is quantised, sharded or placed by device_map, so it cannot be offloaded."
                )
            owners[parameter].append((module, key))
    matrices: list[Tensor] = [each for each in names if each.ndim > 1 and each.is_floating_point() and each.numel()]
    fixed = sum(x.nbytes for x in (*names.keys() - set(matrices), *model.buffers()))
    sparse = None if neurons is None else SparseMlps.of(model, neurons, device)
    by_neuron = set() if sparse is None else {m.weight for _, modules in sparse.projections(model) for m in modules}
    if sparse is not None:  # a piece of rows is held as read, as widened and as gathered
        fixed += sparse.nbytes + 3 * min(PIECE, max(matrix.nbytes for matrix in by_neuron))
    held = sum(p.nbytes for p in names if p.device == device and not isinstance(p, Deferred))
    budget = _budget(memory, device, held)

    weights = [_weight(names[parameter], parameter, owners[parameter]) for parameter in matrices]
    if device.type == "cpu" and (by_neuron or fixed + sum(parameter.nbytes for parameter in matrices) > budget):
        _find_in_checkpoint(model, matrices, weights)
    for weight, parameter in zip(weights, matrices, strict=True):
        weight.is_routed = _holds_experts(parameter, owners[parameter]) and bool(weight.split())
    candidates = [
        replace(_candidate(weight, device), is_sparse=parameter in by_neuron)
        for weight, parameter in zip(weights, matrices, strict=True)
    ]
    trained = {i for i, parameter in enumerate(matrices) if parameter.requires_grad and parameter not in by_neuron}
    plan = _plan(candidates, fixed, budget, trained)
    if sparse is not None:
        sparse.prepare(model, dict(zip(matrices, weights, strict=True)), device)
        by_neuron.clear()  # or they would outlive their replacement
    elif draft and device.type == "cpu" and _can_draft(model, [owners[parameter] for parameter in matrices]):
        plan = with_draft(
            plan,
            candidates,
            lambda index, bits: draft_size(weights[index].recipe.meta.shape, bits),
            lambda reserved: _plan(candidates, fixed + reserved, budget, trained),
        )
    streamed = [weight for index, weight in enumerate(weights) if index not in plan.resident]
    spill([weight for weight in streamed if isinstance(weight.sources[0], Tensor)], device)
    streamer = Streamer(streamed, plan, device)

    kept = sum(candidates[index].size for index in plan.resident)
    with reporting(progress, "load", kept, unit="B", unit_scale=True) as advance:
        for index, weight in sorted(enumerate(weights), key=lambda pair: pair[0] in plan.resident):  # make room first
            parameter, matrices[index] = matrices[index], torch.empty(0, device="cpu")
            if index not in plan.resident:
                _replace(parameter, owners.pop(parameter), Streamed(Recipe(weight.recipe.meta, weight), device))
            elif streamed or isinstance(parameter, Deferred) or parameter.device != device:
                # A copy even of what is there: transformers maps the checkpoint, and one weight keeps it all mapped.
                _replace(parameter, owners.pop(parameter), whole(weight, device))
                advance(weight.recipe.meta.nbytes)
            del names[parameter]
    for parameter in names:
        values = parameter.read() if isinstance(parameter, Unread) else parameter.detach()
        _replace(parameter, owners[parameter], values.to(device, copy=bool(streamed)))
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, key, buffer.to(device, copy=bool(streamed)))
    sizes = {weight.name: candidate.size for weight, candidate in zip(weights, candidates, strict=True)}
    root = transformer_in(model)
    root.offloading = Offloading(streamer, budget, fixed + kept, plan.buffers, plan.draft_size, sizes, sparse)
    if sparse is not None:
        sparse.wrap(model)
    _wrap_calls(model)
    refuse_changes(model)


def _plan(candidates: list[Candidate], fixed: int, budget: int, trained: set[int]) -> Plan:
    """The weights that are being trained, such as an adapter's, all stay if they can: only resident ones can change."""
    others = [i for i in range(len(candidates)) if i not in trained]
    with suppress(ValueError):
        plan = make_plan([candidates[i] for i in others], fixed + sum(candidates[i].size for i in trained), budget)
        return replace(plan, resident=frozenset(trained | {others[i] for i in plan.resident}))
    return make_plan(candidates, fixed, budget)


def _can_draft(model: nn.Module, owners: list[Owners]) -> bool:
    """Whether it generates on a cache that can be taken back, and uses its matrices only in products and lookups."""
    root = transformer_in(model)
    kinds = {type(module) for own in owners for module, _ in own}
    if not (isinstance(root, PreTrainedModel) and root.can_generate() and not root.config.is_encoder_decoder):
        return False
    is_plain = all(issubclass(kind, nn.Linear | nn.Embedding | Conv1D) for kind in kinds)
    is_plain &= root.generation_config.use_cache is not False
    return is_plain and PlainCache.of(DynamicCache(config=root.config)) is not None


def _budget(memory: int | str, device: torch.device, held: int) -> int:
    if memory == "auto":
        free = free_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
        return int((free + held) * _SHARE_OF_FREE)
    try:
        return parse_bytes(memory)
    except ValueError, AttributeError, OverflowError:
        raise ValueError(
            f"`memory` is a number of bytes, or a size such as '4GB' or '512MiB'; got {memory!r}."
        ) from None


def _weight(name: str, parameter: Tensor, owners: Owners) -> Weight:
    is_table = all(isinstance(module, nn.Embedding) for module, _ in owners)
    if isinstance(parameter, Streamed) and parameter.recipe.cast_source() is None:  # a slice or transpose of one
        parameter = parameter.detach().clone()
    if isinstance(parameter, Streamed):
        recipe, alignment = parameter.weight.recipe, parameter.weight.alignment
    elif isinstance(parameter, Unread):
        # transformers leaves a weight where the file has it, unless it has to convert it.
        recipe, source = parameter.recipe, parameter.recipe.cast_source()
        alignment = source.offset % ALIGNMENT if source is not None and source.meta.dtype == parameter.dtype else 0
    else:
        recipe, alignment = Recipe(parameter.detach().to("meta"), parameter.detach()), parameter.data_ptr() % ALIGNMENT
    return Weight(name, recipe, alignment, is_table and recipe.cast_source() is not None)


def _holds_experts(parameter: Tensor, owners: Owners) -> bool:
    """Whether it is a stack in a module behind transformers' interface for experts, which reads only routed ones."""
    return parameter.ndim == 3 and all(
        hasattr(module, "has_gate") and getattr(module, "num_experts", None) == len(parameter) for module, _ in owners
    )


def _candidate(weight: Weight, device: torch.device) -> Candidate:
    size = weight.recipe.meta.nbytes
    if weight.is_routed:
        experts = [_candidate(expert, device) for expert in weight.split()]
        # One that is still in memory may come to straddle a page of its file.
        slot = max(e.slot for e in experts) + 4096 * (device.type == "cpu" and isinstance(weight.sources[0], Tensor))
        return Candidate(size, slot, max(e.work for e in experts), is_routed=True)
    slot = size_in_slot(weight.sources)
    return Candidate(size, slot, 0 if weight.is_used_as_stored(device) else size + ALIGNMENT, weight.is_lookup)


def _find_in_checkpoint(model: nn.Module, parameters: list[Tensor], weights: list[Weight]) -> None:
    """Point each weight that still equals the checkpoint's at that, so that no second copy is written."""
    transformer = transformer_in(model)
    has_checkpoint = isinstance(transformer, PreTrainedModel) and transformer.name_or_path
    if not has_checkpoint or all(isinstance(p, Deferred) for p in parameters):
        return
    try:
        where = {"local_files_only": True, "revision": getattr(transformer, "revision", None)}
        twin = skeleton(type(transformer), transformer.name_or_path, transformer.config, transformer.dtype, where)
    except OSError, ValueError, RuntimeError:  # moved, in another format, or of another shape by now
        return
    originals = dict(twin.named_parameters(remove_duplicate=False))
    # PEFT moves a weight into `base_layer`.
    names: dict[Tensor, str] = {p: name.replace(".base_layer", "") for name, p in transformer.named_parameters()}
    for index, parameter in enumerate(parameters):
        original, weight = originals.get(names.get(parameter, "")), weights[index]
        if not isinstance(original, Unread) or isinstance(parameter, Deferred) or not parameter.is_contiguous():
            continue
        if original.dtype == parameter.dtype and torch.equal(original.read(), parameter):
            is_lookup = weight.is_lookup and original.recipe.cast_source() is not None
            weights[index] = Weight(weight.name, original.recipe, weight.alignment, is_lookup)


def _replace(parameter: Tensor, owners: Owners, values: Tensor) -> None:
    are_plain = not isinstance(parameter, Deferred) and not isinstance(values, Deferred)
    if are_plain and parameter.is_inference() == values.is_inference():
        parameter.data = values  # an optimizer may hold the parameter
        return
    replacement = nn.Parameter(values, parameter.requires_grad)
    for module, key in owners:
        setattr(module, key, replacement)


def _wrap_calls(model: nn.Module) -> None:
    root = transformer_in(model)
    for module in (root, *(part for part in root.children() if isinstance(part, PreTrainedModel))):
        for method in ("forward", "generate", "save_pretrained"):
            keep_wrapped(module, method, partial(_while_streaming, root, method, module is root))


def _while_streaming(
    root: nn.Module, method: str, is_whole: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    streamer = streamer_of(root)
    if streamer is None:
        return call(*args, **kwargs)
    if method == "save_pretrained":
        raise RuntimeError("An offloaded model cannot be saved. Save it before offloading, or copy its checkpoint.")
    session = streamer.one_pass() if method == "forward" and is_whole else streamer.running(loops=method == "generate")
    with session, _no_cache_of_casts():
        return call(*args, **kwargs)


@contextmanager
def _no_cache_of_casts() -> Iterator[None]:
    """Autocast would keep a copy of every weight that it meets."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)
