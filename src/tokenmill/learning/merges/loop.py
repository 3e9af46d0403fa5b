"""The merge loop. A merge visits the positions of its pair and nothing else, however long the words are.

Every pair that a merge makes or breaks has one of the merged tokens' neighbours in it. So the changes are tallied in
an array by neighbour, and the hash table is touched once per distinct neighbour.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.learning.merges.cells import BARRIER, BLOCK_BITS, Text, next_token, previous_token, run_at
from tokenmill.learning.merges.pairs import Pairs, beats, pop, push
from tokenmill.learning.merges.spellings import Spellings, is_too_long, spell
from tokenmill.learning.slots import EMPTY, find_slot, home_slot, pair_key

# Why `merge_pairs` returned. After the last two, the best pair is at the head of the queue.
PAUSED, AT_FLOOR, NO_ROOM, MAYBE_TAKEN = range(4)
ROOM_PER_POSITION = 6  # a note of four entries, and a position in each of two new pairs
_BEFORE, _AFTER = 0, 1
_TALLY = np.dtype([("weight", np.int64), ("length", np.int32), ("cursor", np.uint32)])
_POSITIONS_PER_CALL = 4_000_000
_POSITIONS_PER_MERGE = 30  # what a merge costs before its first position
_AHEAD = 24


class Neighbours(NamedTuple):
    """A neighbour is `2 * token + side`. Between merges every tally's weight and length are zero."""

    tallies: np.ndarray  # _TALLY
    seen: np.ndarray  # int32: the distinct neighbours of this merge


def new_neighbours(token_count: int) -> Neighbours:
    return Neighbours(np.zeros(2 * token_count + 2, _TALLY), np.empty(2 * token_count + 3, np.int32))


@kernel
def merge_pairs(
    text: Text, pairs: Pairs, spellings: Spellings, neighbours: Neighbours, made: np.ndarray, size: int
) -> tuple[int, int]:
    """Add tokens to the `size` there are, until `made` is full or Python is needed. Returns why, and the new size.

    `made[id]` gets the token's pair, by the ids of the vocabulary, and its count.
    """
    budget = _POSITIONS_PER_CALL
    while budget > 0 and size + 1 < len(made):
        if not _surface_best(pairs):
            return AT_FLOOR, size
        pair = pairs.slots[find_slot(pairs.slots, pairs.queue[0, 1])]
        left, right = pair.key >> 32, pair.key & 0xFFFFFFFF
        if is_too_long(spellings, left, right):
            pair.count = 0
            continue
        if not _has_room(pairs, pair.length, size):
            return NO_ROOM, size
        if not spell(spellings, left, right, size + 1):
            return MAYBE_TAKEN, size
        size += 1
        made[size, 0], made[size, 1], made[size, 2] = left - 1, right - 1, pair.count
        budget -= pair.length + _POSITIONS_PER_MERGE
        merge_best(text, pairs, neighbours, size)
    return PAUSED, size


@kernel
def merge_best(text: Text, pairs: Pairs, neighbours: Neighbours, merged: int) -> None:
    """Replace the pair at the head of the queue with `merged`, an id that is not in the text."""
    state = pairs.state[0]
    pair = pairs.slots[find_slot(pairs.slots, pairs.queue[0, 1])]
    left, right = pair.key >> 32, pair.key & 0xFFFFFFFF
    prefetch(pairs.positions, pair.start)
    state.queued = pop(pairs.queue, state.queued)
    prefetch(pairs.slots, home_slot(pairs.slots, pairs.queue[0, 1]))
    positions = pairs.positions[pair.start : pair.start + pair.length]
    notes = pairs.positions[state.used + 2 * pair.length :]
    noted, seen = _replace(text, positions, left, right, merged, neighbours, notes)
    _update_pairs(pairs, neighbours, seen, left, right, merged)
    _file_positions(pairs.positions, neighbours.tallies, notes, noted)
    pair.count = 0


@inlined
def _surface_best(pairs: Pairs) -> bool:
    """Bring the best pair to the head of the queue. Returns False if none is above the floor."""
    state = pairs.state[0]
    while state.queued:
        key = pairs.queue[0, 1]
        count = pairs.slots[find_slot(pairs.slots, key)].count
        if count == pairs.queue[0, 0]:
            return True
        state.queued = pop(pairs.queue, state.queued)
        if beats(count, key, state.floor_count, state.floor_key):
            state.queued = push(pairs.queue, state.queued, count, key)
    return False


@inlined
def _has_room(pairs: Pairs, length: int, size: int) -> bool:
    state = pairs.state[0]
    fits_table = state.tracked + 2 * min(length, size + 1) <= len(pairs.queue)
    return fits_table and state.used + ROOM_PER_POSITION * length <= len(pairs.positions)


