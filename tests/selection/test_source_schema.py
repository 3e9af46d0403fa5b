"""A source has one schema, whichever files its rows lie in."""

import bz2
import csv
import gzip
import io
import json
import uuid

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tests.formats.test_archives import tarred, zipped
from tests.selection.selecting import jsonl, parquet, select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.formats.column_names import URL
from tokenmill.corpus.selection import scanning

ROW = st.fixed_dictionaries(
    {"body": st.none() | st.sampled_from(["one two", 'é, "quoted"\nline', "3.10 words", "NaN?", "[x]", "}{"])},
    optional={
        "score": st.sampled_from([None, 1, 2, 0.5]),
        "version_tag": st.sampled_from(["3.10", "3.10.1", "007"]),
    },
)


def as_columns(rows):
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}


def as_csv(rows, delimiter=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(as_columns(rows)), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_arrow(rows, save):
    save(pa.table(as_columns(rows)), file := io.BytesIO())
    return file.getvalue()


SPELLINGS = {
    "lines.jsonl": jsonl,
    "nan.jsonl": lambda rows: jsonl(rows).replace("null", "NaN"),
    "capitals.jsonl": lambda rows: jsonl({key.title(): value for key, value in row.items()} for row in rows),
    "lines.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "array.json": lambda rows: json.dumps(rows, indent=1),
    "glued.json": lambda rows: "".join(map(json.dumps, rows)),
    "indented.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "under_key.json": lambda rows: json.dumps({"version": "1", "data": rows}),
    "lists.json": lambda rows: json.dumps(as_columns(rows)),
    "columns.json": lambda rows: json.dumps({k: dict(enumerate(values)) for k, values in as_columns(rows).items()}),
    "index.json": lambda rows: json.dumps(dict(enumerate(rows))),
    "split.json": lambda rows: json.dumps(
        {"columns": [*as_columns(rows)], "data": [*zip(*as_columns(rows).values(), strict=True)]}
    ),
    "commas.csv": as_csv,
    "semicolons.csv.bz2": lambda rows: bz2.compress(as_csv(rows, ";").encode()),
    "table.parquet": lambda rows: as_arrow(rows, pq.write_table),
    "table.arrow": lambda rows: as_arrow(rows, pyarrow.feather.write_feather),
    "members.zip": lambda rows: zipped({"a.jsonl": jsonl(rows[:1]), "b.json": json.dumps(rows[1:])}),
    "members.tar": lambda rows: tarred({"a.csv": as_csv(rows).encode()}),
}


@settings(max_examples=70)
@given(
    files=st.lists(st.tuples(st.sampled_from(sorted(SPELLINGS)), st.lists(ROW, min_size=1, max_size=4)), max_size=4),
    shard_size=st.sampled_from([60, 10**8]),
    column=st.sampled_from([[], ["body"]]),
)
def test_the_same_rows_give_the_same_documents_however_they_are_dealt(tmp_path, files, shard_size, column):
    files = [*files, ("lines.jsonl", [{"body": "last", "score": 0.25, "version_tag": "v"}])]
    paths = [write(tmp_path / f"{number}-{name}", SPELLINGS[name](rows)) for number, (name, rows) in enumerate(files)]
    rows = [row for _, own in files for row in own]
    selected = select(
        *paths, column=column, keep="score,version_tag", where="score IS DISTINCT FROM 2", shard_size=shard_size
    )
    # CSV has no null for text, only an empty cell.
    found = [(row["text"], row["score"], row["version_tag"] or None) for row in selected.table().to_pylist()]
    assert found == [
        (row["body"], row.get("score"), row.get("version_tag")) for row in rows if row["body"] and row.get("score") != 2
    ]
    assert selected.facts["rows"]["read"] == len(rows)


def test_the_guess_is_made_once_and_said(tmp_path):
    paths = write(tmp_path / "a.jsonl", jsonl([{"id": 1, "body": "one"}])), write(tmp_path / "b.csv", "id\n2\n")
    selected = select(*paths)
    assert selected.texts() == ["one"] and selected.facts["rows"]["dropped"] == {"null": 1}
    assert '"body" was taken as the text' in selected.warnings
    assert 'b.csv has nothing in "body"' in selected.warnings
    with pytest.raises(TokenmillError, match="several columns that could hold the text: body, review"):
        select(*paths, write(tmp_path / "c.csv", "review\ngood\n"))


def test_a_better_column_late_in_a_file_is_not_overlooked(tmp_path):
    early = [{"title": "heading", "body": None}] * 300
    with pytest.raises(TokenmillError, match="several columns that could hold the text: title, body"):
        select(write(tmp_path / "a.jsonl", jsonl([*early, {"title": "x", "body": "article"}])))
    with pytest.raises(TokenmillError, match="several columns that could hold the text: title, body"):
        select(write(tmp_path / "a.csv", as_csv([*early, {"title": "x", "body": "article"}])))
    assert texts(write(tmp_path / "a.jsonl", jsonl([*early, {"text": "article"}]))) == ["article"]


@pytest.mark.parametrize("link", [{"anchor": "click"}, {"text": "click"}, {"body": "click"}])
def test_an_article_is_never_replaced_by_its_links(tmp_path, link):
    linked = write(tmp_path / "2.json", json.dumps({"id": 2, "body": "two", "links": [link]}))
    paths = write(tmp_path / "1.json", json.dumps({"id": 1, "body": "one", "links": []})), linked
    for files in (paths, [linked]):
        with pytest.raises(TokenmillError, match="like --column body"):
            select(*files)
    only_links = write(tmp_path / "3.json", json.dumps({"id": 3, "links": [link]}))
    assert texts(*paths, only_links, column="body") == ["one", "two"]


def test_an_object_of_lists_is_a_row_among_rows_like_it(tmp_path):
    lists = write(tmp_path / "a.json", '{"lines": ["a", "b"], "tags": ["x", "y"]}')
    row = write(tmp_path / "b.json", '{"lines": ["c", "d"], "tags": []}')
    assert texts(lists, column="lines") == ["a", "b"]
    assert texts(lists, column="lines[]") == ["a\nb"]
    assert texts(lists, row, column="lines") == ["a\nb", "c\nd"]


def test_a_list_may_be_empty_in_one_file_and_a_string_in_another(tmp_path):
    paths = [
        write(tmp_path / "a.jsonl", jsonl([{"title": "quiet", "comments": []}])),
        parquet(tmp_path / "b.parquet", {"title": ["empty"], "comments": [[]]}),
        parquet(tmp_path / "c.parquet", {"title": ["busy"], "comments": [[{"body": ["me", "too"]}]]}),
        parquet(tmp_path / "d.parquet", {"comments": [[{"body": "alone"}]]}),
    ]
    assert texts(*paths, column=["title", "comments[].body"]) == ["quiet", "empty", "busy\nme\ntoo", "alone"]


def test_a_file_whose_column_holds_something_else_is_named(tmp_path):
    first = parquet(tmp_path / "a.parquet", {"text": ["one"]})
    for values in ([1], [{"body": "x"}], [["x"]]):
        with pytest.raises(TokenmillError, match=r'Column "text.*" of .*b.parquet holds'):
            select(first, parquet(tmp_path / "b.parquet", {"text": values}))


@pytest.mark.parametrize("sources", ["one", "two"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "text,v\none,3.10\n"), ("a.json", '{"text": "one", "v": 3.10}')]
)
def test_a_number_in_a_column_of_text_keeps_its_spelling(tmp_path, name, content, sources):
    paths = [write(tmp_path / "data" / name, content), write(tmp_path / "data" / "b.csv", "text,v\ntwo,3.10.1\n")]
    tokenmill.select(paths if sources == "two" else tmp_path / "data", tmp_path / "out", keep="v", progress=False)
    parts = sorted((tmp_path / "out").glob("*.parquet"))
    assert [value for part in parts for value in pq.read_table(part)["v"].to_pylist()] == ["3.10", "3.10.1"]


