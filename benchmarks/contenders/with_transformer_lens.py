import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

from .peer import Peer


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