@inlined
def _tally(neighbours: Neighbours, seen: int, neighbour: int, weight: int) -> int:
    tally = neighbours.tallies[np.uint64(neighbour)]
    neighbours.seen[np.uint64(seen)] = neighbour
    tally.weight += weight
    tally.length += 1
    return seen + (tally.length == 1)


@kernel
def _replace(
    text: Text, positions: np.ndarray, left: int, right: int, merged: int, neighbours: Neighbours, notes: np.ndarray
) -> tuple[np.int64, np.int64]:
    """Merge the pair wherever it still is, and note each new pair as (neighbour, position).

    Returns the number of entries in `notes`, and of distinct neighbours.
    """
    cells = text.cells
    noted = seen = run_end = weight = np.int64(0)
    for index in range(min(_AHEAD, len(positions))):
        prefetch(cells, positions[index])
        prefetch(text.block_runs, positions[index] >> BLOCK_BITS)
    for index in range(len(positions)):
        prefetch(cells, positions[np.uint64(min(index + _AHEAD, len(positions) - 1))])
        position = np.int64(positions[index])
        if cells[np.uint64(position)] != left:
            continue
        second = next_token(cells, position)
        if cells[np.uint64(second)] != right:
            continue
        if position >= run_end:
            run = run_at(text, position)
            run_end, weight = text.run_ends[run], text.run_weights[run]
        before, after = previous_token(cells, position), next_token(cells, second)
        token_before, token_after = cells[np.uint64(before)], cells[np.uint64(after)]
        if token_after == left and cells[next_token(cells, after)] == right:
            token_after = BARRIER  # it is merged next, and sees this token before it
        cells[np.uint64(position)] = merged
        cells[np.uint64(position + 1)] = cells[np.uint64(second)] = cells[np.uint64(after - 1)] = position - after
        for neighbour, start in ((2 * token_before + _BEFORE, before), (2 * token_after + _AFTER, position)):
            seen = _tally(neighbours, seen, neighbour, weight)
            notes[np.uint64(noted)], notes[np.uint64(noted + 1)] = neighbour, start
            noted += 2
    return noted, seen


@inlined
def _changed_keys(neighbour: int, left: int, right: int, merged: int) -> tuple[int, int]:
    """The pair that the merge breaks with this neighbour, and the one it makes."""
    token = neighbour >> 1
    if neighbour & 1 == _AFTER:
        return pair_key(right, token), pair_key(merged, token)
    return pair_key(right if token == merged else token, left), pair_key(token, merged)


@inlined
def _prefetch_slots(
    pairs: Pairs, neighbours: Neighbours, start: int, stop: int, left: int, right: int, merged: int
) -> None:
    for index in range(start, stop):
        broken_key, key = _changed_keys(neighbours.seen[index], left, right, merged)
        may_be_tracked = neighbours.tallies[neighbours.seen[index]].weight >= pairs.state[0].floor_count
        prefetch(pairs.slots, home_slot(pairs.slots, broken_key))
        prefetch(pairs.slots, home_slot(pairs.slots, key * may_be_tracked))


@inner
def _update_pairs(pairs: Pairs, neighbours: Neighbours, seen: int, left: int, right: int, merged: int) -> None:
    """Move each tally from the broken pair to the new one, and point its cursor to where the positions go."""
    state, slots = pairs.state[0], pairs.slots
    for index in range(seen):
        if index % _AHEAD == 0:
            _prefetch_slots(pairs, neighbours, index, min(index + _AHEAD, seen), left, right, merged)
        neighbour = neighbours.seen[index]
        tally = neighbours.tallies[neighbour]
        tally.cursor = 0
        if neighbour >> 1 != BARRIER:
            broken_key, key = _changed_keys(neighbour, left, right, merged)
            broken = slots[find_slot(slots, broken_key)]
            broken.count -= tally.weight if broken.key != EMPTY else 0
            if beats(tally.weight, key, state.floor_count, state.floor_key):
                pair = slots[find_slot(slots, key)]
                pair.key, pair.count, pair.start, pair.length = key, tally.weight, state.used, tally.length
                state.queued = push(pairs.queue, state.queued, tally.weight, key)
                tally.cursor = state.used
                state.used += tally.length
                state.tracked += 1
        tally.weight = tally.length = 0


@inner
def _file_positions(positions: np.ndarray, tallies: np.ndarray, notes: np.ndarray, noted: int) -> None:
    for index in range(0, noted, 2):
        tally = tallies[np.uint64(notes[np.uint64(index)])]
        positions[tally.cursor] = notes[np.uint64(index + 1)]
        tally.cursor += tally.cursor != 0
