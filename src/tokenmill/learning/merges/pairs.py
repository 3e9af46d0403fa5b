"""The pairs that may yet win, each with its count and the positions where it has occurred.

All occurrences of a pair arise in one merge, and from then on its count only falls. So a pair that ranks at or below
the *floor* can be forgotten: while the best tracked pair is above the floor, it is the best of all. When it no longer
is, the text is counted again. The floor and the room thus change the work, and never the merges.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.learning.merges.cells import BARRIER, Text, run_at
from tokenmill.learning.slots import EMPTY, SPREAD, find_slot, home_slot, new_slots, pair_key

# A binary heap of (count, key) rows. The highest count comes first, and then the lowest key.


@inlined
def beats(count: int, key: int, other_count: int, other_key: int) -> bool:
    return (count > other_count) | ((count == other_count) & (key < other_key))


@inner
def push(queue: np.ndarray, size: int, count: int, key: int) -> int:
    """Returns the new size."""
    at = size
    while at:
        parent = (at - 1) >> 1
        if not beats(count, key, queue[parent, 0], queue[parent, 1]):
            break
        queue[at, 0], queue[at, 1] = queue[parent, 0], queue[parent, 1]
        at = parent
    queue[at, 0], queue[at, 1] = count, key
    return size + 1


@kernel
def pop(queue: np.ndarray, size: int) -> int:
    """Remove row 0. Returns the new size."""
    size -= 1
    at, child = 0, 1
    while child < size:
        child += beats(queue[child + 1, 0], queue[child + 1, 1], queue[child, 0], queue[child, 1])
        queue[at, 0], queue[at, 1] = queue[child, 0], queue[child, 1]
        at, child = child, 2 * child + 1
    if at < size:
        push(queue, at, queue[size, 0], queue[size, 1])
    return size


PAIR = np.dtype([("key", np.int64), ("count", np.int64), ("start", np.int64), ("length", np.int64)])
_STATE = np.dtype([(name, np.int64) for name in ("tracked", "queued", "used", "floor_count", "floor_key")])
_CELLS_PER_CALL = 8_000_000
_FIRST_COUNTING_SLOTS = 1 << 16
_AHEAD = 16

Rank = tuple[int, int]  # count, key


class Pairs(NamedTuple):
    slots: np.ndarray  # PAIR: a hash table, at most half full
    queue: np.ndarray  # each pair under a count that it once had
    positions: np.ndarray  # int32: each pair's positions, ascending; some are out of date. Entry 0 is a waste bin.
    state: np.ndarray  # one _STATE; `used` counts the entries of `positions`


def new_pairs(capacity: int, positions: np.ndarray) -> Pairs:
    slots = new_slots(capacity, PAIR)
    return Pairs(slots, np.empty((len(slots) // 2, 2), np.int64), positions, np.zeros(1, _STATE))


def count_pairs(
    text: Text,
    room: np.ndarray,
    keep: int,
    floor: Rank,
    is_allowed: Callable[[np.ndarray], np.ndarray],
    pause: Callable[[], None],
) -> tuple[np.ndarray, Rank]:
    """The best pairs with allowed keys in a text without gaps, and the floor below them.

    The counting table lies in `room`. Pairs that outgrow it are counted a part at a time.
    """
    room = room[len(room) % 8 :].view(PAIR)
    most_slots = 1 << len(room).bit_length() - 1
    slot_count, part, parts = min(_FIRST_COUNTING_SLOTS, most_slots), 0, 1
    best = np.empty(0, PAIR)
    while part < parts:
        slots = room[:slot_count]
        _clear(slots)
        found = 0
        for start in range(1, len(text.cells) - 1, _CELLS_PER_CALL):
            stop = min(start + _CELLS_PER_CALL, len(text.cells) - 1)
            found = _count_pairs(text, start, stop, slots, found, part, parts)
            pause()
            if found < 0:
                break
        if found >= 0:
            for batch in np.array_split(slots[: _gather(slots)], found // max(keep, _FIRST_COUNTING_SLOTS) + 1):
                best, floor = select_best(np.concatenate([best, batch.compress(is_allowed(batch["key"]))]), keep, floor)
            part += 1
        elif slot_count < most_slots:
            slot_count = min(8 * slot_count, most_slots)
        else:
            part, parts = 2 * part, 2 * parts
    return best, floor


def select_best(found: np.ndarray, keep: int, floor: Rank) -> tuple[np.ndarray, Rank]:
    """At most `keep` of the pairs above the floor, and a floor that shuts out the rest."""
    counts, keys = found["count"], found["key"]
    if len(found) > keep:
        count = np.partition(counts, -keep - 1)[-keep - 1]
        ties_kept = keep - np.count_nonzero(counts > count)
        key = np.partition(keys[counts == count], ties_kept)[ties_kept]
        floor = max(floor, (int(count), int(key)), key=lambda rank: (rank[0], -rank[1]))
    return found.compress((counts > floor[0]) | (counts == floor[0]) & (keys < floor[1])), floor


def select_fitting(best: np.ndarray, floor: Rank, positions: int) -> tuple[np.ndarray, Rank]:
    """The best pairs that occur at no more than so many positions together; but at least one."""
    if best["length"].sum() <= positions:
        return best, floor
    lengths = best["length"][np.lexsort((best["key"], -best["count"]))]
    return select_best(best, max(1, int(np.searchsorted(np.cumsum(lengths), positions, "right"))), floor)


def track(pairs: Pairs, text: Text, best: np.ndarray, floor: Rank, pause: Callable[[], None]) -> None:
    """Start afresh with the pairs `best`, and find their positions in a text without gaps."""
    best["start"] = 1 + np.cumsum(best["length"]) - best["length"]
    used = 1 + best["length"].sum()
    best["length"] = 0
    # Looking up every cell is faster in a table no larger than it has to be.
    slots = pairs.slots[: max(4 << len(best).bit_length(), _FIRST_COUNTING_SLOTS)]
    _index(pairs._replace(slots=slots), best)
    for start in range(1, len(text.cells) - 1, _CELLS_PER_CALL):
        _find_positions(text.cells, start, min(start + _CELLS_PER_CALL, len(text.cells) - 1), slots, pairs.positions)
        pause()
    _restart(pairs, slots[: _gather(slots)].copy(), used, floor)


def prune(pairs: Pairs, keep: int) -> None:
    """Make room, by raising the floor and dropping the pairs below it."""
    state = pairs.state[0]
    best, floor = select_best(pairs.slots[: _gather(pairs.slots)], keep, (state["floor_count"], state["floor_key"]))
    best = best.take(np.argsort(best["start"]))
    _restart(pairs, best, _move_down(best, pairs.positions), floor)


def slot_of(pairs: Pairs, key: int) -> np.void:
    """A view of a tracked pair."""
    return pairs.slots[_slot_of(pairs.slots, key)]


def _restart(pairs: Pairs, best: np.ndarray, used: int, floor: Rank) -> None:
    _index(pairs, best)
    pairs.state[0] = (len(best), len(best), used, *floor)


@kernel
def _slot_of(slots: np.ndarray, key: int) -> int:
    return find_slot(slots, key)


@kernel
def _clear(slots: np.ndarray) -> None:
    for slot in range(len(slots)):
        pair = slots[slot]
        pair.key = pair.count = pair.start = pair.length = 0


@kernel
def _gather(slots: np.ndarray) -> int:
    """Move the pairs that still occur to the front. Returns how many they are."""
    found = 0
    for slot in range(len(slots)):
        slots[found] = slots[slot]
        found += slots[slot].count > 0
    return found


@kernel
def _index(pairs: Pairs, best: np.ndarray) -> None:
    _clear(pairs.slots)
    for queued in range(len(best)):
        prefetch(pairs.slots, home_slot(pairs.slots, best[min(queued + _AHEAD, len(best) - 1)].key))
        pair = best[queued]
        pairs.slots[find_slot(pairs.slots, pair.key)] = pair
        push(pairs.queue, queued, pair.count, pair.key)


@kernel
def _move_down(best: np.ndarray, positions: np.ndarray) -> int:
    used = 1
    for index in range(len(best)):
        pair = best[index]
        for offset in range(pair.length):
            positions[np.uint64(used + offset)] = positions[np.uint64(pair.start + offset)]
        pair.start = used
        used += pair.length
    return used


@inlined
def _prefetch_pair(cells: np.ndarray, position: int, slots: np.ndarray) -> None:
    if len(slots) > _FIRST_COUNTING_SLOTS and position + 1 < len(cells):
        prefetch(slots, home_slot(slots, pair_key(cells[position], cells[position + 1])))


@kernel
def _count_pairs(text: Text, start: int, stop: int, slots: np.ndarray, found: int, part: int, parts: int) -> int:
    """Add the pairs of one part to `slots`. Returns how many it holds, or -1 if they are too many."""
    run_end = weight = 0
    for position in range(start, stop):
        _prefetch_pair(text.cells, position + _AHEAD, slots)
        left, right = text.cells[np.uint64(position)], text.cells[np.uint64(position + 1)]
        key = pair_key(left, right)
        if min(left, right) == BARRIER or (parts > 1 and _part_of(key, parts) != part):
            continue
        if position >= run_end:
            run = run_at(text, position)
            run_end, weight = text.run_ends[run], text.run_weights[run]
        pair = slots[find_slot(slots, key)]
        if pair.key == EMPTY:
            pair.key = key
            found += 1
            if 2 * found > len(slots):
                return -1
        pair.count += weight
        pair.length += 1
    return found


@inlined
def _part_of(key: int, parts: int) -> np.int64:
    """Part `n` of `parts` is made of parts `2n` and `2n + 1` of twice as many."""
    mixed = np.uint64(key) * SPREAD
    return np.int64((mixed ^ mixed >> np.uint64(29)) * SPREAD >> np.uint64(33)) * parts >> 31


@kernel
def _find_positions(cells: np.ndarray, start: int, stop: int, slots: np.ndarray, positions: np.ndarray) -> None:
    for position in range(start, stop):
        _prefetch_pair(cells, position + _AHEAD, slots)
        pair = slots[find_slot(slots, pair_key(cells[np.uint64(position)], cells[np.uint64(position + 1)]))]
        positions[np.uint64(pair.start + pair.length)] = position
        prefetch(positions, pair.start + pair.length + _AHEAD)
        pair.length += pair.key != EMPTY
