"""Ordinary files that readers get wrong."""

import json
from pathlib import Path

import pytest

from tests.selection.selecting import select, texts, write
from tokenmill import TokenmillError

INPUTS = Path(__file__).parent / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_bytes())


def test_every_file_has_an_expectation():
    names = {path.relative_to(INPUTS).as_posix() for path in INPUTS.rglob("*") if path.is_file()}
    assert names == {*EXPECTED, "expected.json"}


@pytest.mark.parametrize("shard_size", ["128MB", 16])
@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_what_is_expected(name, shard_size):
    if "documents" in EXPECTED[name]:
        assert texts(INPUTS / name, shard_size=shard_size) == EXPECTED[name]["documents"]
    else:
        with pytest.raises(TokenmillError, match=f"{name}.*{EXPECTED[name]['error_names']}"):
            select(INPUTS / name, shard_size=shard_size)


def test_null_and_empty_texts_are_counted():
    rows = select(INPUTS / "null_and_empty.jsonl").facts["rows"]
    assert rows == {"read": 5, "kept": 3, "dropped": {"null": 1, "empty": 1}}


def test_lone_surrogates_are_counted():
    selected = select(INPUTS / "half_emoji.jsonl")
    assert selected.facts["replaced_surrogates"] == 2
    assert "half_emoji.jsonl" in selected.warnings and "U+FFFD" in selected.warnings


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "{0}\nnext\n"),
        ("a.csv", "id,text\n1,{0}\n2,next\n"),
        ("a.tsv", "id\ttext\n1\t{0}\n2\tnext\n"),
        ("a.jsonl", '{{"text": "{1}"}}\n{{"text": "next"}}\n'),
    ],
)
def test_only_line_feeds_and_returns_end_a_line(tmp_path, name, content):
    text = "a\u2028b\u2029c\x85d\x0ce\x0bf\x1cg\x00h"
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    assert texts(write(tmp_path / name, content.format(text, escaped))) == [text, "next"]


@pytest.mark.parametrize("shard_size", ["128MB", 16])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", "café\r\n日本語\rlast"),
        ("a.Csv", 'id,text\n1,café\r2,"日本語"\r\n3,last'),
        ("a.jsonl", '{"text": "café"}\r\n{"text": "日本語"}\r{"text": "last"}'),
        ("a.json", '[{"text": "café"},\r\n{"text": "日本語"},{"text": "last"}]'),
    ],
)
def test_byte_order_marks_and_mixed_line_ends(tmp_path, name, content, encoding, shard_size):
    assert texts(write(tmp_path / name, content.encode(encoding)), shard_size=shard_size) == ["café", "日本語", "last"]


@pytest.mark.parametrize("shard_size", ["128MB", 16])
@pytest.mark.parametrize(("name", "row"), [("a.csv", "{}"), ("a.txt", "{}"), ("a.jsonl", '{{"text": "{}"}}')])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café “crème” €5"), ("cp1250", "těžkou větev"), ("cp1254", "ağaç ışığı"), ("shift-jis", "日本語の文")],
)
def test_other_encodings_are_not_guessed_but_can_be_named(tmp_path, name, row, encoding, text, shard_size):
    path = write(tmp_path / name, "\n".join(map(row.format, ["text", "plain words", text])).encode(encoding))
    with pytest.raises(TokenmillError, match=f"{name}, line 3: .*--encoding"):
        select(path, shard_size=shard_size)
    assert texts(path, encoding=encoding, shard_size=shard_size)[-2:] == ["plain words", text]


def test_a_header_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="a.csv, line 1: .*--encoding"):
        select(write(tmp_path / "a.csv", "id,résumé\n1,plain words".encode("cp1252")))


@pytest.mark.parametrize(
    ("name", "line"), [("a.txt", b"%s\n"), ("a.csv", b"%s\n"), ("a.jsonl", b'{"text": "%s"}\n')], ids=str
)
def test_a_damaged_byte_in_utf8_is_a_malformed_row(tmp_path, name, line):
    path = write(tmp_path / name, b"".join(line % text for text in (b"text", "été à".encode(), b"bad\xff", b"end")))
    with pytest.raises(TokenmillError, match="line 3: it is not valid UTF-8"):
        select(path)
    selected = select(path, on_error="skip")
    assert selected.texts()[-2:] == ["été à", "end"]
    assert selected.skipped[0]["content"].encode(errors="surrogateescape") == (line % b"bad\xff").rstrip()


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("some text".encode("utf-16-le"), {}, "NUL bytes.*--encoding utf-16-le"),
        ("Привет, огромный мир".encode("utf-16-le"), {}, "--encoding utf-16-le"),
        ("one\ntwo".encode("utf-16")[:-1], {}, "not valid utf-16"),
        (b"text", {"encoding": "latin-99"}, 'no encoding "latin-99"'),
        (b"text", {"encoding": "hex"}, 'no encoding "hex"'),
    ],
)
def test_encoding_mistakes_are_named(tmp_path, content, settings, message):
    with pytest.raises(TokenmillError, match=message):
        select(write(tmp_path / "a.txt", content), **settings)
