"""The hash tables and the trie, against Python's own."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import offsets_of_lengths, strings
from tokenmill.core.kernels.trie import ABSENT, longest_match, make_trie
from tokenmill.tokenizer.algorithms.bpe import NO_RANK, make_ranks, rank_of
from tokenmill.tokenizer.words import chunk_table as chunks
from tokenmill.tokenizer.words.chunk_table import RECENT_BYTES, ChunkTable, recall

compiled = cache(kernel)  # a part of a kernel has no entry from Python

pytestmark = pytest.mark.kernel

# Few distinct bytes, so that strings differ only in their length, or only far from their start.
similar = st.lists(st.sampled_from([b"\0", b"\xff", b"a", b"a" * 7]), min_size=1, max_size=9).map(b"".join)


def packed(items):
    return strings(np.frombuffer(b"".join(items), np.uint8), offsets_of_lengths([len(item) for item in items]))


@given(
    st.lists(st.lists(similar, min_size=1, max_size=40), min_size=1, max_size=3),
    st.sampled_from([0, 15, 16]),
    st.sampled_from([1, 64]),
)
def test_chunks_are_numbered_as_the_table_grows(batches, padding, repeats):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_FIRST_CAPACITY", 2)
        table = ChunkTable()
    numbers = {}
    for batch in [batch * repeats for batch in batches] * 2:
        expected = [numbers.setdefault(chunk, len(numbers)) for chunk in batch]
        # Only whole groups that lie well before the end of their buffer are looked for among the recent ones.
        padded = packed([*batch, b"a" * padding])
        assert table.number(strings(padded.data, padded.offsets[:-1])).tolist() == expected
    assert table.chunks().to_arrow().to_pylist() == list(numbers)


@pytest.mark.parametrize("length", range(1, 18))
def test_a_short_chunk_is_recalled_and_none_that_differs_in_one_byte(length):
    chunk, table = bytes(range(240, 240 + length - 1)) + b"\0", ChunkTable()
    table.number(packed([b"other", chunk]))
    changed = [chunk[:place] + b"?" + chunk[place + 1 :] for place in range(length)]
    asked = packed([chunk, *changed, *[chunk + b"\0"] * (63 - length), b"." * 16])
    numbers, misses = np.zeros(64, np.int32), np.zeros(64, np.int64)
    missed = compiled(recall)(table._recent, asked.data, asked.offsets[:-1], numbers, misses)
    if length <= RECENT_BYTES:
        assert (numbers[0], misses[:missed].tolist()) == (1, [*range(1, 64)])
    else:
        assert misses[:missed].tolist() == [*range(64)]


def test_long_chunks_with_one_hash_stay_apart():
    zeroing = (0x4BB84B93962EACC9).to_bytes(8, "little")  # as the last eight bytes, it makes any hash 0
    table = ChunkTable()
    assert table.number(packed([b"a" * 8 + zeroing, b"b" * 8 + zeroing] * 2)).tolist() == [0, 1, 0, 1]
    assert not table._arrays.slots[:, 0].any()


ids = st.integers(0, 5) | st.integers(0, NO_RANK - 1)


@given(st.lists(st.tuples(ids, ids), max_size=200), st.lists(st.tuples(ids, ids)))
def test_ranks_are_a_dict(merges, others):
    slots = make_ranks(*np.array(merges, np.int64).reshape(-1, 2).T)
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    for pair in merges + others:
        assert compiled(rank_of)(slots, *pair) == ranks.get(pair, NO_RANK)


@given(st.lists(similar), similar)
def test_a_trie_finds_the_longest_key(keys, text):
    values = {key: value for value, key in enumerate(keys)}
    longest = max((key for key in keys if text.startswith(key)), key=len, default=b"")
    found = compiled(longest_match)(make_trie(packed(keys), np.arange(len(keys))), packed([text]).data, 0, len(text))
    assert found == (values.get(longest, ABSENT), len(longest))
