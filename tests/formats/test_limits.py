import gzip
import json
import tracemalloc

import pyarrow.compute as pc
import pytest

from tests.selection.selecting import parquet, select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.formats import columnar, lines
from tokenmill.corpus.selection import documents, shard_reader

LINE = 'Some words, "quoted" and not, that fill a line of a very long document, and then the next one too.\n'
SPELLINGS = {
    "a.jsonl": lambda rows: "".join(f'{{"text": {json.dumps(text)}}}\n' for text in rows),
    "a.json": lambda rows: json.dumps([{"text": text} for text in rows]),
    "a.csv": lambda rows: "id,text\n" + "".join('1,"{}"\n'.format(text.replace('"', '""')) for text in rows),
    "a.txt": lambda rows: "\n\n".join(rows),
}


def settings_for(name):
    return {"document": "paragraph"} if name == "a.txt" else {}


def save(path, rows):
    if path.suffix == ".parquet":
        return parquet(path, {"text": rows}, write_statistics=False, use_dictionary=False)
    return write(path, SPELLINGS[path.name](rows))


@pytest.mark.parametrize(
    ("name", "megabytes"), [("a.parquet", 100), ("a.jsonl", 40), ("a.txt", 7), ("a.json", 7), ("a.csv", 7)]
)
def test_a_huge_document_is_read_whole(tmp_path, name, megabytes):
    rows = ["first", LINE * (megabytes * 10**6 // len(LINE)) + "end", "last"]
    path = save(tmp_path / name, rows)
    found = select(path, **settings_for(name)).table()["text"]
    assert pc.binary_length(found).to_pylist() == list(map(len, rows))
    assert found[1].as_py() == rows[1]
    path.unlink()


@pytest.mark.parametrize("name", [*SPELLINGS, "a.parquet"])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    for module in (documents, shard_reader, lines):
        monkeypatch.setattr(module, "MAX_DOCUMENT_BYTES", 1_000_000)
    with pytest.raises(TokenmillError, match=f"{name}, (line|row) [123].* is over .* the limit for one document"):
        texts(save(tmp_path / name, ["first", "word " * 1_500_000, "last"]), **settings_for(name))


@pytest.mark.parametrize("name", SPELLINGS)
def test_refusing_a_document_takes_no_more_memory_than_the_limit(tmp_path, monkeypatch, name):
    limit = 60_000_000
    monkeypatch.setattr(lines, "MAX_DOCUMENT_BYTES", limit)
    start, end = SPELLINGS[name](["first", "long"]).encode().split(b"long")
    content = gzip.compress(start) + gzip.compress(b"word " * 200_000) * 1000 + gzip.compress(end)
    path = write(tmp_path / f"{name}.gz", content)
    tracemalloc.start()
    try:
        with pytest.raises(TokenmillError, match="the limit for one document"):
            select(path)
        assert tracemalloc.get_traced_memory()[1] < 1.6 * limit
    finally:
        tracemalloc.stop()


def test_a_parquet_page_over_the_limit_is_unpacked_only_if_memory_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "MAX_DOCUMENT_BYTES", 1000)
    path = save(tmp_path / "a.parquet", ["word " * 100] * 10)
    assert len(texts(path, min_characters=1)) == 10
    monkeypatch.setattr(columnar, "_COPIES_OF_A_PAGE", 10**15)
    with pytest.raises(TokenmillError, match="A page of .*a.parquet, in row group 0, is over"):
        select(path, min_characters=2)


def nested(depth):
    return '{"a":' * depth + '"deep"' + "}" * depth


def test_nesting_has_a_limit(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", nested(50))) == ["deep"]
    with pytest.raises(TokenmillError, match="nested over 50 levels deep, the limit"):
        select(write(tmp_path / "a.jsonl", f'{{"text": "one", "a": {nested(60)}}}'), keep="a")
    with pytest.raises(TokenmillError, match="line 1: .*nested too deeply"):
        select(write(tmp_path / "a.jsonl", nested(100_000)))


@pytest.mark.parametrize("depth", [60, 100_000])
def test_deep_columns_that_are_not_selected_do_no_harm(tmp_path, depth):
    path = write(tmp_path / "a.jsonl", f'{{"text": "one"}}\n{{"a": {nested(depth)}, "text": "two"}}\n')
    assert texts(path) == ["one", "two"]
