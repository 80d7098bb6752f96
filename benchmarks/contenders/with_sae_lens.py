from collections.abc import Callable

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput

from .dictionaries import Trainee, unexplained


class Contender(Trainee):
    def train(
        self, width: int, k: int, steps: int, batch_size: int, rate: float = 5e-3, is_sparse: bool = False
    ) -> Callable[[], float]:
        torch.manual_seed(0)
        config = TopKTrainingSAEConfig(d_in=self.rows.shape[1], d_sae=width, k=k, use_sparse_activations=is_sparse)
        sae = TopKTrainingSAE(config)
        for x in self.steps(sae.parameters(), rate, steps, batch_size):
            given = TrainStepInput(x, {}, dead_neuron_mask=None, n_training_steps=0, is_logging_step=False)
            sae.training_forward_pass(given).loss.backward()
        return lambda: unexplained(sae, self.held_out)
