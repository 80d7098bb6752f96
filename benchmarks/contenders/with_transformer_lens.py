import itertools

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

from .peer import Peer, logit_diff


class Contender(Peer):
    def __init__(self, name: str) -> None:
        self.model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def stream(self, ids: torch.Tensor, mask: torch.Tensor, layer: int) -> torch.Tensor:
        name = f"blocks.{layer}.hook_out"
        _, cache = self.model.run_with_cache(ids, attention_mask=mask, names_filter=name, stop_at_layer=layer + 1)
        return cache[name]

    def steered(self, prompt: str, layer: int, vector: np.ndarray, new_tokens: int) -> list[int]:
        ids, added = self.tokenizer(prompt, return_tensors="pt")["input_ids"], torch.tensor(vector)
        with self.model.hooks(fwd_hooks=[(f"blocks.{layer}.hook_out", lambda x, hook: x + added)]):
            output = self.model.generate(
                ids, max_new_tokens=new_tokens, do_sample=False, stop_at_eos=False, verbose=False
            )
        return output[0, ids.shape[1] :].tolist()

    @torch.no_grad()
    def patch(self, axis: str, layers: range, indices: range, **task: np.ndarray) -> np.ndarray:
        name, setter = ("resid_pre", patching.layer_pos_patch_setter)
        if axis == "head":
            name, setter = ("z", patching.layer_head_vector_patch_setter)
        _, cache = self.model.run_with_cache(torch.tensor(task["clean"]))
        cells = pd.DataFrame(itertools.product(layers, indices), columns=["layer", axis])
        scores = patching.generic_activation_patch(
            self.model,
            torch.tensor(task["corrupt"]),
            cache,
            lambda logits: logit_diff(logits, task)[0],
            setter,
            name,
            index_df=cells,
            reduce="none",
        )
        return scores.values.view(len(layers), len(indices), -1).numpy()

    @torch.no_grad()
    def composition(self, into: str, at_once: bool) -> np.ndarray:
        if at_once:
            return self.model.all_composition_scores(into[0].upper()).scores.numpy()
        written = self.model.OV
        read = written if into == "value" else self.model.QK if into == "query" else self.model.QK.T
        # Each factorisation is done once, and not again for every pair of layers.
        left, right = written.collapse_l(), read.collapse_r()
        left, right = (x / x.norm(dim=[-2, -1], keepdim=True) for x in (left, right))
        scores = torch.zeros(*left.shape[:2], *right.shape[:2])
        for sender, layer in itertools.combinations(range(len(left)), 2):
            scores[sender, :, layer] = (left[sender, :, None] @ right[layer]).norm(dim=[-2, -1])
        return scores.numpy()
