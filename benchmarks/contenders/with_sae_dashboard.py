"""sae-dashboard, on TransformerLens and a top-k dictionary of SAELens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sae_dashboard.sae_vis_data import SaeVisConfig
from sae_dashboard.sae_vis_runner import SaeVisRunner
from sae_lens import HookedSAETransformer, TopKSAE, TopKSAEConfig
from transformers import AutoModelForCausalLM, AutoTokenizer


class Contender:
    def __init__(self, name: str) -> None:
        parts = {
            "hf_model": AutoModelForCausalLM.from_pretrained(name),
            "tokenizer": AutoTokenizer.from_pretrained(name),
        }
        self.model = HookedSAETransformer.from_pretrained_no_processing(name.rpartition("/")[2], device="cpu", **parts)

    def take(self, weights: dict[str, np.ndarray], k: int, layer: int) -> None:
        hidden, width = weights["W_enc"].shape
        # It takes no top-k dictionary without this option, which changes nothing for directions of length 1.
        config = TopKSAEConfig(d_in=hidden, d_sae=width, k=k, rescale_acts_by_decoder_norm=True)
        self.sae, self.hook = TopKSAE(config), f"blocks.{layer}.hook_resid_post"
        self.sae.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})

    def examples(self, ids: np.ndarray, count: int, cache: str | None = None, **options: Any) -> Callable[[], Any]:
        """With `cache`, the model's activations are kept in that folder, or are read from it if they are there."""
        config = SaeVisConfig(self.hook, range(count), cache_dir=cache and Path(cache), **options)
        data = SaeVisRunner(config).run(encoder=self.sae, model=self.model, tokens=torch.from_numpy(ids))
        tables = [data.feature_data_dict[number].logits_table_data for number in range(count)]
        return lambda: np.array([data.feature_stats.max, [max(table.top_logits) for table in tables]])
