"""Record a training loop from the outside: the optimizer's own hooks count its steps, and ours read the model."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import REPLICATE
from ..anatomy.overrides import wrapped
from ..anatomy.parallel import whole
from ..hooks.context import HookContext
from ..hooks.hook import InternalHook
from ..hooks.scope import Hooks, PrecomputeContext, as_context, attached, replicated
from ..variables.names import V
from .attempt import Attempt
from .history import REPEAT
from .resumes import NON_FINITE
from .statistics import BINS, Summary, extremes
from .values import Labelled, labelled

ACTIVATIONS, WEIGHTS, GRADIENTS = "activations", "weights", "gradients"
_MOST_SKIPS = 128  # a gradient scaler halves its scale at each skip, which by then has brought any float32 below 1
Place = int | str | None  # a layer, or a module outside the blocks


class _BeforePass:
    """Wraps `forward`. A copy of the model, such as the best one so far, is not watched."""

    def __init__(self, notify: Callable[[], None] | None = None) -> None:
        self._notify, self._is_inside = notify, False

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._notify is None or self._is_inside:
            return forward(*args, **kwargs)
        self._notify()
        self._is_inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforePass, ()


class Watcher:
    """`step` is the number of the step under way."""

    def __init__(
        self, run: Attempt, hooks: Hooks, every: int, stats: bool | str | Iterable[str], histograms: bool
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"`every` is a number of steps, at least 1, not {every!r}.")
        wants_all = stats is True or (histograms and not stats)
        chosen: Any = (ACTIVATIONS, WEIGHTS, GRADIENTS) if wants_all else stats or ()
        self.run, self.step, self._hooks, self._every = run, 0, hooks, every
        self._stats = [chosen] if isinstance(chosen, str) else list(dict.fromkeys(chosen))
        self._summaries: dict[str, dict[Place, Summary]] = defaultdict(lambda: defaultdict(lambda: Summary(histograms)))
        self._extremes: list[tuple[Place, Tensor]] = []
        self._is_training_pass = self._is_marked = False
        self._skips = 0  # the steps in a row that a gradient scaler has told a fused optimizer to skip

    @contextmanager
    def watching(
        self, model: nn.Module, optimizer: Any, start: int | None, holds: Callable[[], bool] = lambda: True
    ) -> Iterator[Watcher]:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"watch counts the steps of a torch optimizer, not of a {type(optimizer).__name__}.")
        self.run.writer.check()
        first = self._first_step(optimizer) if start is None else start
        self._is_marked, self._pctx, anatomy = False, as_context(self._hooks, model), anatomy_of(model)
        self._model, self._place = model, cache(partial(_place, blocks=anatomy.blocks))
        readers = [
            InternalHook(
                V.POST_MLP if name == ACTIVATIONS else name, partial(self._summarise, name), text=f"watch({name!r})"
            )
            for name in self._stats
            if name not in (WEIGHTS, GRADIENTS)
        ]
        if anatomy.has(V.POST_MLP):
            readers.append(InternalHook(V.POST_MLP, self._note_extremes, text="watch()"))
        with ExitStack() as stack:
            stack.callback(setattr, self._pctx, "logs", self._pctx.logs)
            stack.callback(setattr, self._pctx, "is_logging", self._pctx.is_logging)
            before = _BeforePass(self._begin_pass)
            for module in model.modules():  # a loop may call the base model, under a head of its own
                if module is model or hasattr(type(module), "base_model_prefix"):
                    stack.enter_context(wrapped(module, "forward", before))
                    # Under DataParallel, a pass begins where the replicas are made, and `before` is left off them.
                    stack.enter_context(wrapped(module, REPLICATE, partial(replicated, module)))
            stack.enter_context(wrapped(model, REPLICATE, before))
            for pctx in (self._pctx, PrecomputeContext(None, readers)):
                stack.enter_context(attached(pctx, model, holds))
            stack.enter_context(optimizer.register_step_pre_hook(partial(self._on_step, holds)))
            stack.enter_context(optimizer.register_step_post_hook(lambda *_: self._after_step() if holds() else None))
            stack.callback(self._check_finite, ())  # a loop may stop at a NaN, before the optimizer's step
            self.begin_step(first)
            yield self

    def _first_step(self, optimizer: torch.optim.Optimizer) -> int:
        taken = max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=None)
        if self.run.watched_steps is not None:
            return max(self.run.watched_steps, taken or 0)  # it may have taken steps between two watches
        if taken is None and self.run.is_resumed and self.run.series:
            raise ValueError(
                "This run is resumed, and the optimizer does not say how many steps it has taken. Load its state "
                "first, or pass the number of the first step as start=."
            )
        return taken or 0

    @property
    def _is_due(self) -> bool:
        return self.step % self._every == 0

    def begin_step(self, step: int) -> None:
        self._check_finite(())  # the passes of a step that a gradient scaler skipped
        self.step = self.run.watched_steps = step
        self._summaries.clear()
        self._pctx.logs, self._pctx.is_logging = {}, self._is_due

    def _begin_pass(self) -> None:
        # Asked here, since inside a block, reentrant checkpointing turns gradients off. It holds until the next pass,
        # through the hooks on the logits and the backward pass.
        self._is_training_pass = torch.is_grad_enabled()
        self._pctx.is_logging = self._is_due and self._is_training_pass
        self._check_finite(())  # after a NaN in an earlier pass, a gradient scaler may never let the optimizer step

    def _summarise(self, name: str, x: Tensor, ctx: HookContext) -> None:
        if self._is_due and self._is_training_pass:
            if ctx.variable.dims is not None and not ctx.tokens.mask.all():
                x = x.movedim(ctx.variable.token_axis, 1).detach()[ctx.mask]
            self._summaries[name][ctx.layer].add(x)

    def _note_extremes(self, x: Tensor, ctx: HookContext) -> None:
        if self._is_training_pass and not self._is_marked:
            self._extremes.append((ctx.layer, extremes(x)))

    def _on_step(self, holds: Callable[[], bool], optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not holds():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # the first is the optimizer
        if closure is None:
            self._before_step(optimizer)
            return None
        is_first = True

        def watched() -> Any:  # a closure makes the gradients, and L-BFGS calls it many times
            nonlocal is_first
            loss = closure()
            if is_first:
                is_first = False
                self._before_step(optimizer)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})

    def _before_step(self, optimizer: Any) -> None:
        # Asked at each step, since FSDP puts other tensors in their places during a pass.
        weights = [(self._place(name), weight) for name, weight in self._model.named_parameters()]
        gradients = [(place, weight.grad) for place, weight in weights if weight.grad is not None]
        # A gradient scaler leaves it to a fused optimizer to unscale the gradients, and to skip a step that overflowed.
        scale = getattr(optimizer, "grad_scale", None)
        self._skips = self._skips + 1 if getattr(optimizer, "found_inf", False) else 0
        if self._skips:
            is_routine = self._skips <= _MOST_SKIPS and (scale is None or scale >= 1)
            self._check_finite(() if is_routine else gradients)
            return
        self._check_finite(gradients)
        for name, tensors, divisor in ((WEIGHTS, weights, None), (GRADIENTS, gradients, scale)):
            for place, values in tensors if self._is_due and name in self._stats else ():
                values = whole(values)
                self._summaries[name][place].add(values if divisor is None else values.float() / float(divisor))

    def _after_step(self) -> None:
        if self._skips:
            return
        try:
            if self._is_due:
                self.run._log(self.step, _of_logs(self._pctx.logs) | _of_summaries(self._summaries))
        finally:
            self.begin_step(self.step + 1)

    def _check_finite(self, gradients: Any) -> None:
        """Faults spread upwards in the forward pass and downwards in the backward pass, which tells the first."""
        activations, self._extremes = self._extremes, []
        if self._is_marked or self.run.is_closed:
            return
        sums = [extremes(values).sum() if values.is_sparse else whole(values.sum()) for _, values in gradients]
        quick = [*(found.sum() for _, found in activations), *sums]  # one pass over the gradients, and one wait for it
        if not quick or torch.stack([x.to(quick[0].device, torch.float32) for x in quick]).isfinite().all():
            return
        backward = sorted(gradients, key=lambda pair: -pair[0] if isinstance(pair[0], int) else 1)
        suspects = [(ACTIVATIONS, *pair) for pair in activations]
        suspects += [(GRADIENTS, place, extremes(whole(values))) for place, values in backward]
        for where, place, found in suspects:
            if not found.isfinite().all():
                self._is_marked, layer = True, place if isinstance(place, int) else math.nan
                self.run._log(self.step, {f"{NON_FINITE}/layer": layer, f"{NON_FINITE}/where": where})
                at = f"layer {place}" if isinstance(place, int) else place
                warnings.warn(f"Step {self.step} has a NaN or an infinity in the {where} of {at}.", stacklevel=1)
                return


def _place(name: str, blocks: Iterable[str]) -> Place:
    layer = next((layer for layer, block in enumerate(blocks) if name.startswith(f"{block}.")), None)
    return layer if layer is not None else name.rpartition(".")[0] or name


def _of_summaries(summaries: dict[str, dict[Place, Summary]]) -> dict[str, Labelled]:
    found = {}
    for name, by_place in summaries.items():
        for kind, dim, prefix in ((int, "layer", name), (str, "module", f"{name}/outside"), (type(None), "", name)):
            rows = {p: values for p, each in by_place.items() if isinstance(p, kind) and (values := each.values())}
            for statistic in next(iter(rows.values()), ()):
                stacked = np.stack([row[statistic] for row in rows.values()])
                labels: dict[str, list[Any]] = {dim: list(rows)} if dim else {}
                labels |= {"bin": BINS} if statistic == "histogram" else {}
                found[f"{prefix}/{statistic}"] = Labelled(stacked if dim else stacked[0], tuple(labels), labels)
    return found


def _of_logs(logs: dict[str, dict[int | None, list[Any]]]) -> dict[str, Labelled]:
    """Each name's values over (layer, repeat, ...), with NaN where they are uneven."""
    found = {}
    for name, by_layer in logs.items():
        layers = sorted(layer for layer in by_layer if layer is not None)
        if layers:
            found[name] = _stacked(name, [by_layer[layer] for layer in layers], layers)
        if None in by_layer:
            key = f"{name}/outside" if layers else name
            found[key] = _stacked(key, [by_layer[None]], None)
    return found


