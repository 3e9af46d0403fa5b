import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.sources.places import fetch
from tokenmill.corpus.sources import python_objects as spool
from tokenmill.corpus.sources.arguments import listed_sources as as_sources
from tokenmill.errors import TokenmillError, TokenmillWarning

TEXTS = [f"ਪੰਜਾਬੀ text\nnumber {number}" for number in range(700)]
COLUMNS = {"id": list(range(700)), "text": TEXTS, "score": [0.5] * 700}


def listed_sources(source):
    return [getattr(item, "path", item) for item in as_sources(source)]


def dataset():
    return datasets.Dataset.from_dict(COLUMNS)


def spooled(run, source, **settings):
    [file] = fetch(run, source, **settings)
    return pq.read_table(file.path).to_pydict()


@pytest.mark.parametrize(
    "names",
    [
        ["corpus"],
        ["data/corpsu", "more"],
        ["my data/a.txt", "my other folder"],
        ["a.txt\n", "b.txt\n"],
        ["https://example.com/get?id=1"],
        [f"part {number}.jsonl" for number in range(100)],
    ],
)
def test_names_stay_names_even_if_mistyped(names):
    assert listed_sources(names) == names


@pytest.mark.parametrize(
    "texts", [TEXTS, TEXTS[:1], ["", None, "data", "你好世界"] * 10, [["a.txt"], ["b"]]], ids=range(4)
)
def test_texts_and_batches_are_one_source(texts, recwarn):
    assert listed_sources(texts) == [texts]
    assert not recwarn


def test_a_doubtful_list_is_never_taken_as_texts_in_silence():
    with pytest.warns(TokenmillWarning, match="taken as texts"):
        assert listed_sources(["my corpus", "hello world"]) == [["my corpus", "hello world"]]


def test_paths_and_objects_mix():
    texts = iter(TEXTS)
    assert listed_sources((Path("my corpus"), texts, "b")) == ["my corpus", texts, "b"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: TEXTS,
        lambda: (text for text in TEXTS),
        lambda: (TEXTS[start : start + 300] for start in range(0, 1200, 300)),
        lambda: (dataset()[start : start + 300]["text"] for start in range(0, 700, 300)),
        lambda: [np.array(TEXTS[:5]), np.array(TEXTS[5:])],
        lambda: pa.array(TEXTS),
        lambda: dataset()["text"],
        dataset,
        lambda: dataset().with_format("numpy"),
        lambda: datasets.DatasetDict(test=dataset().select([]), train=dataset()),
        lambda: dataset().to_iterable_dataset(num_shards=3),
        lambda: dataset().rename_column("text", "old").to_iterable_dataset().map(lambda row: {"text": row["old"]}),
        lambda: dataset().iter(300),
        lambda: dataset().to_list(),
        lambda: dataset().to_pandas(),
        lambda: pa.table(COLUMNS),
        lambda: COLUMNS,
    ],
)
def test_every_kind_of_object_gives_its_texts_alone(run, make):
    assert spooled(run, make()) == {"text": TEXTS}


def test_a_data_set_is_read_as_its_user_sees_it(run):
    shuffled = dataset().shuffle(seed=1).select(range(50))
    assert spooled(run, shuffled, keep="id") == {"id": list(shuffled["id"]), "text": list(shuffled["text"])}
    shouting = dataset().with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert spooled(run, shouting) == {"text": [text.upper() for text in TEXTS]}


def test_the_key_is_the_content_however_it_is_batched(run):
    [first], [batched], [other] = (fetch(run, source) for source in (iter(TEXTS), [TEXTS[:9], TEXTS[9:]], TEXTS[1:]))
    assert (first.path, first.hash) == (batched.path, batched.hash)
    assert first.hash != other.hash
    assert not list((run.workspace.root / "partial").iterdir())


@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: {"text": text}])
def test_texts_go_to_disk_while_they_are_still_coming(run, monkeypatch, wrap):
    monkeypatch.setattr(spool, "_GROUP_BYTES", 10_000)
    on_disk = []

    def texts():
        yield from (wrap(np.random.default_rng(seed).bytes(500).hex()) for seed in range(200))
        on_disk.extend(path.stat().st_size for path in run.workspace.root.glob("partial/*/*.parquet"))

    assert len(spooled(run, texts())["text"]) == 200
    assert on_disk[0] > 170_000


def test_odd_texts_are_kept_for_selection_to_count(run):
    assert spooled(run, iter(["", None, float("nan"), "a\ud83d"])) == {"text": ["", None, None, "a\ufffd"]}
    assert "U+FFFD" in run.log.warnings[0]


