"""A query gives what DuckDB gives for the whole table, in the order of the rows, or is refused."""

import re

import duckdb
import pyarrow as pa
import pytest

import tokenmill
from tests.provenance.showing import places, shown
from tests.selection.selecting import jsonl, parquet, select, texts, write
from tokenmill import Source, TokenmillError
from tokenmill.corpus.formats.arrow_strings import BATCH_BYTES
from tokenmill.corpus.selection.querying import Query
from tokenmill.corpus.sql import statements
from tokenmill.corpus.sql.queries import check_query, query_columns

ROWS = [
    {
        "id": row,
        "title": f"Title {row}",
        "body": f"it's  <b>{row}</b> \\ é",
        "license": ["mit", "gpl", None][row % 3],
        "parts": [f"{row}.{part}" for part in range(row % 4)],
        "meta": {"score": row / 100, "json": '{"a": {"b": "deep"}}'},
    }
    for row in range(120)
]
QUERIES = [
    "select body as text from source",
    "SELECT regexp_replace(body, '<[^>]+>|\\s\\s+', ' ', 'g') AS text FROM source WHERE license = 'mit';",
    "select concat(title, E'\\n', body) text from source s where s.meta.score > 0.5 -- the better half",
    "select unnest(parts) as text from source where id % 5 <> 1",
    "select title || part as text from source, unnest(parts) as p(part)",
    "with items as (select id, unnest(parts) part from source) select part as text from items where part like '%.1'",
    "select text from (select * replace (upper(title) as title), title.lower() as text from source) where id < 9",
    "select * exclude (body, parts, meta, license) rename (title as text) from source",
    "select array_to_string([upper(p) for p in parts if p > '3'], ' ') || '!' as text from source where id % 4 = 3",
    "from source select meta.json -> 'a' ->> 'b' as text",
    "select trim(both 'T' from title)[1:4] || case when id in (5, 9) then -id * 1.50 else 1e1 end text from source",
]


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_equals_duckdbs_own_result(tmp_path, query):
    source = pa.Table.from_pylist(ROWS)
    results = duckdb.from_arrow(source).query("source", query.rstrip(";")).to_arrow_table()
    expected = [text for text in results["text"].to_pylist() if text]
    assert expected
    assert texts(parquet(tmp_path / "a.parquet", source, row_group_size=25), query=query, shard_size=500) == expected
    assert texts(write(tmp_path / "a.jsonl", jsonl(ROWS)), query=query, shard_size=6000) == expected


def test_items_keep_their_order_under_any_unnest(tmp_path):
    query = "select a || b as text from source left join unnest(parts) p(a) on true, unnest(['x', 'y']) q(b)"
    expected = [part + letter for row in ROWS for part in row["parts"] for letter in "xy"]
    assert texts(write(tmp_path / "a.jsonl", jsonl(ROWS)), query=query) == expected


def test_a_whole_row_holds_only_the_sources_columns(tmp_path):
    path = write(tmp_path / "a.csv", "id,word\n1,one\n")
    assert texts(path, query="select to_json(source)::varchar as text from source") == ['{"id":1,"word":"one"}']
    assert texts(path, query="select concat_ws(' ', *columns(*)) as text from source") == ["1 one"]


def test_the_other_settings_see_the_querys_result(tmp_path):
    query = "select id * 2 as double, lower(title) as head, body from source"
    selected = select(
        write(tmp_path / "a.jsonl", jsonl(ROWS)), query=query, column="head", keep="double", where="double < 3"
    )
    assert selected.table().to_pylist() == [{"text": "title 0", "double": 0}, {"text": "title 1", "double": 2}]


def test_each_item_is_traced_to_its_row(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(ROWS))
    query = "select unnest(parts) as text, title from source where id % 5 <> 1"
    result = tokenmill.select(path, tmp_path / "out", query=query, shard_size=6000, progress=False)
    chosen = [row for row in ROWS if row["id"] % 5 != 1 and row["parts"]]
    assert places(shown(tmp_path / "out")) == [("a.jsonl", row["id"], part) for row in chosen for part in row["parts"]]
    assert [row["row"] for row in shown(tmp_path / "out", "--dropped", "query")] == [
        row["id"] for row in ROWS if row not in chosen
    ]
    assert result.dropped == {"query": len(ROWS) - len(chosen)}


