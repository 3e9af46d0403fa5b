"""Dropping the documents that hold a benchmark's text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cleaning.corpora import HAN, clean, document, words
from tests.selection.selecting import jsonl, write
from tokenmill import Source, TokenmillError, TokenmillWarning
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.corpus.cleaning.overlap import BenchmarkIndex, write_index

THAI = [chr(code) for code in range(0xE01, 0xE2F)]


def said(seed, count):
    return " ".join(words(seed, count))


def test_benchmarks_drop_what_shares_thirteen_words(tmp_path):
    question, answer = words(101, 30), words(102, 20)
    rows = [{"id": "q1", "question": " ".join(question), "choices": ["no", " ".join(answer)]}, {"question": "Why?"}]
    write(tmp_path / "evals" / "quiz.jsonl", jsonl(rows))
    write(tmp_path / "evals" / "lines.txt", f"{' '.join(answer)}\n{said(103, 20)}\n")
    texts = [
        document(1, " ".join(question[5:17])),
        document(2, ", ".join(question[5:18]).upper()),
        document(3, " ".join(answer[:13])),
    ]
    with pytest.warns(TokenmillWarning, match="no field of 8 words.*quiz.jsonl: 1 of 2"):
        cleaned = clean(tmp_path, texts, decontaminate=tmp_path / "evals")
    assert cleaned.texts() == texts[:1] and cleaned.dropped == {"contaminated": 2}
    assert cleaned.facts("clean")["benchmarks"] == {
        "lines.txt": {"items": 2, "short_items": 0, "hits": 1},
        "quiz.jsonl": {"items": 2, "short_items": 1, "hits": 2},
    }


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_field_is_matched_on_its_own_and_a_short_one_whole(tmp_path, suffix):
    question, text, choice, tiny = said(1, 12), f"{said(2, 4)}\n{said(3, 4)}", said(4, 9), said(5, 7)
    rows = [{"question": question, "text": text, "choices": {"text": [tiny, choice, None]}, "answer": 2}]
    benchmark = tmp_path / f"quiz.{suffix}"
    write(benchmark, jsonl(rows)) if suffix == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), benchmark)
    staying = [f"{question[7:]} {said(2, 4)}", f"{question[:-7]} more", f"see {tiny} {choice[:-7]}"]
    going = [f"Quiz night. {question}? Yes.", text.replace("\n", " "), f"b) {choice}"]
    assert clean(tmp_path, staying + going, decontaminate=benchmark).texts() == staying
    only = Source(benchmark, column="question")
    assert clean(tmp_path, going, decontaminate=only).texts() == going[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("headless.csv", f"{said(1, 9)},yes,no\n{said(2, 9)},yes,no\n"),
        ("lists.csv", f'number,choices\n1,"[""{said(1, 9)}"", ""neither""]"\n'),
        ("mixed.jsonl", jsonl([{"question": said(2, 9)}, {"question": [said(1, 9), "neither"]}])),
        ("chats.jsonl", jsonl([{"messages": [{"role": "user", "content": text} for text in (said(1, 9), "Well?")]}])),
    ],
    ids=["headless", "lists", "mixed", "chats"],
)
def test_a_short_field_is_found_in_any_shape_of_file(tmp_path, name, content):
    texts = ["Plain.", f"Quiz: {said(1, 9)}?"]
    assert clean(tmp_path, texts, decontaminate=write(tmp_path / name, content)).texts() == ["Plain."]


def test_numbers_match_only_themselves_and_counting_matches_nothing(tmp_path):
    heights = "151, 187, 163, 172, 158, 190, 149, 166, 181, 175, 169, 154, 178, 160"
    counting = f"Add up {', '.join(map(str, range(1, 21)))}."
    staying = [" ".join(map(str, range(1, 32))), heights.replace("1", "2")]
    texts = [*staying, f"Measured: {heights}", f"Homework. {counting}"]
    assert clean(tmp_path, texts, decontaminate=iter([f"Give the median: {heights}", counting])).texts() == staying


@pytest.mark.parametrize(("script", "run", "least"), [(HAN, 23, 14), (THAI, 52, 32)])
def test_a_run_is_about_as_much_text_in_a_script_without_spaces(tmp_path, script, run, least):
    long, short, tiny = ("".join(words(seed, count, script)) for seed, count in enumerate((90, least, least - 1)))
    texts = [f"。{long[5 : 4 + run]}。", f"。{tiny}。", f"。{long[5 : 5 + run]}。", f"{script[0]}{short}{script[0]}"]
    with pytest.warns(TokenmillWarning, match="1 of 3"):
        assert clean(tmp_path, texts, decontaminate=iter([long, short, tiny])).texts() == texts[:2]


@pytest.mark.filterwarnings("ignore:.*gave no document")
@pytest.mark.parametrize(
    "content", ["", '{"text": ""}\n{"text": null}\n', '{"question": "What is two and two?", "answer": "It is four."}']
)
def test_a_benchmark_in_which_nothing_can_be_matched_is_refused(tmp_path, content):
    good = write(tmp_path / "good.txt", said(1, 20))
    with pytest.raises(TokenmillError, match=r"--decontaminate: .*quiz\.jsonl"):
        clean(tmp_path, [document(1)], decontaminate=[good, write(tmp_path / "quiz.jsonl", content)])


def test_an_iterator_is_a_benchmark_for_every_source(tmp_path):
    texts = [document(1), document(2)]
    assert clean(tmp_path, texts, texts, decontaminate=iter(texts[:1])).texts() == [document(2)] * 2


def runs_of(field):
    """Slowly and plainly. A word weighs 12, a Chinese character 7 and a Thai letter 3."""
    weights = [{"語": 7, "ก": 3}.get(word, 12) for word in field]
    if sum(weights) < 13 * 12:
        return [field] if sum(weights) >= 8 * 12 else []
    ends = ([end for end in range(len(field) + 1) if sum(weights[at:end]) >= 13 * 12] for at in range(len(field)))
    return [field[at : later[0]] for at, later in enumerate(ends) if later]


@pytest.mark.kernel
@settings(max_examples=100)
@given(st.lists(st.text("ab語ก", min_size=6, max_size=40), min_size=1, max_size=3), st.data())
def test_the_search_finds_exactly_the_runs(tmp_path_factory, fields, data):
    def piece():
        return data.draw(st.sampled_from(fields))[data.draw(st.integers(0, 3)) : data.draw(st.integers(8, 40))]

    folder, texts = tmp_path_factory.mktemp("index"), [piece() + piece() for _ in range(4)] + [""]
    write_index([[(pa.array([" ".join(field)]), np.zeros(1, int), 1)] for field in fields], 10**9, folder)
    hits = BenchmarkIndex(folder, len(fields)).hits(strings_of_texts([" ".join(text) for text in texts]))
    patterns = [re.compile("|".join(runs_of(field)) or "never") for field in fields]
    assert hits.tolist() == [
        [at, number] for at, text in enumerate(texts) for number, runs in enumerate(patterns) if runs.search(text)
    ]
