"""A low-rank guess at what each neuron of an MLP will do, and the Dataset in which such guesses are kept."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy.mlps import Mlp
from ..anatomy.models import text_config

_DIMS = {
    "mean": ("hidden",),
    "down": ("hidden", "rank"),
    "up": ("rank", "part", "neuron"),
    "offset": ("part", "neuron"),
    "spread": ("part", "neuron"),
    "resting": ("part", "neuron"),
    "reach": ("neuron",),
    "signature": ("matrix", "neuron"),
}
_FACTORS = ("down", "up")  # nearly all of the bytes, and a guess needs no more than 16 bits


@dataclass(frozen=True, eq=False)
class Predictor:
    """For one MLP, whose parts are about `(x - mean) @ down @ up + offset`, give or take `spread`."""

    mlp: Mlp
    mean: Tensor
    down: Tensor
    up: Tensor
    offset: Tensor
    spread: Tensor
    resting: Tensor  # the parts of a neuron that is skipped
    reach: Tensor  # how far one unit of a neuron moves the stream, as a share of the stream's usual length
    signature: Tensor  # of the weights that it was fitted to

    @cached_property
    def rest(self) -> Tensor:
        return self.mlp.activate(self.resting)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in _DIMS)

    def effects(self, neurons: Tensor) -> Tensor:
        """How far each neuron moves the stream from where it would leave it at rest."""
        return (neurons - self.rest).abs_() * self.reach

    def predicted_effects(self, x: Tensor) -> Tensor:
        """(token, hidden) -> (token, neuron). A neuron whose guess is unsure counts for more."""
        with torch.autocast(x.device.type, enabled=False):
            codes = (x.float() - self.mean) @ self.down.float()
            parts = (codes @ self.up.flatten(1).float()).view(len(x), *self.offset.shape) + self.offset
        high, low = (self.effects(self.mlp.activate(parts + sign * self.spread)) for sign in (1, -1))
        return torch.hypot(high, low) * math.sqrt(0.5)


def signature_of(rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """A number for each row, which a cast hardly moves and another row would not give."""
    mixed = rows.float() @ torch.arange(rows.shape[1], device=rows.device).float().mul(2.4).sin()
    return mixed if bias is None else mixed + bias.to(mixed)


def _kind_of(model: nn.Module) -> str:
    """What a predictor depends on, and the weights of its MLPs do not show."""
    config = text_config(model)
    names = [getattr(config, name, None) for name in ("hidden_act", "hidden_activation", "activation_function")]
    return f"{getattr(config, 'num_hidden_layers', 'some')} layers with {next(filter(None, names), 'MLPs')}"


def to_dataset(predictors: Sequence[Predictor], model: nn.Module) -> xr.Dataset:
    return xr.Dataset(
        {
            name: (("layer", *dims), torch.stack([getattr(each, name).cpu() for each in predictors]).float().numpy())
            for name, dims in _DIMS.items()
        },
        {"layer": [each.mlp.layer for each in predictors]},
        {"mlps": json.dumps([asdict(each.mlp) for each in predictors]), "model_kind": _kind_of(model)},
    )


def from_dataset(dataset: xr.Dataset, model: nn.Module, device: torch.device) -> list[Predictor]:
    if (fitted := dataset.attrs["model_kind"]) != _kind_of(model):
        raise ValueError(f"The predictor is for another model: one of {fitted}, not {_kind_of(model)}.")
    mlps = [Mlp(**entry | {"inputs": tuple(entry["inputs"])}) for entry in json.loads(dataset.attrs["mlps"])]
    if missing := sorted({mlp.layer for mlp in mlps} - set(dataset["layer"].values.flat)):
        raise ValueError(f"The predictor lacks the layers {missing}. Every MLP needs one.")

    def tensor(name: str, layer: int) -> Tensor:
        values = torch.tensor(dataset[name].sel(layer=layer).transpose(*_DIMS[name]).values, device="cpu")
        values = values.to(device, torch.float16 if name in _FACTORS else torch.float32)
        if not values.isfinite().all():
            raise ValueError(f"The predictor's {name!r} is not finite in layer {layer}. Fit it again.")
        return values

    return [Predictor(mlp, **{name: tensor(name, mlp.layer) for name in _DIMS}) for mlp in mlps]


@dataclass(frozen=True)
class Rule:
    top_k: int | None
    threshold: float | None

    @classmethod
    def of(cls, top_k: Any, threshold: Any, width: int) -> Rule:
        if top_k is None and threshold is None:
            raise ValueError("Say which neurons count, with top_k=, threshold= or both.")
        is_count = isinstance(top_k, Integral)
        if top_k is not None and not (_is_number(top_k) and 0 < top_k <= (width if is_count else 1)):
            raise ValueError(f"top_k is a count from 1 to {width}, or a share up to 1.0; got {top_k!r}.")
        if threshold is not None and not (_is_number(threshold) and threshold >= 0):
            raise ValueError(f"threshold is a number, 0 or more; got {threshold!r}.")
        return cls(top_k and max(1, round(top_k * (1 if is_count else width))), threshold and float(threshold))

    def choose(self, effects: Tensor) -> Tensor:
        """Which neurons count. One whose effect is NaN does, so that a fault upstream still shows."""
        chosen = ~(effects <= (-1 if self.threshold is None else self.threshold))
        if self.top_k is None:
            return chosen
        return chosen & torch.zeros_like(chosen).scatter_(1, effects.topk(self.top_k, sorted=False).indices, True)


def _is_number(value: Any) -> Any:
    return isinstance(value, Real) and not isinstance(value, bool)


@dataclass(frozen=True, eq=False)
class ActiveNeurons:
    """A rule for computing only the neurons that a predictor expects to matter. This is approximate.

    Pass it to `load` or `offload` as `neurons=`. The other neurons keep a fixed resting value. Give `top_k`,
    `threshold` or both: a neuron must pass each that is given. See docs/neurons.md.

    Parameters
    ----------
    predictor
        The Dataset that `fit_predictor` returns.
    top_k
        For each token and MLP, keep this many neurons, or this share of them (such as 0.5), with the largest effects.
    threshold
        Keep the neurons that are expected to move the residual stream by more than this share of its usual length.

    Examples
    --------
    >>> model = wb.load("EleutherAI/pythia-70m")
    >>> predictor = wb.fit_predictor(model, wb.capture(model, "The boats had gone north.", "pre_mlp"), rank=16)
    >>> model = wb.offload(model, "300MB", neurons=wb.ActiveNeurons(predictor, top_k=0.5))
    """

    predictor: xr.Dataset = field(repr=False)
    top_k: int | float | None = None
    threshold: float | None = None
    rule: Rule = field(init=False, repr=False)

    def __post_init__(self) -> None:
        given = self.predictor
        if not isinstance(given, xr.Dataset) or not {*_DIMS, "mlps", "model_kind"} <= {*given, *given.attrs}:
            raise TypeError(
                f"`predictor` is the whole Dataset that wb.fit_predictor returns; got {type(given).__name__}."
            )
        object.__setattr__(self, "rule", Rule.of(self.top_k, self.threshold, given.sizes["neuron"]))
