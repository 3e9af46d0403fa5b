"""The compiled check of UTF-8 against Python's decoder."""

from itertools import product

import numpy as np
import pytest

from tokenmill.corpus.formats.utf8_check import is_well_formed

pytestmark = pytest.mark.kernel

EDGES = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")


def assert_agrees(data):
    assert is_well_formed(np.frombuffer(data, np.uint8)) == (data.decode(errors="ignore").encode() == data), data


@pytest.mark.parametrize(("before", "after"), [(0, 0), (300, 300)])
def test_every_four_bytes_at_the_edges_of_their_ranges(before, after):
    for sequence in product(EDGES, EDGES, b"a\x80\xbf\xc2", b"a\x80\xe1"):
        assert_agrees(b"a" * before + bytes(sequence) + b"a" * after)


@pytest.mark.parametrize("after", [0, 1, 600])
def test_a_whole_or_cut_character_at_every_place(after):
    character = "🦙".encode()
    for place, part in product(range(780), (b"", character, character[:1], character[:3], character[1:], b"\xff")):
        assert_agrees(b"a" * place + part + b"a" * after)
