"""The quality rules give the decisions and the texts of datatrove."""

import random
import re
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from datatrove.pipeline.filters import gopher_repetition_filter as repetition
from datatrove.utils import text as datatrove_text
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.cleaning import our_verdicts
from benchmarks.cleaning_peers import filters, verdict_of
from tests.cleaning.corpora import clean, document, words
from tests.texts import sample_texts
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.corpus.cleaning.character_sets import PUNCTUATION, SENTENCE_ENDS
from tokenmill.corpus.cleaning.quality.quality_steps import start_editing, start_measuring
from tokenmill.corpus.cleaning.quality.rules import ENGLISH_STOP_WORDS, thresholds_of
from tokenmill.corpus.cleaning.quality.signal_names import Signal

PIECES = [
    *("ab", "c", "a", "bc", "the", "of", "and", "with", "...", "averyveryverylongwordindeed", "ééééééééé"),
    *"#.…-•!。é語𝐀1_\0",
    *[" "] * 8,
    *"\n\n\n\n\r\t\x0b\x0c\x1c\x1f\x85\xa0\u2028\u3000",
    *("\r\n", "\n\n", " " * 9, "a b c d e f g h i j k ", "[1]", "It is. ", "don't,"),
]
LINE_PIECES = [
    *("[1]", "[]", "[٣2]", "[edit]", "[Edit]", "[citation needed]", "[1", "[", "]", "{", "Lorem Ipsum", "lorem "),
    *("ipsum", "JavaScript", "java", "script", "terms of use", "uses coo\u212aies", "Privacy\0policy", "use cookies"),
    *("one two ", "one two ", "three. ", "É", "é" * 7, "x" * 29, "...", "\r\n"),
    *"..!?\"'     \n\n\n\r\t\x0b\x1c\x1f\x85\xa0\u2028",
]
FINEWEB = thresholds_of("fineweb", {})


def verdicts(texts, quality, stop_words=ENGLISH_STOP_WORDS, **given):
    return our_verdicts(pa.array(texts), thresholds_of(quality, given), stop_words)


def expected_verdicts(texts, quality, **options):
    """Windows line ends are the one difference. Gopher's rules change no text."""
    steps = filters(quality, **options)
    found = [verdict_of(text.replace("\r\n", "\n"), steps) for text in texts]
    edits = quality in ("c4", "fineweb")
    return [(reason, left if edits or reason else text) for text, (reason, left) in zip(texts, found, strict=True)]


def plain_line_signals(text):
    filled = [line for line in text.split("\n") if line.strip()]
    return [
        *(len(text), len(datatrove_text.split_into_words(text)), text.count("\n"), len(filled)),
        *(sum(line[-1] in SENTENCE_ENDS for line in filled), repetition.find_duplicates(filled)[1]),
    ], list(map(len, filled))


def plain_signals(text):
    """And the lengths of the lines, before and after C4. It is for texts that C4 does not drop for one line."""
    text = text.replace("\r\n", "\n")
    words, lines = datatrove_text.split_into_words(text), text.splitlines()
    real = [word for word in words if set(word) - datatrove_text.PUNCTUATION_SET]
    paragraphs, split = re.split(r"\n{2,}", text.strip()), re.split(r"\n+", text)
    runs = [repetition.get_n_grams(words, n) for n in (2, 3, 4)]
    left = verdict_of(text, filters("c4", filter_no_terminal_punct=False, min_num_sentences=-1))[1]
    kept = [re.sub(r"\[\d*]", "", line.strip()) for line in lines if len(line.split()) >= 3]
    (before, lengths), (after, left_lengths) = plain_line_signals(text), plain_line_signals(left)
    return (
        [
            *(*before, *after, sum(len(datatrove_text.split_into_sentences(line)) for line in kept), 0, 0, 0),
            *(len(real), sum(map(len, real))),
            sum(any(map(str.isalpha, word)) for word in words),
            len(set(words) & set(ENGLISH_STOP_WORDS)),
            *(text.count("#"), text.count("...") + text.count("…"), len(lines)),
            sum(line.lstrip().startswith(("-", "•")) for line in lines),
            sum(line.rstrip().endswith(("...", "…")) for line in lines),
            *(len(paragraphs), *repetition.find_duplicates(paragraphs)),
            *(len(split), *repetition.find_duplicates(split)),
            *(repetition.find_top_duplicate(found) if found else 0 for found in runs),
            *(repetition.find_all_duplicate(words, n) for n in range(5, 11)),
        ],
        lengths,
        left_lengths,
    )


