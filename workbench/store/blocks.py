"""The checksums of an array in a file: one for each block of its bytes, so that a read verifies little beyond itself.

They are 64-bit XXH3 hashes. Each is stored XORed with the file's salt, which the index or the file's description
keeps. So a block from another file does not pass, even if it comes with its own checksum.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

SUM = np.dtype("<u8")
_READ_BYTES = 1 << 20  # the most that is read at a time only to be verified, unless one block is larger
_SUMS_A_CALL = 1024  # to read this many checksums that are not needed costs as much as one more system call


def hashes(blocks: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), SUM)


def split(data: bytes | memoryview, block: int) -> Iterator[np.ndarray]:
    """Consecutive blocks of some bytes. NumPy makes the views faster than a loop of slices would."""
    array, whole = np.frombuffer(data, np.uint8), len(data) - len(data) % block
    return itertools.chain(array[:whole].reshape(-1, block), [array[whole:]] * (whole < len(data)))


@dataclass(frozen=True, slots=True)
class Blocks:
    """Where an array's bytes and their checksums lie. The last block may be short."""

    offset: int
    size: int
    block: int
    sums_offset: int
    salt: int

    @classmethod
    def of(cls, place: Sequence[Any], blocks: Sequence[Any], salt: int) -> Blocks:
        """From what the index, or a single file's description, lists for one array."""
        return cls(place[1], blocks[0], blocks[1], blocks[2], salt)

    def are_intact(self, descriptor: int, numbers: np.ndarray | None = None) -> bool:
        """Read and verify the blocks of these ascending numbers, or all of them."""
        numbers = self._all() if numbers is None else numbers
        return not len(numbers) or self.match(descriptor, numbers, self._read(descriptor, numbers))

    def match(self, descriptor: int, numbers: np.ndarray, blocks: Iterable[Any]) -> bool:
        """Verify blocks that were read already. Their `numbers` are sorted, and may repeat."""
        first, count = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
        if count <= _SUMS_A_CALL * len(numbers):
            span = os.pread(descriptor, count * SUM.itemsize, self.sums_offset + first * SUM.itemsize)
            if len(span) < count * SUM.itemsize:
                return False
            stored = np.frombuffer(span, SUM)[numbers - first].tobytes()
        else:
            offsets = (self.sums_offset + numbers * SUM.itemsize).tolist()
            stored = b"".join([os.pread(descriptor, SUM.itemsize, offset) for offset in offsets])
        return stored == self._sums(blocks)

    def renew(self, descriptor: int) -> None:
        """Write the checksums of what the array holds now."""
        with open(descriptor, "r+b", closefd=False) as stream:
            stream.seek(self.sums_offset)
            stream.write(self._sums(self._read(descriptor, self._all())))

    def touched(self, shape: Sequence[int], index: Any) -> np.ndarray:
        """The numbers of the blocks that hold `array[index]`, and perhaps of some neighbours.

        The index is any that NumPy accepts, and selects something. No element of the array is larger than a block.
        """
        # The leading axes are followed until what is left of the array is no longer than a block.
        starts, paired, stride = np.zeros(1, np.int64), np.zeros((), np.int64), self.size
        for pick, size in zip(_for_each_axis(index, len(shape)), shape, strict=True):
            if stride <= self.block:
                break
            stride //= size
            if isinstance(pick, slice):
                span = range(size)[pick]
                every = max(1, self.block // abs(stride * span.step))  # one in each block is enough
                pick = np.append(np.arange(span.start, span.stop, span.step * every), span[-1])
                starts = np.add.outer(starts, pick * stride).ravel()
            else:  # NumPy broadcasts the arrays of an index against one another
                paired = paired + pick.astype(np.int64) % size * stride
        starts = np.add.outer(starts, paired).ravel()
        return np.union1d(starts // self.block, (starts + stride - 1) // self.block)

    def _all(self) -> np.ndarray:
        return np.arange(-(-self.size // self.block))

    def _sums(self, blocks: Iterable[Any]) -> bytes:
        return (hashes(blocks) ^ np.uint64(self.salt)).tobytes()

    def _read(self, descriptor: int, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The bytes of each block. Neighbours are read together."""
        at_once = max(1, _READ_BYTES // self.block)
        is_cut = (numbers[1:] != numbers[:-1] + 1) | (numbers[1:] % at_once == 0)
        firsts, lasts = numbers[:1].tolist() + numbers[1:][is_cut].tolist(), numbers[:-1][is_cut].tolist()
        for first, last in zip(firsts, lasts + numbers[-1:].tolist(), strict=True):
            start, end = first * self.block, min((last + 1) * self.block, self.size)
            yield from split(os.pread(descriptor, end - start, self.offset + start), self.block)


def _for_each_axis(index: Any, axes: int) -> list[slice | np.ndarray]:
    """A NumPy index as one slice or one array of integers for each axis."""
    picks: list[Any] = []
    gap = None
    for part in index if isinstance(index, tuple) else (index,):
        if part is ...:
            gap = len(picks)
        elif isinstance(part, slice):
            picks.append(part)
        elif part is not None:
            array = np.asarray(part)
            if array.dtype != bool:
                picks.append(array)
            elif array.ndim:
                picks += array.nonzero()
    gap = len(picks) if gap is None else gap
    return [*picks[:gap], *[slice(None)] * (axes - len(picks)), *picks[gap:]]
