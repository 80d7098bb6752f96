"""What a user of either peer writes by hand: batching, dropping the padding, and saving."""

import os
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
import torch


class Peer:
    tokenizer: Any

    def stream(self, ids: torch.Tensor, mask: torch.Tensor, layer: int) -> torch.Tensor:
        """The output of one block, with the later ones not run."""
        raise NotImplementedError

    @torch.no_grad()
    def capture(
        self, texts: list[str], layer: int, path: str, batch_size: int, by_length: bool
    ) -> Callable[[], np.ndarray]:
        rows = self.tokenizer(texts)["input_ids"]
        starts = np.cumsum([0, *map(len, rows)])
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]) * by_length)
        with h5py.File(path, "w") as file:
            for first in range(0, len(rows), batch_size):
                batch = order[first : first + batch_size]
                ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in batch], True, padding_value=-1)
                stream = self.stream(ids.clamp(min=0), (ids >= 0).long(), layer).numpy()
                stored = file.require_dataset("stream", (starts[-1], stream.shape[-1]), "float32")
                for i, values in zip(batch, stream, strict=True):
                    stored[starts[i] : starts[i + 1]] = values[: len(rows[i])]
            file.flush()
            os.fsync(file.id.get_vfd_handle())
        return lambda: h5py.File(path)["stream"][:]


def logit_diff(logits: torch.Tensor, task: dict[str, np.ndarray]) -> torch.Tensor:
    """For a batch that holds all the pairs, once or several times over."""
    last = logits[:, -1].unflatten(0, (-1, len(task["right"])))
    pairs = np.arange(len(task["right"]))
    return last[:, pairs, task["right"]] - last[:, pairs, task["wrong"]]
