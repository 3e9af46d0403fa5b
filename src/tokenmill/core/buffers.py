"""NumPy arrays over memory that is not NumPy's."""

import mmap
from contextlib import suppress

import numpy as np
import pyarrow as pa


def offsets_of(texts: pa.Array) -> np.ndarray:
    """Where each string begins in the array's data, and where the last one ends."""
    width = np.dtype(np.int64 if texts.type in (pa.large_string(), pa.large_binary()) else np.int32)
    return np.frombuffer(texts.buffers()[1], width, len(texts) + 1, texts.offset * width.itemsize)


def mapped_zeros(length: int, dtype: type) -> np.ndarray:
    """Its memory goes back to the system when it is freed. glibc would keep up to 64 MB for each thread."""
    pages = mmap.mmap(-1, length * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype)
