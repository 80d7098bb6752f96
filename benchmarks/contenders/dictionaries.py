"""What a user of SAELens or sparsify writes to train its module on rows in memory, with no model in the loop."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch


class Trainee:
    """The rows are centred and scaled, and Adam is fused. The rate has a short warm-up, and decays at the end."""

    def __init__(self, file: str) -> None:
        with np.load(file) as arrays:
            rows, held_out = (torch.from_numpy(arrays[name]) for name in ("training", "held_out"))
        mean, scale = rows.mean(0), rows.std(0).square().mean().sqrt()
        self.rows, self.held_out = (rows - mean) / scale, (held_out - mean) / scale

    def steps(
        self, weights: Iterable[torch.Tensor], rate: float, steps: int, batch_size: int
    ) -> Iterator[torch.Tensor]:
        """Gives each batch, and then takes a step on the gradients that the caller has left."""
        optimizer = torch.optim.Adam(weights, rate, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (step + 1) / (1 + steps // 20), (steps - step) / (0.3 * steps))
        )
        order = torch.cat([torch.randperm(len(self.rows)) for _ in range(1 + steps * batch_size // len(self.rows))])
        for chosen in order.split(batch_size)[:steps]:
            yield self.rows[chosen]
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def unexplained(reconstruct: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> float:
    with torch.no_grad():
        return float((reconstruct(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum())