def check_signals(texts):
    counts, *lengths = start_measuring(FINEWEB, ENGLISH_STOP_WORDS)(pa.array(texts))
    expected, *expected_lengths = zip(*map(plain_signals, texts), strict=True)
    for row, signals in zip(counts.tolist(), expected, strict=True):
        assert dict(zip(Signal, row, strict=True)) == dict(zip(Signal, signals, strict=True))
    assert [found.tolist() for found in lengths] == [sum(lists, []) for lists in expected_lengths]


def test_the_punctuation_is_datatroves():
    assert set(datatrove_text.PUNCTUATION) == PUNCTUATION
    assert datatrove_text.TERMINAL_PUNCTUATION == SENTENCE_ENDS


@pytest.mark.kernel
@settings(max_examples=150, deadline=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=80).map("".join), min_size=1, max_size=4))
@example(["ab c d e f x a bc d e f", "\n", "..", ".", "a\r", "\nb\n", "x" * 64, "a " * 32, "\n\na\n\n\na\n\n"])
@example(["longer words repeat here without spaces. longerwords re peat here without spaces.", "a\n" * 3000])
@example([f"{'=' * size}\nA title\n{'=' * size}\n{sign}" for size in (5, 17, 50) for sign in "c©"])
def test_every_signal_equals_its_plain_definition(texts):
    check_signals(texts)


def test_every_signal_of_real_text_equals_its_plain_definition():
    """The first line is repeated, since the compiler gives the first turn of a loop code of its own."""
    texts = [text for text in sample_texts()[::10] if not re.search(r"(?i)[{\[]|lorem|javascript|cookie|policy", text)]
    check_signals([f"{text}\n{text.partition(chr(10))[0]}" for text in texts])


@pytest.mark.kernel
@settings(max_examples=200, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(LINE_PIECES), min_size=1, max_size=40).map("".join), min_size=1, max_size=4),
    st.fixed_dictionaries(
        {name: st.booleans() for name in FINEWEB if name.startswith(("filter_", "remove_"))}
        | {"min_words_per_line": st.integers(0, 3), "max_word_length": st.sampled_from([7, 30, 1000])}
        | {"min_num_sentences": st.integers(0, 3)}
    ),
)
def test_c4_with_any_settings_gives_datatroves_reason_and_text(texts, options):
    expected = expected_verdicts(texts, "c4", **options)
    assert verdicts(texts, "c4", **options) == [("too_few_lines", None) if v == (None, "") else v for v in expected]


def random_documents(count):
    """Each has a fault or two, to a degree that puts it on either side of a threshold."""
    draw = random.Random(7)
    for _ in range(count):
        fault, degree, size = draw.randrange(16), draw.random(), draw.choice([2, 5, 5, 5, 5, 12])
        stop_words = ENGLISH_STOP_WORDS[: draw.choice([1, 8, 8, 8])]
        vocabulary = [*stop_words, *("".join(draw.choices("abcdé", k=size)) for _ in range(80))]
        vocabulary += [*(["#a"], ["a…"], ["12"], *[[]] * 13)[fault]] * int(degree * 40)
        run = " ".join(draw.choices(vocabulary, k=draw.randint(2, 12)))
        lines = []
        for _ in range(draw.randint(4, 30)):
            words = " ".join(draw.choices(vocabulary, k=draw.randint(*((1, 7) if fault == 3 else (6, 16)))))
            faults = {4: f"- {words}.", 5: f"{words}...", 6: f"{run} {words}.", 7: run, 8: words, 9: f"{words}.\n \n "}
            faults |= {10: f"{words} [1] {{x}}.", 11: f"Lorem ipsum {words}.", 12: f"JavaScript {words}.", 13: "Home"}
            lines.append(faults.get(fault, f"{words}.") if draw.random() < degree * 1.3 else f"{words}.")
        yield draw.choice(["\n", "\n", "\n\n", "\r\n\r\n"]).join(lines)


@pytest.mark.parametrize(("quality", "reasons"), [("gopher", 17), ("c4", 4), ("fineweb", 22), ("fineweb_quality", 4)])
def test_real_and_random_documents_get_datatroves_reason_and_text(quality, reasons):
    texts = [*sample_texts()[::8], *random_documents(300)]
    expected = expected_verdicts(texts, quality)
    assert verdicts(texts, quality) == expected
    found = Counter(reason for reason, _ in expected)
    assert len(found) >= reasons and found[None] > 40


def test_thresholds_and_stop_words_can_be_set():
    texts = list(random_documents(150))
    given = {"dup_line_frac": 0, "dup_para_frac": 0.05, "stop_words": ["be"], "min_num_sentences": 8}
    given |= {"min_doc_words": 0, "max_doc_words": 250, "max_symbol_word_ratio": 0.3, "min_stop_words": 1}
    given |= {"short_line_length": 60, "short_line_thr": 0.5, "char_duplicates_ratio": 0, "filter_curly_bracket": False}
    found = verdicts(texts, "fineweb", top_2_gram=0.05, top_3_gram=None, **given)
    assert found == expected_verdicts(texts, "fineweb", top_n_grams=[(2, 0.05), (4, 0.16)], **given)
    reasons = {"gopher_long_doc", "top_2_gram", "short_line_ratio", "gopher_enough_stop_words", "too_few_sentences"}
    assert {*reasons, None} <= {reason for reason, _ in found}


