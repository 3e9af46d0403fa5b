"""Finding the line ends of a large block with a kernel, in one pass that does not hold the interpreter."""

import numpy as np

from tokenmill.core.kernels.intrinsics import lowest_bit
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import unsigned
from tokenmill.core.kernels.vectors import LANES, mark_bytes

_LF, _CR = b"\n\r"
_USUAL_LINE_BYTES = 32  # or more. Shorter lines take a second pass


def count_line_ends(data: bytes) -> int:
    return int(_search(np.frombuffer(data, np.uint8), np.empty(0, np.int64)))


def find_line_ends(data: bytes) -> np.ndarray:
    """The offset after each line, of which the last may lack its line end."""
    codes, ends = np.frombuffer(data, np.uint8), np.empty(len(data) // _USUAL_LINE_BYTES + 1, np.int64)
    while (count := _search(codes, ends)) >= len(ends):
        ends = np.empty(count + 1, np.int64)
    ends[count] = len(data)
    return ends[: count + (data[-1] not in (_LF, _CR))]


@kernel
def _search(data: np.ndarray, ends: np.ndarray) -> int:
    """Gives the number of line ends, and notes as many as `ends` holds."""
    count, whole = 0, len(data) - len(data) % LANES
    for first in range(0, whole, LANES):
        marks = mark_bytes(data, first, _LF, _CR, 0)
        while marks:
            count, marks = _note(data, first + lowest_bit(marks), ends, count), marks & marks - 1
    for index in range(whole, len(data)):
        if data[index] == _LF or data[index] == _CR:
            count = _note(data, index, ends, count)
    return count


@inlined
def _note(data: np.ndarray, index: int, ends: np.ndarray, count: int) -> int:
    if data[unsigned(index)] == _CR and index + 1 < len(data) and data[unsigned(index + 1)] == _LF:
        return count
    if count < len(ends):
        ends[unsigned(count)] = index + 1
    return count + 1
