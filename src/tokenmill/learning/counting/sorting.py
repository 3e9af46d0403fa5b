"""Sorting strings by their bytes. NumPy sorts numbers with vector instructions, and eight bytes tell most apart."""

import numpy as np

from tokenmill.core.kernels.intrinsics import load_eight, prefetch
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.strings import Strings, signed, unsigned

_AHEAD = 16


def byte_order(words: Strings) -> np.ndarray:
    """The positions of the words, from the least word to the greatest."""
    beginnings = np.empty(words.size, np.uint64)
    _read_beginnings(words, beginnings)
    order = np.argsort(beginnings)
    beginnings.sort()  # faster than looking each one up
    _sort_ties(words, order, beginnings)
    return order


@inlined
def _as_number(data: np.ndarray, start: int, end: int) -> np.uint64:
    """Up to eight bytes, and then zeros, as a number that sorts as they do."""
    number = unsigned(0)
    if start + 8 <= len(data):
        eight = unsigned(load_eight(data, start))
        for step in range(8):
            number |= (eight >> unsigned(8 * step) & unsigned(0xFF)) << unsigned(56 - 8 * step)
        return number if end - start >= 8 else number & ~(~unsigned(0) >> unsigned(8 * (end - start)))
    for step in range(end - start):
        number |= unsigned(data[start + step]) << unsigned(56 - 8 * step)
    return number


@kernel
def _read_beginnings(words: Strings, beginnings: np.ndarray) -> None:
    for word in range(len(beginnings)):
        beginnings[word] = _as_number(words.data, signed(words.offsets[word]), signed(words.offsets[word + 1]))


@inlined
def _is_before(words: Strings, one: int, other: int) -> bool:
    """For words with the same beginning."""
    start, end = signed(words.offsets[one]), signed(words.offsets[one + 1])
    other_start, other_end = signed(words.offsets[other]), signed(words.offsets[other + 1])
    for step in range(8, min(end - start, other_end - other_start), 8):
        number = _as_number(words.data, start + step, end)
        other_number = _as_number(words.data, other_start + step, other_end)
        if number != other_number:
            return number < other_number
    return end - start < other_end - other_start


@kernel
def _sort_ties(words: Strings, order: np.ndarray, beginnings: np.ndarray) -> None:
    """A merge sort of each run of equal beginnings. Once a run's end is known, its beginnings are spare room."""
    start, last = 0, len(order) - 1
    for end in range(1, len(order) + 1):
        prefetch(words.offsets, order[min(end + 2 * _AHEAD, last)])
        prefetch(words.data, words.offsets[order[min(end + _AHEAD, last)]])
        if end <= last and beginnings[end] == beginnings[start]:
            continue
        width = 1
        while width < end - start:
            for first in range(start, end - width, 2 * width):
                _merge_halves(words, order[first : min(first + 2 * width, end)], width, beginnings[start:end])
            width *= 2
        start = end


@inner
def _merge_halves(words: Strings, order: np.ndarray, middle: int, spare: np.ndarray) -> None:
    for index in range(middle):
        spare[index] = order[index]
    left, right = 0, middle
    while left < middle:
        takes_right = right < len(order) and _is_before(words, order[right], signed(spare[left]))
        order[left + right - middle] = order[right] if takes_right else signed(spare[left])
        left, right = left + 1 - takes_right, right + takes_right
