import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.selection.selecting import jsonl, select, texts, write
from tests.texts import sample_texts
from tokenmill import TokenmillError
from tokenmill.corpus.formats import json_files, json_rows, json_types
from tokenmill.corpus.formats.column_choice import ColumnChoice, FileLayout, Survey
from tokenmill.corpus.formats.inputs import Input
from tokenmill.corpus.formats.json_values import ARRAY, SEQUENCE, Values, values
from tokenmill.corpus.formats.schemas import type_of
from tokenmill.job import Job

ROWS = [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}]
TRICKY = st.text('a{}[],"\\\n', max_size=6)
VALUES = st.recursive(
    TRICKY | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TRICKY, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(TRICKY, VALUES, max_size=2), max_size=4), st.sampled_from([None, 1]), st.integers(1, 40)
)
def test_rows_are_found_whatever_the_block_size(tmp_path, rows, indent, block_size):
    spellings = {
        ARRAY: json.dumps(rows, indent=indent),
        SEQUENCE: "\n".join(json.dumps(r, indent=indent) for r in rows),
    }
    for shape, content in spellings.items():
        input = Input("a", write(tmp_path / "a.json", content).open("rb").__enter__, Job())
        assert [
            json.loads(text) for found in values(input, shape, block_size) for text in found.texts.to_pylist()
        ] == rows


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        jsonl(ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2) + "\n",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        '["one", null, "two"]',
        '"one"\n"two"\n',
        '\n  {"text": "one"}  \n\n \t\n{"text": "two"}\n\n',
        '{"Text": "one"}\n{"Text": "two"}',
        '{"text": "one"}\n\ufeff{"text": "two"}',
        '{"text": "one", "score": NaN}\n{"text": "two", "score": Infinity}',
        '[{"text": "one"},\n{"text": "two"},\n]',
    ],
)
def test_shapes_of_json(tmp_path, name, content):
    assert texts(write(tmp_path / name, content)) == ["one", "two"]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_inside_one_object(tmp_path, indent):
    path = write(tmp_path / "a.json", json.dumps({"version": "1", "data": ROWS}, indent=indent))
    assert select(path, keep="id").table().to_pylist() == ROWS
    assert texts(path, column="data[].text") == ["one\ntwo"]


def test_mixed_types_are_text_without_quotes(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"text": value} for value in (5, "five", True, "[1]", "2020-01-02")))
    assert texts(path) == ["5", "five", "true", "[1]", "2020-01-02"]


def test_a_mistyped_column_lists_the_columns(tmp_path):
    with pytest.raises(TokenmillError, match='no column "txet". Its columns: id, text. Try --column text'):
        select(write(tmp_path / "a.jsonl", jsonl(ROWS)), column="txet")


def test_a_key_may_first_appear_late(tmp_path):
    rows = [{"id": number, "meta": None} for number in range(500)] + [{"meta": {"body": "late"}, "lang": "en"}]
    selected = select(write(tmp_path / "a.jsonl", jsonl(rows)), column="meta.body", keep="lang")
    assert selected.table().to_pylist() == [{"text": "late", "lang": "en"}]
    assert selected.facts["rows"]["dropped"] == {"null": 500}


@pytest.mark.parametrize(
    "row",
    [
        r'{"text": "\ude00"}',
        r'{"text": "a", "other": "\ude00"}',
        r'{"text": "\u0000\/\b\u00e9\ud83d\ude00"}',
        r'{"text": "\x41"}',
        '{"text": "a\tb"}',
        '{"text": "a", "text": "b"}',
        '{"text": "a",}',
        '{"text": "a"} // note',
        '{"text": "a"},',
        '{"text": "a"}\x00',
        '{"text": "a", "other": 01}',
        '{"text": "a", "other": tru}',
        '{"text": "a", "other": [1 2]}',
        '{"text": "a", "other": "\\q"}',
        '{"text": "a", "other": 1e999}',
        '{"text": 1.50}',
        '{"TEXT": "a"}',
        r'{"te\u0078t": "a"}',
        r'{"te\u0078t": "", "text": "a"}',
        '{"text": null, "text": "a"}',
        '{"other": {"text": "a"}}',
        '{"other": ["text"], "more": "text", "text" :\t"a"}',
        '{"text": "a", "other":\n{}}',
    ],
)
@pytest.mark.parametrize("least_kernel_bytes", [0, 10**6])
def test_arrow_and_python_read_a_row_alike(tmp_path, monkeypatch, row, least_kernel_bytes):
    monkeypatch.setattr(json_rows, "LEAST_KERNEL_BYTES", least_kernel_bytes)
    path = write(tmp_path / "a.jsonl", f"{jsonl(ROWS)}{row}\n")
    by_arrow = select(path, on_error="skip", column="text")
    monkeypatch.setattr(json_rows, "_by_arrow", lambda texts, layout: None)
    by_python = select(path, on_error="skip", column="text", shard_size="1MB")
    assert by_python.redone and by_arrow.texts() == by_python.texts()
    assert all(by_arrow.facts.get(name) == by_python.facts.get(name) for name in ("rows", "replaced_surrogates"))


