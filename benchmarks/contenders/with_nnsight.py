import itertools
from typing import Any

import numpy as np
import torch
from nnsight import TransformersModel
from transformers import AutoTokenizer

from .peer import Peer, logit_diff


class Contender(Peer):
    def __init__(self, name: str) -> None:
        self.model = TransformersModel(
            name, task="text-generation", device_map="cpu", dtype=torch.float32, dispatch=True
        )
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.is_gpt2 = "gpt2" in name
        self.blocks = self.model.transformer.h if self.is_gpt2 else self.model.model.layers

    def stream(self, ids: torch.Tensor, mask: torch.Tensor, layer: int) -> torch.Tensor:
        with self.model.trace({"input_ids": ids, "attention_mask": mask}) as tracer:
            stream = self.blocks[layer].output.save()
            tracer.stop()
        return stream

    def _site(self, axis: str, layer: int) -> Any:
        """The module whose input is patched."""
        block = self.blocks[layer]
        return block if axis == "position" else block.attn.c_proj if self.is_gpt2 else block.self_attn.o_proj

    def _part(self, axis: str, index: int) -> Any:
        return np.s_[:, index] if axis == "position" else np.s_[..., 64 * index : 64 * (index + 1)]

    def _inputs(self, axis: str, layers: range, ids: np.ndarray) -> dict[int, torch.Tensor]:
        found = {}
        with self.model.trace(torch.tensor(ids)) as tracer:
            for layer in layers:
                found[layer] = self._site(axis, layer).input
            tracer.stop()
        return found

    @torch.no_grad()
    def patch(self, axis: str, layers: range, indices: range, **task: np.ndarray) -> np.ndarray:
        """A trace for each cell, as in nnsight's tutorial."""
        clean, scores = self._inputs(axis, layers, task["clean"]), []
        for layer, index in itertools.product(layers, indices):
            part = self._part(axis, index)
            with self.model.trace(torch.tensor(task["corrupt"])):
                self._site(axis, layer).input[part] = clean[layer][part]
                scores.append(logit_diff(self.model.output.logits, task))
        return torch.cat(scores).view(len(layers), len(indices), -1).numpy()

    @torch.no_grad()
    def patch_tuned(self, axis: str, layers: range, indices: range, **task: np.ndarray) -> np.ndarray:
        """A layer's cells in one batch, the layers below it skipped, and logits for the last position only."""
        clean, streams = self._inputs(axis, layers, task["clean"]), self._inputs("position", layers, task["corrupt"])
        batch, pairs, scores = torch.tensor(task["corrupt"]).repeat(len(indices), 1), len(task["corrupt"]), []
        for layer in layers:
            stream = streams[layer].repeat(len(indices), 1, 1)
            with self.model.trace(batch, logits_to_keep=1, use_cache=False):
                for below in range(layer):
                    self.blocks[below].skip(stream)
                values = self._site(axis, layer).input
                for cell, index in enumerate(indices):
                    part = self._part(axis, index)
                    values[cell * pairs : (cell + 1) * pairs][part] = clean[layer][part]
                scores.append(logit_diff(self.model.output.logits, task))
        return torch.stack(scores).numpy()
