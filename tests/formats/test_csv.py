import csv
import io

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.selection.selecting import select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.formats import csv_files
from tokenmill.corpus.formats.csv_dialect import Quotes, Syntax, last_regular_row_end
from tokenmill.corpus.formats.lines import last_line_end


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@settings(max_examples=200)
@given(st.text('a,"\n\r', min_size=1, max_size=30))
def test_rows_end_where_the_csv_module_ends_them(text):
    lines = list(io.StringIO(text, newline=""))
    reader = csv.reader(lines)
    expected = [len("".join(lines[: reader.line_num])) for _ in reader]
    quotes = Quotes(text.encode(), Syntax(","))
    assert quotes.row_ends().tolist() + [len(text)] * quotes.left_open == expected
    if (end := last_regular_row_end(text.encode(), ",")) is not None:
        assert end == max((row for row in quotes.row_ends() if row <= last_line_end(text.encode())), default=0)
        assert not any(quotes.strays < end)


@settings(max_examples=25)
@given(
    documents=st.lists(st.text('ab é,;\t"\n\r\ufeff', min_size=1, max_size=12), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    shard_size=st.sampled_from([20, 45, 10_000]),
)
def test_any_cut_gives_the_written_documents(tmp_path, monkeypatch, documents, delimiter, quoting, shard_size):
    monkeypatch.setattr(csv_files, "_WINDOW_BYTES", 7)
    rows = [("text", "id"), *((text, number) for number, text in enumerate(documents))]
    path = write(tmp_path / "a.csv", as_csv(rows, delimiter=delimiter, quoting=quoting))
    assert texts(path, shard_size=shard_size) == documents


@pytest.mark.parametrize("shard_size", ["128MB", "100kB"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_first_quoted_field_after_30000_rows(tmp_path, name, delimiter, shard_size):
    documents = [f"row {number}" for number in range(30_000)] + ['two\n"lines"', "last"]
    path = write(tmp_path / name, as_csv([("id", "text"), *enumerate(documents)], delimiter=delimiter))
    assert texts(path, shard_size=shard_size) == documents


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;good, really\n2;bad\n",
        "id|text\n1|good, really\n2|bad\n",
        "id\ttext\n1\tgood, really\n2\tbad\n",
        "sep=;\nid;text\n1;good, really\n2;bad\n",
        'id, text\n1, "good, really"\n2, bad\n',
        ' ID , TEXT \n1,"good, really"\n2,bad\n',
        '\n\nid,text\n\n1,"good, really"\n,\n  \n2,bad\n\n',
        'id,text\r\r\n1,"good, really"\r\r\n2,bad\r\r\n',
        'Reviews\nid,text\n1,"good, really"\n2,bad\n',
        'Exported today, by the shop\n\nid,text\n1,"good, really"\n2,bad\n',
        '# one, two, three\nid,text\n1,"good, really"\n2,bad\n',
        "Reviews;;\n;;\nid;review;stars\n1;good, really;5\n2;bad;1,5\n",
        ',review\n0,"good, really"\n1,bad\n',
        'review,\n"good, really",\nbad,\n',
        "review\ngood, really\nbad\n",
        "text\ngood, really\nbad",
        'review,score,rank\n"good, really",1e-3,NA\nbad,NaN,2\n',
        'type,body\ntext,"good, really"\ntext,bad\n',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert texts(write(tmp_path / "a.csv", content)) == ["good, really", "bad"]


def test_a_title_is_named(tmp_path):
    assert "a.csv has a title" in select(write(tmp_path / "a.csv", "Reviews\nid,text\n1,good\n")).warnings


@pytest.mark.parametrize(
    ("rows", "documents"),
    [
        ('1\t"opens\n2\tcloses"\n', ['"opens', 'closes"']),
        ('1\t"never closes\n2\tnext\n', ['"never closes', "next"]),
        ('1\t"quoted"\n2\ta 5" disk\n', ['"quoted"', 'a 5" disk']),
        ('1\t"say ""hi"""\n2\t"a\tb"\n', ['say "hi"', "a\tb"]),
        ('1\t"two\nlines"\n', ["two\nlines"]),
    ],
)
def test_tsv_has_quoting_only_if_it_really_quotes(tmp_path, rows, documents):
    assert texts(write(tmp_path / "a.tsv", "id\ttext\n" + rows)) == documents


@pytest.mark.parametrize("shard_size", ["128MB", 12])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("3,one,too many", "3 fields and the header has 2"),
        ("3", "1 field and the header has 2"),
        ('3,"Hello" she said', "goes on after its closing quote"),
        ('3,"a \\"b\\" c"', "goes on after its closing quote"),
    ],
)
def test_malformed_rows_stop_or_are_saved(tmp_path, row, reason, shard_size):
    path = write(tmp_path / "a.csv", f'id,text\r\n1,"two\nlines"\n\n2,a 5" disk\n{row}\n4,last\n')
    with pytest.raises(TokenmillError, match=f"a.csv, line 6: .*{reason}"):
        select(path, shard_size=shard_size)
    selected = select(path, shard_size=shard_size, on_error="skip")
    assert selected.texts() == ["two\nlines", 'a 5" disk', "last"]
    assert selected.facts["rows"] == {"read": 4, "kept": 3, "dropped": {"malformed": 1}}
    assert [(skipped["line"], skipped["content"]) for skipped in selected.skipped] == [(6, row)]


def test_a_file_cut_inside_quotes_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="line 3: a quote opens a field and never closes"):
        select(write(tmp_path / "a.csv", 'id,text\n1,fine\n2,"cut\nshort\n'))


