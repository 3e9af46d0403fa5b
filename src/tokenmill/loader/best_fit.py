"""Packing whole sequences into as few rows as possible, in compiled code.

Rows are filled one at a time. A row starts with the longest sequence that is left, takes sequences in the given
(shuffled) order while it has much room, and ends with the one or two that fit the rest of it best. Plain best fit
decreasing would put sequences of one length together, and the same ones in every epoch.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.kernels.jit import inlined, kernel

_CANDIDATES = 16  # lengths that are tried for each place in a row


class Unpacked(NamedTuple):
    """The sequences that are in no row yet, as a linked list for each length."""

    heads: np.ndarray  # by length: the first sequence, or -1
    following: np.ndarray  # by sequence
    shorter: np.ndarray  # by length: itself if some sequence has it, else a shorter length to look at


@kernel
def assign_rows(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each sequence. Every length is from 1 to `width`."""
    count = len(lengths)
    left = Unpacked(np.full(width + 1, -1, np.int64), np.empty(count, np.int32), np.arange(width + 1))
    for sequence in range(count - 1, -1, -1):
        left.following[sequence] = left.heads[lengths[sequence]]
        left.heads[lengths[sequence]] = sequence
    for length in range(1, width + 1):
        if left.heads[length] < 0:
            left.shorter[length] = length - 1
    rows, candidates = np.full(count, -1, np.int32), np.zeros(_CANDIDATES, np.int64)
    row = drawn = 0
    room = width
    for _ in range(count):
        if _longest(left, room) == 0:
            row, room = row + 1, width
        drawn = _refill(candidates, left, lengths, rows, drawn)
        taken = _longest(left, room) if room == width else _best_length(candidates, left, room)
        rows[_take(left, taken)] = row
        room -= taken
    return rows


@inlined
def _refill(candidates: np.ndarray, left: Unpacked, lengths: np.ndarray, rows: np.ndarray, drawn: int) -> int:
    """Replace the candidates that are used up by the lengths of the next sequences that have no row yet."""
    for place in range(len(candidates)):
        while left.heads[candidates[place]] < 0 and drawn < len(lengths):
            if rows[drawn] < 0:
                candidates[place] = lengths[drawn]
            drawn += 1
    return drawn


@inlined
def _best_length(candidates: np.ndarray, left: Unpacked, room: int) -> int:
    """The length to add next: one that fills the row alone or with a second, else one that leaves room for more."""
    longest = _longest(left, room)
    least_waste, chosen, roomy = room - longest, -1, -1
    for place in range(len(candidates)):
        length = candidates[place]
        if least_waste and length <= room and left.heads[length] >= 0:
            waste = room - length - _longest(left, room - length)
            if waste < least_waste:
                least_waste, chosen = waste, place
            if roomy < 0 and _longest(left, (room - length) // 2):
                roomy = place
    if least_waste and roomy >= 0:
        chosen = roomy
    if chosen < 0:
        return longest
    length, candidates[chosen] = candidates[chosen], 0
    return length


@inlined
def _longest(left: Unpacked, room: int) -> int:
    """The greatest length that is left and fits `room`, or 0."""
    length = room
    while left.shorter[length] != length:
        left.shorter[length] = left.shorter[left.shorter[length]]
        length = left.shorter[length]
    return length


@inlined
def _take(left: Unpacked, length: int) -> int:
    sequence = left.heads[length]
    left.heads[length] = left.following[sequence]
    if left.heads[length] < 0:
        left.shorter[length] = length - 1
    return sequence
