"""TF32, in which a GPU multiplies float32 matrices with no more digits than float16 has."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_holders = 0


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch has one setting for all threads, so it is put back when the last of them has left."""
    global _holders
    products = torch.backends.cuda.matmul
    with _lock:
        is_held = bool(_holders) or products.fp32_precision == "tf32"
        if is_held:
            products.fp32_precision, _holders = "ieee", _holders + 1
    try:
        yield
    finally:
        with _lock:
            _holders -= is_held
            if is_held and not _holders:
                products.fp32_precision = "none"  # it then follows `torch.backends`, where the user may have set it
                if products.fp32_precision != "tf32":
                    products.fp32_precision = "tf32"