def test_kept_records_get_the_fields_of_all_files(tmp_path):
    paths = [
        parquet(tmp_path / "a.parquet", {"text": ["a"], "meta": [{"year": 1999}]}),
        write(tmp_path / "b.jsonl", jsonl([{"text": "b", "meta": {"tags": ["x"], "year": 0.5}}])),
        write(tmp_path / "c.txt", "c"),
    ]
    found = select(*paths, keep="meta").table()["meta"].to_pylist()
    assert found == [{"year": 1999.0, "tags": None}, {"year": 0.5, "tags": ["x"]}, None]


def test_an_added_file_is_the_only_one_read_unless_it_changes_a_type(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{n}.jsonl", jsonl([{"body": f"row {n}", "n": n}] * 201)) for n in range(3)]
    select(*paths, keep="n")
    opened, open_range = [], scanning.open_range
    monkeypatch.setattr(
        scanning, "open_range", lambda part, *rest: opened.append(part.file.path) or open_range(part, *rest)
    )
    added = write(tmp_path / "3.jsonl", jsonl([{"body": "new", "n": 3, "other": 1}]))
    assert select(*paths, added, keep="n").redone == [str(added)] and opened == [added]
    widened = select(*paths, write(tmp_path / "4.jsonl", jsonl([{"body": "half", "n": 0.5}])), keep="n")
    assert len(widened.redone) == 4 and set(opened).isdisjoint(paths)


@pytest.mark.parametrize("name", ["table.parquet", "lines.jsonl", "commas.csv", "members.zip"])
def test_partition_folders_give_columns(tmp_path, name):
    folders = {"lang=en/year=2020": "a", "lang=pt%2FBR/year=2021": "b", "lang=__HIVE_DEFAULT_PARTITION__/year=9": "c"}
    paths = [
        write(tmp_path / "text=x" / folder / name, SPELLINGS[name]([{"text": t}])) for folder, t in folders.items()
    ]
    assert select(*paths, keep="lang,year", where="year <> 2020 AND text <> 'x'").table().to_pylist() == [
        {"text": "b", "lang": "pt/BR", "year": 2021},
        {"text": "c", "lang": None, "year": 9},
    ]
    moved = write(tmp_path / "lang=de" / "year=1" / name, paths[0].read_bytes())
    assert select(paths[0], moved, keep="lang").table()["lang"].to_pylist() == ["en", "de"]


def test_partitions_inside_an_archive_and_beside_a_column_of_that_name(tmp_path):
    members = {"lang=en/a.jsonl": jsonl([{"text": "a"}]), "lang=en/b.jsonl": jsonl([{"text": "b", "lang": "fr"}])}
    assert select(write(tmp_path / "a.zip", zipped(members)), keep="lang").table()["lang"].to_pylist() == ["en", "fr"]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_fields_inside_json_columns_can_be_named(tmp_path, form):
    turns = [['{"content": "hi"}', '{"content": "calling", "tools": [1]}'], ['{"content": "bye"}']]
    messages = pa.array(turns, pa.list_(pa.string())).cast(pa.list_(pa.json_()))
    table = pa.table({"messages": messages, "meta": pa.array(['{"n": 1}', '{"n": 2.5}'], pa.json_())})
    path = tmp_path / f"a.{form}"
    (pq.write_table if form == "parquet" else pyarrow.feather.write_feather)(table, path)
    found = select(path, column="messages[].content", keep="meta.n,messages", where="meta.n > 0").table()
    assert found.to_pydict() == {"text": ["hi\ncalling", "bye"], "meta.n": [1.0, 2.5], "messages": turns}


def test_kept_columns_of_rare_types_open_in_datasets(tmp_path):
    views = pa.array(["x"], pa.string_view())
    kept = {
        "map": (pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string())), [{"key": "k", "value": "v"}]),
        "uuid": (pa.array([uuid.UUID(int=1).bytes], pa.binary(16)).cast(pa.uuid()), str(uuid.UUID(int=1))),
        "category": (pa.DictionaryArray.from_arrays(pa.array([0], pa.uint32()), views), "x"),
        "views": (pa.LargeListArray.from_arrays([0, 1], views), ["x"]),
        "record": (pa.StructArray.from_arrays([views], ["a"]), {"a": "x"}),
        "fixed": (pa.array([b"ab"], pa.binary(2)), b"ab"),
    }
    table = pa.table({"text": pa.array(["one"], pa.string_view())} | {name: pair[0] for name, pair in kept.items()})
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    parquet(tmp_path / "b.parquet", table.drop_columns("category"))
    found = select(tmp_path / "a.arrow", tmp_path / "b.parquet", keep=list(kept), where="map['k'] = 'v'").table()
    expected = {"text": "one"} | {name: pair[1] for name, pair in kept.items()}
    assert datasets.Dataset(found).to_list() == [expected, expected | {"category": None}]
    assert texts(tmp_path / "a.arrow", column=["views", "category", "record.a"]) == ["x\nx\nx"]


