"""Direct logit attribution: how much of a logit each head, each MLP and the embedding writes straight to the output.

With every norm's scale held at its value, the way from the stream to the logits is linear. Each part is made a leaf of
the graph, which cuts all paths through later heads and MLPs; its share is then exactly its value times its gradient.
So no architecture needs a formula of its own.
"""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..anatomy import anatomy_of
from ..anatomy.operations import name_of
from ..anatomy.places import sites_of
from ..anatomy.sites import Sites
from ..engine.batches import Batch
from ..engine.engine import Engine
from ..engine.reading import Reading, ScoreReader
from ..engine.scoring import Scorer, gradients_of
from ..engine.terms import sums_of_runs
from ..execution.precision import Precision
from ..execution.session import Session
from ..hooks.context import HookContext
from ..hooks.scope import Hooks
from ..hooks.wiring import internal_wiring
from ..inputs.samples import Inputs
from ..progress import Progress
from ..results.labels import label_coords
from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point
from .metrics import Formula, as_formula

if TYPE_CHECKING:
    from distributed import Client


_PART_OF: dict[str, str] = {
    V.POST_POS_EMBEDDINGS: "embedding",
    V.ATTN_WEIGHTED_VALUES: "heads",
    V.ATTN_RESIDUAL: "other_mixers",
    V.MLP_RESIDUAL: "mlps",
}


