"""From the word table to the merge loop's text, by way of any merges that the tokenizer has already."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.learning.alphabet import code_of, read_character
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.merges.cells import BARRIER, Text, end_word, index_text, next_token, previous_token
from tokenmill.learning.merges.pairs import pop, push
from tokenmill.learning.slots import EMPTY, find_slot, new_slots, pair_key

_BYTES_PER_CALL = 4_000_000
_AHEAD = 12
_INNER, _FINAL = 1, 2
_GIVEN_MERGE = np.dtype([("key", np.int64), ("rank", np.int32), ("merged", np.int32)])


class Runs(NamedTuple):
    order: np.ndarray  # int32: the words, with equal counts together
    last_words: np.ndarray  # bool: whether each word of `order` ends a run
    weights: np.ndarray  # int64


def group_by_count(table: WordTable) -> Runs:
    # Sixteen bits make it a radix sort. Counts that differ only above them cost more runs, and nothing else.
    order = np.argsort(table.counts.astype(np.uint16), kind="stable").astype(np.int32)
    counts = table.counts[order]
    last_words = np.append(counts[1:] != counts[:-1], True)
    return Runs(order, last_words, counts[last_words])


def character_ids(tokens: list[str], byte_level: bool, prefix: str, suffix: str) -> np.ndarray:
    """The id of each character, by its code and its place in a word. The last row stands for all higher codes."""
    found = []
    for place, (before, after) in enumerate((("", ""), (prefix, ""), ("", suffix), (prefix, suffix))):
        length = len(before) + 1 + len(after)
        for token_id, token in enumerate(tokens, 1):
            if len(token) == length and token.startswith(before) and token.endswith(after):
                code = code_of(token[len(before)], byte_level)
                found += [] if code is None else [(code, place, token_id)]
    codes, places, token_ids = np.array(found, np.int32).reshape(-1, 3).T
    ids = np.full((codes.max(initial=0) + 2, 4), BARRIER, np.int32)
    ids[codes, places] = token_ids
    return ids


def index_merges(merges: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """A hash table of (left, right, merged) ids, given in order of rank."""
    slots = new_slots(len(merges), _GIVEN_MERGE)
    if merges:
        _index_merges(slots, np.array(merges, np.int32))
    return slots


def lay_out(
    table: WordTable,
    runs: Runs,
    byte_level: bool,
    ids: np.ndarray,
    given: np.ndarray | None,
    cells: np.ndarray,
    pause: Callable[[], None],
) -> Text:
    """`cells` has room for every character and a barrier per word, and one more."""
    run_ends = np.empty(len(runs.weights), np.int32)
    queue = np.empty((0 if given is None else 2 * np.diff(table.offsets).max(), 2), np.int64)
    cells[0] = BARRIER
    done, run, size = 0, 0, 1
    while done < len(runs.order):
        done, run, size = _lay_out(table, runs, byte_level, ids, given, queue, cells, run_ends, done, run, size)
        pause()
    return index_text(cells[:size], run_ends, runs.weights)


@kernel
def _lay_out(
    table: WordTable,
    runs: Runs,
    byte_level: bool,
    ids: np.ndarray,
    given: np.ndarray | None,
    queue: np.ndarray,
    cells: np.ndarray,
    run_ends: np.ndarray,
    done: int,
    run: int,
    size: int,
) -> tuple[int, int, int]:
    budget, last = _BYTES_PER_CALL, len(runs.order) - 1
    while done < len(runs.order) and budget > 0:
        prefetch(table.offsets, runs.order[min(done + 2 * _AHEAD, last)])
        prefetch(table.data, table.offsets[runs.order[min(done + _AHEAD, last)]])
        word = runs.order[done]
        at, end = table.offsets[word], table.offsets[word + 1]
        budget -= end - at
        start, place = size, 0
        while at < end:
            code, at = read_character(table.data, at, end, byte_level)
            cells[np.uint64(size)] = ids[np.uint64(min(code, len(ids) - 1)), place + _FINAL * (at == end)]
            size, place = size + 1, _INNER
        if given is not None:
            size = _encode(cells, start, size, given, queue)
        size = end_word(cells, size)
        run_ends[run] = size
        run += runs.last_words[done]
        done += 1
    return done, run, size


@kernel
def _index_merges(slots: np.ndarray, merges: np.ndarray) -> None:
    for rank in range(len(merges)):
        key = pair_key(merges[rank, 0], merges[rank, 1])
        merge = slots[find_slot(slots, key)]
        merge.key, merge.rank, merge.merged = key, rank, merges[rank, 2]


@inlined
def _given_merge(cells: np.ndarray, position: int, given: np.ndarray) -> np.record:
    return given[find_slot(given, pair_key(cells[position], cells[next_token(cells, position)]))]


@inner
def _offer(cells: np.ndarray, position: int, given: np.ndarray, queue: np.ndarray, queued: int) -> int:
    if cells[position] == BARRIER:
        return queued
    merge = _given_merge(cells, position, given)
    return queued if merge.key == EMPTY else push(queue, queued, -np.int64(merge.rank), position << 32 | merge.merged)


@kernel
def _encode(cells: np.ndarray, start: int, end: int, given: np.ndarray, queue: np.ndarray) -> int:
    """Apply the given merges to one word: the lowest rank first, and the leftmost of those. Returns its new end."""
    cells[end] = BARRIER
    queued = np.int64(0)
    for position in range(start, end - 1):
        queued = _offer(cells, position, given, queue, queued)
    while queued:
        position, merged = queue[0, 1] >> 32, queue[0, 1] & 0xFFFFFFFF
        queued = pop(queue, queued)
        if cells[position] < 0 or _given_merge(cells, position, given).merged != merged:
            continue
        second = next_token(cells, position)
        after = next_token(cells, second)
        cells[position] = merged
        cells[position + 1] = cells[second] = cells[after - 1] = position - after
        queued = _offer(cells, previous_token(cells, position), given, queue, queued)
        queued = _offer(cells, position, given, queue, queued)
    size = start
    for position in range(start, end):
        cells[size] = cells[position]
        size += cells[position] >= 0
    return size
