"""Every tier gives the words of the tokenizer's own normalizer and pre-tokenizer."""

from collections import Counter as Counts
from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from tokenizers import AddedToken, PreTokenizedString

from tests.pipelines import PIPELINES, UNSPLIT_PIPELINES, tokenizer_with
from tests.texts import awkward_texts, sample_texts, shuffled_awkward_texts
from tokenmill.core.kernels.characters import matching
from tokenmill.core.kernels.strings import strings, strings_of_texts, texts_of
from tokenmill.learning.counting.counter import Counter, Tally
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.byte_level import unspell_bytes
from tokenmill.tokenizer.words import chunker
from tokenmill.tokenizer.words.reference import WordFinder
from tokenmill.units import GB

SCANNED = [name for name, (tier, _, _) in PIPELINES.items() if tier == 1]


@cache
def counter_of(pipeline):
    return Counter(Base(pipeline, tokenizer_with(pipeline).to_str()))


def counted(counter, documents, memory=GB):
    counts = Counts()

    def write(found, numbers, are_words):
        if not are_words:
            found, owners = WordFinder(counter.splitting.pipeline)(texts_of(found, np.arange(found.size)))
            numbers = numbers[owners]
        for word, number in zip(found.to_arrow().to_pylist(), numbers.tolist(), strict=True):
            counts[word] += number

    tally = Tally(counter, memory, write)
    tally.add(strings_of_texts(documents) if isinstance(documents, list) else documents)
    tally.flush()
    return counts


def expected(pipeline, texts):
    tokenizer = tokenizer_with(pipeline)
    normalizer, pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    as_bytes = unspell_bytes if Base("", tokenizer.to_str()).byte_level else str.encode
    counts = Counts()
    for text in texts:
        pieces = PreTokenizedString(text)
        if normalizer:
            pieces.normalize(normalizer.normalize)
            pieces.split(lambda _, piece: [piece] if piece.normalized else [])
        pre_tokenizer.pre_tokenize(pieces)
        counts.update(as_bytes(word) for word, _, _ in pieces.get_splits() if word)
    return counts


def assert_same_words(pipeline, texts):
    if counted(counter_of(pipeline), texts) != expected(pipeline, texts):
        for text in sorted(texts, key=len):
            assert counted(counter_of(pipeline), [text]) == expected(pipeline, [text]), repr(text)
        pytest.fail("The texts are right one by one, and wrong together.")


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_tier_and_the_words_of_real_and_awkward_text(pipeline):
    assert counter_of(pipeline).splitting.tier == PIPELINES[pipeline][0]
    assert_same_words(pipeline, sample_texts()[::12] + shuffled_awkward_texts(4000))


@pytest.mark.kernel
@pytest.mark.parametrize("pipeline", SCANNED)
@settings(max_examples=25)
@given(texts=awkward_texts())
def test_any_text(pipeline, texts):
    assert_same_words(pipeline, texts)


@pytest.mark.parametrize("pipeline", ["gpt2, NFC", "llama3", "qwen", "o200k"])
def test_every_window_of_four_classes(pipeline):
    assert_same_words(pipeline, ["".join(window) for window in product(" \t\n1.'/lL中\u0301", repeat=4)])


@pytest.mark.kernel
@pytest.mark.parametrize("pipeline", ["gpt2", "llama3", "bert", "gemma"])
def test_blocks_and_spills_change_nothing(pipeline, monkeypatch):
    texts = ["".join(shuffled_awkward_texts(200)), *sample_texts()[:2]]
    whole = counted(counter_of(pipeline), texts)
    monkeypatch.setattr(chunker, "BLOCK_CHUNKS", 7)
    assert counted(counter_of(pipeline), texts) == whole
    monkeypatch.setattr(chunker, "BLOCK_CHUNKS", 200)
    assert counted(counter_of(pipeline), texts, memory=1_000_000) == whole


@pytest.mark.kernel
def test_broken_utf8_loses_no_byte_and_stays_in_bounds():
    data = np.random.default_rng(0).choice(np.frombuffer(b"a '\x80\xbf\xc3\xe2\xed\xa0\xf0\xf7\xff", np.uint8), 5000)
    counts = counted(counter_of("gemma"), strings(data, np.arange(0, 5001, 10)))
    spaces = np.count_nonzero(data == ord(" "))
    assert sum(len(word) * count for word, count in counts.items()) == len(data) + 2 * spaces


@pytest.mark.parametrize("pipeline", ["gemma", "gemma, idle split", "unsplit, NFKC"])
def test_without_a_pre_tokenizer_the_words_are_those_of_sentencepiece(pipeline):
    text = "The cat's  12 ਪੰਜਾਬੀ, жук中文あ\n    if\tx"
    words = ["The", "▁cat", "'", "s", "▁▁", "1", "2", "▁ਪੰਜਾਬੀ", ",", "▁жук", "中文あ", "\n▁▁▁▁", "if", "\t", "x"]
    assert counter_of(pipeline).splitting.tier == UNSPLIT_PIPELINES[pipeline][0]
    assert counted(counter_of(pipeline), [text]) == Counts(map(str.encode, words))


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        ("gpt2", ["hi", "yo"]),
        ("digits", ["hi", "yo"]),
        ("falcon", ["hi", "yo"]),
        ("digits, prefix space", [" hi", " yo"]),
        ("scripts", ["hi", "yo"]),
        ("gpt2, prefix space", [" hi", " yo"]),
        ("llama2", ["▁hi", "▁yo"]),
        ("mistral", ["▁hi", "yo"]),
        ("metaspace, first, NFKC", ["▁hi", "yo"]),
    ],
)
def test_special_tokens_are_cut_out_first(pipeline, words):
    tokenizer = tokenizer_with(pipeline)
    tokenizer.add_special_tokens([AddedToken("<|endoftext|>", normalized=False)])
    counter = Counter(Base(pipeline, tokenizer.to_str()))
    assert counted(counter, ["hi<|endoftext|>yo", "<|endoftext|>"]) == Counts(map(str.encode, words))


def test_long_s_is_the_only_other_character_that_ends_a_contraction():
    everything = [chr(code) for code in range(0x80, 0x20000) if not 0xD800 <= code < 0xE000]
    assert [everything[index] for index in np.flatnonzero(matching("(?i:[stmdrevl])", everything))] == ["ſ"]
    for pipeline in ("gpt2", "llama3", "cl100k", "o200k"):
        assert_same_words(pipeline, ["it'ſx", "'ſ", "a'ſA"])


def test_counts_pass_32_bits():
    written = []
    tally = Tally(counter_of("gpt2"), GB, lambda _, counts, are_words: written.extend(counts.tolist()))
    tally.add(strings_of_texts(["ab"]))
    tally._sums.add(strings_of_texts(["ab"]), np.array([2**32 - 2]))
    tally.add(strings_of_texts(["ab", "ab"]))
    tally.flush()
    assert written == [2**32 + 1]