def attribute_logits(
    model: nn.Module,
    inputs: Any,
    metric: Formula,
    *,
    precision: Precision = "float32",
    hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Split a logit, or a difference of two, into what each part of the model writes straight to the output.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    inputs : str, list, table or iterable
        A text, a chat, token ids, a tokenizer's output, a table of these, or many of them (docs/capture.md).
    metric : Metric
        `logit_diff(...)` or `logit(...)`, or sums and multiples of them (docs/metrics.md).
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    Dataset
        `heads` (layer, head, sample), `mlps` and `other_mixers` (layer, sample), and `embedding` and `biases` (sample).
        They sum to the coordinate `total`, which is the metric. docs/lens.md says what each holds.
        The attribute `precision` names the type in which the model computed.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> prompt = "When John and Mary went to the shops, John gave the bag to"
    >>> parts = wb.attribute_logits(model, prompt, wb.logit_diff(" Mary", " John"))
    >>> int(parts.heads.sel(layer=9, sample=0).idxmax())
    9
    """
    if (reason := as_formula(metric).nonlinearity) is not None:
        raise ValueError(
            f"Only a metric that is linear in the logits splits into parts, and this one is not: {reason}. Use "
            "wb.logit_diff or wb.logit, or sums and multiples of them."
        )
    with Session(model, hooks, client, batch_tokens, progress, precision) as session:
        sites, layers = _sites_of_parts(model), len(anatomy_of(model).blocks)
        samples = list(Inputs(model, inputs))
        labels = label_coords(samples, ("layer", "head", "total", "biases", *_PART_OF.values()))
        scorer = metric.scorer(model, len(samples))
        rows = [scorer.prepared(sample.row) for sample in samples]
        session.require_pass(sites, max(rows, key=lambda row: len(row.ids)), "Shorten it.", copies=2)  # and gradients
        shares = session.results_by_sample("attribute", lambda own: _PartsReader(own.engine, scorer, sites), rows)

    total = shares.pop("score").astype(np.float32)
    heads = max((x.shape[1] for point, x in shares.items() if point.variable.has_heads), default=0)
    shapes = {"heads": (layers, heads), "mlps": (layers,), "other_mixers": (layers,), "embedding": ()}
    parts = {name: np.zeros((*shape, len(rows)), np.float32) for name, shape in shapes.items()}
    for point, share in shares.items():
        part = parts[_PART_OF[point.variable]]
        (part if point.layer is None else part[point.layer])[: len(share.T)] = share.T
    parts["biases"] = total - sum(part.reshape(-1, len(rows)).sum(0) for part in parts.values())
    data = {name: ((*("layer", "head")[: part.ndim - 1], "sample"), part) for name, part in parts.items()}
    coords = {"layer": np.arange(layers), "head": np.arange(heads), "sample": np.arange(len(rows))}
    return session.marked(xr.Dataset(data, coords | {"total": ("sample", total)} | labels, {"metric": scorer.name}))


def _sites_of_parts(model: nn.Module) -> Sites:
    anatomy = anatomy_of(model)
    sites = sites_of(model, V.POST_POS_EMBEDDINGS, None) | sites_of(model, V.ATTN_RESIDUAL, None)
    if anatomy.has_unnamed_branches:
        raise ValueError(
            "This model's blocks add more to the stream than one attention and one MLP, so parts would be missing."
        )
    for layer in anatomy.layers(V.ATTN_WEIGHTED_VALUES):
        sites.pop(Point(V.ATTN_RESIDUAL, layer), None)
    return sites | anatomy.sites_of(V.ATTN_WEIGHTED_VALUES, V.MLP_RESIDUAL)


class _PartsReader(ScoreReader):
    """Gives each row's "score", and by point its share of it: (row,) or (row, head).

    A direct path stays with its token, so only the tokens at which the metric is read have a share.
    """

    def __init__(self, engine: Engine, scorer: Scorer, sites: Sites) -> None:
        super().__init__(engine, scorer)
        engine.size_batches(sites, backward=True)
        self._sites = sites

    def measure(self, engine: Engine, batch: Batch) -> Reading:
        leaves: dict[Point, Tensor] = {}
        answers, layout = self.scorer.tokens(batch), (batch.tokens.shape, engine.anatomy.token_axes)

        def cut(x: Tensor, ctx: HookContext) -> Tensor:
            leaf = leaves[Point(ctx.variable, ctx.layer)] = x.detach().clone().requires_grad_()  # models write over x
            return leaf.clone()

        # A gate on attention's output reads the stream too; it is no direct path.
        held = internal_wiring(engine.anatomy.sites_of(V.PRE_ATTN, V.PRE_MLP), lambda x, _: x.detach())
        with torch.enable_grad():
            with _HeldScales():
                logits = self.scorer.logits(engine, batch, last=held + internal_wiring(self._sites, cut))
            outcome = self.scorer.outcome(logits, batch)
            gradients = gradients_of(outcome.scores, list(leaves.values()))
        shares: dict[Any, Tensor] = {"score": outcome.scores.detach()}
        for (point, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            read = to_device(answers, leaf.device)
            value, slope = (point.variable.to_rows(x.detach(), *layout)[read] for x in (leaf, gradient))
            shares[point] = sums_of_runs((value.float() * slope).sum(-1), outcome.counts)
        return Reading(batch.rows, batch.slots, logits=outcome.logits_by_row, results=shares)


_NOT_LINEAR = {"gelu", "silu", "relu", "sigmoid", "softplus", "exp", "softmax"}


def _refuse(name: str, _: Tensor) -> None:
    raise ValueError(f"A {name} lies between this model's stream and its logits, so they are no sum of parts.")


class _HeldScales(TorchFunctionMode):
    """Changes no value, but gradients treat each norm's divisor, and a soft cap's shrinking, as constants."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if not (isinstance(result, Tensor) and result.requires_grad):
            return result
        if name in ("rsqrt", "sqrt", "norm", "linalg_vector_norm") or (
            name == "pow" and isinstance(args[1], float) and args[1] < 1
        ):
            return result.detach()
        if name in _NOT_LINEAR:
            result.register_hook(partial(_refuse, name))  # called only if it lies between a part and the logits
        if name == "tanh":
            ratio = (result / args[0]).nan_to_num(1).detach()
            return _WithGradientOf.apply(args[0], result.detach(), ratio.mul)
        if name in ("layer_norm", "rms_norm"):
            linear = lambda x: _linear_norm(name, x, *args[1:], **(kwargs or {}))  # noqa: E731
            return _WithGradientOf.apply(args[0], result.detach(), linear)
        return result


class _WithGradientOf(torch.autograd.Function):
    """Gives `result`, with the gradient of `linear(x)`. That is left until asked, as most norms lie on no path."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, linear: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.x, ctx.linear = x.detach(), linear
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.enable_grad():
            x = ctx.x.requires_grad_()
            return torch.autograd.grad(ctx.linear(x).to(gradient.dtype), x, gradient)[0], None, None


def _linear_norm(
    name: str, x: Tensor, normalized_shape: Any, weight: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    given = options.get("eps", rest[name == "layer_norm"] if len(rest) > (name == "layer_norm") else None)
    eps = given if given is not None else 1e-5 if name == "layer_norm" else torch.finfo(x.dtype).eps
    x = x.float() - x.float().mean(axes, keepdim=True) if name == "layer_norm" else x.float()
    scaled = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt().detach()
    return scaled if weight is None else scaled * weight