@pytest.mark.parametrize(
    ("query", "columns"),
    [
        ("select Body as text from source s where s.meta.score > 1", ["body", "meta"]),
        ("select title.lower() from source", ["title"]),
        ("select meta.* from source", ["meta"]),
        ("select * exclude (body, parts) from source", ["id", "title", "license", "meta"]),
        ("select * from (select title from source)", ["title"]),
    ],
)
def test_only_the_named_columns_are_read(query, columns):
    assert query_columns(query, list(ROWS[0])) == columns


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("select a.text from source a join source b using (id)", "it has a join"),
        ("select a.text from source a, source b", "it has a join"),
        ("select text from source where id in (select id from source)", "which is a join"),
        ("select text from (select * from source order by id)", "it sorts"),
        ("select distinct text from source", "--deduplicate"),
        ("select text from source limit 5", "LIMIT"),
        ("select text from source using sample 5", "a sample"),
        ("select string_agg(text) from source", "string_agg() is an aggregate"),
        ("select text from source group by text", "GROUP BY"),
        ("select lag(text) over () from source", "window function"),
        ("select text from source union all select text from source", "several SELECTs"),
        ("select text from source where random() < 0.5", "differs from run to run"),
        ("select text from source where day < current_date", "differs from run to run"),
        ("select * from 'other.csv'", "it reads other.csv"),
        ("select * from read_text('other.txt')", "it reads read_text"),
        ("with source as (from 'other.csv') select text from source", "it reads other.csv"),
        ("copy source to 'other.csv'", "not a SELECT"),
        ("select text from source; select 1", "2 statements"),
        ("select 'text'", "no FROM source"),
        ("select text form source where", "syntax error"),
    ],
)
def test_what_is_not_row_by_row_is_refused(query, cause):
    with pytest.raises(TokenmillError, match=re.escape(cause)):
        check_query(query)


def test_a_join_is_refused_before_any_work_with_the_sources_name(tmp_path, workspace):
    path = write(tmp_path / "a.txt", "one\n")
    joined = Source(path, name="code", query="select * from source join source b using (text)")
    with pytest.raises(TokenmillError, match=r"code.*it has a join"):
        tokenmill.select([path, joined], tmp_path / "out", progress=False)
    assert not list(workspace.rglob("record.json")) and not (tmp_path / "out").exists()


def test_a_wrong_column_is_answered_with_the_right_ones(tmp_path):
    with pytest.raises(TokenmillError, match=r'"content" not found.*columns: id, title, body'):
        texts(write(tmp_path / "a.jsonl", jsonl(ROWS)), query="select content as text from source")


def test_a_value_that_fails_is_named_by_file_and_row(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl({"n": "x" if row == 170 else str(row)} for row in range(200)))
    with pytest.raises(TokenmillError, match=r"a\.jsonl, row 170 .*Could not convert"):
        texts(path, query="select 'n' || n::int as text from source", shard_size=500)


def test_a_new_query_redoes_the_step(tmp_path):
    path = write(tmp_path / "a.txt", "One\n")
    assert [texts(path, query=f"select {f}(text) text from source") for f in ("upper", "lower")] == [["ONE"], ["one"]]
    assert not select(path, query="select upper(text) text from source").redone


@pytest.mark.parametrize(
    ("query", "text"),
    [("select repeat(text, 50000) from source", "ten bytes."), ("select text, unnest(items) from source", "x" * 50000)],
    ids=["repeat", "unnest"],
)
def test_a_result_far_larger_than_its_rows_comes_in_batches(query, text):
    rows = pa.table({"text": [text] * 200, "items": [list(range(10))] * 200})
    sizes = [batch.rows.nbytes for batch in Query(query, 10**9).run(rows, "a", str)]
    assert sum(sizes) > 30 * BATCH_BYTES and max(sizes) < 10 * BATCH_BYTES


def test_duckdbs_syntax_tree_has_the_shape_that_the_checks_rely_on():
    """DuckDB does not document it. A class that it renamed would let a window or a subquery pass unseen."""
    sql = "SELECT *, lower(a.b), sum(c) OVER (), (SELECT 1), list_apply(d, lambda x: x) FROM source WHERE e"
    (select,) = statements.parse(sql)
    assert (select["type"], select["from_table"]["table_name"]) == ("SELECT_NODE", "source")
    star, call, window, subquery, applied = select["select_list"]
    assert [node["class"] for node in (star, call, window, subquery)] == ["STAR", "FUNCTION", "WINDOW", "SUBQUERY"]
    assert call["function_name"] == "lower"
    assert [node["column_names"] for node in statements.nodes(call) if node.get("class") == "COLUMN_REF"] == [
        ["a", "b"]
    ]
    assert "LAMBDA" in [node.get("class") for node in statements.nodes(applied)]
    assert select["where_clause"]["column_names"] == ["e"]
    assert duckdb.sql(statements.unparse(statements.parse("SELECT 1 + 2")[0])).fetchall() == [(3,)]
