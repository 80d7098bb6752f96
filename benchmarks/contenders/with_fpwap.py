import numpy as np
import torch
from fpwap import Sweep
from fpwap.callbacks.common import RawActivations

from .on_disk import OnDisk


class Contender(OnDisk):
    def capture(self, texts: list[str], layer: int, batch_size: int) -> np.ndarray:
        rows = self.tokenizer(texts)["input_ids"]
        order = np.argsort(list(map(len, rows)))  # in any other order, its buckets come back shuffled
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in order], True, padding_value=-1)
        self.prepare(cold=True)
        sweep = Sweep(
            model=self.folder,
            dataset=[{"input_ids": row.clamp(min=0), "attention_mask": (row >= 0).long()} for row in ids[:, None]],
            seq_len=ids.shape[1],
            callbacks=[RawActivations([layer], last_token_only=False, out_dtype=torch.float32)],
            transport_dtype=torch.float32,
            execution_device="cpu",
            microbatch_size=batch_size,
            padding="bucketed",
            apply_final_norm=False,
            progress=False,
        )
        found = sweep.run().activations(layer, "residual_post")
        return torch.cat([found[at, : len(row)] for at, row in zip(np.argsort(order), rows, strict=True)]).numpy()
