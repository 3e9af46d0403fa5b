"""BPE: of all neighbours that have a merge, join those whose merge came first, the leftmost of them first."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.encoding.models.common import FAILED, vocabulary_trie
from tokenmill.kernels.jit import borrowing, inlined
from tokenmill.kernels.maps import ABSENT, Trie, longest_match, look_up, make_map
from tokenmill.kernels.strings import CODE_POINTS, Strings, decode, signed, unsigned

SCRATCH_PER_BYTE = 6  # the links of each symbol, its merge, and the queue
_SHORT = 24  # symbols. Up to here, looking through all the pairs beats keeping a queue.
_NO_MERGE = 2**63 - 1
_LOW_HALF = 2**32 - 1


class Bpe(NamedTuple):
    characters: np.ndarray  # by code point: its id plus one
    byte_ids: np.ndarray  # empty unless every character can fall back to its bytes
    merges: np.ndarray  # a map from left << 32 | right to rank << 32 | id
    whole_words: Trie  # words that are taken as they are


def byte_fallback_ids(model: dict[str, Any]) -> list[int]:
    ids = [model["vocab"].get(f"<0x{byte:02X}>") for byte in range(256)]
    return ids if model["byte_fallback"] and None not in ids else []


def compile_model(model: dict[str, Any]) -> Bpe:
    vocab = model["vocab"]
    characters = np.zeros(CODE_POINTS, np.int32)
    singles = [token for token in vocab if len(token) == 1]
    characters[[ord(token) for token in singles]] = [vocab[token] + 1 for token in singles]
    pairs = np.array([vocab[left] << 32 | vocab[right] for left, right in model["merges"]], np.int64)
    results = np.array([vocab[left + right] for left, right in model["merges"]], np.int64)
    merges = make_map(pairs, np.arange(len(results)) << 32 | results)
    whole_words = vocabulary_trie(vocab if model["ignore_merges"] else {})
    return Bpe(characters, np.array(byte_fallback_ids(model), np.int32), merges, whole_words)


@borrowing
def encode_words(model: Bpe, words: Strings, ids: np.ndarray, lengths: np.ndarray, scratch: np.ndarray) -> None:
    used = 0
    for word in range(len(lengths)):
        start, end = signed(words.offsets[word]), signed(words.offsets[word + 1])
        whole, stop = longest_match(model.whole_words, words.data, start, end)
        if stop == end:
            ids[used], count = whole, 1
        else:
            count = _spell(model, words.data, start, end, ids[used:])
            if count > _SHORT:
                count = _merge_by_queue(model.merges, ids[used:], count, scratch)
            elif count > 1:
                count = _merge_by_search(model.merges, ids[used:], count, scratch)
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
def _merge_of(merges: np.ndarray, left: int, right: int) -> int:
    return look_up(merges, signed(left) << 32 | signed(right)) & _NO_MERGE  # which turns ABSENT into it


@inlined
def _merge_by_search(merges: np.ndarray, symbols: np.ndarray, count: int, pending: np.ndarray) -> int:
    for index in range(count - 1):
        pending[unsigned(index)] = _merge_of(merges, symbols[unsigned(index)], symbols[unsigned(index + 1)])
    while count > 1:
        best = _NO_MERGE
        for index in range(count - 1):
            best = min(best, pending[unsigned(index)] & ~_LOW_HALF | index)
        if best >> 32 == _NO_MERGE >> 32:
            break
        place = best & _LOW_HALF
        symbols[place] = pending[place] & _LOW_HALF
        count -= 1
        for index in range(place + 1, count):
            symbols[unsigned(index)] = symbols[unsigned(index + 1)]
            pending[unsigned(index)] = pending[unsigned(index + 1)]
        if place > 0:
            pending[place - 1] = _merge_of(merges, symbols[place - 1], symbols[place])
        if place < count - 1:
            pending[place] = _merge_of(merges, symbols[place], symbols[place + 1])
    return count


@borrowing
def _merge_by_queue(merges: np.ndarray, symbols: np.ndarray, count: int, scratch: np.ndarray) -> int:
    """The symbols are a linked list. A queue entry is rank << 32 | place, and is stale unless `pending` agrees."""
    before, after, pending = scratch[:count], scratch[count : 2 * count], scratch[2 * count : 3 * count]
    queue, waiting = scratch[3 * count :], 0
    for place in range(count):
        before[place], after[place] = place - 1, place + 1 if place + 1 < count else ABSENT
        waiting = _offer(merges, symbols, place, after[place], pending, queue, waiting)
    while waiting:
        entry, waiting = queue[0], _drop_first(queue, waiting)
        place = entry & _LOW_HALF
        if pending[unsigned(place)] >> 32 != entry >> 32:
            continue
        gone = after[unsigned(place)]
        symbols[unsigned(place)], pending[unsigned(gone)] = pending[unsigned(place)] & _LOW_HALF, _NO_MERGE
        following = after[unsigned(place)] = after[unsigned(gone)]
        if following != ABSENT:
            before[unsigned(following)] = place
        waiting = _offer(merges, symbols, place, following, pending, queue, waiting)
        if place > 0:
            waiting = _offer(merges, symbols, before[unsigned(place)], place, pending, queue, waiting)
    count = place = 0
    while place != ABSENT:
        symbols[count], place = symbols[place], after[place]
        count += 1
    return count


@inlined
def _offer(
    merges: np.ndarray, symbols: np.ndarray, left: int, right: int, pending: np.ndarray, queue: np.ndarray, size: int
) -> int:
    merge = _NO_MERGE if right == ABSENT else _merge_of(merges, symbols[unsigned(left)], symbols[unsigned(right)])
    pending[unsigned(left)] = merge
    if merge == _NO_MERGE:
        return size
    entry, hole = merge & ~_LOW_HALF | left, size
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
