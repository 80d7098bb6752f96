"""A variable as the sum of some features of a dictionary, the rest of its features, and its error."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...engine.scoring import gradients_of
from ...features.dictionary import Dictionary, block_rows
from ...features.variable import Features
from ...transfers import to_device, wide


@dataclass(frozen=True, eq=False)
class Split:
    """The nodes are the `kept` features, the rest and the error, in that order. The error has the decoder's bias.

    Their *value* for a token is each kept feature's activation, and then the two vectors of the rest and the error.
    Throughout, `x` is what the dictionary reads, in float32 or wider.
    """

    sae: Features
    kept: tuple[int, ...]
    is_ablated: bool  # whether hooks set some features to zero, which then belong to no node
    node_of: Tensor  # for each of the dictionary's features. The ablated ones have the error's index.
    directions: Tensor  # (kept, hidden)
    encoder: Tensor | None  # (kept, hidden), if each feature has one gradient wherever it is active

    @classmethod
    def of(cls, sae: Features, kept: list[int], ablated: list[int]) -> Self:
        module, index, encoder = sae.module, torch.tensor(kept, dtype=torch.long, device="cpu"), None
        node_of = torch.full((sae.width,), len(kept), device="cpu")
        node_of[index] = torch.arange(len(kept), device="cpu")
        node_of[ablated] = len(kept) + 1
        if type(module) is Dictionary and module.normalise == "none":
            encoder = wide(module.W_enc.T[to_device(index, module.W_enc.device)].cpu())
            encoder = encoder - encoder.mean(1, keepdim=True) if sae.centre else encoder
        directions = wide(sae.directions_of(kept or 0)[: len(kept)].cpu())
        return cls(sae, tuple(kept), bool(ablated), node_of, directions, encoder)

    @property
    def names(self) -> tuple[str, ...]:
        return *(f"feature {self.sae} {number}" for number in self.kept), f"rest {self.sae}", f"error {self.sae}"

    @property
    def sizes(self) -> list[int]:
        """How much of the value belongs to each node."""
        return [1] * len(self.kept) + [self.sae.output_width] * 2

    def value(self, x: Tensor, written: Tensor) -> Tensor:
        activations, rest = self._encoded(x)
        error = to_device(written, x.device) - rest - activations @ to_device(self.directions, x.device, x.dtype)
        return torch.cat([activations, rest, error], -1)

    def left_of(self, x: Tensor) -> Tensor:
        """What the hooks leave of an autoencoder's variable."""
        if not self.is_ablated:
            return x.clone()
        indices, values = self.sae.encode_sparse(x)
        is_ablated = to_device(self.node_of, indices.device)[indices] > len(self.kept)
        return x - self.sae.added(x, indices, values * is_ablated).to(x.dtype)

    def total(self, value: Tensor) -> Tensor:
        """The sum of the nodes' outputs."""
        activations, rest, error = self._parts(value)
        return activations @ to_device(self.directions, value.device, value.dtype) + rest + error

    def outputs(self, value: Tensor) -> Tensor:
        """(node, token, hidden)."""
        activations, *vectors = self._parts(value)
        directions = to_device(self.directions, value.device, value.dtype)
        return torch.cat([activations.T[..., None] * directions[:, None], torch.stack(vectors)])

    @torch.enable_grad()
    def gradients(self, x: Tensor, slope: Tensor, clean: Tensor | None) -> Tensor:
        """(node but the error, token, hidden): the gradient at `x` through each, from the `slope` at their sum.

        Given the `clean` input too, a feature that only this activates gets a slope in place of its gradient of zero.
        """
        activations, rest = self._encoded(x := x.detach().requires_grad_())
        if not rest.requires_grad:
            raise ValueError(f"The encoder of {self.sae} gives no gradient, so edges into its features have no score.")
        (through_rest,), is_active, x = gradients_of(rest * slope, [x]), activations.T != 0, x.detach()
        weights = to_device(self.directions, x.device, x.dtype) @ slope.T
        through = (weights * is_active)[..., None] * self._encoder_at(x, is_active)
        if clean is not None:
            # Its gradient at the clean input counts for the share of the way there over which the feature is active.
            gains = self._encoded(clean)[0].T.detach() * ~is_active
            encoder = self._encoder_at(clean, gains != 0)
            shares = (gains / torch.linalg.vecdot(encoder, clean - x)).nan_to_num().clamp(0, 1)
            through.addcmul_((weights * shares)[..., None], encoder)
        return torch.cat([through, through_rest[None]])

    def _encoder_at(self, x: Tensor, is_active: Tensor) -> Tensor:
        """(kept, token, hidden): each active feature's gradient. If it varies, the token is encoded anew for each."""
        if self.encoder is not None:
            return to_device(self.encoder, x.device, x.dtype)[:, None]
        gradients, pairs = x.new_zeros(*is_active.shape, x.shape[1]), to_device(is_active.cpu().nonzero(), x.device)
        for part in pairs.split(block_rows(self.sae.width, x.device)) if len(pairs) else ():
            nodes, tokens = part.T
            activations, _ = self._encoded(copies := x[tokens].requires_grad_())
            (gradients[nodes, tokens],) = gradients_of(activations.gather(1, nodes[:, None]), [copies])
        return gradients

    def _encoded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The kept features' activations, and what all others add."""
        (indices, values), count = self.sae.encode_sparse(x), len(self.kept)
        nodes = to_device(self.node_of, indices.device)[indices]
        activations = values.new_zeros(*x.shape[:-1], count + 2).scatter_add(-1, nodes, values)[..., :count].to(x.dtype)
        rest = self.sae.added(x, indices, values * (nodes == count)).to(x.dtype)
        return activations if self.sae.is_linear or not count else activations * self._scale(x), rest

    def _scale(self, x: Tensor) -> Tensor:
        """A dictionary that normalises tokens scales all its directions for each. That counts to the activations."""
        longest, ones = int(self.directions.norm(dim=1).argmax()), torch.ones_like(x[..., :1])
        direction = to_device(self.directions[longest, :, None], x.device, x.dtype)
        added = self.sae.added(x, ones.long() * self.kept[longest], ones).to(x.dtype)
        return added @ direction / direction.square().sum().clamp(min=torch.finfo(x.dtype).tiny)

    def _parts(self, value: Tensor) -> tuple[Tensor, ...]:
        return value.split([len(self.kept), *self.sizes[-2:]], -1)
