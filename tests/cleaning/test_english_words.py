"""Words and sentences are those that datatrove gets from spaCy."""

import random
import re
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from datatrove.utils.text import split_into_sentences, split_into_words
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.texts import sample_texts
from tokenmill.core.kernels.jit import kernel
from tokenmill.corpus.cleaning.quality.automata import Pattern, automata_of, match_length
from tokenmill.corpus.cleaning.quality.character_flags import prepared, set_flags
from tokenmill.corpus.cleaning.quality.english_words import count_sentences, room_to_split, split_words, splitter_for
from tokenmill.corpus.cleaning.quality.spacy_rules import spacy_rules

PIECES = [
    *"...,,,::;;!?()()[]{}<>_#*&'''\"’‘“”`-—–~/=+^@%$§€°…。·😀©|\\",
    *"aAsSxoOpDkCKmé中Яяא0138٣²\u0301\0",
    *[" "] * 12,
    *("  ", "\t", "\xa0", "--", "...", "US$", "km", "m/s", "n't", "e.g.", "IS_DIGIT", "ab", "AB", "word"),
    *("http://", "www.", ".com", ".org/", "10.0.", "172.16.", "8.8.", "255", ":80", "x" * 31, "me@"),
]
rules = cache(spacy_rules)


@kernel
def _split(splitter, data, size, table, flags, room):
    set_flags(data, size, table, flags)
    count = split_words(splitter, data, size, flags, room)
    return count, count_sentences(splitter, data, flags, room.words, 0, count, size)


def split(line):
    """Its words, and the number of its sentences."""
    texts, table = prepared(pa.array([line]))
    data, room = texts.data.copy(), room_to_split(texts.longest)
    count, sentences = _split(splitter_for(texts), data, texts.longest, table, np.empty_like(data), room)
    spans = zip(room.words.starts[:count], room.words.ends[:count], strict=True)
    return [data[start:end].tobytes().decode() for start, end in spans], sentences


def expected(line):
    return split_into_words(line), len(split_into_sentences(line))


def random_lines(seed, count):
    draw, specials = random.Random(seed), ["".join(words) for words in rules().special_cases]
    fragments = [word for words in rules().sequences for word in words]
    for _ in range(count):
        kinds = draw.choices([PIECES, specials, fragments], [8, draw.choice([0, 2]), draw.choice([0, 9])], k=40)
        yield "".join(map(draw.choice, kinds)).replace("\n", " ")


@pytest.mark.kernel
@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
@example("Tags (garden): seeds, this/e.g., can't (don't) 5km. US$5 20°C. a.B 1-2 x--y")
@example("f(x): ( :) ) :( ): :-))) (:) 8)8 ) :)")  # sequences that overlap, also across a blank
@example("a-b.example.com/x-y http://10.0.0.1/a-b http://8.8.8.8/a-b me:pw@a-b.org:80/c=d")
@example(" ".join(f"a-{'b' * size}.com c-d.{'e' * size}" for size in range(60, 66)))
@example('One.  Two!" ) three?! . 四。五 。  ')
def test_any_line_is_split_as_by_spacy(line):
    assert split(line) == expected(line)


def test_each_special_case_is_split_as_by_spacy_wherever_it_stands():
    for run in ("".join(words) for words in rules().special_cases):
        line = f"{run} ({run}), a/{run} {run}-b {run}{run}".replace("\n", " ")
        assert split(line) == expected(line)


def test_real_and_random_lines_are_split_as_by_spacy():
    for line in [*(re.sub("[\r\n]", " ", text) for text in sample_texts()[::8]), *random_lines(1, 1500)]:
        assert split(line) == expected(line)


def test_a_huge_run_takes_no_longer_than_its_length():
    """spaCy's own time grows with the square of these lengths."""
    assert split("(" * 300_000)[0] == ["("] * 300_000
    assert len(split("a:b" * 100_000)[0]) == 200_001


@settings(max_examples=100, deadline=None)
@given(st.text("ab1.", max_size=8))
def test_automata_match_as_python_does(text):
    first, suffix = r"a|ab|b+(?!1)|\d{2,3}(?=\.)|\.(?:ab)?$", r"b$|ab$|(?<=a\d)\.$|\.\.+$"
    automata = automata_of([Pattern(first), Pattern(suffix, longest=True, backward=True)])
    classes = automata.classes[list(map(ord, text))]
    found = re.match(first, text), re.search(suffix, text)
    lengths = (
        match_length(automata, 0, classes, 0, len(text), 1),
        match_length(automata, 1, classes, len(text) - 1, -1, -1),
    )
    assert [min(length, len(text)) for length in lengths] == [len(match[0]) if match else 0 for match in found]
