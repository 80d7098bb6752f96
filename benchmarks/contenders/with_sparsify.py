import os
from collections.abc import Callable

import torch

from .dictionaries import Trainee, unexplained

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # it is read at import, and Triton needs a GPU

from sparsify import SparseCoder, SparseCoderConfig


class Contender(Trainee):
    def train(self, width: int, k: int, steps: int, batch_size: int, rate: float = 1e-2) -> Callable[[], float]:
        torch.manual_seed(0)
        coder = SparseCoder(self.rows.shape[1], SparseCoderConfig(num_latents=width, k=k))
        for x in self.steps(coder.parameters(), rate, steps, batch_size):
            coder.set_decoder_norm_to_unit_norm()
            coder(x).fvu.backward()
            coder.remove_gradient_parallel_to_decoder_directions()
        return lambda: unexplained(lambda x: coder(x).sae_out, self.held_out)
