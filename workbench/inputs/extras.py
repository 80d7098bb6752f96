"""What a tokenizer's output holds for the model besides `input_ids`, such as the segments of a sentence pair."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import BatchEncoding, BatchFeature

from ..anatomy.models import arguments_of

OF_EACH_TOKEN = ("token_type_ids", "position_ids")  # `generate` carries these on to the new tokens
# Notes that a tokenizer makes for people, the targets of a loss, and what is read elsewhere. None moves an activation.
_NO_INPUTS = {
    *("offset_mapping", "special_tokens_mask", "assistant_masks", "length", "overflow_to_sample_mapping"),
    *("overflowing_tokens", "num_truncated_tokens", "labels", "start_positions", "end_positions"),
    *("next_sentence_label", "input_ids", "attention_mask"),
}
_NOT_ALONG_TOKENS = ("pixel_", "image_", "video_", "audio_", "input_features", "entity_", "encoder_")


class Extras:
    """Picks the model's other inputs out of rows of a table and outputs of a tokenizer."""

    def __init__(self, model: nn.Module) -> None:
        self._arguments = arguments_of(model)

    def names_in(self, row: Mapping[str, Any], labels: Collection[str]) -> list[str]:
        """All of a tokenizer's output is meant for the model. Of a table, only the columns that the model names."""
        is_encoding = isinstance(row, BatchEncoding | BatchFeature)
        return [name for name in row if (is_encoding and name not in (*_NO_INPUTS, *labels)) or self.is_input(name)]

    def is_input(self, name: Any) -> bool:
        return name in OF_EACH_TOKEN or (name in self._arguments and name not in _NO_INPUTS)

    def of_sample(self, row: Mapping[str, Any], names: Collection[str], real: np.ndarray) -> dict[str, np.ndarray]:
        """The values of one sample, without its padding. `real` marks the columns that are none."""
        extras = {}
        for name in names:
            values = as_array(row[name])
            if name.startswith("decoder_"):
                raise ValueError(f"The input holds {name}, and only the encoder's tokens can be read. Leave it out.")
            if name in OF_EACH_TOKEN and values.shape[:1] != real.shape:
                raise ValueError(f"{name} has the shape {values.shape} for a sample of {len(real)} tokens.")
            if name == "token_type_ids" and name not in self._arguments and not values.any():
                continue  # many tokenizers add these for models that have no segments
            if values.dtype.kind not in "biuf" or not self.is_input(name):
                raise ValueError(f"The tokenizer's output holds {name!r}, which this model cannot take. Leave it out.")
            extras[name] = values[real] if is_along_tokens(name, values, len(real)) else values
        # Without a mask, transformers takes a jump in the positions for the start of another text.
        return extras | ({"attention_mask": np.ones(real.sum(), np.int64)} if "position_ids" in extras else {})

    def of_text(self, encoded: Mapping[str, Any], index: int) -> dict[str, np.ndarray]:
        """What the model's own tokenizer made of a text. Segments that are all 0 say nothing."""
        found = {name: as_array(encoded[name][index]) for name in encoded if name in self._arguments - _NO_INPUTS}
        return {name: values for name, values in found.items() if name != "token_type_ids" or values.any()}


def is_along_tokens(name: str, values: np.ndarray, length: int) -> bool:
    return values.shape[:1] == (length,) and not name.startswith(_NOT_ALONG_TOKENS)


def continued(name: str, values: np.ndarray, length: int, more: int) -> np.ndarray:
    """An input for `more` tokens after a sample's `length`: positions count on, and all else stays as at its end."""
    if not is_along_tokens(name, values, length):
        return values
    added = values[-1:].repeat(more, 0)
    return np.concatenate([values, added + np.arange(1, more + 1) if name == "position_ids" else added])


def as_array(values: Any) -> np.ndarray:
    """A copy: a stream may use its buffer again for the next sample."""
    array = values.cpu().numpy().copy() if isinstance(values, Tensor) else np.array(values)
    return array.astype(np.int64) if array.dtype.kind == "i" else array  # tables keep segments in one byte
