"""The words as the merge loop sees them: one row of cells, with a barrier before and after each word.

A token's first cell holds its id. Its other cells are negative, and the second and the last of them hold minus the
token's width, so both neighbours are one step away. Words of one count lie together, in a run, so that a position
gives its weight without a look at memory that the cache does not hold.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined, kernel

BARRIER = 0  # the id that nothing merges with; the ids of tokens are one higher than in the vocabulary
BLOCK_BITS = 6


class Text(NamedTuple):
    cells: np.ndarray  # int32
    run_ends: np.ndarray  # int32
    run_weights: np.ndarray  # int64
    block_runs: np.ndarray  # int32: the run in which each block of cells begins


def index_text(cells: np.ndarray, run_ends: np.ndarray, run_weights: np.ndarray) -> Text:
    block_starts = np.arange(0, len(cells), 1 << BLOCK_BITS, dtype=np.int32)
    return Text(cells, run_ends, run_weights, np.searchsorted(run_ends, block_starts, "right").astype(np.int32))


def close_gaps(text: Text, left: int = BARRIER, right: int = BARRIER, merged: int = BARRIER) -> Text:
    """The same text in place, one cell to a token, and with `left right` merged. Words of one token are left out."""
    size = _close_gaps(text, left, right, merged)
    return index_text(text.cells[:size], text.run_ends, text.run_weights)


@inlined
def next_token(cells: np.ndarray, position: int) -> int:
    return position + max(1, -cells[np.uint64(position + 1)])


@inlined
def previous_token(cells: np.ndarray, position: int) -> int:
    return position - max(1, -cells[np.uint64(position - 1)])


@inlined
def run_at(text: Text, position: int) -> int:
    run = text.block_runs[position >> BLOCK_BITS]
    while text.run_ends[run] <= position:
        run += 1
    return run


@inlined
def end_word(cells: np.ndarray, size: int) -> int:
    """Put a barrier after the first `size` cells, or take back a word that has no pair. Returns the new size."""
    if cells[size - 1] == BARRIER:
        return size
    if cells[size - 2] == BARRIER:
        return size - 1
    cells[size] = BARRIER
    return size + 1


@kernel
def _close_gaps(text: Text, left: int, right: int, merged: int) -> int:
    cells = text.cells
    position = size = 1
    previous = BARRIER
    for run in range(len(text.run_ends)):
        while position < text.run_ends[run]:
            token = cells[position]
            position += 1
            if token == BARRIER:
                size, previous = end_word(cells, size), BARRIER
            elif token == right and previous == left:
                cells[size - 1], previous = merged, BARRIER
            elif token > 0:
                cells[size], previous = token, token
                size += 1
        text.run_ends[run] = size
    return size
