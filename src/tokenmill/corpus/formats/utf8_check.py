"""Checking that bytes are UTF-8, in one pass. Each byte is judged by the three before it, so the loops need no branch
and compile to vector instructions. Arrow's own check takes a byte at a time.
"""

import numpy as np

from tokenmill.core.kernels.intrinsics import load_eight, prefetch
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.core.kernels.strings import unsigned

_BLOCK = 256
_LINE = 64
_AHEAD = 4096


@kernel
def is_well_formed(data: np.ndarray) -> bool:
    size, is_wrong = len(data), False
    whole = _BLOCK + max(0, size - _BLOCK) // _BLOCK * _BLOCK
    for first in range(_BLOCK, whole, _BLOCK):
        for line in range(0, _BLOCK, _LINE):
            prefetch(data, first + line + _AHEAD)
        bits = load_eight(data, first - 8)
        for step in range(0, _BLOCK, 8):
            bits |= load_eight(data, first + step)
        if bits & ~0x7F7F7F7F7F7F7F7F:
            for step in range(_BLOCK):
                at = first + step
                before = data[unsigned(at - 1)], data[unsigned(at - 2)], data[unsigned(at - 3)]
                is_wrong |= _cannot_follow(data[unsigned(at)], before)
    # The two ends, with zeros around the data: a character that is cut off cannot be followed by one.
    for start, stop in ((0, min(_BLOCK, size + 1)), (whole, size + 1)):
        for at in range(start, stop):
            is_wrong |= _cannot_follow(_byte(data, at), (_byte(data, at - 1), _byte(data, at - 2), _byte(data, at - 3)))
    return not is_wrong


@inlined
def _byte(data: np.ndarray, index: int) -> np.uint8:
    return data[index] if 0 <= index < len(data) else np.uint8(0)


@inlined
def _cannot_follow(byte: np.uint8, before: tuple[np.uint8, np.uint8, np.uint8]) -> np.bool_:
    """`before` has the nearest first."""
    last = before[0]
    must_continue = (last >= 0xC0) | (before[1] >= 0xE0) | (before[2] >= 0xF0)
    is_overlong = (last & 0xFE == 0xC0) | (last == 0xE0) & (byte < 0xA0) | (last == 0xF0) & (byte < 0x90)
    is_no_character = (last == 0xED) & (byte >= 0xA0) | (last == 0xF4) & (byte >= 0x90) | (last > 0xF4)
    return (must_continue != (byte & 0xC0 == 0x80)) | is_overlong | is_no_character