def test_a_document_that_has_no_text_left_is_dropped():
    assert verdicts([" "], "gopher") == [("gopher_short_doc", None)]
    assert verdicts([" "], "fineweb_quality") == [("too_few_lines", None)]
    assert verdicts(["[1] [2] [3]\n" * 5], "c4", filter_no_terminal_punct=None) == [("too_few_lines", None)]


def test_lines_are_removed_from_a_slice_of_a_batch():
    texts = pa.array(["Skip this one.", "Menu\r\nIt stays [1] here.\r\n", "", "No end", "So does this one!"])
    assert start_editing(thresholds_of("c4", {}))(texts[1:]).to_pylist() == [
        "It stays  here.",
        "",
        "",
        "So does this one!",
    ]


def test_many_stop_words_are_each_counted_once():
    words = [f"w{number}" for number in range(10_000)]
    counts, *_ = start_measuring(FINEWEB, words[::2])(pa.array([" ".join(words * 2), "w0 w1 w2", "w1"]))
    assert np.array_equal(counts[:, Signal.STOP_WORDS], [5000, 2, 0])


def test_select_keeps_what_fineweb_keeps_whatever_the_shards(tmp_path):
    texts = list(random_documents(120))
    expected = expected_verdicts(texts, "fineweb")
    for parts, workers in ([texts], 1), ([texts[:7], texts[7:]], 2):
        with pytest.warns(TokenmillWarning, match="drop most"):
            cleaned = clean(tmp_path, *parts, quality="fineweb", workers=workers)
        assert cleaned.texts() == [text for _, text in expected if text]
        assert +Counter(cleaned.dropped) == Counter(reason for reason, _ in expected if reason)


def test_punctuation_marks_count_as_words(tmp_path):
    tags = "\n".join(f"Tags ({topic}): {', '.join(words(topic, 9))}, and the rest." for topic in "abcdef")
    cleaned = clean(tmp_path, [tags, document(1), document(2)], quality="fineweb")
    assert +Counter(cleaned.dropped) == {"gopher_below_alpha_threshold": 1}


@pytest.mark.parametrize("quality", ["gopher", "c4", "fineweb", "fineweb_quality"])
def test_windows_line_ends_are_line_ends(tmp_path, quality):
    texts = [document(1).replace(". ", f".{end}{end}") for end in ("\n", "\r\n")]
    edited = [texts[0].replace("\n\n", "\n")] * 2
    assert clean(tmp_path, texts, quality=quality).texts() == (edited if quality in ("c4", "fineweb") else texts)


def test_english_keeps_its_stop_words_beside_another_language(tmp_path):
    texts = [
        "The harbour was quiet in the morning, and the boats that had come in with the tide lay close to the wall.",
        "Der Hafen war am Morgen still, und die Boote, die mit der Flut gekommen waren, lagen dicht an der Mauer.",
    ]
    settings = {"language": "en,de", "stop_words": "der,die,und", "quality_thresholds": "min_doc_words=10"}
    assert clean(tmp_path, texts, quality="gopher_quality", **settings).texts() == texts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quality": "gopher", "language": "de"}, "English stop words.*text in de.*--stop-words"),
        ({"quality": "fineweb", "language": "en,FR"}, "English stop words.*text in fr"),
        ({"quality": "c4", "language": "zh"}, "text in zh.*filter_no_terminal_punct=off"),
        ({"quality": "c4", "quality_thresholds": "min_words_per_line=2.5"}, "whole number"),
        ({"quality": "c4", "quality_thresholds": "min_lines=off"}, "cannot be turned off"),
        ({"quality": "c4", "quality_thresholds": "min_num_sentences=-1"}, "0 or more, or off"),
        ({"quality": "gopher", "quality_thresholds": "filter_policy=off"}, "no effect.*c4, fineweb"),
    ],
)
def test_rules_that_do_not_fit_are_refused_before_any_file_is_read(tmp_path, settings, message):
    with pytest.raises(TokenmillError, match=message):
        clean(tmp_path, str(tmp_path / "missing.txt"), **settings)


def test_a_missing_extra_is_refused_before_any_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(TokenmillError, match=r"\.\[quality\]"):
        clean(tmp_path, str(tmp_path / "missing.txt"), quality="gopher")
