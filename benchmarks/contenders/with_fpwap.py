import numpy as np
import torch
from fpwap import Sweep
from fpwap.callbacks.common import RawActivations

from .on_disk import OnDisk


class Contender(OnDisk):
    def capture(self, texts: list[str], layer: int, batch_size: int) -> np.ndarray:
        rows = self.tokenizer(texts)["input_ids"]
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, padding_value=-1)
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
        return sweep.run().activations(layer, "residual_post")[ids >= 0].numpy()
