from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.learning.alphabet import count_characters, table_length
from tokenmill.learning.counting.table import WordTable
from tokenmill.tokenizer.byte_level import spell_bytes


@pytest.mark.kernel
@given(st.dictionaries(st.text(min_size=1), st.integers(1, 2**50)), st.booleans())
def test_counts_each_character_by_its_place(words, byte_level):
    table = WordTable.from_counts({word.encode(): count for word, count in words.items()})
    spelled = {spell_bytes(word.encode()) if byte_level else word: count for word, count in words.items()}
    expected = Counter(), Counter(), Counter()
    for word, count in spelled.items():
        for counter, characters in zip(expected, (word, word[1:], word[-1]), strict=True):
            for character in characters:
                counter[character] += count
    counted = count_characters(table, byte_level)
    assert [list(counts.items()) for counts in counted] == [sorted(counter.items()) for counter in expected]
    assert table_length(table, byte_level) == sum(map(len, spelled))


@pytest.mark.kernel
def test_a_broken_character_ends_with_its_word():
    assert count_characters(WordTable.from_counts({b"a\xf0\x9f": 2}), False).total == {"a": 2, "\ufffd": 4}