def test_a_class_label_keeps_its_names_if_the_files_agree(tmp_path):
    def save(name, classes):
        features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=classes)})
        return parquet(tmp_path / name, pa.table({"text": ["a"], "label": [0]}, features.arrow_schema))

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    for classes in (["neg", "pos"], ["bad", "good"]):
        tokenmill.select(
            save("a.parquet", classes), tmp_path / "shards", keep="label", min_characters=1, progress=False
        )
        tokenmill.tokenize(tmp_path / "shards", tokenizer, tmp_path / "out", keep="label", progress=False)
        assert datasets.load_from_disk(tmp_path / "out" / "dataset")["train"].features["label"].names == classes
    with pytest.raises(TokenmillError, match='"label" stand for other classes in .*b.parquet than in .*a.parquet'):
        select(save("a.parquet", ["neg", "pos"]), save("b.parquet", ["pos", "neg"]), keep="label")


def test_a_kept_field_needs_records_around_it(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "a", "meta": {"n": 1}}, {"text": "b", "meta": "none"}]))
    with pytest.raises(TokenmillError, match='a.jsonl, line 2: "meta" holds a value of another type'):
        select(path, keep="meta.n")
    with pytest.raises(TokenmillError, match='"meta" holds no records'):
        select(path, parquet(tmp_path / "b.parquet", {"text": ["c"], "meta": ["none"]}), keep="meta.n")


