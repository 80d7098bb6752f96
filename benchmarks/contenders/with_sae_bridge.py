"""SAELens on TransformerLens, with what its user writes by hand: batching, dropping the padding, and saving."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from sae_lens import SAETransformerBridge, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from transformers import AutoTokenizer

Stored = Callable[[], list[np.ndarray]]


class Contender:
    def __init__(self, name: str) -> None:
        self.model = SAETransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def make(self, folder: str, layer: int, width: int, active: int) -> None:
        torch.manual_seed(0)
        metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_post", model_from_pretrained_kwargs={})
        self.layer, self.sae = layer, TopKSAE(TopKSAEConfig(self.model.cfg.d_model, width, k=active, metadata=metadata))
        self.sae.save_model(folder)

    def documented(self, texts: list[str], path: str, batch_size: int) -> Stored:
        """The model runs with the dictionary attached, on batches as the texts come. Only the features are cached."""
        name = self.model.get_sae_hook_name(self.sae)

        def features(ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            _, cache = self.model.run_with_cache_with_saes(ids, attention_mask=mask, saes=[self.sae], names_filter=name)
            sparse = cache[name][mask.bool()].to_sparse()
            return sparse.indices()[1].view(-1, self.sae.cfg.k), sparse.values().view(-1, self.sae.cfg.k)

        return self._store(features, texts, path, batch_size, False)

    def tuned(self, texts: list[str], path: str, batch_size: int) -> Stored:
        """No later block runs, no padding is encoded, and the features are never laid out densely."""
        name, sae = f"blocks.{self.layer}.hook_out", self.sae

        def features(ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            options = {"names_filter": name, "stop_at_layer": self.layer + 1}
            stream = self.model.run_with_cache(ids, attention_mask=mask, **options)[1][name][mask.bool()]
            values, indices = torch.addmm(sae.b_enc, sae.process_sae_in(stream), sae.W_enc).topk(
                sae.cfg.k, sorted=False
            )
            return indices, values.relu()

        return self._store(features, texts, path, batch_size, True)

    @torch.no_grad()
    def _store(
        self, features: Callable[..., Sequence[torch.Tensor]], texts: list[str], path: str, size: int, by_length: bool
    ) -> Stored:
        rows = self.tokenizer(texts)["input_ids"]
        order, found = sorted(range(len(rows)), key=lambda i: len(rows[i]) * by_length), {}
        for first in range(0, len(rows), size):
            batch = order[first : first + size]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in batch], True, padding_value=-1)
            parts = (x.split([len(rows[i]) for i in batch]) for x in features(ids.clamp(min=0), (ids >= 0).long()))
            found |= zip(batch, zip(*parts, strict=True), strict=True)
        with Path(path).open("wb") as file:
            torch.save([torch.cat([found[i][part] for i in range(len(rows))]) for part in range(2)], file)
            file.flush()
            os.fsync(file)
        return lambda: [x.numpy() for x in torch.load(path)]
