"""Arrow's strings as NumPy arrays. It imports no Numba, so that code without kernels can use it."""

import numpy as np
import pyarrow as pa


def offsets_of(texts: pa.Array) -> np.ndarray:
    """Where each string begins in the array's data, and where the last one ends."""
    width = np.dtype(np.int64 if texts.type in (pa.large_string(), pa.large_binary()) else np.int32)
    return np.frombuffer(texts.buffers()[1], width, len(texts) + 1, texts.offset * width.itemsize)