@pytest.mark.parametrize("content", ["1,good\n2,bad\n", "It was a dark night.\nIt rained.\n"])
def test_a_missing_header_loses_no_row(tmp_path, content):
    with pytest.raises(TokenmillError, match="seems to have no header"):
        select(write(tmp_path / "a.csv", content))


def test_a_title_and_a_footer_do_not_hide_the_table(tmp_path):
    path = write(tmp_path / "a.csv", "Export\nid,review\n1,good\n2,bad\nEnd\n")
    with pytest.raises(TokenmillError, match="line 5: it has 1 field"):
        select(path)
    assert texts(path, on_error="skip") == ["good", "bad"]


def test_numbers_are_not_taken_for_the_text_unasked(tmp_path):
    path = write(tmp_path / "a.csv", "id,stars\n1,4.5\n")
    with pytest.raises(TokenmillError, match="Its columns: id, stars"):
        select(path)
    assert texts(path, column="stars") == ["4.5"]


def test_blank_lines_of_a_single_column_are_empty_texts(tmp_path):
    rows = select(write(tmp_path / "a.csv", 'text\none\n\n""\ntwo\n')).facts["rows"]
    assert rows == {"read": 4, "kept": 2, "dropped": {"empty": 2}}


@pytest.mark.parametrize("shard_size", ["128MB", 30])
def test_types_come_from_the_whole_file(tmp_path, shard_size):
    content = "id,zip,score,good,text\n" + "1,10115,1,true,12\n" * 4 + "2,01067,0.25,False,007\n3,1,,TRUE,1.0\n"
    path = write(tmp_path / "a.csv", content)
    table = select(path, keep="id,zip,score,good", where="coalesce(score, 0) < 0.5", shard_size=shard_size).table()
    assert table.schema.types == [pa.string(), pa.int64(), pa.string(), pa.float64(), pa.bool_()]
    assert [list(row.values()) for row in table.to_pylist()] == [
        ["007", 2, "01067", 0.25, False],
        ["1.0", 3, "1", None, True],
    ]


@pytest.mark.parametrize("name", ["text", "review"])
def test_a_very_wide_header(tmp_path, monkeypatch, name):
    header = ",".join([*(f"a long name for feature {number}" for number in range(5000)), name])
    path = write(tmp_path / "a.csv", header + "\n" + ("1," * 5000 + "hello\n") * 3)
    assert texts(path) == ["hello"] * 3
    monkeypatch.setattr("tokenmill.corpus.formats.csv_dialect._MAX_HEADER_BYTES", 130_000)
    with pytest.raises(TokenmillError, match="header of .*a.csv is over .* the limit"):
        select(path, column=name)


@pytest.mark.parametrize("shard_size", ["128MB", 8])
def test_a_file_without_a_header_is_read_under_given_names(tmp_path, shard_size):
    path = write(tmp_path / "a.csv", '1;"one\nline"\n2;two, three\n3;text\n')
    rows = select(path, column_names="label,text", keep="label", shard_size=shard_size).table().to_pydict()
    assert rows == {"text": ["one\nline", "two, three", "text"], "label": [1, 2, 3]}
    with pytest.raises(TokenmillError, match="has a header"):
        select(write(path, "label,text\n1,one\n"), column_names="label,text")


def test_the_delimiter_can_be_named(tmp_path):
    assert texts(write(tmp_path / "a.csv", "id~text\n1~a,b\n"), delimiter="~") == ["a,b"]