PIECES = [
    "a",
    "é",
    "😀",
    "b" * 31,
    "c" * 63,
    r"\t" * 40,
    '"',
    "\\",
    "\t",
    "\x7f",
    r"\n",
    r"\/",
    r"\\",
    r"\"",
    r"\q",
    r"\u",
    "00e9",
    "0000",
    "12G4",
]
PIECES += [r"\ud83d", r"\uDE00", r"\ud83d\ude00", r"\u20AC", r"\uffff", "{", "]", ":", '","text":"', '"text"']
STRINGS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
SHAPES = ['{"text":"%s","more":"%s"}', '{"more":"%s", "text" : "%s"}', '{"in":[{"text":"%s"}],"text":"%s"}']
SHAPES += ['{"text":null,"%s":"%s"}', '{"%s":"%s"}']
ANY_TEXT = st.builds(json.dumps, st.fixed_dictionaries({"text": st.text()}), ensure_ascii=st.booleans())


@pytest.mark.kernel
@pytest.mark.parametrize("spaces", [0, 130])  # with room after it, a string is read in blocks
@settings(max_examples=200)
@given(
    st.lists(
        st.builds(lambda s, *two: s % two, st.sampled_from(SHAPES), STRINGS, STRINGS) | ANY_TEXT, min_size=1, max_size=8
    )
)
def test_the_kernel_reads_rows_as_arrow_does(spaces, rows):
    schema = pa.schema({"more": pa.string(), "text": pa.string()})
    sound = [row for row in rows if json_rows.read_exactly(pa.array([row]), schema) is not None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "LEAST_KERNEL_BYTES", 0)
        for batch in filter(None, [sound, *([row] for row in rows)]):
            lines = pa.array(["skipped", *(row + " " * spaces + "\n" for row in batch)])[1:]
            assert json_rows._read_lifting(lines, schema, "text") == json_rows.read_exactly(lines, schema)


def test_a_large_file_gives_its_texts_and_columns(tmp_path):
    rows = [{"meta": {"text": n}, "text": text, "id": n} for n, text in enumerate(sample_texts() * 2)]
    path = write(tmp_path / "a.jsonl", jsonl([*rows, {"text": None}, {"id": 0}]))
    assert path.stat().st_size > json_rows.LEAST_KERNEL_BYTES
    selected = select(path, keep="id")
    assert selected.table().to_pylist() == [{"text": row["text"], "id": row["id"]} for row in rows]
    assert selected.facts["rows"]["dropped"] == {"null": 2}


def test_surrogate_pairs_and_escaped_backslashes_are_left_alone(tmp_path):
    path = write(tmp_path / "a.jsonl", r'{"text": "\ud83d\ude00 \\ud83d \ude00\ud83d"}')
    assert texts(path) == ["😀 \\ud83d \ufffd\ufffd"]


@pytest.mark.parametrize("shard_size", ["128MB", 25])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"} {"text": "b"}', "not valid JSON"),
        ("{'text': 'python'}", "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"text": ["a", "b"]}', "list or an object"),
    ],
)
def test_malformed_rows_stop_or_are_saved(tmp_path, row, reason, shard_size):
    path = write(tmp_path / "a.jsonl", f'{jsonl(ROWS)}\n{row}\n{{"id": 3, "text": "last"}}\n')
    with pytest.raises(TokenmillError, match=f"a.jsonl, line 4: .*{reason}.*--on-error skip"):
        select(path, shard_size=shard_size)
    selected = select(path, shard_size=shard_size, on_error="skip", keep="id")
    assert selected.texts() == ["one", "two", "last"]
    assert selected.facts["rows"] == {"read": 4, "kept": 3, "dropped": {"malformed": 1}}
    assert [(skipped["file"], skipped["line"], skipped["content"]) for skipped in selected.skipped] == [
        (str(path), 4, row)
    ]
    assert selected.facts["skipped_file"] in selected.warnings


def test_a_broken_first_line_is_one_malformed_row(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", '{"text": "cut\n' + jsonl(ROWS)), on_error="skip") == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n {"text": "a"},\n {"text": "b"}\n {"text": "c"}\n]', "line 3: it is not valid JSON"),
        ('[\n {"text": "a"},\n {"text": "b"},\n {"te', "is cut short"),
        ('[{"text": "a"},', "is cut short"),
        (b'{"data": [{"text": "caf\xe9"}]}', "not valid UTF-8.*--encoding"),
        ("id,text\n1,a\n", "line 1: .*not what its name says"),
    ],
)
def test_broken_files_are_named(tmp_path, content, message):
    with pytest.raises(TokenmillError, match=f"a.json.*{message}"):
        select(write(tmp_path / "a.json", content))


