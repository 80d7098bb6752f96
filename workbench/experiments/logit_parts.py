"""Direct logit attribution: how much of a logit each head, each MLP and the embedding writes straight to the output.

With every norm's scale held at its value, the way from the stream to the logits is linear. Each part is made a leaf of
the graph, which cuts all paths through later heads and MLPs; its share is then exactly its value times its gradient.
So no architecture needs a formula of its own.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..anatomy import anatomy_of
from ..anatomy.operations import name_of
from ..anatomy.places import sites_of
from ..anatomy.running import evaluating
from ..engine.batches import Batch
from ..engine.engine import Engine
from ..engine.forward import own_wiring
from ..engine.scoring import Scorer, gradients_of
from ..execution.footprint import require_pass
from ..hooks.context import HookContext
from ..hooks.scope import Hooks, for_this_call
from ..inputs.samples import Inputs
from ..results.labels import label_coords
from ..results.origin import approximation
from ..variables.names import Point, V
from .metrics import NextTokenMetric


def attribute_logits(model: nn.Module, inputs: Any, metric: NextTokenMetric, *, hooks: Hooks = None) -> xr.Dataset:
    """Split `logit_diff(...)` or `logit(...)` at each sample's last position into parts that sum to it.

    The parts are `heads` (layer, head, sample), `mlps` and `other_mixers` (layer, sample), and `embedding` and `biases`
    (sample). `other_mixers` are the layers that mix tokens without heads. `biases` is what no input moves: those of
    norms, attention's output projections and the unembedding, and what hooks add to the stream.
    The coordinate `total` is the metric itself.
    """
    if not (isinstance(metric, NextTokenMetric) and metric.is_linear):
        raise ValueError("Only a metric that is linear in the logits splits into parts: wb.logit_diff or wb.logit.")
    anatomy = anatomy_of(model)
    sites = sites_of(model, V.POST_POS_EMBEDDINGS, None) | sites_of(model, V.ATTN_RESIDUAL, None)
    if anatomy.has_unnamed_branches:
        raise ValueError(
            "This model's blocks add more to the stream than one attention and one MLP, so parts would be missing."
        )
    for layer in anatomy.layers(V.ATTN_WEIGHTED_VALUES):
        sites.pop(Point(V.ATTN_RESIDUAL, layer), None)
    sites |= {p: site for p, site in anatomy.sites.items() if p.variable in (V.ATTN_WEIGHTED_VALUES, V.MLP_RESIDUAL)}
    given = list(Inputs(model, inputs))
    labels = label_coords(given, ("layer", "head", "total", "heads", "biases", *_PART_OF.values()))
    rows = sorted((sample.row for sample in given), key=lambda row: row.form)
    scorer = metric.scorer(model, len(rows))
    what = f"The pass over sample {rows[-1].sample} ({len(rows[-1].ids):,} tokens)"
    require_pass(model, anatomy, sites, len(rows[-1].ids), what, "Shorten it.", copies=2)  # values and gradients

    layers, count = len(anatomy.blocks), len(rows)
    heads = max((anatomy.widths[point][0] for point in sites if point.variable == V.ATTN_WEIGHTED_VALUES), default=0)
    shapes = {
        "heads": (layers, heads, count),
        "mlps": (layers, count),
        "other_mixers": (layers, count),
        "embedding": (count,),
    }
    parts, total = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}, np.zeros(count, np.float32)
    with for_this_call(hooks, model), evaluating(model), torch.inference_mode(False):
        engine = Engine(model, sites)
        for which, scores, shares in engine.in_plain_batches(
            rows, lambda batch, which: (which, *_shares(engine, scorer, sites, batch))
        ):
            samples = [row.sample for row in rows[which]]
            total[samples] = scores
            for point, share in shares.items():
                if point.variable == V.ATTN_WEIGHTED_VALUES:
                    parts["heads"][point.layer][: share.shape[1], samples] = share.T
                else:
                    part = parts[_PART_OF[point.variable]]
                    (part if point.layer is None else part[point.layer])[samples] = share
    parts["biases"] = total - sum(part.reshape(-1, count).sum(0) for part in parts.values())
    data = {name: ((*("layer", "head")[: part.ndim - 1], "sample"), part) for name, part in parts.items()}
    coords = {
        "layer": np.arange(layers),
        "head": np.arange(heads),
        "sample": np.arange(count),
        "total": ("sample", total),
    }
    return xr.Dataset(data, coords | labels, {"metric": scorer.name} | approximation(model))


_PART_OF: dict[str, str] = {V.POST_POS_EMBEDDINGS: "embedding", V.ATTN_RESIDUAL: "other_mixers", V.MLP_RESIDUAL: "mlps"}


def _shares(engine: Engine, scorer: Scorer, sites: Any, batch: Batch) -> tuple[np.ndarray, dict[Point, np.ndarray]]:
    """The batch's scores, and each point's share of them: (row,) or (row, head)."""
    leaves: dict[Point, Tensor] = {}

    def cut(x: Tensor, ctx: HookContext) -> Tensor:
        leaf = leaves[Point(ctx.variable, ctx.layer)] = x.detach().clone().requires_grad_()
        return leaf.clone()

    def hold(x: Tensor, _: HookContext) -> Tensor:
        return x.detach()

    # A gate on attention's output reads the stream too; it is no direct path.
    inputs = {point: site for point, site in engine.anatomy.sites.items() if point.variable in (V.PRE_ATTN, V.PRE_MLP)}
    with torch.enable_grad(), _HeldScales():
        scores = scorer.of(scorer.logits(engine, batch, last=own_wiring(inputs, hold) + own_wiring(sites, cut)), batch)
    gradients = gradients_of(scores, list(leaves.values()))
    products = {
        point: leaf.detach().float() * gradient
        for (point, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }
    return scores.detach().cpu().numpy(), {point: x.sum((-2, -1)).cpu().numpy() for point, x in products.items()}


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
            linear = args[0] * (result / args[0]).nan_to_num(1).detach()
        elif name in ("layer_norm", "rms_norm"):
            linear = _linear_norm(name, *args, **(kwargs or {}))
        else:
            return result
        return result.detach() + (linear - linear.detach()).to(result.dtype)


def _linear_norm(
    name: str, x: Tensor, normalized_shape: Any, weight: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    given = options.get("eps", rest[name == "layer_norm"] if len(rest) > (name == "layer_norm") else None)
    eps = given if given is not None else 1e-5 if name == "layer_norm" else torch.finfo(x.dtype).eps
    x = x.float() - x.float().mean(axes, keepdim=True) if name == "layer_norm" else x.float()
    scaled = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt().detach()
    return scaled if weight is None else scaled * weight
