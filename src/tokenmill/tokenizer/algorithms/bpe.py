"""BPE: of all neighbours that have a merge, join those whose merge came first, the leftmost of them first."""

from itertools import chain, starmap
from operator import add
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import count_bits, highest_bit, lowest_bit, mix
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, decode, signed, unsigned
from tokenmill.core.kernels.trie import ABSENT, Trie, longest_match
from tokenmill.tokenizer.algorithms.common import FAILED, vocabulary_trie
from tokenmill.tokenizer.base import TokenizerJson

# The rank of the merge of two ids, found without a branch.
# It is a cuckoo table: a pair stands in one of two slots, and a look-up reads both. A slot holds left, right and rank.

_BITS = 21
NO_RANK = (1 << _BITS) - 1  # ids and ranks lie below it
_FREE = -1
_MOST_EVICTIONS = 500


def make_ranks(lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
    """The merges come in the order of their ranks. Of equal pairs, the last one counts."""
    entries = (lefts << _BITS | rights) << _BITS | np.arange(len(lefts))
    size = 1 << (len(entries) * 9 // 4).bit_length()
    while not _fill(slots := np.full(size, _FREE, np.int64), entries):
        size *= 2
    return slots


@kernel
def _fill(slots: np.ndarray, entries: np.ndarray) -> bool:
    for entry in entries:
        slot, other = _slots_of(slots, entry >> _BITS)
        if slots[other] >> _BITS == entry >> _BITS:
            slot = other
        evictions = 0
        while slots[slot] != _FREE and slots[slot] >> _BITS != entry >> _BITS:
            slots[slot], entry = entry, slots[slot]
            first, second = _slots_of(slots, entry >> _BITS)
            slot, evictions = first + second - slot, evictions + 1
            if evictions > _MOST_EVICTIONS:
                return False
        slots[slot] = entry
    return True


@inlined
def _slots_of(slots: np.ndarray, pair: int) -> tuple[int, int]:
    hashed = mix(pair, pair)
    return hashed & (len(slots) - 1), hashed >> 32 & (len(slots) - 1)


@inlined
def rank_of(slots: np.ndarray, left: int, right: int) -> int:
    pair = signed(left) << _BITS | signed(right)
    first, second = _slots_of(slots, pair)
    # What is left of a slot without the pair is its rank; of any other slot, something larger.
    wanted = unsigned(pair << _BITS)
    nearest = min(unsigned(slots[unsigned(first)]) ^ wanted, unsigned(slots[unsigned(second)]) ^ wanted)
    return signed(min(nearest, unsigned(NO_RANK)))


SCRATCH_PER_BYTE = 6  # the links of each symbol, its merge, and the queue
_SHORT, _LONG = 16, 64  # symbols. Below _LONG, looking through all the pairs beats keeping a queue.
_NO_MERGE = NO_RANK * _LONG
_GROUP = 32
# The scratch begins with a place for each word of a group: where its symbols start, which of them are left, the lists
# of the short and the long words that have more to merge, their next merges, and then all pairs' ranks, as int32.
_STARTS, _ALIVE, _SHORTS, _LONGS, _BEST, _PENDING = range(0, 6 * _GROUP, _GROUP)
_QUEUE = _PENDING + _GROUP * _LONG // 2
_LOW_HALF = 2**32 - 1


class Bpe(NamedTuple):
    characters: np.ndarray  # by code point: its id plus one
    byte_ids: np.ndarray  # empty unless every character can fall back to its bytes
    ranks: np.ndarray
    results: np.ndarray  # by rank: the id that the merge makes
    whole_words: Trie  # words that are taken as they are


def byte_fallback_ids(model: TokenizerJson) -> list[int]:
    ids = [model["vocab"].get(f"<0x{byte:02X}>") for byte in range(256)]
    return ids if model["byte_fallback"] and None not in ids else []


def is_compilable(model: TokenizerJson) -> bool:
    small = max(len(model["merges"]), *model["vocab"].values()) < NO_RANK
    return small and not model["continuing_subword_prefix"] and not model["end_of_word_suffix"]


def compile_model(model: TokenizerJson) -> Bpe:
    vocab, id_of = model["vocab"], model["vocab"].__getitem__
    characters = np.zeros(CODE_POINTS, np.int32)
    singles = [token for token in vocab if len(token) == 1]
    characters[[ord(token) for token in singles]] = [vocab[token] + 1 for token in singles]
    lefts, rights = np.fromiter(map(id_of, chain.from_iterable(model["merges"])), np.int64).reshape(-1, 2).T
    results = np.fromiter(map(id_of, starmap(add, model["merges"])), np.int32)
    whole_words = vocabulary_trie(vocab if model["ignore_merges"] else {})
    return Bpe(
        characters, np.array(byte_fallback_ids(model), np.int32), make_ranks(lefts, rights), results, whole_words
    )


@kernel
def encode_words(model: Bpe, words: Strings, ids: np.ndarray, lengths: np.ndarray, scratch: np.ndarray) -> None:
    """A merge waits for the look-ups of the one before. So the words of a group take turns, and their waits overlap."""
    used, pending = 0, scratch[_PENDING:].view(np.int32)
    for first in range(0, len(lengths), _GROUP):
        spelled, shorts, longs = used, 0, 0
        for lane in range(min(_GROUP, len(lengths) - first)):
            start, end = signed(words.offsets[first + lane]), signed(words.offsets[first + lane + 1])
            ids[spelled], stop = longest_match(model.whole_words, words.data, start, end)
            count = 1 if stop == end else _spell(model, words.data, start, end, ids[spelled:])
            scratch[_STARTS + lane], scratch[_ALIVE + lane] = spelled, 0
            if count >= _LONG - 1:
                count = merge_by_queue(model, ids[spelled:], count, scratch[_QUEUE:])
            elif count > 1:
                _rank_pairs(model.ranks, ids[spelled:], count, pending[lane * _LONG :])
                scratch[_ALIVE + lane], scratch[_SHORTS + shorts], scratch[_LONGS + longs] = (
                    (1 << count) - 1,
                    lane,
                    lane,
                )
                shorts, longs = shorts + (count <= _SHORT), longs + (count > _SHORT)
            lengths[first + lane] = count
            spelled += max(count, 0)
        _merge_in_turns(model, ids, scratch, pending, _SHORTS, shorts, _SHORT)
        _merge_in_turns(model, ids, scratch, pending, _LONGS, longs, _LONG)
        used = _close_up(ids, used, scratch, lengths[first : first + _GROUP])


@inlined
def _spell(model: Bpe, data: np.ndarray, index: int, end: int, symbols: np.ndarray) -> int:
    count = 0
    while index < end:
        code, after = decode(data, index, end)
        if model.characters[unsigned(code)]:
            symbols[unsigned(count)] = model.characters[unsigned(code)] - 1
            count += 1
        elif len(model.byte_ids):
            for position in range(index, after):
                symbols[count] = model.byte_ids[data[position]]
                count += 1
        else:
            return FAILED
        index = after
    return count


@inlined
def _rank_pairs(ranks: np.ndarray, symbols: np.ndarray, count: int, pending: np.ndarray) -> None:
    """`pending` holds rank * _LONG + place."""
    for place in range(_LONG):
        pending[unsigned(place)] = _NO_MERGE
    for place in range(count - 1):
        rank = rank_of(ranks, symbols[unsigned(place)], symbols[unsigned(place + 1)])
        pending[unsigned(place)] = rank * _LONG + place


@inlined
def _merge_in_turns(
    model: Bpe, ids: np.ndarray, lanes: np.ndarray, pending: np.ndarray, listed: int, count: int, width: int
) -> None:
    """Symbols stay in their places, and a lane's `alive` has a bit for each.

    With a constant `width`, the search is a few vector instructions, and no branch but the loops' depends on a word.
    """
    while count:
        going_on = 0
        for turn in range(count):
            lane = lanes[unsigned(listed + turn)]
            best: Any = np.int32(_NO_MERGE)
            for place in range(width):
                best = min(best, pending[unsigned(lane * _LONG + place)])
            lanes[unsigned(listed + going_on)], lanes[unsigned(_BEST + going_on)] = lane, best
            going_on += best < _NO_MERGE
        count = going_on
        for turn in range(count):
            lane, best = lanes[unsigned(listed + turn)], lanes[unsigned(_BEST + turn)]
            start, alive, row = lanes[unsigned(_STARTS + lane)], lanes[unsigned(_ALIVE + lane)], lane * _LONG
            place, merged = best & (_LONG - 1), model.results[unsigned(best) // unsigned(_LONG)]
            above = alive & -2 << place
            gone = lowest_bit(above)
            above ^= 1 << gone
            # With no neighbour before, the result is overwritten; with none after, it is made void.
            before, after = highest_bit(alive & (1 << place) - 1 | 1), lowest_bit(above) if above else gone
            earlier = rank_of(model.ranks, ids[unsigned(start + before)], merged)
            later = rank_of(model.ranks, merged, ids[unsigned(start + after)]) | NO_RANK * (above == 0)
            ids[unsigned(start + place)], lanes[unsigned(_ALIVE + lane)] = merged, alive ^ 1 << gone
            pending[unsigned(row + gone)] = _NO_MERGE
            pending[unsigned(row + before)] = earlier * _LONG + before
            pending[unsigned(row + place)] = later * _LONG + place


@inlined
def _close_up(ids: np.ndarray, used: int, lanes: np.ndarray, lengths: np.ndarray) -> int:
    for lane in range(len(lengths)):
        start, alive = lanes[_STARTS + lane], lanes[_ALIVE + lane]
        if alive:
            lengths[lane] = count_bits(alive)
        for step in range(lengths[lane]):
            ids[unsigned(used)] = ids[unsigned(start + (lowest_bit(alive) if alive else step))]
            alive, used = alive & alive - 1, used + 1
    return used


@inner
def merge_by_queue(model: Bpe, symbols: np.ndarray, count: int, scratch: np.ndarray) -> int:
    """The symbols are a linked list. A queue entry is rank << 32 | place, and is stale unless `pending` agrees."""
    before, after, pending = scratch[:count], scratch[count : 2 * count], scratch[2 * count : 3 * count]
    queue, waiting = scratch[3 * count :], 0
    for place in range(count):
        before[place], after[place] = place - 1, place + 1 if place + 1 < count else ABSENT
        waiting = _offer(model.ranks, symbols, place, after[place], pending, queue, waiting)
    while waiting:
        entry, waiting = queue[0], _drop_first(queue, waiting)
        place = entry & _LOW_HALF
        if pending[unsigned(place)] != entry >> 32:
            continue
        gone = after[unsigned(place)]
        symbols[unsigned(place)], pending[unsigned(gone)] = model.results[unsigned(entry >> 32)], NO_RANK
        following = after[unsigned(place)] = after[unsigned(gone)]
        if following != ABSENT:
            before[unsigned(following)] = place
        waiting = _offer(model.ranks, symbols, place, following, pending, queue, waiting)
        if place > 0:
            waiting = _offer(model.ranks, symbols, before[unsigned(place)], place, pending, queue, waiting)
    count = place = 0
    while place != ABSENT:
        symbols[count], place = symbols[place], after[place]
        count += 1
    return count


@inlined
def _offer(
    ranks: np.ndarray, symbols: np.ndarray, left: int, right: int, pending: np.ndarray, queue: np.ndarray, size: int
) -> int:
    rank = NO_RANK if right == ABSENT else rank_of(ranks, symbols[unsigned(left)], symbols[unsigned(right)])
    pending[unsigned(left)] = rank
    if rank == NO_RANK:
        return size
    entry, hole = rank << 32 | left, size
    while hole > 0 and queue[unsigned((hole - 1) >> 1)] > entry:
        queue[unsigned(hole)] = queue[unsigned((hole - 1) >> 1)]
        hole = (hole - 1) >> 1
    queue[unsigned(hole)] = entry
    return size + 1


@inlined
def _drop_first(queue: np.ndarray, size: int) -> int:
    size -= 1
    entry, hole = queue[unsigned(size)], 0
    while 2 * hole + 1 < size:
        lesser = 2 * hole + 1
        lesser += queue[unsigned(lesser + 1)] < queue[unsigned(lesser)]  # at worst the entry itself, which stops us
        if queue[unsigned(lesser)] >= entry:
            break
        queue[unsigned(hole)], hole = queue[unsigned(lesser)], lesser
    queue[unsigned(hole)] = entry
    return size
