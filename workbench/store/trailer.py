"""The end of a single file: its description with a checksum, and whether its arrays may still change.

It lies after the last byte that HDF5 uses. Reading it takes no call to HDF5, which a damaged file can crash or hang.
"""

import os
import struct
from typing import Any

from .checksums import decode_line, encode_line

_FOOTER = struct.Struct("<Q8sc")  # the description's length, a mark, and the state
_MARK = b"workbnch"
_SEALED, _OPEN = b"S", b"O"  # three bits apart, so one flipped bit cannot switch verification off


def encode(description: Any, is_open: bool) -> bytes:
    line = encode_line(description)
    return line + _FOOTER.pack(len(line), _MARK, _OPEN if is_open else _SEALED)


def read(descriptor: int) -> Any:
    """The description, or None if the file has no trailer. A damaged one raises a `ValueError`."""
    end = os.fstat(descriptor).st_size - _FOOTER.size
    if end < 0:
        return None
    length, mark, state = _FOOTER.unpack(os.pread(descriptor, _FOOTER.size, end))
    if mark != _MARK:
        return None
    if length > end or state not in (_SEALED, _OPEN):
        raise ValueError("The last bytes of the file are damaged.")
    return decode_line(os.pread(descriptor, length, end - length))


def is_open(descriptor: int) -> bool:
    start = max(0, os.fstat(descriptor).st_size - len(_MARK + _OPEN))
    return os.pread(descriptor, len(_MARK + _OPEN), start) == _MARK + _OPEN


def set_open(descriptor: int, is_open: bool) -> None:
    """The state reaches the disk after all that was written before it, and before all that follows."""
    os.fsync(descriptor)
    os.pwrite(descriptor, _OPEN if is_open else _SEALED, os.fstat(descriptor).st_size - 1)
    os.fsync(descriptor)
