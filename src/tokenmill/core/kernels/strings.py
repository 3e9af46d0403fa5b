"""Many strings in two arrays, as Arrow lays them out, and the UTF-8 that they are written in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.kernels.intrinsics import load_eight
from tokenmill.core.kernels.jit import inlined, kernel

CODE_POINTS = 0x110000
_REPLACEMENT, _SPACE = 0xFFFD, 0x20

# Casts for kernels, where both are plain integers.
signed: Any = np.int64
unsigned: Any = np.uint64  # as an index, it spares Numba's check for a negative one


class Strings(NamedTuple):
    """String `i` is `data[offsets[i]:offsets[i + 1]]`. Make one with `strings`."""

    data: np.ndarray  # uint8
    offsets: np.ndarray  # int32

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def to_arrow(self) -> pa.Array:
        return pa.Array.from_buffers(pa.binary(), self.size, [None, *map(pa.py_buffer, (self.offsets, self.data))])


def strings(data: np.ndarray, offsets: np.ndarray) -> Strings:
    """Always a read-only `data` and writable `offsets`: Numba compiles a kernel again for each other mix."""
    data = data.view()
    data.flags.writeable = False
    return Strings(data, np.require(offsets, np.int32, ["C", "W"]))


def strings_of_arrow(array: pa.Array) -> Strings:
    offsets = offsets_of(array)
    return strings(np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])


def arrow_numbers(values: np.ndarray) -> pa.Array:
    """`pa.array` would import pandas, which takes longer than a small run does."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def strings_of_texts(texts: Sequence[str]) -> Strings:
    encoded = [text.encode() for text in texts]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return strings(np.frombuffer(b"".join(encoded), np.uint8), offsets_of_lengths(lengths))


def texts_of(source: Strings, chosen: np.ndarray) -> list[str]:
    data = source.data.data
    spans = zip(source.offsets[chosen].tolist(), source.offsets[chosen + 1].tolist(), strict=True)
    return [str(data[start:end], "utf-8") for start, end in spans]


def offsets_of_lengths(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def gather(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, spaced: np.ndarray | None = None) -> Strings:
    """Copy spans of `data`, with a space in front of those that are `spaced`."""
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    offsets = offsets_of_lengths(ends - starts + (0 if spaced is None else spaced))
    copied = np.empty(offsets[-1], np.uint8)
    _gather(data, starts, ends, copied, offsets)
    return strings(copied, offsets)


@kernel
def _gather(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, copied: np.ndarray, offsets: np.ndarray) -> None:
    for span in range(len(starts)):
        length = ends[span] - starts[span]
        target = offsets[span + 1] - length
        if target > offsets[span]:
            copied[offsets[span]] = _SPACE
        copy_bytes(data, starts[span], copied, target, length)


@inlined
def copy_bytes(source: np.ndarray, start: int, target: np.ndarray, target_start: int, length: int) -> None:
    for step in range(length):
        target[unsigned(target_start + step)] = source[unsigned(start + step)]


@inlined
def all_ascii(data: np.ndarray, index: int) -> bool:
    """The eight bytes from `index` on."""
    return load_eight(data, index) & ~0x7F7F7F7F7F7F7F7F == 0


@inlined
def decode(data: np.ndarray, index: int, end: int) -> tuple[int, int]:
    """The code point at `index`, and where the next begins. Broken UTF-8 gives some code point, and stays in bounds."""
    lead = signed(data[unsigned(index)])
    if lead < 0x80:
        return lead, index + 1
    if lead < 0xE0:
        if index + 2 <= end:
            return (lead & 0x1F) << 6 | _payload(data, index + 1), index + 2
    elif lead < 0xF0:
        if index + 3 <= end:
            return (lead & 0x0F) << 12 | _payload(data, index + 1) << 6 | _payload(data, index + 2), index + 3
    elif index + 4 <= end:
        high = (lead & 0x07) << 18 | _payload(data, index + 1) << 12
        return min(high | _payload(data, index + 2) << 6 | _payload(data, index + 3), CODE_POINTS - 1), index + 4
    return _REPLACEMENT, index + 1


@inlined
def _payload(data: np.ndarray, index: int) -> int:
    return signed(data[unsigned(index)]) & 0x3F


@inlined
def character_before(data: np.ndarray, start: int, index: int) -> int:
    """Where the character that ends at `index` begins."""
    index -= 1
    while index > start and data[unsigned(index)] & 0xC0 == 0x80:
        index -= 1
    return index
