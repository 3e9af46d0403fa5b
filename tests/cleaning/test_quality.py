"""The quality rules decide as datatrove does."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from datatrove.pipeline.filters import gopher_repetition_filter as repetition
from datatrove.utils import text as datatrove_text
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.cleaning_peers import filters, reason_of
from tests.texts import sample_texts
from tokenmill.cleaning.punctuation import PUNCTUATION, SENTENCE_ENDS
from tokenmill.cleaning.quality import ENGLISH_STOP_WORDS, RULES, Signals, first_broken_rules, thresholds_of
from tokenmill.cleaning.signal_names import Signal
from tokenmill.cleaning.signals import QualityMeter
from tokenmill.kernels.strings import strings_of_texts

PIECES = [
    *("ab", "c", "a", "bc", "the", "of", "and", "with", "...", "averyveryverylongwordindeed", "ééééééééé"),
    *"#.…-•!。é語𝐀1_\0",
    *[" "] * 8,
    *"\n\n\n\n\r\t\x0b\x0c\x1c\x1f\x85\xa0\u2028\u3000",
    *("\r\n", "\n\n", " " * 9, "a b c d e f g h i j k "),
]
METER = QualityMeter(ENGLISH_STOP_WORDS)


def reasons(texts, quality, meter=METER, **given):
    counts, lengths = meter.measure(strings_of_texts(texts))
    broken = first_broken_rules(Signals(counts.T, lengths), thresholds_of(quality, given))
    return [RULES[rule].reason if rule >= 0 else None for rule in broken]


def plain_signals(text):
    words, lines = text.split(), text.splitlines()
    real = [word for word in words if set(word) - datatrove_text.PUNCTUATION_SET]
    paragraphs, split = re.split(r"\n{2,}", text.strip()), re.split(r"\n+", text)
    filled = [line for line in text.split("\n") if line.strip()]
    runs = [repetition.get_n_grams(words, n) for n in (2, 3, 4)]
    return [
        *(len(text), len(words), len(real), sum(map(len, real))),
        sum(any(map(str.isalpha, word)) for word in words),
        len(set(words) & set(ENGLISH_STOP_WORDS)),
        *(text.count("#"), text.count("...") + text.count("…"), text.count("\n"), len(lines)),
        sum(line.lstrip().startswith(("-", "•")) for line in lines),
        sum(line.rstrip().endswith(("...", "…")) for line in lines),
        *(len(paragraphs), *repetition.find_duplicates(paragraphs)),
        *(len(split), *repetition.find_duplicates(split)),
        *(len(filled), sum(line[-1] in SENTENCE_ENDS for line in filled), repetition.find_duplicates(filled)[1]),
        *(repetition.find_top_duplicate(found) if found else 0 for found in runs),
        *(repetition.find_all_duplicate(words, n) for n in range(5, 11)),
    ], list(map(len, filled))


def test_the_punctuation_is_datatroves():
    assert set(datatrove_text.PUNCTUATION) == PUNCTUATION
    assert datatrove_text.TERMINAL_PUNCTUATION == SENTENCE_ENDS


@pytest.mark.kernel
@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=80).map("".join), min_size=1, max_size=4))
@example(["ab c d e f x a bc d e f", "\n", "..", ".", "a\r", "\nb\n", "x" * 64, "a " * 32, "\n\na\n\n\na\n\n"])
@example(["longer words repeat here without spaces. longerwords re peat here without spaces.", "a\n" * 3000])
@example([f"{'=' * size}\nA title\n{'=' * size}\n{sign}" for size in (5, 17, 50) for sign in "c©"])
def test_every_signal_equals_its_plain_definition(texts):
    counts, lengths = METER.measure(strings_of_texts(texts))
    expected = list(map(plain_signals, texts))
    for row, (signals, _) in zip(counts.tolist(), expected, strict=True):
        assert dict(zip(Signal, row, strict=True)) == dict(zip(Signal, signals, strict=True))
    assert lengths.tolist() == [length for _, lines in expected for length in lines]


def test_every_signal_of_real_text_equals_its_plain_definition():
    """The first line is repeated, since the compiler gives the first turn of a loop code of its own."""
    texts = [f"{text}\n{text.partition(chr(10))[0]}" for text in sample_texts()[::5]]
    assert METER.measure(strings_of_texts(texts))[0].tolist() == [plain_signals(text)[0] for text in texts]


def random_documents(count):
    """Each has a fault or two, to a degree that puts it on either side of a threshold."""
    draw = random.Random(7)
    for _ in range(count):
        fault, degree, size = draw.randrange(12), draw.random(), draw.choice([2, 5, 5, 5, 5, 12])
        stop_words = ENGLISH_STOP_WORDS[: draw.choice([1, 8, 8, 8])]
        vocabulary = [*stop_words, *("".join(draw.choices("abcdé", k=size)) for _ in range(80))]
        vocabulary += [*(["#a"], ["a…"], ["12"], *[[]] * 9)[fault]] * int(degree * 40)
        run = " ".join(draw.choices(vocabulary, k=draw.randint(2, 12)))
        lines = []
        for _ in range(draw.randint(4, 30)):
            words = " ".join(draw.choices(vocabulary, k=draw.randint(*((1, 7) if fault == 3 else (6, 16)))))
            faults = {4: f"- {words}.", 5: f"{words}...", 6: f"{run} {words}.", 7: run, 8: words, 9: f"{words}.\n \n "}
            lines.append(faults.get(fault, f"{words}.") if draw.random() < degree * 1.3 else f"{words}.")
        yield draw.choice(["\n", "\n", "\n\n"]).join(lines)


@pytest.mark.parametrize("quality", ["gopher", "fineweb"])
def test_real_and_random_documents_get_datatroves_reason(quality):
    texts = [*sample_texts()[::4], *random_documents(500)]
    steps = filters(quality)
    expected = [reason_of(text, steps) for text in texts]
    assert reasons(texts, quality) == expected
    assert len(Counter(expected)) >= 17 and expected.count(None) > 100


def test_thresholds_and_stop_words_can_be_set():
    texts = list(random_documents(200))
    lines = {"dup_line_frac": 0, "dup_para_frac": 0.05}
    gopher = {"min_doc_words": 0, "max_doc_words": 250, "max_symbol_word_ratio": 0.3, "min_stop_words": 1}
    fineweb = {"short_line_length": 60, "short_line_thr": 0.5, "char_duplicates_ratio": 0}
    steps = filters(
        "fineweb", lines | {"top_n_grams": [(2, 0.05), (4, 0.16)]}, gopher | {"stop_words": ["be"]}, fineweb
    )
    found = reasons(
        texts, "fineweb", QualityMeter(["be"]), top_2_gram=0.05, top_3_gram=None, **lines | gopher | fineweb
    )
    assert found == [reason_of(text, steps) for text in texts]
    assert {"gopher_long_doc", "top_2_gram", "short_line_ratio", "gopher_enough_stop_words", None} <= set(found)


def test_a_document_of_spaces_is_dropped_by_each_set_that_looks_at_words():
    assert reasons([" "], "gopher") == ["gopher_short_doc"]
    assert reasons([" "], "fineweb_quality") == ["line_punct_ratio"]


def test_many_stop_words_are_each_counted_once():
    words = [f"w{number}" for number in range(10_000)]
    counts, _ = QualityMeter(words[::2]).measure(strings_of_texts([" ".join(words * 2), "w0 w1 w2", "w1"]))
    assert np.array_equal(counts[:, Signal.STOP_WORDS], [5000, 2, 0])
