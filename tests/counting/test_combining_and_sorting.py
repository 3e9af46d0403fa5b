"""The kernels of counting, against a `Counter` and `sorted`."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.core.kernels.strings import offsets_of_lengths, strings
from tokenmill.learning.counting.combining import Combiner
from tokenmill.learning.counting.sorting import byte_order
from tokenmill.learning.counting.summing import Sums

pytestmark = pytest.mark.kernel

# The bytes that a key or a beginning could take for padding, and long common beginnings.
ENDS = st.lists(st.sampled_from(b"\x00\x01a\xfe\xff"), min_size=1, max_size=12).map(bytes)
WORDS = st.builds(bytes.__add__, st.sampled_from([b"", b"", b"a" * 7, b"a" * 15]), ENDS)


def strings_of(words):
    return strings(np.frombuffer(b"".join(words), np.uint8), offsets_of_lengths(np.array([*map(len, words)], int)))


def counted(blocks):
    """Also tells how many rows the combiner passed on."""
    combiner, sums, passed = Combiner(), Sums(), 0
    for block in blocks:
        found, counts = combiner.add(strings_of(block))
        sums.add(found, counts)
        passed += found.size
    sums.add(*combiner.drain())
    assert combiner.drain()[0].size == 0
    words, counts = sums.result()
    return dict(zip(words.to_arrow().to_pylist(), counts.tolist(), strict=True)), passed


@settings(max_examples=60)
@given(st.lists(WORDS, min_size=1, max_size=40), st.lists(st.integers(0, 1600), max_size=3), st.integers(0, 99))
def test_any_bytes_are_counted_exactly(words, sizes, seed):
    blocks = [random.Random(seed + size).choices(words, k=size) for size in sizes]
    assert counted(blocks)[0] == Counter(word for block in blocks for word in block)


def test_chunks_that_put_each_other_out_keep_their_counts():
    numbers = np.random.default_rng(0).zipf(1.1, 300_000) % 10**10
    words = [str(number).encode() for number in numbers.tolist()]
    counts, passed = counted([words[:1000], words[1000:200_000], words[200_000:]])
    assert counts == Counter(words) and len(counts) > 1 << 16
    assert passed < len(words) // 2


@given(st.lists(WORDS, max_size=60))
def test_words_are_sorted_by_their_bytes(words):
    assert [words[index] for index in byte_order(strings_of(words))] == sorted(words)
