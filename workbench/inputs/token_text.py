"""The text of single tokens, for labels. It is for reading only: `token_id` is what counts."""

import re
from typing import Any

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE's alphabet
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's


class TokenTexts:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, str] = {}
        self._size = 0 if tokenizer is None else len(tokenizer)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        distinct = np.unique(ids)
        for token in set(distinct.tolist()) - self._known.keys():
            self._known[token] = self._text(token).replace("\0", "␀")
        return np.array([self._known[token] for token in distinct.tolist()], object)[np.searchsorted(distinct, ids)]

    def padded(self, ids: np.ndarray) -> np.ndarray:
        """With "" where an id is -1."""
        return np.where(ids >= 0, self(ids.clip(0)), "")

    def _text(self, token: int) -> str:
        piece = self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None
        if piece is None:
            return str(token)
        text = self._tokenizer.convert_tokens_to_string([piece])
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1]).decode(errors="backslashreplace")
        if ("\ufffd" in text or not text) and set(piece) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece)).decode(errors="backslashreplace")
        # Decoding drops the space at the start of a text.
        return piece.replace("▁", " ") if piece.startswith("▁") else text
