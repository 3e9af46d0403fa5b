"""Normalized words, and the signatures made from them."""

import re
import weakref

import numpy as np
import pytest
from datatrove.utils.text import TextNormConfig, simplify_text
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.texts import sample_texts
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.corpus.cleaning.matching import HASHES, bands_for
from tokenmill.corpus.cleaning.normalizing import _MOST_GROWTH, _UNSPACED, Normalizer, _replacement
from tokenmill.corpus.cleaning.signatures import _FACTORS, _SCRAMBLE, signatures_of

NORMALIZER = Normalizer()
PIECES = [*"aB é É e\u0301İẞΣ1 90٣１.,٫-'—≠한\n\t\xa0\u2003\0𝐀語かが", "averyveryverylongword", " " * 31]


def hashes(texts):
    words = NORMALIZER.words(strings_of_texts(texts))
    return [part.tolist() for part in np.split(words.hashes[: words.offsets[-1]], words.offsets[1:-1])]


def assert_words_as_in_datatrove(texts):
    """Two words have one hash exactly where datatrove, told to leave numbers alone, makes one word of them."""
    in_ascii = (re.sub(r"\d", lambda digit: str(int(digit[0])), text) for text in texts)
    simple = (simplify_text(text, TextNormConfig(norm_numbers=False)).replace("ς", "σ") for text in in_ascii)
    plain = [_UNSPACED.sub(r" \g<0> ", text).split() for text in simple]
    found = hashes(texts)
    assert list(map(len, found)) == list(map(len, plain))
    pairs = {pair for words in zip(plain, found, strict=True) for pair in zip(*words, strict=True)}
    assert len(pairs) == len({word for word, _ in pairs}) == len({number for _, number in pairs})


@pytest.mark.kernel
@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=60).map("".join), min_size=1, max_size=4))
@example(["1.5.7 1,000,000 2.", "5 a1.", "3", "한" * 99, "ΟΔΟΣ οδος"])
def test_words_are_normalized_as_in_datatrove(texts):
    assert_words_as_in_datatrove([*texts, *(text.lower() for text in texts)])


def test_no_character_outgrows_the_room_that_the_kernel_has_for_it():
    characters = (chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000)
    assert max(len(_replacement(c).encode()) / len(c.encode()) for c in characters) == _MOST_GROWTH


def test_a_normalizer_gives_its_memory_back_at_once():
    reference = weakref.ref(Normalizer())
    assert reference() is None


def test_real_text_is_normalized_as_in_datatrove():
    assert_words_as_in_datatrove(sample_texts()[::5])


@pytest.mark.kernel
def test_a_signature_holds_the_least_value_of_each_hash_function():
    texts = ["one two three four", "one two three four five", *sample_texts()[:5]]
    counts = [len(words) for words in hashes(texts)]
    words = NORMALIZER.words(strings_of_texts(texts))
    signatures, is_signed = signatures_of(words)  # leaves each run's hash in the place of its first word's
    assert is_signed.tolist() == [False] + [True] * 6
    for signature, start, count in zip(signatures[1:], words.offsets[1:], counts[1:], strict=False):
        low, high = words.hashes[start : start + count - 4].view(np.uint32).reshape(-1, 2, 1).transpose(1, 0, 2)
        least = (low * np.array(_FACTORS, np.uint32) + high).min(axis=0)
        assert np.array_equal(signature, least * np.uint32(_SCRAMBLE) >> 16)


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0])
def test_the_bands_turn_near_the_threshold(threshold):
    bands = bands_for(threshold)
    assert bands.number * bands.width <= HASHES and abs(bands.threshold - threshold) < 0.05
    assert bands_for(True) == (14, 8)
