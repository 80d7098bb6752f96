"""The arithmetic of training a top-k dictionary (Gao et al., "Scaling and evaluating sparse autoencoders", 2024).

Only k features of a token are active, so the one dense product of a step is the encoder's. The reconstruction and all
gradients are weighted sums of a few rows, which are written out here so that no dense gradient is ever formed.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from ...engine.kernels import linear
from ...features.dictionary import Dictionary, block_rows
from ...features.topk import largest

# A row that lies more than so many times as far from the mean as the median row counts only as one at that distance.
_FARTHEST = 3.0
_CACHED_VALUES = 1 << 18  # a CPU works on so many of a matrix's values at a time, to keep them in its cache


class Standardiser(nn.Module):
    """Centres rows and gives the median one the length 1, so that one learning rate suits every model and layer."""

    mean: Tensor
    scale: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        distances = (sample - sample.median(0).values).norm(dim=-1)
        mean = sample[distances <= _FARTHEST * distances.median()].mean(0)
        distances = (sample - mean).norm(dim=-1)
        scale = next((size for size in (distances.median(), distances.max()) if size > 0), torch.ones_like(mean[0]))
        self.mean, self.scale = nn.Buffer(mean), nn.Buffer(scale)

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale)


class TopKFit(nn.Module):
    """A dictionary in training. Its `state_dict` holds all that later steps depend on.

    It starts from a shuffled sample of inputs `x` and targets `y`, on the CPU. For an autoencoder they are one tensor.
    """

    encoder: Tensor  # (feature, hidden + 1): inputs get a last entry of 1, so the bias costs no step of its own
    decoder: Tensor  # (feature, hidden)
    decoder_bias: Tensor
    has_fired: Tensor  # since the last revival
    steps: Tensor
    is_in_step = False  # an error inside a step leaves a state that must not be kept

    def __init__(self, x: Tensor, y: Tensor, width: int, k: int, seed: int) -> None:
        super().__init__()
        self.k, self.inputs = k, Standardiser(x)
        self.targets = None if y is x else Standardiser(y)
        x, y, weights = self._standardised(x, y)
        encoder, decoder = _first_directions(x, y, width, seed)
        starts = {"encoder": F.pad(encoder, (0, 1)), "decoder": decoder, "decoder_bias": y.new_zeros(y.shape[1])}
        for name, start in starts.items():
            self.register_buffer(name, start)
            self.register_buffer(f"{name}_moments", start.new_zeros(2, *start.shape))
        self.has_fired, self.steps = (
            nn.Buffer(x.new_zeros(width, dtype=torch.bool)),
            nn.Buffer(x.new_zeros((), dtype=torch.long)),
        )
        x, y, weights = x[:256], y[:256], weights[:256]
        guess = self._decoded(*self._encoded(x))
        best = (weights * guess * y).sum() / (weights * guess * guess).sum().clamp(min=1e-12)
        self.encoder.mul_(best.clamp(min=1 / k))

    def step(self, x: Tensor, y: Tensor, rate: float, revives: bool) -> tuple[Tensor, int | None]:
        """Gives the share of the batch's weighted variance that was explained, and how many features were revived."""
        batch, self.is_in_step = self._standardised(x, y), True
        revived = self._revive(*batch) if revives else None
        explained = self._descend(*batch, rate)
        self.is_in_step = False
        return explained, revived

    def _descend(self, x: Tensor, y: Tensor, weights: Tensor, rate: float) -> Tensor:
        """One step of Adam on the weighted squared error."""
        indices, values = self._encoded(x)
        with torch.enable_grad():
            guess = self._decoded(indices, values.requires_grad_())
        errors, values_with_graph, values = guess.detach() - y, values, values.detach()
        gradient = errors * (weights / len(x))
        of_values = torch.autograd.grad(guess, values_with_graph, gradient)[0] * (values > 0)

        # From here on the active entries are in order of feature, and `starts` says where each feature's begin.
        features, order = indices.flatten().sort(stable=True)
        rows, values, of_values = order // self.k, values.flatten()[order], of_values.flatten()[order]
        starts = torch.searchsorted(features, torch.arange(len(self.encoder) + 1, device=x.device))
        # What it costs to lengthen a direction is left out of its gradient, since the length is put back to 1.
        per_feature = torch.stack([values * of_values, values], 1)
        every = torch.arange(len(features), device=x.device)
        along, total = F.embedding_bag(every, per_feature, starts[:-1], mode="sum").T
        self.has_fired |= total > 0
        x = _with_ones(x)
        for part, entries, offsets in self._parts(starts):
            of_encoder, of_decoder = (
                F.embedding_bag(rows[entries], table, offsets, mode="sum", per_sample_weights=factors[entries])
                for table, factors in ((x, of_values), (gradient, values))
            )
            decoder = self.decoder[part]
            self._adam(
                rate, part, encoder=of_encoder, decoder=of_decoder.addcmul_(decoder, along[part, None], value=-1)
            )
            decoder.div_(decoder.norm(dim=1, keepdim=True))
        self._adam(rate, slice(None), decoder_bias=gradient.sum(0))
        self.steps += 1
        return 1 - (gradient * errors).sum() / (weights * y.square()).mean(0).sum().clamp(min=1e-12)

    def _revive(self, x: Tensor, y: Tensor, weights: Tensor) -> int:
        """Each feature that has not fired gets a badly reconstructed row to read, and what that lacks to write."""
        indices, values = self._encoded(x)
        lacking = y - self._decoded(indices, values)
        losses = weights[:, 0] * lacking.square().sum(1) * x.any(1)
        dead = (~self.has_fired).nonzero()[: int(losses.count_nonzero()), 0]
        worst = losses.topk(len(dead)).indices
        x, lacking = x[worst], lacking[worst]
        # It fires on its row just enough to count among the k, so that the others are hardly disturbed.
        strength = torch.maximum(1.5 * values[worst].amin(1), 0.1 * lacking.norm(dim=1))
        self.encoder[dead] = F.pad(x * (strength / x.square().sum(1))[:, None], (0, 1))
        self.decoder[dead] = F.normalize(lacking)
        for name in ("encoder", "decoder"):
            moments = self.get_buffer(f"{name}_moments")
            moments[0, dead], moments[1, dead] = 0.0, moments[1].mean(0)
        self.has_fired.zero_()
        return len(dead)

    def dictionary(self) -> Dictionary:
        """For activations as they are. A feature's value is the length of what it adds."""
        inputs, targets = self.inputs, self.inputs if self.targets is None else self.targets
        encoder = self.encoder[:, :-1] * (targets.scale / inputs.scale)
        encoder_bias = self.encoder[:, -1] * targets.scale - encoder @ inputs.mean
        decoder_bias = self.decoder_bias * targets.scale + targets.mean
        return Dictionary(encoder.T, encoder_bias, self.decoder.clone(), decoder_bias, k=self.k)

    def _standardised(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With each row's weight in the loss. A text's first token is often so long that it would swamp all others."""
        x = self.inputs(x)
        y, lengths = x if self.targets is None else self.targets(y), x.norm(dim=1, keepdim=True)
        if self.targets is not None:
            lengths = lengths.maximum(y.norm(dim=1, keepdim=True))
        return x, y, (_FARTHEST / lengths.clamp(min=_FARTHEST)).square()

    def _encoded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = _with_ones(x).split(block_rows(len(self.encoder), x.device))
        found = [largest(linear(block, self.encoder), self.k) for block in blocks]
        indices, values = map(torch.cat, zip(*found, strict=True))
        return indices, values.relu_()

    def _decoded(self, indices: Tensor, values: Tensor) -> Tensor:
        return F.embedding_bag(indices, self.decoder, mode="sum", per_sample_weights=values).add_(self.decoder_bias)

    def _parts(self, starts: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Runs of features, each with its entries and where every feature's begin among those."""
        if not starts.is_cpu:
            yield slice(None), slice(None), starts[:-1]
            return
        width, size = len(self.encoder), math.ceil(_CACHED_VALUES / self.encoder.shape[1])
        for first in range(0, width, size):
            own = starts[first : first + size + 1]
            yield slice(first, first + size), slice(int(own[0]), int(own[-1])), own[:-1] - own[0]

    def _adam(self, rate: float, part: slice, **gradients: Tensor) -> None:
        moments = [self.get_buffer(f"{name}_moments")[:, part] for name in gradients]
        adam(
            params=[self.get_buffer(name)[part] for name in gradients],
            grads=list(gradients.values()),
            exp_avgs=[both[0] for both in moments],
            exp_avg_sqs=[both[1] for both in moments],
            max_exp_avg_sqs=[],
            state_steps=[self.steps.float() for _ in gradients],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=0.0,
            eps=1e-12,
            maximize=False,
        )


def _first_directions(x: Tensor, y: Tensor, width: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each feature starts as a row of the sample, with noise that tells apart those that got similar rows."""
    generator, rows = torch.Generator().manual_seed(seed), torch.arange(width, device="cpu") % len(x)

    def near(sample: Tensor) -> Tensor:
        noise = torch.randn(width, sample.shape[1], generator=generator, dtype=sample.dtype, device="cpu")
        return F.normalize(F.normalize(sample[rows]).add_(noise, alpha=1 / math.sqrt(sample.shape[1])))

    encoder = near(x)
    return encoder, encoder.clone() if y is x else near(y)


def _with_ones(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)
