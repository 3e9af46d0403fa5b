import math
import random
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models

from tests.training.texts import TRAINING
from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.pieces import training
from tokenmill.learning.pieces.lattice import count_parts, expected_counts
from tokenmill.learning.pieces.matches import STRETCH, find_matches, renumber
from tokenmill.learning.pieces.training import Model
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, spell_bytes
from tokenmill.units import GB, MB

LETTERS = "ab語"
PIECE_COUNTS = st.dictionaries(st.text(LETTERS, min_size=2, max_size=5), st.integers(0, 1000), max_size=20)


def table_of(words):
    return WordTable.from_counts({word.encode(): count for word, count in words.items()})


def learn(words, size, **options):
    defaults = {
        "alphabet": sorted(set("".join(words))),
        "byte_level": False,
        "max_token_length": None,
        "min_frequency": 0,
        "forbidden": (),
        "workers": 1,
        "memory": GB,
        "on_progress": lambda done: None,
    }
    return training.learn_pieces(table_of(words), size=size, **defaults | options)


def model_of(counts):
    return Model(list(counts), list(counts.values()), False, sum(map(len, counts)))


def reference_counts(words, scores):
    """Forward and backward in log space. A character that is no piece is stepped over."""
    expected = Counter()
    longest = max(map(len, scores))
    for word, count in words.items():
        spans = [(i, j) for i in range(len(word)) for j in range(i + 1, min(i + longest, len(word)) + 1)]
        edges = [(i, j, scores.get(word[i:j], 0.0)) for i, j in spans if word[i:j] in scores or j == i + 1]
        before, after = [0.0] + [-math.inf] * len(word), [-math.inf] * len(word) + [0.0]
        for i, j, score in edges:
            before[j] = np.logaddexp(before[j], before[i] + score)
        for i, j, score in reversed(edges):
            after[i] = np.logaddexp(after[i], after[j] + score)
        for i, j, score in edges:
            expected[word[i:j]] += count * math.exp(before[i] + score + after[j] - after[0])
    return expected


def assert_expectation_is_right(model, matches, words):
    expected = reference_counts(words, dict(model.scored()))
    found = expected_counts(matches, model.pieces, model.longest)
    assert found[1:].tolist() == pytest.approx([expected[token] for token in model.tokens[1:]], rel=1e-6, abs=1e-9)


@pytest.mark.kernel
@given(
    st.dictionaries(st.text(LETTERS + "?", min_size=1, max_size=20), st.integers(1, 2**40), max_size=8),
    PIECE_COUNTS,
    st.integers(3, 12),
)
def test_expected_counts_equal_the_reference_before_and_after_pruning(words, counts, size):
    model = model_of(dict.fromkeys(LETTERS, 50) | counts)
    matches = find_matches(table_of(words), False, model.trie)
    assert_expectation_is_right(model, matches, words)
    renumber(matches.longest, model.prune(size))
    assert len(model) == min(size, len(counts) + 3)
    assert_expectation_is_right(model, matches, words)


@pytest.mark.kernel
def test_a_word_too_unlikely_for_a_float_has_exact_counts():
    model = model_of({"a": 1, "b": 2, "ab": 1, "aab": 3, "ba": 1, "z": 10**15})
    word = "".join(random.Random(0).choices("ab", k=STRETCH + 300))
    matches = find_matches(table_of({word: 7}), False, model.trie)
    assert_expectation_is_right(model, matches, {word[:STRETCH]: 7, word[STRETCH:]: 7})


@pytest.mark.kernel
@given(PIECE_COUNTS)
def test_a_piece_falls_into_as_many_parts_as_in_tokenizers(counts):
    jitter = random.Random(0).random  # rules out ties
    model = model_of({token: count + 1 + jitter() for token, count in (dict.fromkeys(LETTERS, 50) | counts).items()})
    parts = dict(zip(model.tokens, count_parts(model.spellings, model.pieces), strict=True))
    for token in counts:
        others = models.Unigram([piece for piece in model.scored() if piece[0] != token])
        assert parts[token] == len(others.tokenize(token))


@pytest.mark.kernel
@settings(max_examples=60)
@given(
    st.dictionaries(st.text(LETTERS + "?", min_size=1, max_size=40), st.integers(1, 5), max_size=10),
    st.integers(4, 30),
    st.none() | st.integers(1, 5),
    st.integers(0, 6),
    st.sets(st.text(LETTERS, min_size=2, max_size=3), max_size=4),
)
def test_pieces_obey_every_option(words, size, longest, least, forbidden):
    done = []
    options = {"max_token_length": longest, "min_frequency": least, "forbidden": forbidden}
    pieces = learn(words, size, alphabet=[*LETTERS, "z"], on_progress=done.append, **options)
    scores = dict(pieces)
    assert len(scores) == len(pieces) <= size == sum(done)
    assert set("".join(scores)) == {*LETTERS, "z"} <= set(scores)
    assert math.fsum(map(math.exp, scores.values())) == pytest.approx(1)
    for token in scores.keys() - {*LETTERS, "z"}:
        assert len(token) <= (longest or 16) and token not in forbidden
        assert sum(len(re.findall(f"(?={token})", word)) * count for word, count in words.items()) >= max(least, 1)


def test_threads_and_memory_change_nothing(monkeypatch):
    monkeypatch.setattr(training, "_BLOCK_BYTES", 5000)
    words = Counter("▁" + word for text in TRAINING for word in text.split())
    size = len(set("".join(words))) + 500
    assert learn(words, size, workers=1, memory=40 * MB) == learn(words, size, workers=5)


@pytest.mark.parametrize("longest", [None, 10**6])
def test_very_long_words_give_finite_scores(longest):
    rare = "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    protein = "".join(random.Random(0).choices("ACDEFGHIKLMNPQRSTVWY", k=100_000))
    pieces = learn({protein: 2**40, "A" * 5000: 3, rare * 5: 1}, 400, max_token_length=longest)
    assert len(pieces) == 400
    assert all(-50 < score < 0 for _, score in pieces)


def test_byte_level_pieces_are_spelled_in_visible_characters():
    pieces = learn({" 語": 50, " é": 2}, 258, alphabet=[*BYTE_CHARACTERS, "▁"], byte_level=True)
    assert pieces[0][0] == spell_bytes(" 語".encode())
    assert {token for token, _ in pieces[1:]} == {*BYTE_CHARACTERS, "▁"}


def test_a_size_below_the_alphabet_is_refused():
    with pytest.raises(TokenmillError, match="--vocab-size"):
        learn({"abc": 1}, 2)


def test_too_little_memory_names_how_much_more_would_do():
    words = {"".join(random.Random(0).choices("abcd", k=50_000)): 2}
    with pytest.raises(TokenmillError, match="--max-table-size") as refusal:
        learn(words, 100, memory=MB)
    more = int(re.search(r"--memory by (\d+)MB", str(refusal.value))[1]) * MB
    assert learn(words, 100, memory=MB + more) == learn(words, 100)