def test_an_error_in_the_generator_stays_the_users_own(run):
    def texts():
        yield "one"
        raise KeyError("body")

    with pytest.raises(KeyError, match="body"):
        fetch(run, texts())
    assert not list((run.workspace.root / "partial").iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "list of sources is empty"),
        (iter([]), "only once"),
        (dataset, "is a function"),
        (None, "NoneType"),
        (iter(["a", ["b", 3]]), "Item 1 of source 1.*int"),
        (iter([Path("a.txt")]), "Pass paths as a list"),
        (iter([{"text": "a"}, {"text": 1}]), "do not make a table"),
    ],
)
def test_mistakes_are_explained(run, source, message):
    with pytest.raises(TokenmillError, match=message):
        fetch(run, source)


def test_objects_and_files_are_selected_in_their_order(tmp_path):
    (tmp_path / "middle.txt").write_text("from a file\n")
    batches = (TEXTS[start : start + 100] for start in range(0, len(TEXTS), 100))
    tokenmill.select([batches, tmp_path / "middle.txt", dataset().select([1, 0])], tmp_path / "out")
    texts = pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob("out/*.parquet"))))["text"]
    assert texts.to_pylist() == [*TEXTS, "from a file", TEXTS[1], TEXTS[0]]


def test_the_splits_of_a_dictionary_reach_the_output(tmp_path):
    splits = datasets.DatasetDict(test=dataset().select([0]), train=dataset().select([1, 2]), dev=dataset().select([3]))
    tokenmill.select(splits, tmp_path / "first")
    tokenmill.select(tmp_path / "first", tmp_path / "second")
    for out in (tmp_path / "first", tmp_path / "second"):
        texts = {path.parent.name: pq.read_table(path)["text"].to_pylist() for path in out.rglob("part-*.parquet")}
        assert texts == {out.name: TEXTS[1:3], "test": TEXTS[:1], "dev": TEXTS[3:4]}


def test_a_source_of_one_split_takes_the_split_of_that_name(run):
    splits = datasets.DatasetDict(train=dataset(), dev=dataset().select([3]))
    assert spooled(run, tokenmill.Source(splits, split="validation")) == {"text": [TEXTS[3]]}
    with pytest.raises(TokenmillError, match='has no split "test". Its splits: train, dev'):
        spooled(run, tokenmill.Source(splits, split="test"))


@pytest.mark.parametrize("make", [dict, pd.DataFrame, lambda columns: pd.DataFrame(columns).to_dict("records")])
def test_only_the_columns_in_use_need_one_type(run, make):
    columns = {"id": [1, "b-2", None], "text": ["one", float("nan"), "three"], 7: [object(), 2**70, {}]}
    assert spooled(run, make(columns)) == {"text": ["one", None, "three"]}
    with pytest.raises(TokenmillError, match='because of column "id"'):
        fetch(run, make(columns), keep="id")
    with pytest.raises(TokenmillError, match="several columns that could hold the text"):
        fetch(run, make({"title": ["a", "b"], "body": ["long", 5]}))


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table])
def test_polars_texts_inside_dictionaries_and_lists(tmp_path, convert):
    columns = {"text": ["one", "two"], "kind": ["a", None], "tags": [["x"], []], "meta": [{"of": ["y"]}, None]}
    columns["kinds"] = [["a"], ["b", "a"]]
    types = {"text": pl.Categorical, "kind": pl.Enum(["a"]), "kinds": pl.List(pl.Categorical)}
    tokenmill.select(convert(pl.DataFrame(columns, schema_overrides=types)), tmp_path, keep=list(columns)[1:])
    assert pq.read_table(sorted(tmp_path.glob("*.parquet"))).to_pydict() == columns


def test_a_field_that_first_appears_late_is_kept(run, monkeypatch):
    monkeypatch.setattr(spool, "_GROUP_BYTES", 1)
    metas = [None, {"a": 1}, {"a": 2.5, "b": "late"}]
    stored = spooled(run, iter({"text": "x", "meta": meta} for meta in metas), keep="meta")
    assert stored["meta"] == [None, {"a": 1, "b": None}, metas[2]]


def test_chats_keep_their_own_keys(run):
    chats = [[{"role": "user", "content": "hi"}], [{"role": "tool", "name": "f", "content": [{"text": "ho"}]}]]
    stored = spooled(run, [{"messages": chat} for chat in chats], chat="messages", flow="select")
    assert list(map(json.loads, stored["messages"])) == chats


def test_a_query_brings_the_columns_that_it_names(run):
    assert spooled(run, dataset(), query="select id::varchar as text from source").keys() == {"id"}


def test_a_benchmark_needs_no_train_split_but_a_source_does(tmp_path):
    leaked = "a question of more than thirteen words that has found its way from a test into the corpus"
    benchmark = datasets.DatasetDict(test=datasets.Dataset.from_dict({"question": [leaked]}))
    with pytest.raises(TokenmillError, match='no split "train". Its splits: test'):
        tokenmill.select(benchmark, tmp_path)
    benchmark.save_to_disk(tmp_path / "benchmark")
    tokenmill.select(iter([leaked, "other"]), tmp_path, decontaminate=tmp_path / "benchmark")
    assert pq.read_table(sorted(tmp_path.glob("*.parquet")))["text"].to_pylist() == ["other"]
