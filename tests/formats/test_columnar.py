import hashlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.selection.selecting import parquet, select, texts, write
from tokenmill import TokenmillError
from tokenmill.corpus.selection import file_ranges, planning
from tokenmill.corpus.selection.shard_reader import ShardReader

TEXTS = ["one", None, "été", "", "last"]
KINDS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]


def arrow(path, table, new_writer=pa.ipc.new_stream):
    with new_writer(path, table.schema) as writer:
        writer.write_table(table, 2)
    return path


def invalid_texts(*values):
    return pa.array(values, pa.binary()).view(pa.string())


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("form", ["parquet", "stream", "file"])
def test_every_type_of_text_is_read_and_counted(tmp_path, form, kind):
    table = pa.table({"id": range(5), "body": pa.array(TEXTS).cast(kind)})
    if form == "parquet":
        path = parquet(tmp_path / "a.parquet", table, row_group_size=2)
    else:
        path = arrow(tmp_path / "a.arrow", table, getattr(pa.ipc, f"new_{form}"))
    selected = select(path, keep="id", shard_size=64)
    for _ in range(2):  # a second reading counts nothing twice
        assert selected.table().to_pydict() == {"text": ["one", "été", "last"], "id": [0, 2, 4]}
        assert selected.facts["rows"] == {"read": 5, "kept": 3, "dropped": {"null": 1, "empty": 1}}


def test_plain_parquet_is_not_rewritten(tmp_path):
    selected = select(path := parquet(tmp_path / "a.parquet", {"text": TEXTS}))
    assert not selected.redone
    assert [part.path for shard in selected.corpus.training for part in shard.parts] == [path]


@pytest.mark.parametrize("settings", [{}, {"min_characters": 1}], ids=["pointed at", "rewritten"])
def test_other_columns_are_never_decoded(tmp_path, settings):
    path = parquet(tmp_path / "a.parquet", {"text": ["one", "two"], "notes": ["x" * 500, "y"]}, use_dictionary=False)
    notes, content = pq.read_metadata(path).row_group(0).column(1), bytearray(path.read_bytes())
    content[notes.data_page_offset : notes.data_page_offset + 20] = b"\xff" * 20
    assert texts(write(path, bytes(content)), **settings) == ["one", "two"]
    with pytest.raises(TokenmillError, match="a.parquet is cut short or damaged"):
        texts(path, column="notes", **settings)


@pytest.mark.parametrize("rows_per_group", [10, 770, 800], ids=["many row groups", "lopsided", "one row group"])
def test_a_mid_size_file_gives_balanced_shards(tmp_path, monkeypatch, rows_per_group):
    for module in (planning, file_ranges):
        monkeypatch.setattr(module, "LEAST_SHARD_BYTES", 1_000_000)
    monkeypatch.setattr(planning, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(planning.parquet, "BATCH_BYTES", 100_000)
    monkeypatch.setattr("tokenmill.corpus.selection.rows.BATCH_BYTES", 100_000)
    documents = [hashlib.md5(b"%d" % number).hexdigest() * 500 for number in range(800)]
    selected = select(parquet(tmp_path / "a.parquet", {"text": documents}, row_group_size=rows_per_group))
    sizes = [shard.text_bytes for shard in selected.corpus.training]
    assert len(sizes) in (8, 9) and max(sizes) < 1.1 * sum(sizes) / 8
    assert selected.texts() == documents


def test_batches_stay_small_when_the_footer_understates_the_text(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 4000, pa.int32()), ["word " * 2000])
    path = parquet(tmp_path / "a.parquet", {"text": repeated}, store_schema=False)
    sizes = [batch.get_total_buffer_size() for shard in select(path).corpus.training for batch in ShardReader(shard)]
    assert sum(sizes) >= 40_000_000 and max(sizes) < 10_000_000


@pytest.mark.parametrize("settings", [{}, {"min_characters": 1, "shard_size": 40}], ids=["pointed at", "rewritten"])
@pytest.mark.parametrize("damaged", [[b"bad\xff", b"x"], [b"half \xc3", b"\xa9 half"]], ids=["byte", "character"])
def test_invalid_utf8_is_named_by_row(tmp_path, damaged, settings):
    path = parquet(tmp_path / "a.parquet", {"text": invalid_texts(b"a", b"b", *damaged, b"c")}, row_group_size=2)
    with pytest.raises(TokenmillError, match=r"a.parquet, row 2 \(counted from 0\): it is not valid UTF-8"):
        texts(path, **settings)
    selected = select(path, on_error="skip", **settings)
    assert selected.texts()[:2] == ["a", "b"] and selected.texts()[-1] == "c"
    assert selected.skipped[0]["row"] == 2


@pytest.mark.parametrize(("name", "save"), [("a.parquet", parquet), ("a.arrow", arrow)])
def test_a_cut_file_is_named(tmp_path, name, save):
    path = save(tmp_path / name, pa.table({"text": ["word " * 100] * 4}))
    with pytest.raises(TokenmillError, match=f"{name} is cut short or damaged"):
        texts(write(path, path.read_bytes()[:-100]))


def test_a_source_that_changes_during_the_run_is_refused(tmp_path):
    selected = select(path := parquet(tmp_path / "a.parquet", {"text": ["old"]}))
    while path.stat().st_mtime_ns == selected.corpus.training[0].parts[0].listed.stamp.modified_ns:
        parquet(path, {"text": ["new"]})
    with pytest.raises(TokenmillError, match="a.parquet changed while this run was reading it"):
        selected.texts()


def test_a_file_without_rows_adds_nothing(tmp_path):
    empty = parquet(tmp_path / "a.parquet", {"text": pa.array([], pa.string())})
    assert texts(empty, parquet(tmp_path / "b.parquet", {"text": ["one"]})) == ["one"]
    with pytest.raises(TokenmillError, match="The corpus is empty.*a.parquet"):
        select(empty)


@pytest.mark.parametrize("options", [{}, {"data_page_version": "2.0"}, {"use_dictionary": False}], ids=str)
@pytest.mark.parametrize("kind", ["sorted", "copies", "lists"])
def test_long_rows_after_short_ones_are_decoded_a_few_at_a_time(tmp_path, monkeypatch, kind, options):
    for name, size in {"_STEP_BYTES": 240_000, "_HAZARD_STEP_BYTES": 40_000, "_WORST_BYTES": 640_000}.items():
        monkeypatch.setattr(f"tokenmill.corpus.formats.parquet.{name}", size)
    monkeypatch.setattr(planning.parquet, "BATCH_BYTES", 30_000)
    rows = [f"short {n}" for n in range(20_000)] + [f"{n * (kind != 'copies')}" + "x" * 5000 for n in range(1400)]
    rows = [[text] for text in rows] if kind == "lists" else rows
    sizes = {"dictionary_pagesize_limit": 400_000 if kind == "copies" else 10_000, "data_page_size": 10_000}
    with planning.parquet.open_parquet(parquet(tmp_path / "a.parquet", {"text": rows}, **sizes, **options)) as file:
        batches = list(planning.parquet.batches(file, [0], [0]))
    assert max(batch.nbytes for batch in batches) < 300_000
    assert pa.Table.from_batches(batches)["text"].to_pylist() == rows