def _stacked(name: str, rows: list[list[Any]], layers: list[int] | None) -> Labelled:
    cells = {(i, j): labelled(name, value) for i, row in enumerate(rows) for j, value in enumerate(row)}
    first, arrays = cells[0, 0], [cell.values for cell in cells.values()]
    is_text = first.values.dtype == object
    if any((c.dims, c.labels, c.values.dtype == object) != (first.dims, first.labels, is_text) for c in cells.values()):
        raise ValueError(f"Cannot store {name!r}: its values in one step differ in dims or labels. Use several names.")
    shape = (len(rows), max(map(len, rows)), *map(max, zip(*(array.shape for array in arrays), strict=True)))
    dtype = np.result_type(*{array.dtype for array in arrays})
    has_gaps = sum(array.size for array in arrays) < math.prod(shape)
    values = np.full(shape, math.nan, np.result_type(dtype, np.float32)) if has_gaps else np.empty(shape, dtype)
    for (i, j), cell in cells.items():
        index: Any = (i, j, *map(slice, cell.values.shape), ...)
        values[index] = cell.values
    if layers is None:
        return Labelled(values[0], (REPEAT, *first.dims), first.labels)
    return Labelled(values, ("layer", REPEAT, *first.dims), {"layer": layers} | first.labels)
