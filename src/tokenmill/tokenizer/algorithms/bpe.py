"""BPE: of all neighbours that have a merge, join those whose merge came first, the leftmost of them first."""

from itertools import chain, starmap
from operator import add
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import highest_bit, lowest_bit, mix
from tokenmill.core.kernels.jit import borrowing, inlined, inner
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


@borrowing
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


@borrowing
def encode_words(model: Bpe, words: Strings, ids: np.ndarray, lengths: np.ndarray, scratch: np.ndarray) -> None:
    used, pending = 0, scratch.view(np.int32)
    for word in range(len(lengths)):
        start, end = signed(words.offsets[word]), signed(words.offsets[word + 1])
        whole, stop = longest_match(model.whole_words, words.data, start, end)
        if stop == end:
            ids[used], count = whole, 1
        else:
            count = _spell(model, words.data, start, end, ids[used:])
            if count >= _LONG - 1:
                count = merge_by_queue(model, ids[used:], count, scratch)
            elif count > _SHORT:
                count = _merge_by_search(model, ids[used:], count, pending, _LONG)
            elif count > 1:
                count = _merge_by_search(model, ids[used:], count, pending, _SHORT)
        lengths[word] = count
        used += max(count, 0)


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
def _merge_by_search(model: Bpe, symbols: np.ndarray, count: int, pending: np.ndarray, width: int) -> int:
    """Symbols stay in their places, and `alive` has a bit for each. `pending` holds rank * _LONG + place.

    With a constant `width`, the search is a few vector instructions, and no branch but the loop's depends on the word.
    """
    for place in range(width):
        pending[unsigned(place)] = _NO_MERGE
    for place in range(count - 1):
        rank = rank_of(model.ranks, symbols[unsigned(place)], symbols[unsigned(place + 1)])
        pending[unsigned(place)] = rank * _LONG + place
    alive = (1 << count) - 1
    while True:
        best: Any = np.int32(_NO_MERGE)
        for place in range(width):
            best = min(best, pending[unsigned(place)])
        if best >= _NO_MERGE:
            break
        place, merged = best & (_LONG - 1), model.results[unsigned(best // _LONG)]
        symbols[unsigned(place)] = merged
        above = alive & -2 << place
        gone = lowest_bit(above)
        alive ^= 1 << gone
        above ^= 1 << gone
        below = alive & (1 << place) - 1
        # With no neighbour before, the result is overwritten; with none after, it is made void.
        before, after = highest_bit(below | 1), min(lowest_bit(above), count - 1)
        pending[unsigned(gone)] = _NO_MERGE
        pending[unsigned(before)] = rank_of(model.ranks, symbols[unsigned(before)], merged) * _LONG + before
        rank = rank_of(model.ranks, merged, symbols[unsigned(after)]) | NO_RANK * (above == 0)
        pending[unsigned(place)] = rank * _LONG + place
    count = 0
    while alive:
        symbols[unsigned(count)] = symbols[unsigned(lowest_bit(alive))]
        alive, count = alive & alive - 1, count + 1
    return count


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
