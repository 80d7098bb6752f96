"""One pass of the engine: the model's own forward method, started late or stopped early."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..anatomy.overrides import Wrapper
from ..anatomy.running import main_output, run_on
from ..anatomy.sites import Anatomy, ModuleInput
from ..anatomy.trials import made_up_tokens
from ..hooks.passes import LOSS, Pass
from ..hooks.wiring import Wiring, internal_wiring
from ..inputs.rows import Row
from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point
from ..weights.streamer import only_needed
from .batches import Batch, plain_batch
from .kernels import faster_products, fused_modules, linear


class _Done(BaseException):
    """Not an Exception, so that no `except` in a model swallows it."""


@dataclass(frozen=True)
class Logits:
    """The logits that are wanted: of these tokens of the flattened batch, and of these ids (None: all)."""

    tokens: Tensor
    vocabulary: Tensor | None = None
    last_mlp: tuple[str, ...] = ()  # the modules that then need to run on those tokens alone


def forward(
    model: nn.Module,
    anatomy: Anatomy,
    batch: Batch,
    wiring: Wiring,
    *,
    start: int = 0,
    until: Collection[Point] | None = None,
    logits: Logits | None = None,
    faster_kernels: bool = False,
    wrappers: Mapping[str, Wrapper] | None = None,
) -> tuple[Tensor | None, set[Point]]:
    """Run a batch, and return the model's main output (None if it stopped early) and the points that it visited.

    The blocks before `start` pass their input on untouched, so a hook must put the true stream in. The pass ends once
    every point of `until` has been visited. With `logits`, the output is (tokens, vocabulary). `wrappers` go
    around the `forward` of the modules at their paths.
    """
    run = Pass(model, wiring, batch.tokens)
    options: dict[str, Any] = dict(batch.extras)
    run.taps.wrappers |= wrappers or {}
    if faster_kernels:
        run.taps.wrappers |= fused_modules(model)
    run.taps.wrappers |= {
        path: partial(skip_block, anatomy, layer) for layer, path in enumerate(anatomy.blocks[:start])
    }
    if logits is not None and anatomy.head is not None:
        run.taps.wrappers[anatomy.head] = partial(_trimmed_head, model.get_submodule(anatomy.head), logits)
    if logits is not None:
        few = partial(_on_few_tokens, logits.tokens, batch.tokens.mask.numel())
        run.taps.wrappers = dict.fromkeys(logits.last_mlp, few) | run.taps.wrappers
    if batch.packing is not None:
        options = {"position_ids": batch.tokens.positions, "attention_mask": batch.packing.placeholder_mask}
    if batch.attention is not None:
        queries = anatomy.sites_of(V.QUERY_STATES).items()
        run.taps.kernels = {site.path: partial(batch.attention.attend, point.layer or 0) for point, site in queries}
    if until is not None:
        run.after_visit = partial(_stop_when_empty, set(until))

    with ExitStack() as stack, suppress(_Done):
        stack.enter_context(run.running())
        stack.callback(only_needed.reset, only_needed.set(_needed_weights(anatomy, start, until, logits)))
        if faster_kernels:
            stack.enter_context(faster_products(model))
        assert batch.tokens.ids is not None
        output = main_output(run_on(model, batch.tokens.ids, **options))
        if LOSS in wiring.sites:
            run.losses(output, None)
        return (output if logits is None else output[0]), run.visited
    return None, run.visited


def _needed_weights(
    anatomy: Anatomy, start: int, until: Collection[Point] | None, logits: Logits | None
) -> tuple[str, ...]:
    """How the names begin of the offloaded weights that are worth reading ahead."""
    blocks = [f"{path}." for path in anatomy.blocks]
    if until is not None and not any(point.variable.is_after_blocks for point in until):
        inside = [
            layer for layer, path in enumerate(blocks) for point in until if f"{point.variable}.".startswith(path)
        ]
        ends = [point.layer - (point.variable == V.PRE_BLOCK) for point in until if point.layer is not None]
        return tuple(blocks[start : max(inside + ends, default=-1) + 1])
    reads_head = anatomy.head is not None and until is None and (logits is None or logits.vocabulary is None)
    return (*blocks[start:], *[f"{anatomy.head}."] * reads_head) if start or not reads_head else ("",)


def unembed(
    model: nn.Module, anatomy: Anatomy, streams: Tensor, skip_blocks: bool, faster_kernels: bool = False
) -> Tensor:
    """The logits (token, vocab) of (token, hidden) streams, by all that the model does after its last block."""
    point = Point(V.POST_MLP, anatomy.layers(V.POST_MLP)[-1])
    token = made_up_tokens(model, 1, 1)
    batch = plain_batch([Row(0, token[0].cpu().numpy())] * len(streams), token.device)
    put_in = internal_wiring({point: anatomy.sites[point]}, lambda x, _: to_device(streams[:, None], x.device, x.dtype))
    start = len(anatomy.blocks) if skip_blocks else 0
    logits, _ = forward(model, anatomy, batch, put_in, start=start, faster_kernels=faster_kernels)
    assert logits is not None
    return logits[:, 0]


def skip_block(anatomy: Anatomy, layer: int, _: Any, *args: Any, **kwargs: Any) -> Any:
    site = anatomy.sites[Point(V.PRE_BLOCK, layer)]
    assert isinstance(site, ModuleInput)
    stream, count = site.given(args, kwargs), anatomy.block_returns[layer]
    return stream if count is None else (stream, *[None] * (count - 1))


def _stop_when_empty(pending: set[Point], point: Point, _: Tensor) -> None:
    pending.discard(point)
    if not pending:
        raise _Done


def _trimmed_head(head: Any, wanted: Logits, run_head: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
    stream = stream.flatten(0, 1)[to_device(wanted.tokens, stream.device)][None]
    if wanted.vocabulary is None:
        return run_head(stream)
    ids = to_device(wanted.vocabulary, head.weight.device)
    return linear(stream.to(ids.device), head.weight[ids], None if head.bias is None else head.bias[ids])


def _on_few_tokens(tokens: Tensor, count: int, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    tokens = to_device(tokens, x.device)
    few = x.reshape(count, x.shape[-1])[tokens]
    result = run(few.view(*[1] * (x.ndim - 2), *few.shape)).reshape(len(tokens), -1)
    return result.new_zeros(count, result.shape[1]).index_copy(0, tokens, result).view(*x.shape[:-1], -1)
