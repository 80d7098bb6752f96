"""MLPs that read only the rows of their active neurons.

An input projection computes the neurons that the predictor picks for each token, and gives the resting value for the
others. The output projection needs no prediction: it reads the rows of whatever neurons are not at rest, so an edit to
a skipped neuron counts too. Rows are taken in ascending order wherever they come from, so no cache moves a result.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

from ..anatomy.models import transformer_in
from ..anatomy.overrides import keep_wrapped
from ..anatomy.readout import matrix_of
from ..anatomy.trials import is_trial
from ..anatomy.widening import widening
from .checkpoint import PIECE
from .lockstep import is_in_lockstep
from .predictor import ActiveNeurons, Predictor, Rule, from_dataset, signature_of
from .recipes import Recipe
from .skeleton import Unread
from .slots import meta_of
from .spill import SpillFile
from .streamed import Streamed
from .streamer import Weight, whole

_NEARLY_ALL = 0.95  # past this share of rows, one read of the whole matrix is cheaper
_ROUNDING = 2e-6  # of an activation in float32, as a share of its input
_SAME_WEIGHTS = 0.01  # above what a cast to bfloat16 changes

# The rule that picks neurons: True for the model's own or, in an evaluation, another one or False for all neurons.
choosing: ContextVar[Rule | bool] = ContextVar("choosing", default=True)


@dataclass(eq=False)
class _Chooser:
    rule: Rule
    predictor: Predictor
    _last: tuple[Any, Tensor, Tensor] | None = None  # from a gated MLP's first projection, for its second

    def __call__(self, x: Tensor) -> Tensor:
        last, self._last, choice = self._last, None, choosing.get()
        if last is not None and last[0] is choice and torch.equal(last[1], x):
            return last[2]
        chosen = (self.rule if isinstance(choice, bool) else choice).choose(self.predictor.predicted_effects(x))
        self._last = (choice, x.clone(), chosen) if len(self.predictor.mlp.inputs) > 1 else None
        return chosen


@dataclass(eq=False)
class _Input:
    chooser: _Chooser
    resting: Tensor

    def __call__(self, weight: Weight, module: Any, dense: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        chosen = self.chooser(x.detach())
        chosen = chosen.repeat(1, len(self.resting) // chosen.shape[1])  # one matrix may hold both parts

        def product(x: Tensor) -> Tensor:
            result = x.new_zeros(chosen.shape)
            for indices, rows in _neuron_rows(weight, chosen.any(0)):
                result[:, indices] = F.linear(x, rows).to(x.dtype)
            return result

        result = dense(x) if _takes_whole(chosen) else _ByRows.apply(x, matrix_of(module), module.bias, product)
        return result.where(chosen, self.resting.to(result.dtype))


@dataclass(eq=False)
class _Output:
    predictor: Predictor
    at_rest: Tensor  # the product when all neurons are at rest
    _rests: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)  # resting values, with tolerances

    def __call__(self, weight: Weight, module: Any, dense: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if x.dtype not in self._rests:
            resting = self.predictor.resting
            spelled = self.predictor.mlp.in_every_spelling(resting.to(x.dtype))
            self._rests[x.dtype] = spelled[:, None], _ROUNDING * resting.abs().prod(0)
        rests, rounding = self._rests[x.dtype]
        # A neuron at rest that is not recognised only costs its row.
        moved = ~((x.detach() - rests).abs_() <= rounding).any(0)

        def product(x: Tensor) -> Tensor:
            result, change = self.at_rest.repeat(len(x), 1), x - self.predictor.rest
            for indices, rows in _neuron_rows(weight, moved.any(0)):
                result += (change[:, indices] * moved[:, indices]).to(rows.dtype) @ rows
            return result

        return dense(x) if _takes_whole(moved) else _ByRows.apply(x, matrix_of(module), module.bias, product)


def _neuron_rows(weight: Weight, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The numbers and rows of the neurons in a mask, piece by piece. Only those not in the cache are read."""
    assert weight.by_neuron is not None
    table, cache, numbers = weight.by_neuron, weight.cache, np.flatnonzero(wanted.cpu().numpy())
    on_device = partial(torch.as_tensor, device=weight.streamer.device)
    with weight.streamer.lock:
        cache.count(numbers)
    step = max(1, PIECE // table.recipe.meta[0].nbytes)
    for piece in (numbers[start : start + step] for start in range(0, len(numbers), step)):
        with weight.streamer.lock, widening(False):
            places = cache.places[piece]
            missing = np.flatnonzero(places < 0)
            rows = fetched = weight.streamer.read_rows(table, piece[missing])
            if len(held := np.flatnonzero(places >= 0)):
                both = torch.cat([fetched, cache.pool.index_select(0, on_device(places[held]))])
                rows = both.index_select(0, on_device(np.argsort(np.concatenate([missing, held]))))
            cache.offer(piece[missing], fetched)
        yield on_device(piece), rows


def _takes_whole(wanted: Tensor) -> bool:
    """Batches in lockstep share one read of the whole matrix."""
    return is_in_lockstep() or (len(wanted) > 1 and float(wanted.any(0).float().mean()) > _NEARLY_ALL)


class _ByRows(torch.autograd.Function):
    """A linear layer whose product is made from some rows. Its backward pass streams the whole matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, product: Callable[[Tensor], Tensor]) -> Any:
        ctx.save_for_backward(x, matrix)
        result, kind = product(x) if bias is None else product(x) + bias, x.device.type
        return result.to(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:  # type: ignore[override]
        x, matrix = ctx.saved_tensors
        ways = (lambda: grad.to(matrix.dtype) @ matrix, lambda: grad.T @ x.to(grad.dtype), lambda: grad.sum(0))
        return *(way() if is_needed else None for way, is_needed in zip(ways, ctx.needs_input_grad, strict=False)), None


@dataclass(eq=False)
class SparseMlps:
    """A predictor, matched to one model's modules."""

    rule: Rule
    predictors: list[Predictor]
    description: str = field(init=False)

    def __post_init__(self) -> None:
        fitted = hashlib.sha256(b"".join(each.spread.cpu().numpy().tobytes() for each in self.predictors))
        rule = f"top_k={self.rule.top_k}, threshold={self.rule.threshold}"
        self.description = f"only predicted neurons ({rule}, predictor {fitted.hexdigest()[:8]})"

    def __deepcopy__(self, _: Any) -> SparseMlps:
        return self

    @classmethod
    def of(cls, model: nn.Module, neurons: ActiveNeurons, device: torch.device) -> SparseMlps:
        if not isinstance(neurons, ActiveNeurons):
            raise TypeError("`neurons` takes wb.ActiveNeurons(predictor, ...), with a predictor from wb.fit_predictor.")
        return cls(neurons.rule, from_dataset(neurons.predictor, model, device))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.predictors)

    def projections(self, model: nn.Module) -> Iterator[tuple[Predictor, list[Any]]]:
        """Each MLP's linear layers, the output last."""
        modules = dict(transformer_in(model).named_modules())
        for predictor in self.predictors:
            paths = (*predictor.mlp.inputs, predictor.mlp.output)
            if absent := [path for path in paths if not isinstance(modules.get(path), nn.Linear | Conv1D)]:
                raise ValueError(f"The predictor is for another model: {absent[0]} is no plain linear layer here.")
            yield predictor, [modules[path] for path in paths]

    def prepare(self, model: nn.Module, weights: dict[Tensor, Weight], device: torch.device) -> None:
        """Check the weights against the predictor, and give each a copy one tier down with a row for each neuron."""
        file = SpillFile()
        for predictor, modules in self.projections(model):
            chooser, start = _Chooser(self.rule, predictor), 0
            for module in modules:
                weight, is_output = weights[module.weight], module is modules[-1]
                rows = whole(weight, torch.device("cpu"))
                rows = (rows.T if isinstance(module, Conv1D) != is_output else rows).contiguous()
                _require_same(predictor, rows, None if is_output else module.bias, start, is_output)
                if is_output:
                    at_rest = predictor.rest.cpu().double() @ rows.double()
                    weight.project = _Output(
                        predictor, at_rest.to(device, torch.promote_types(rows.dtype, torch.float))
                    )
                else:
                    weight.project = _Input(chooser, predictor.resting.flatten()[start : start + len(rows)])
                start += len(rows)
                stored = weight.recipe.cast_source()
                dtypes = [rows.dtype] if stored is None else [meta_of(stored).dtype, rows.dtype]
                narrow = rows.to(min(dtypes, key=lambda dtype: dtype.itemsize))
                source = narrow if isinstance(stored, Tensor) and device.type != "cpu" else file.store(narrow)
                weight.by_neuron = Weight(weight.name, Recipe(rows.to("meta"), source), 0, is_lookup=True)

    def wrap(self, model: nn.Module) -> None:
        for _, modules in self.projections(model):
            for module in modules:
                keep_wrapped(module, "forward", partial(_project, module))


def _require_same(predictor: Predictor, rows: Tensor, bias: Tensor | None, start: int, is_output: bool) -> None:
    fitted = predictor.signature.flatten()[start : None if is_output else start + len(rows)].cpu()
    if fitted.shape != rows.shape[:1] or len(rows) % len(predictor.reach) or len(predictor.mean) != rows.shape[1]:
        raise ValueError(f"The predictor is for another model: the MLP of layer {predictor.mlp.layer} has other sizes.")
    bias = bias.read() if isinstance(bias, Unread) else bias
    if not (signature_of(rows, bias) - fitted).norm() <= _SAME_WEIGHTS * fitted.norm():
        raise ValueError(
            f"The predictor was fitted to other weights than those of layer {predictor.mlp.layer}. Fit it again."
        )


def _project(module: Any, call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A layer's `forward`. It looks at the weight each time, so a layer whose weight is replaced is plain again."""
    weight = module.weight.weight if isinstance(module.weight, Streamed) else None
    if weight is None or weight.project is None or is_trial.get() or choosing.get() is False:
        return call(x)
    result = weight.project(weight, module, call, x.reshape(-1, x.shape[-1]))
    return result.view(*x.shape[:-1], result.shape[-1])