@pytest.mark.parametrize("shard_size", ["128MB", "5kB"])
def test_types_come_from_the_whole_file(tmp_path, shard_size):
    early = {"text": "early", "score": 1, "id": 7, "hash": 1, "meta": {}}
    late = {"text": "late", "score": 0.5, "id": "x7", "hash": 2**64 - 1, "meta": {"tags": ["a"]}}
    path = write(tmp_path / "a.jsonl", jsonl([early] * 300 + [late]))
    rows = select(path, keep="score,id,hash,meta", shard_size=shard_size).table().to_pylist()
    assert rows[0] == {"text": "early", "score": 1.0, "id": "7", "hash": "1", "meta": {"tags": None}}
    assert rows[-1] == late | {"hash": str(2**64 - 1)}
    assert texts(path, where="score < 0.75", shard_size=shard_size) == ["late"]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("labels", [[0, 1], ["first", "second"]], ids=["numbers", "names"])
def test_the_orients_of_pandas(tmp_path, orient, labels):
    pd.DataFrame(ROWS, labels).to_json(tmp_path / "a.json", orient=orient)
    assert select(tmp_path / "a.json", keep="id").table().to_pylist() == ROWS


@pytest.mark.parametrize(
    "content",
    [
        '{"id": [1, 2], "text": ["one", "two"]}',
        '{"name": "my set", "reviews": [{"text": "one"}, {"text": "two"}], "authors": [{"name": "x"}]}',
        '{"response": {"count": 2, "docs": [{"body": "one"}, {"body": "two"}]}}',
        '{"data": [{"text": "one"}, {"text": "two"},]}',
        '{"text": "one"}{"text": "two"}',
        '{"text": "one"} {"text": "two"}\n',
        '{"text": null}\n{"text": "one"}{"text": "two"}\n',
        '{"text": "one"}\n{"text": NaN}\n{"text": "two",}',
    ],
)
def test_json_as_programs_write_it(tmp_path, content):
    assert texts(write(tmp_path / "a.json", content)) == ["one", "two"]


def test_rows_without_names_are_refused(tmp_path):
    with pytest.raises(TokenmillError, match="its rows are lists, which do not name their columns"):
        select(write(tmp_path / "a.json", '[["id", "text"], [1, "one"]]'))


def test_nan_is_null_in_every_column(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "NaN", "score": NaN}\n{"text": "b", "score": 0.5}\n')
    assert select(path, keep="score").table().to_pydict() == {"text": ["NaN", "b"], "score": [None, 0.5]}


def test_a_late_row_of_another_shape_is_read_or_named(tmp_path):
    early = [{"turns": [{"content": "hi"}]}] * 300
    parts = [{"type": "text", "text": "look"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    path = write(
        tmp_path / "a.jsonl", jsonl([*early, {"turns": {"content": "alone"}}, {"turns": [{"content": parts}]}])
    )
    assert texts(path, column="turns[].content")[-3:] == ["hi", "alone", "look"]
    for late in ("a string", [{"content": {"a": "b"}}]):
        with pytest.raises(TokenmillError, match=r'line 301: "turns\[\].content" h'):
            select(write(tmp_path / "a.jsonl", jsonl([*early, {"turns": late}])), column="turns[].content")


SHAPES = st.recursive(
    st.sampled_from([None, "", "x", "y", 1, 2.5, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(
    st.lists(SHAPES, min_size=1, max_size=3),
    st.sampled_from([(), (None,), ("a",), (None, "a"), ("a", None)]),
    st.booleans(),
)
def test_arrow_reads_nested_rows_as_python_does(shapes, path, is_kept):
    rows, leaves = [{"c": shape} for shape in shapes], {}
    json_types.add_leaves(rows, (), leaves)
    layout = FileLayout(ColumnChoice((("c", *path),)), pa.schema(type_of(leaves) if is_kept else []))
    if (fast := json_rows._by_arrow(pa.array(map(json.dumps, rows)), layout)) is not None:
        builder = json_rows._RowBuilder(layout)
        assert [builder.add(json.dumps(row).encode()) for row in rows] == [([None], 0)] * len(rows)
        assert (fast.texts, fast.table.to_pydict()) == (builder.parsed().texts, builder.parsed().table.to_pydict())


@settings(max_examples=60)
@given(st.lists(SHAPES, min_size=1, max_size=4))
def test_a_survey_finds_the_type_of_all_rows(shapes):
    rows, leaves = [{"c": shape, "other": 1} for shape in shapes], {}
    json_types.add_leaves(shapes, ("c",), leaves)
    blocks = (Values(pa.array([json.dumps(row)]), None) for row in rows)
    assert type_of(json_files._surveyed(blocks, Survey(frozenset("c")))) == type_of(leaves)


def test_half_a_surrogate_pair_in_a_key(tmp_path):
    assert texts(write(tmp_path / "a.json", r'{"text": "one", "cut\ud83d": []}')) == ["one"]
