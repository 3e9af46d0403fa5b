import gzip
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.selection.selecting import select, texts, write
from tokenmill import TokenmillError

POEM = "one\r\ntwo\n\n \t\n  three\rfour \n"


@pytest.mark.parametrize("shard_size", ["128MB", 4])
@pytest.mark.parametrize(
    ("settings", "documents"),
    [
        ({}, ["one", "two", " \t", "  three", "four "]),
        ({"document": "paragraph"}, ["one\ntwo", "  three\nfour "]),
        ({"document": "file"}, [POEM]),
    ],
)
def test_a_document_is_a_line_a_paragraph_or_a_file(tmp_path, settings, documents, shard_size):
    assert texts(write(tmp_path / "a.txt", POEM), shard_size=shard_size, **settings) == documents


@settings(max_examples=40)
@given(st.text("é \n\r", max_size=30), st.integers(8, 40))
def test_any_cut_gives_the_same_lines_and_paragraphs(tmp_path, text, shard_size):
    path = write(tmp_path / "a.txt", text + "end")
    lines = re.split("\r\n|\r|\n", text + "end")
    paragraphs = "\n".join(line if line.strip() else "" for line in lines).strip("\n")
    selected = select(path, shard_size=shard_size)
    assert selected.texts() == [line for line in lines if line]
    assert selected.facts["rows"]["read"] == len(lines)
    assert texts(path, shard_size=shard_size, document="paragraph") == re.split("\n\n+", paragraphs)


@pytest.mark.parametrize("document", ["line", "paragraph", "file"])
def test_small_files_that_share_a_shard_stay_apart(tmp_path, document):
    documents = [f"file {number}" for number in range(60)]
    paths = [write(tmp_path / f"{number:02}.txt", text) for number, text in enumerate(documents)]
    selected = select(*paths, document=document)
    assert selected.texts() == documents
    assert len(selected.corpus.training) < 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_unusual_file_among_many_gets_its_own_look(tmp_path, encoding):
    paths = [write(tmp_path / f"{number}.txt", "plain") for number in range(36)]
    write(paths[-1], "café".encode(encoding))
    selected = select(*paths, shard_size="1TB")
    assert selected.texts() == ["plain"] * 35 + ["café"]
    write(paths[-1], "%PDF-1.7")
    with pytest.raises(TokenmillError, match="35.txt is not what its name says"):
        select(*paths, shard_size="1TB")


def test_an_empty_file_is_an_empty_document(tmp_path):
    selected = select(write(tmp_path / "a.txt", ""), write(tmp_path / "b.txt", "text"), document="file")
    assert selected.facts["rows"] == {"read": 2, "kept": 1, "dropped": {"empty": 1}}


def test_a_column_meant_for_other_files_does_not_stop_a_text_file(tmp_path):
    paths = write(tmp_path / "a.txt", "line\n"), write(tmp_path / "b.csv", "title,body\nT,row\n")
    assert texts(*paths, column="body") == ["line", "row"]


def test_the_format_can_be_named(tmp_path):
    assert texts(write(tmp_path / "a.csv", "id,text\n1,a\n"), format="text", document="line") == ["id,text", "1,a"]
    assert texts(write(tmp_path / "a.dat", "id,text\n1,a\n"), format="csv") == ["a"]


@pytest.mark.parametrize(("document", "left"), [("paragraph", ["été à", "end", "other"]), ("file", ["other"])])
def test_a_damaged_byte_costs_its_own_document(tmp_path, document, left):
    paths = write(tmp_path / "a.txt", "été à\n\n".encode() + b"bad\xff\n\nend"), write(tmp_path / "b.txt", "other")
    with pytest.raises(TokenmillError, match="a.txt, line 3"):
        select(*paths, document=document)
    assert texts(*paths, document=document, on_error="skip") == left


PROGRAM = "def area(width, height):\r\n\n    return width * height\n"
PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.mark.parametrize("name", ["a.py", "Makefile", "app.log", "app.log.1", "a.md.gz", "a.txt.py"])
def test_text_that_is_not_named_txt_is_one_document(tmp_path, name):
    path = write(tmp_path / name, gzip.compress(PROGRAM.encode()) if name.endswith("gz") else PROGRAM)
    assert texts(path, shard_size=8) == [PROGRAM]
    assert len(texts(path, document="line")) == 2


def test_each_file_has_the_document_that_its_name_says(tmp_path):
    paths = [write(tmp_path / f"{number:02}.{'py' if number % 2 else 'txt'}", "a\nb") for number in range(40)]
    paths += write(tmp_path / "c.txt.gz", gzip.compress(b"c\nd")), write(tmp_path / "e.jsonl.1", '{"text": "e"}')
    assert texts(*paths, shard_size="1TB") == ["a", "b", "a\nb"] * 20 + ["c", "d", "e"]


def test_the_same_bytes_under_another_suffix_are_read_again(tmp_path):
    assert texts(write(tmp_path / "a.txt", "a\nb"), format="text") == ["a", "b"]
    assert texts(write(tmp_path / "a.py", "a\nb"), format="text") == ["a\nb"]


@pytest.mark.parametrize("content", [PICTURE, b"%PDF-1.7\n", b"PK\x03\x04", b"\x01\xfe\x02\x9c\x11ab"])
def test_a_binary_file_is_counted_among_whole_files_and_refused_elsewhere(tmp_path, content):
    paths = write(tmp_path / "a.py", PROGRAM), write(tmp_path / "b.dat", content)
    assert select(*paths, document="file").facts["rows"] == {"read": 2, "kept": 1, "dropped": {"binary": 1}}
    with pytest.raises(TokenmillError, match="b.dat is not"):
        select(*paths)


def test_among_a_repositorys_files_a_binary_one_may_be_named_txt(tmp_path):
    paths = write(tmp_path / "a.py", PROGRAM), write(tmp_path / "b.txt", PICTURE)
    assert select(*paths, format="text", document="file").facts["rows"]["dropped"] == {"binary": 1}


def test_a_program_in_another_encoding_is_not_taken_for_binary(tmp_path):
    with pytest.raises(TokenmillError, match="a.c, line 2: .*--encoding"):
        select(write(tmp_path / "a.c", "int a;\n// Jürgen\n".encode("cp1252")), document="file")
    assert texts(write(tmp_path / "b.c", PROGRAM.encode("utf-16")), document="file") == [PROGRAM]
