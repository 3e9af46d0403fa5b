import json
import re
from collections import Counter
from itertools import product
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.training.reference_merges import forms_of, reference_merges
from tests.training.texts import TRAINING
from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.merges.memory_plan import MemoryPlan
from tokenmill.learning.merges.training import learn_merges
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, spell_bytes, unspell_bytes
from tokenmill.units import GB, MB

SMALL_COUNTS = st.integers(1, 4)


def learn(words, *, byte_level=False, memory=GB, on_progress=lambda made: None, **options):
    encode = unspell_bytes if byte_level else str.encode
    table = WordTable.from_counts({encode(word): count for word, count in words.items()})
    return learn_merges(table, byte_level=byte_level, memory=memory, on_progress=on_progress, **options)


def learn_in_little_room(words, positions, pairs, **options):
    entries = (sum(map(len, words)) + len(words) + positions) // 8 * 8 + 40
    with mock.patch(
        "tokenmill.learning.merges.training.plan_memory", return_value=MemoryPlan(entries, pairs, 2 * pairs)
    ):
        return learn(words, **options)


def spelled(learned):
    return [(learned.tokens[left], learned.tokens[right]) for left, right in learned.merges]


def train_with_tokenizers(words, **options):
    tokenizer = Tokenizer(models.BPE())
    text = (word for word, count in words.items() for _ in range(count))
    tokenizer.train_from_iterator(text, trainers.BpeTrainer(show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(tuple, model["merges"]))


def tables(characters, counts=SMALL_COUNTS):
    words = st.one_of(st.text(characters, min_size=1, max_size=30), st.text(characters[:2], min_size=1, max_size=30))
    return st.dictionaries(words, counts, min_size=1, max_size=14)


def alphabet_of(words, prefix="", suffix=""):
    return sorted({form for word in words for form in [*word, *forms_of(word, prefix, suffix)]})


@pytest.fixture(scope="module")
def sample_words():
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    return Counter(word for text in TRAINING for word, _ in split(text))


@pytest.mark.kernel
@settings(max_examples=120)
@given(tables("abé語🦙"), st.integers(0, 60), st.integers(0, 4), st.sampled_from([[], ["<s>"], ["ab", "aaa", "b"]]))
def test_equals_tokenizers(words, new_tokens, min_frequency, special):
    tokens = list(dict.fromkeys(special + alphabet_of(words)))
    options = {"vocab_size": len(tokens) + new_tokens, "min_frequency": min_frequency}
    learned = learn(words, tokens=tokens, **options)
    assert (learned.tokens, spelled(learned)) == train_with_tokenizers(words, special_tokens=special, **options)


@pytest.mark.kernel
@settings(max_examples=60)
@given(tables("abc"), st.sampled_from([("##", ""), ("", "</w>"), ("##", "</w>")]))
def test_equals_tokenizers_with_a_prefix_or_suffix(words, affixes):
    prefix, suffix = affixes
    tokens = alphabet_of(words, prefix, suffix)  # given as special tokens, so that `tokenizers` numbers them alike
    learned = learn(words, tokens=tokens, vocab_size=50, prefix=prefix, suffix=suffix)
    assert (learned.tokens, spelled(learned)) == train_with_tokenizers(
        words, special_tokens=tokens, vocab_size=50, continuing_subword_prefix=prefix, end_of_word_suffix=suffix
    )


@pytest.mark.kernel
@settings(max_examples=200)
@given(
    tables("a#bĠ", st.one_of(st.integers(0, 3), st.sampled_from([2**16 + 1, 2**40]))),
    st.fixed_dictionaries(
        {
            "prefix": st.sampled_from(["", "#", "##"]),
            "suffix": st.sampled_from(["", "b"]),
            "min_frequency": st.integers(0, 3),
            "max_token_length": st.none() | st.integers(1, 6),
            "forbidden": st.sets(st.text("a#b", min_size=2, max_size=3), max_size=5),
            "vocab_size": st.integers(20, 70),
        }
    ),
    st.sampled_from(["", "b", "Ġ"]),
    st.booleans(),
    st.integers(0, 600),
    st.integers(1, 12),
)
def test_equals_the_reference_in_any_room(words, options, unknown, byte_level, positions, pairs):
    tokens = [token for token in alphabet_of(words, options["prefix"], options["suffix"]) if token != unknown]
    expected = reference_merges(words, tokens=tokens, **options)
    assert learn(words, tokens=tokens, byte_level=byte_level, **options) == expected
    assert learn_in_little_room(words, positions, pairs, tokens=tokens, byte_level=byte_level, **options) == expected


@pytest.mark.kernel
@settings(max_examples=100)
@given(tables("abc"), tables("abcd"), st.randoms(use_true_random=False), st.booleans())
def test_given_merges_apply_as_in_the_encoder(old_words, words, random, tangled):
    old = learn(old_words, tokens=list("abc"), vocab_size=20)
    ids, merges = {token: token_id for token_id, token in enumerate(old.tokens)}, old.merges
    if tangled:  # as in vocabularies converted from SentencePiece: every way to make a token, in any order
        merges = [(ids[left], ids[right]) for left in ids for right in ids if left + right in ids]
        random.shuffle(merges)
    options = {"tokens": old.tokens, "merges": merges}
    learned = learn(words, vocab_size=45, **options)
    assert learned == reference_merges(words, vocab_size=45, **options)

    encoder = models.BPE({**ids, "?": len(ids)}, spelled(old._replace(merges=merges)), unk_token="?")
    counts = Counter()
    for word, count in words.items():
        encoded = [token.id for token in encoder.tokenize(word)]
        for pair in zip(encoded, encoded[1:], strict=False):
            counts[pair] += count * (len(ids) not in pair)
    assert learned.counts[:1] == [count for _, count in counts.most_common(1) if count]


def test_equals_tokenizers_on_real_text_in_any_room(sample_words):
    options = {"tokens": sorted(BYTE_CHARACTERS), "vocab_size": 4000, "byte_level": True}
    learned = learn(sample_words, **options)
    expected = train_with_tokenizers(sample_words, vocab_size=4000, initial_alphabet=list(BYTE_CHARACTERS))
    assert (learned.tokens, spelled(learned)) == expected
    assert learn_in_little_room(sample_words, 20_000, 300, **options) == learned


def test_counts_are_64_bit():
    learned = learn({"ab": 2**31 + 5, "cd": 10, "ef": 2**53 + 1}, tokens=list("abcdef"), vocab_size=9)
    assert (learned.tokens[6:], learned.counts) == (["ef", "ab", "cd"], [2**53 + 1, 2**31 + 5, 10])


def test_overlapping_pairs_all_count():
    learned = learn({"aaaaa": 1, "bc": 3}, tokens=list("abc"), vocab_size=99)
    assert (learned.tokens[3:], learned.counts) == (["aa", "bc", "aaa", "aaaaa"], [4, 3, 1, 1])


def test_the_longest_token_is_inclusive_and_leaves_out_the_prefix():
    tokens = alphabet_of(["xabcd"], "##")
    learned = learn({"xabcd": 1}, tokens=tokens, vocab_size=99, prefix="##", max_token_length=4)
    assert learned.tokens[len(tokens) :] == ["##ab", "##cd", "xab"]
    learned = learn({"xabcd": 1}, tokens=tokens[:-1], vocab_size=99, prefix="##", max_token_length=4)
    assert learned.tokens[-1] == "##abcd"


def test_rare_pairs_are_merged_once_the_frequent_words_have_nothing_left_to_offer():
    words = {"".join(letters): 100 for letters in product("ab", repeat=6)} | {"cd": 1}
    learned = learn(words, tokens=list("abcd"), vocab_size=12, max_token_length=2)
    assert learned.tokens[-1] == "cd"
    assert learned == reference_merges(words, tokens=list("abcd"), vocab_size=12, max_token_length=2)


def test_one_long_word_of_one_letter():
    learned = learn({"a" * 2**20: 3}, tokens=["a"], vocab_size=1000)
    assert [len(token) for token in learned.tokens] == [2**power for power in range(21)]
    assert learned.counts == [3 * (2**power - 1) for power in range(20, 0, -1)]


@pytest.mark.parametrize("words", [{}, {"a": 5}, {"xyz": 5}])
def test_a_table_without_pairs_gives_no_merges(words):
    assert learn(words, tokens=["a"], vocab_size=9) == (["a"], [], [], [])


def test_every_byte_is_a_character():
    word = spell_bytes(b"\x00\xff\x80")
    assert learn({word: 1}, tokens=list(BYTE_CHARACTERS), vocab_size=300, byte_level=True).tokens[-1] == word


def test_progress_adds_up_to_the_new_tokens():
    made = []
    learn({"abcabd": 2, "dab": 1}, tokens=["ab", *"abcd"], vocab_size=8, on_progress=made.append)
    assert sum(made) == 3


def test_too_little_memory_names_how_much_more_would_do():
    options = {"tokens": ["a", "b"], "vocab_size": 4}
    with pytest.raises(TokenmillError, match="--max-table-size") as refusal:
        learn({"ab" * 10**5: 1}, memory=MB, **options)
    more = int(re.search(r"--memory by (\d+)MB", str(refusal.value))[1]) * MB
    assert learn({"ab" * 10**5: 1}, memory=MB + more, **options).tokens[2:] == ["ab", "abab"]
    with pytest.raises(TokenmillError):
        learn({"ab" * 10**5: 1}, memory=more, **options)
