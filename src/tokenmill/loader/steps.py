"""Cutting a sequence of rows into steps. A step holds the rows of all ranks; `bounds` are where the steps meet."""

import numpy as np

from tokenmill.dataset.shuffling import index_type
from tokenmill.loader.options import Options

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
        candidates = lengths[start : start + int(capacity(lengths[start], options)) * world_size]
        capacities = capacity(np.maximum.accumulate(candidates), options) * world_size
        bounds.append(start + int(np.count_nonzero(np.arange(len(candidates)) < capacities)))
    return np.array(bounds)


def longest_first(lengths: np.ndarray, options: Options, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by falling length, and the bounds that fill each step up to `max_tokens` on each rank."""
    blocks = [lengths[start : start + _BLOCK] for start in range(0, len(lengths), _BLOCK)]
    longest = int(lengths.max(initial=0))
    counts = np.zeros(longest + 1, np.int64)  # by how much shorter than the longest a row is
    for block in blocks:
        counts += np.bincount(longest - block, minlength=len(counts))
    ends = np.cumsum(counts)
    starts, position = [], 0
    while position < len(lengths):
        shortfall = ends.searchsorted(position, "right")
        step_rows = int(capacity(longest - shortfall, options)) * world_size
        starts.append(np.arange(position, ends[shortfall], step_rows))
        position = int(starts[-1][-1]) + step_rows
    return _counting_sort(blocks, longest, ends - counts), np.concatenate([*starts, [len(lengths)]])


def _counting_sort(blocks: list[np.ndarray], longest: int, next_places: np.ndarray) -> np.ndarray:
    """Needs no memory but its result: a third of what an argsort of all rows takes."""
    total = sum(map(len, blocks))
    rows = np.empty(total, index_type(total))
    for number, block in enumerate(blocks):
        shortfalls = longest - block
        order = shortfalls.argsort(kind="stable")
        counts = np.bincount(shortfalls, minlength=len(next_places))
        places = np.repeat(next_places - (np.cumsum(counts) - counts), counts) + np.arange(len(block))
        rows[places] = order + number * _BLOCK
        next_places += counts
    return rows


def capacity(widths: np.ndarray | np.integer, options: Options) -> np.ndarray:
    """How many rows of each width fit one batch."""
    multiple = options.pad_to_multiple_of
    return np.floor_divide(options.max_tokens or 0, -(-widths.astype(np.int64) // multiple) * multiple)
