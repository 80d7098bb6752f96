"""accelerate's disk offload, with the embeddings and as many blocks resident as the budget allows."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .on_disk import OnDisk


class _EnoughError(Exception):
    pass


class Contender(OnDisk):
    def __init__(self, checkpoint: str, budget: str, assistant: str | None = None) -> None:
        super().__init__(checkpoint)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.folder))
        path = next(name for name, module in empty.named_modules() if isinstance(module, torch.nn.ModuleList))
        blocks, base = empty.get_submodule(path), empty.base_model_prefix
        each = 4 * sum(weight.numel() for weight in blocks[0].parameters())
        # The block in transit is not counted against it.
        resident = (int(budget) - (4 * empty.num_parameters() - each * len(blocks))) // each
        others = [f"{base}.{name}" for name, module in empty.base_model.named_children() if module is not blocks]
        places = dict.fromkeys([*others, "lm_head"], "cpu")
        places |= {f"{path}.{i}": "cpu" if i < resident else "disk" for i in range(len(blocks))}
        self.model = AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=torch.float32, device_map=places, offload_folder=self.root / "offloaded"
        )
        for weight in self.model.parameters():  # else they map the checkpoint, whose pages then cannot be dropped
            if not weight.is_meta:
                weight.data = weight.data.clone()
        # An assistant is resident, and is not counted against the budget.
        self.assistant = assistant and AutoModelForCausalLM.from_pretrained(assistant, dtype=torch.float32)
        self.blocks = self.model.get_submodule(path)

    def decode(self, prompt: str, new_tokens: int, cold: bool) -> list[int]:
        ids = self.tokenizer(prompt, return_tensors="pt")["input_ids"]
        output = self.model.generate(
            ids, pad_token_id=0, assistant_model=self.assistant, **self.decoding_options(new_tokens, cold)
        )
        return output[0, ids.shape[1] :].tolist()

    @torch.no_grad()
    def capture(self, texts: list[str], layer: int, batch_size: int, by_length: bool) -> np.ndarray:
        rows, found = self.tokenizer(texts)["input_ids"], {}
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]) * by_length)

        def keep(_: Any, __: Any, stream: torch.Tensor) -> None:
            found.update({i: values[: len(rows[i])] for i, values in zip(batch, stream, strict=True)})
            raise _EnoughError

        with self.blocks[layer].register_forward_hook(keep):
            for first in range(0, len(rows), batch_size):
                batch = order[first : first + batch_size]
                ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in batch], True)
                self.prepare(cold=True)
                with suppress(_EnoughError):
                    self.model(ids, use_cache=False)  # padding on the right needs no mask
        return torch.cat([found[i] for i in range(len(rows))]).numpy()
