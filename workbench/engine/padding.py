"""Prompts of different lengths as one batch for transformers' `generate`, and a check that padding changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from ..anatomy.models import input_device, is_encoder_decoder
from ..anatomy.rounding import agree, tolerance
from ..anatomy.trials import made_up_tokens
from ..hooks.tokens import History
from ..inputs.rows import Row

# These override whatever the model's generation config says.
ONE_GREEDY_SEQUENCE: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "eos_token_id": None,
    "stop_strings": None,
    "disable_compile": True,
}


def padded_inputs(model: nn.Module, rows: Sequence[Row], width: int | None = None) -> dict[str, Tensor]:
    """The arguments of `generate`. A decoder goes on from the last column, and an encoder counts from the first.

    A row is padded with its own outer token, so that a repetition penalty sees no token that the prompt lacks.
    """
    width = width or max(len(row.ids) for row in rows)
    side, device = -1 if is_encoder_decoder(model) else 1, input_device(model)

    def padded(row: Row, values: np.ndarray, mode: Any = "edge") -> np.ndarray:
        missing = width - len(row.ids)
        return np.pad(values, [(missing, 0)[::side], *[(0, 0)] * (values.ndim - 1)], mode) if missing else values

    inputs = {name: [padded(row, row.extras[name]) for row in rows] for name in rows[0].extras}
    inputs["input_ids"] = [padded(row, row.ids) for row in rows]
    inputs["attention_mask"] = [padded(row, np.ones_like(row.ids), "constant") for row in rows]
    return {name: torch.tensor(np.stack(values), device=device) for name, values in inputs.items()}


def history_of(rows: Sequence[Row], inputs: dict[str, Tensor]) -> History:
    """What hooks are told of the prompts that were padded to `inputs`."""
    samples, replies = [row.sample for row in rows], [row.reply for row in rows]
    return History(
        inputs["attention_mask"].bool(), inputs["input_ids"], samples, replies, [row.wording for row in rows]
    )


def is_unmoved_by_padding(model: Any, rows: Sequence[Row], width: int, steps: int) -> bool:
    """Whether the first row gets the same logits alone as beside the others, when all are padded to `width`."""
    together, alone = (
        forced_logits(model, inputs, steps)
        for inputs in (padded_inputs(model, rows, width), padded_inputs(model, rows[:1]))
    )
    return agree(together, alone, tolerance(model))


def forced_logits(model: Any, inputs: dict[str, Tensor], steps: int) -> Tensor:
    """The first row's logits at each step of transformers' loop, where every new token is a made-up one."""
    options: dict[str, Any] = {"max_new_tokens": steps, "min_length": None, "pad_token_id": 0} | ONE_GREEDY_SEQUENCE
    options |= {"logits_processor": LogitsProcessorList([force_made_up_token(model)])}
    options |= {"max_length": None, "min_new_tokens": None}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)[:, 0]


def force_made_up_token(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    token = made_up_tokens(model, 1, 1)[0]
    return lambda _, scores: torch.full_like(scores, -torch.inf).index_fill(1, token.to(scores.device), 0)
