"""Choosing the text, the kept columns and the rows."""

import pyarrow as pa
import pytest

from tests.selection.selecting import jsonl, parquet, select, texts, write
from tokenmill import TokenmillError

PAPERS = [
    {
        "id": 1,
        "title": "Cells",
        "meta": {"lang": "en", "year": 1999},
        "passages": [{"type": "head", "text": ["a", "b"]}, {"type": "body", "text": ["c"]}],
    },
    {"id": 2, "title": None, "meta": {"lang": "fr", "year": 2024}, "passages": [{"type": "body", "text": ["d", None]}]},
    {"id": 3, "title": "Été", "meta": None, "passages": []},
]


@pytest.fixture(params=["parquet", "jsonl"])
def save(request, tmp_path):
    def save(rows, name="a"):
        path = tmp_path / f"{name}.{request.param}"
        return parquet(path, pa.Table.from_pylist(rows)) if request.param == "parquet" else write(path, jsonl(rows))

    return save


@pytest.mark.parametrize(
    "row",
    [
        {"title": "other", "text": "found"},
        {"title": "other", "TEXT": "found"},
        {"doc_id": "x", "url": "y", "stars": 5, "review": "found"},
        {"id": 1, "article": {"body": "found"}},
    ],
)
def test_the_text_is_found_when_that_is_unambiguous(save, row):
    assert texts(save([row])) == ["found"]


@pytest.mark.parametrize(
    ("settings", "documents"),
    [
        ({"column": "passages[].text"}, ["a\nb\nc", "d"]),
        ({"column": "passages.text"}, ["a\nb\nc", "d"]),
        ({"column": "meta.lang"}, ["en", "fr"]),
        ({"column": ["title", "passages[].text"]}, ["Cells\na\nb\nc", "d", "Été"]),
        ({"column": "meta.year, title"}, ["1999\nCells", "2024", "Été"]),
        ({"column": "title", "where": "meta.year < 2000 OR ID = 3"}, ["Cells", "Été"]),
        ({"column": "title", "where": "text LIKE 'C%' -- the document"}, ["Cells"]),
        ({"column": "title", "where": "len(list_filter(passages, lambda p: p.type = 'head')) > 0"}, ["Cells"]),
        ({"column": "passages[].text", "where": "length(text) = 1"}, ["d"]),
        ({"column": "title", "max_characters": 3}, ["Été"]),
        ({"column": "title", "min_characters": 5}, ["Cells"]),
    ],
    ids=str,
)
def test_fields_joins_conditions_and_lengths(save, settings, documents):
    selected = select(save(PAPERS), **settings)
    assert selected.texts() == documents
    rows = selected.facts["rows"]
    assert (rows["read"], rows["kept"], sum(rows["dropped"].values())) == (3, len(documents), 3 - len(documents))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"several columns that could hold the text: title, passages\[\].text"),
        ({"column": "titel"}, 'no column "titel". Its columns: id, title, meta, passages. Try --column title'),
        ({"column": "meta.lng"}, "meta.lang, meta.year.*Try --column meta.lang"),
        ({"column": "meta"}, "holds records.*meta.lang, meta.year"),
        ({"column": "title", "keep": "label"}, 'no column "label" to keep'),
        ({"column": "title", "keep": "passages.type"}, "inside a list"),
        ({"column": "title", "keep": "input_ids"}, "the output has a column of that name"),
        ({"column": "title", "where": 'title = "Cells"'}, "single quotes"),
        ({"column": "title", "where": "id >"}, "Cannot use --where id >"),
        ({"column": "title", "where": "title > 5"}, "Cannot use --where title > 5"),
        ({"column": "title", "where": "random() < 0.5"}, "--sample"),
        ({"column": "title", "where": "id > (SELECT 1)"}, "more than one row"),
        ({"column": "title", "where": "id > 0 LIMIT 1"}, "more than a condition"),
        pytest.param({"column": "title", "where": "1+" * 600 + "id > 0"}, "nested too deeply", id="long sum"),
        ({"column": "title", "where": "id > 9"}, r"every row .* was dropped \(where: 3\). Loosen --where"),
        ({"column": "title", "min_characters": 9, "max_characters": 3}, "Swap them"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_mistakes_are_named(save, settings, message):
    with pytest.raises(TokenmillError, match=message):
        texts(save(PAPERS), **settings)


def test_numbers_alone_are_no_text(tmp_path):
    with pytest.raises(TokenmillError, match='Column "id" .* holds int64, not text. Try --column body'):
        select(parquet(tmp_path / "a.parquet", {"id": [1], "body": ["one"]}), column="id")


def test_kept_columns_follow_their_rows(save):
    assert select(save(PAPERS), column="title", keep="id,meta.year,meta").table().to_pylist() == [
        {"text": "Cells", "id": 1, "meta.year": 1999, "meta": {"lang": "en", "year": 1999}},
        {"text": "Été", "id": 3, "meta.year": None, "meta": None},
    ]


def test_kept_columns_get_one_type_across_files(save):
    paths = save([{"text": "a", "score": 1, "id": 7}]), save([{"text": "b", "score": 0.5, "id": "x"}], "b")
    assert select(*paths, keep="score,id").table().to_pydict() == {
        "text": ["a", "b"],
        "score": [1.0, 0.5],
        "id": ["7", "x"],
    }


def test_odd_names_stay_names(save):
    rows = [{'it\'s "a".b, c': "one", "select": 1, "x y": {"o'k": "two"}}]
    assert texts(save(rows), column=['it\'s "a".b, c', "x y.o'k"], where='"select" = 1') == ["one\ntwo"]


@pytest.mark.parametrize("shard_size", ["128MB", 40])
def test_each_dropped_row_has_one_reason(tmp_path, shard_size):
    rows = [{"text": text, "good": text != "spam"} for text in ("fine", None, "", "spam", "x", "far too long", "fine")]
    path = write(tmp_path / "a.jsonl", jsonl(rows) + "broken\n")
    settings = {"where": "good", "min_characters": 2, "max_characters": 5, "deduplicate": True, "on_error": "skip"}
    selected = select(path, shard_size=shard_size, **settings)
    reasons = ("malformed", "where", "null", "empty", "too_short", "too_long", "duplicate")
    assert selected.texts() == ["fine"]
    assert selected.facts["rows"] == {"read": 8, "kept": 1, "dropped": dict.fromkeys(reasons, 1)}
