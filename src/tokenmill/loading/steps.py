"""Cutting a sequence of rows into steps. A step holds the rows of all ranks; `bounds` are where the steps meet."""

import numpy as np

from tokenmill.loading.options import Options
from tokenmill.loading.shuffling import index_type

_BLOCK = 1 << 18


def even_bounds(rows: int, step_rows: int) -> np.ndarray:
    return np.append(np.arange(0, rows, step_rows), rows)


def feed_every_rank(bounds: np.ndarray, world_size: int) -> np.ndarray | None:
    """Give a last step that has fewer rows than there are ranks some rows of the steps before, if they can spare any.

    A step that gains rows has one for each rank, and one row always fits a batch.
    """
    latest = bounds[-1] - world_size * np.arange(len(bounds))[::-1]
    return np.minimum(bounds, latest) if latest[0] >= 0 else None


def bounds_in_order(lengths: np.ndarray, options: Options, world_size: int) -> np.ndarray:
    """Fill each step with the next rows, up to `max_tokens` on each rank."""
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        candidates = lengths[start : start + int(_capacity(lengths[start], options)) * world_size]
        capacities = _capacity(np.maximum.accumulate(candidates), options) * world_size
        bounds.append(start + int(np.count_nonzero(np.arange(len(candidates)) < capacities)))
    return np.array(bounds)


def longest_first(lengths: np.ndarray, options: Options, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by falling length, and the bounds that fill each step up to `max_tokens` on each rank."""
    longest, row_bits = int(lengths.max(initial=0)), len(lengths).bit_length()
    keys = np.arange(len(lengths))  # length and row in one number sort in place, in half the memory of an argsort
    for start in range(0, len(keys), _BLOCK):
        keys[start : start + _BLOCK] |= (longest - lengths[start : start + _BLOCK].astype(np.int64)) << row_bits
    keys.sort()
    starts, position = [], 0
    while position < len(keys):
        shortfall = int(keys[position]) >> row_bits
        step_rows = int(_capacity(np.int64(longest - shortfall), options)) * world_size
        starts.append(np.arange(position, keys.searchsorted((shortfall + 1) << row_bits), step_rows))
        position = int(starts[-1][-1]) + step_rows
    keys &= (1 << row_bits) - 1
    return keys.astype(index_type(len(keys))), np.concatenate([*starts, [len(keys)]])


def _capacity(widths: np.ndarray | np.integer, options: Options) -> np.ndarray:
    """How many rows of each width fit one batch."""
    multiple = options.pad_to_multiple_of
    return np.floor_divide(options.max_tokens or 0, -(-widths.astype(np.int64) // multiple) * multiple)