PROSE = "The mill road closes in May, and opens again when the bridge is mended."
OTHER_NAMES = {
    "b.jsonl": lambda: jsonl([{"content": PROSE}] * 300),
    "b.json": lambda: json.dumps({"id": 1, "source": PROSE}),
    "b.csv": lambda: as_csv([{"id": 1, "content": PROSE}]),
    "b.parquet": lambda: as_arrow([{"content": PROSE}], pq.write_table),
    "nulls.jsonl": lambda: jsonl([{"text": None, "content": PROSE}] * 2),
    "blanks.csv": lambda: as_csv([{"text": "", "content": PROSE}] * 300),
    "late.zip": lambda: zipped({f"{n}.json": '{"text": "a"}' for n in range(250)} | {"b.csv": "content\nb\n"}),
}


@pytest.mark.parametrize("shard_size", ["128MB", "4kB"])
@pytest.mark.parametrize("name", OTHER_NAMES)
def test_a_file_whose_text_has_another_name_is_refused(tmp_path, name, shard_size):
    paths = write(tmp_path / "a.jsonl", jsonl([{"text": "one"}])), write(tmp_path / name, OTHER_NAMES[name]())
    with pytest.raises(TokenmillError, match=f'{name}.* has no values in a column "text"'):
        select(*paths, shard_size=shard_size, on_error="skip")


def test_a_parquet_file_with_only_nulls_under_the_texts_name_is_refused(tmp_path):
    first = parquet(tmp_path / "a.parquet", {"text": ["one"], "content": pa.nulls(1, pa.string())})
    second = parquet(tmp_path / "b.parquet", {"text": pa.nulls(1, pa.string()), "content": ["two"]})
    with pytest.raises(TokenmillError, match="b.parquet .* --column text --column content"):
        select(first, second)
    assert texts(first, second, column=["text", "content"]) == ["one", "two"]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("text", {"query": "select upper(text) as text from source"}),
        ("text", {"query": "select * from source"}),
        ("messages", {"chat": "messages"}),
    ],
)
@pytest.mark.parametrize("rows", [1, 300])
def test_queries_and_chats_lose_no_file_either(tmp_path, column, options, rows):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    value = chat if "chat" in options else "one"
    paths = (
        write(tmp_path / "a.jsonl", jsonl([{column: value}])),
        write(tmp_path / "b.jsonl", jsonl([{"other": value}] * rows)),
    )
    with pytest.raises(TokenmillError, match=f'b.jsonl has no values in a column "{column}"'):
        select(*paths, **options)


