"""Arrow string arrays, worked on through their buffers."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.units import MB

BATCH_BYTES = 3 * MB
LEAST_KERNEL_BYTES = 1 << 19  # a smaller file is read in the time that loading a kernel takes
_SHORT_BYTES = 1 << 15  # below this, a call to NumPy or Arrow costs more than it saves


def cut_at(data: bytes | memoryview | pa.Buffer, offsets: np.ndarray) -> pa.Array:
    """The strings between neighbouring offsets, neither copied nor checked."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def spans(data: bytes | memoryview, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    if not len(starts):
        return pa.array([], pa.string())
    return cut_at(data, np.column_stack((starts, ends)).ravel()).filter(
        as_mask(np.tile([True, False], len(starts))[:-1])
    )


def is_utf8(data: bytes | memoryview | pa.Buffer) -> bool:
    if isinstance(data, bytes) and len(data) < _SHORT_BYTES:
        return data.isascii() or len(data.decode(errors="ignore").encode()) == len(data)
    if len(data) < LEAST_KERNEL_BYTES:
        return not len(data) or _is_valid(cut_at(data, np.array([0, len(data)])))
    from tokenmill.corpus.formats.utf8_check import is_well_formed

    return is_well_formed(np.frombuffer(memoryview(data).toreadonly(), np.uint8))


def invalid_rows(values: pa.Array | pa.RecordBatch) -> list[int]:
    """The positions of the rows that hold invalid UTF-8."""
    if _is_valid(values):
        return []
    if len(values) == 1:
        return [0]
    half = len(values) // 2
    first, second = values.take(np.arange(half)), values.take(np.arange(half, len(values)))
    return invalid_rows(first) + [half + row for row in invalid_rows(second)]


def all_utf8(texts: pa.Array) -> bool:
    """Checks the whole buffer at once, which is much faster than string by string."""
    offsets = offsets_of(texts)
    if offsets[0] == offsets[-1]:
        return True
    data = texts.buffers()[2]
    first_bytes = np.frombuffer(data, np.uint8)[offsets[offsets < offsets[-1]]]
    return is_utf8(data[int(offsets[0]) : int(offsets[-1])]) and not np.any(first_bytes & 0xC0 == 0x80)


def slices(rows: pa.RecordBatch, most_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut `rows` so that each slice holds at most `most_bytes` in its first column, or one row."""
    offsets = offsets_of(rows.column(0))
    start = 0
    while start < len(rows):
        limit = min(int(offsets[start]) + most_bytes, int(offsets[-1]))
        end = max(start + 1, int(np.searchsorted(offsets, offsets.dtype.type(limit), side="right")) - 1)
        yield rows.slice(start, end - start)
        start = end


def as_mask(chosen: np.ndarray) -> pa.Array:
    """Arrow's own conversion would first import pandas, and stall every worker meanwhile."""
    return pa.Array.from_buffers(pa.bool_(), len(chosen), [None, pa.py_buffer(np.packbits(chosen, bitorder="little"))])


def text_bytes(texts: pa.Array) -> int:
    offsets = offsets_of(texts)
    return int(offsets[-1] - offsets[0])


def _is_valid(values: pa.Array | pa.RecordBatch) -> bool:
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
