"""How the merge loop divides its memory. More of it saves recounts, and changes nothing else."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.learning.alphabet import table_length
from tokenmill.learning.bookkeeping import spare_memory
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.merges.setup import Runs

_BYTES_PER_TOKEN = 700  # its string, its merge, its hashes and its tallies
_BYTES_PER_GIVEN_MERGE = 300
_BYTES_PER_PAIR = 150  # two slots, a queue entry, and copies while pruning
_COUNTING_BYTES = 8 << 20  # copies of a batch of pairs while the best are chosen
_MOST_PAIRS = 1 << 21
_BLOCK = 1 << 20
_MOST_EXTRA_POSITIONS = 1 << 24  # with two positions for each cell, ordinary text needs no second round


class MemoryPlan(NamedTuple):
    entries: int  # of the one int32 array that holds the text and, behind it, the pairs' positions
    first_pairs: int  # how many pairs a pruning keeps, at first
    most_pairs: int  # and at most, after rounds in which that was too few


def pair_capacity(keep: int, vocab_size: int) -> int:
    """Leaves room for as many pairs again as are kept, and for all that one merge can make."""
    return 2 << (keep + vocab_size).bit_length()


def plan_memory(
    table: WordTable, runs: Runs, byte_level: bool, vocab_size: int, new_tokens: int, given_merges: int, memory: int
) -> MemoryPlan:
    cells = table_length(table, byte_level) + len(table.counts) + 1
    beside = sum(array.nbytes for array in runs) + runs.weights.nbytes
    if given_merges:
        beside += given_merges * _BYTES_PER_GIVEN_MERGE + 32 * int(np.diff(table.offsets).max())
    return plan_for_cells(cells, vocab_size, new_tokens, lambda needed: spare_memory(table, needed + beside, memory))


def plan_for_cells(cells: int, vocab_size: int, new_tokens: int, spare_beside: Callable[[int], int]) -> MemoryPlan:
    """`spare_beside` tells how much memory is left beside so many bytes, and refuses if they do not fit."""
    least_positions, ample_positions = cells // 3 + _BLOCK, cells + min(cells, _MOST_EXTRA_POSITIONS) + _BLOCK
    keep = min(max(3 * new_tokens // 2, cells // 512), _MOST_PAIRS)
    pair_bytes = pair_capacity(keep, vocab_size) * _BYTES_PER_PAIR
    needed = 4 * (cells + least_positions) + cells // 4 + pair_bytes + vocab_size * _BYTES_PER_TOKEN
    spare = spare_beside(needed + _COUNTING_BYTES)
    most = keep
    while most < _MOST_PAIRS and pair_capacity(2 * most, vocab_size) * _BYTES_PER_PAIR - pair_bytes <= spare // 3:
        most *= 2
    spare -= pair_capacity(most, vocab_size) * _BYTES_PER_PAIR - pair_bytes
    entries = min(cells + min(least_positions + spare // 4, ample_positions), 2**32)
    return MemoryPlan(entries // 8 * 8, keep, most)