@pytest.mark.parametrize("shard_size", ["128MB", "1kB"])
def test_a_file_whose_text_starts_late_is_read(tmp_path, shard_size):
    path = write(tmp_path / "b.jsonl", jsonl([{"title": "heading"}] * 300 + [{"text": "two"}]))
    assert texts(write(tmp_path / "a.jsonl", '{"text": "one"}'), path, shard_size=shard_size) == ["one", "two"]


@pytest.mark.parametrize("spelling", ["lines.jsonl", "commas.csv", "table.parquet", "members.zip"])
def test_a_guess_is_refused_if_another_column_has_as_much_text(tmp_path, spelling):
    def save(rows):
        return write(tmp_path / spelling, SPELLINGS[spelling](rows))

    for source in (PROSE, "磨坊路五月封闭，桥修好以后再开放。"):
        with pytest.raises(TokenmillError, match="could hold the text: source, repo.* like --column source"):
            select(save([{"repo": f"toolbox-{n}", "source": f"{n} {source}"} for n in range(2)]))
    side = {
        "url": "https://a.example/" + "long/" * 50,
        "source": "The Mill Road Gazette",
        "meta": json.dumps({"a": PROSE}),
    }
    assert len(texts(save([{"body": f"note {n} is short"} | side for n in range(5)]))) == 5


@pytest.mark.parametrize(
    ("options", "used"),
    [({"encoding": "cp1252"}, "b.csv"), ({"document": "file"}, "b.txt"), ({"delimiter": ";"}, "b.csv")],
)
def test_a_setting_that_is_for_no_file_is_refused(tmp_path, options, used):
    table = parquet(tmp_path / "a.parquet", {"text": ["one"]})
    with pytest.raises(TokenmillError, match=f"--{[*options][0]} has no effect.* parquet files"):
        select(table, **options)
    sources = [table, write(tmp_path / used, "text\ntwo")]
    assert tokenmill.select(sources, tmp_path / "out", **options).documents == 2


def kept_files(source, out, **options):
    return pq.read_table(tokenmill.select(source, out, **options).files)["file"].to_pylist()


def test_file_is_the_path_within_the_source(tmp_path):
    folder, out = tmp_path / "data", tmp_path / "out"
    write(folder / "a/1.txt", "one")
    write(folder / "b.zip", zipped({"in/2.jsonl": '{"text": "two"}'}))
    parquet(folder / "c.parquet", {"text": ["three"]})
    assert kept_files(folder, out, keep="file") == ["a/1.txt", "b.zip/in/2.jsonl", "c.parquet"]
    assert kept_files(folder / "a/1.txt", out, keep="file") == ["1.txt"]
    assert kept_files(folder / "b.zip", out, keep="file") == ["in/2.jsonl"]
    assert kept_files(folder, out, keep="file", query="select * from source where file like 'a/%'") == ["a/1.txt"]
    (folder / "a/1.txt").rename(folder / "a/4.txt")
    assert kept_files(folder, out, keep="file", where="file like '%.txt'") == ["a/4.txt"]


def test_a_column_named_file_is_the_sources_own(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "a"}] * 300 + [{"text": "b", "file": "own"}]))
    assert select(path, keep="file").table()["file"].to_pylist() == [None] * 300 + ["own"]


@pytest.mark.parametrize("address", [{"URL": "u"}, {"metadata": {"url": "u", "n": 1}}])
def test_the_address_is_found_under_its_usual_names(tmp_path, address):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "a"} | address] * 300))
    assert select(path, keep=[URL]).table()[URL].to_pylist() == ["u"] * 300
