import torch
from nnsight import LanguageModel
from transformers import AutoTokenizer

from .peer import Peer


class Contender(Peer):
    def __init__(self, name: str) -> None:
        self.model = LanguageModel(name, device_map="cpu", dtype=torch.float32, dispatch=True)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.blocks = self.model.transformer.h if "gpt2" in name else self.model.model.layers

    def stream(self, ids: torch.Tensor, mask: torch.Tensor, layer: int) -> torch.Tensor:
        with self.model.trace({"input_ids": ids, "attention_mask": mask}) as tracer:
            stream = self.blocks[layer].output.save()
            tracer.stop()
        return stream
