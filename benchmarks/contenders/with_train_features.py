from collections.abc import Callable

import numpy as np
import torch
import xarray as xr

import workbench as wb

from .dictionaries import unexplained


class Contender:
    def __init__(self, file: str) -> None:
        with np.load(file) as arrays:
            self.acts = xr.Dataset({"post_mlp": (("token", "hidden"), arrays["training"])})
            self.held_out = torch.from_numpy(arrays["held_out"])

    def train(self, width: int, k: int, steps: int, batch_size: int) -> Callable[[], float]:
        options = {"width": width, "k": k, "steps": steps, "batch_size": batch_size, "progress": False}
        sae = wb.train_features(self.acts, "post_mlp", layer=0, **options)
        return lambda: unexplained(sae.reconstruct, self.held_out)
