"""Rounding values to a storage dtype and widening them again, with no silent overflow.

NumPy has no bfloat16, so its values travel as uint16: the upper half of their float32 bits.
"""

import numpy as np

STORAGE_DTYPES = ("float32", "float16", "bfloat16", "float64")

_BLOCK = 1 << 18  # elements a step: temporaries stay in the cache, and the GIL changes hands rarely


def check_dtype(dtype: str) -> None:
    if dtype not in STORAGE_DTYPES:
        raise ValueError(f"The storage dtype must be one of {', '.join(STORAGE_DTYPES)}, not {dtype!r}.")


def raw_dtype(dtype: str) -> np.dtype:
    """The NumPy type that holds the stored bytes."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def presented_dtype(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def round_to(values: np.ndarray, dtype: str, name: str) -> np.ndarray:
    """The contiguous stored form of `values`, without a copy where they have it already."""
    raw = raw_dtype(dtype)
    if dtype != "bfloat16" and np.can_cast(values.dtype, raw):
        return np.ascontiguousarray(values, raw)
    flat = values.reshape(-1)
    stored = np.empty(flat.shape, raw)
    for start in range(0, flat.size, _BLOCK):
        block, out = flat[start : start + _BLOCK], stored[start : start + _BLOCK]
        with np.errstate(over="ignore", invalid="ignore"):
            if dtype == "bfloat16":
                _round_to_bfloat16(block.astype(np.float32, copy=False), out)
            else:
                out[...] = block
        infinite = _is_infinite(out, dtype)
        if infinite.any() and (lost := block[infinite & np.isfinite(block)]).size:
            largest = float(np.abs(lost).max())
            wider = "float64" if largest > float(np.finfo(np.float32).max) else "float32"
            remedy = "'bfloat16' or 'float32'" if dtype == "float16" and largest < 1e38 else repr(wider)
            raise ValueError(
                f"{name!r} holds a value of magnitude {largest:.6g}, which would overflow to infinity in {dtype}. "
                f"Use the storage dtype {remedy}."
            )
    return stored.reshape(values.shape)


def widen(stored: np.ndarray, dtype: str) -> np.ndarray:
    """Stored values as users see them: 16-bit floats become float32, exactly."""
    if dtype == "bfloat16":
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(presented_dtype(dtype), copy=False)


def _round_to_bfloat16(block: np.ndarray, out: np.ndarray) -> None:
    bits = block.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1  # ties go to the even neighbour
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=out, casting="unsafe")
    if (nan := np.isnan(block)).any():
        # Rounding a NaN's payload can carry into the sign, and cutting it can leave an infinity.
        upper = bits[nan] >> 16
        out[nan] = np.where(upper & 0x7F, upper, upper | 0x40)


def _is_infinite(stored: np.ndarray, dtype: str) -> np.ndarray:
    if stored.itemsize > 2:
        return np.isinf(stored)
    return (stored.view(np.uint16) & 0x7FFF) == (0x7F80 if dtype == "bfloat16" else 0x7C00)
