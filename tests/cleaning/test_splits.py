"""Duplicates, the validation split and the sample."""

import duckdb
import pytest

from tests.selection.selecting import jsonl, parquet, select, write
from tokenmill import TokenmillError
from tokenmill.corpus.selection.selecting import shard_outputs
from tokenmill.corpus.splits import hashes

DISTINCT = [f"document {number}" for number in range(1000)]


@pytest.fixture
def paths(tmp_path):
    """Two formats, with copies inside each and across them."""
    first, second = [None, *DISTINCT[:600], "", *DISTINCT[:10]], DISTINCT[500:] + DISTINCT[-10:]
    return (
        parquet(tmp_path / "a.parquet", {"text": first, "id": range(612)}, row_group_size=100),
        write(tmp_path / "b.jsonl", jsonl({"text": text, "id": -1} for text in second)),
    )


def views(selected):
    shards = (*selected.corpus.splits.values(), selected.corpus.training)
    return [selected.texts(members) for members in shards]


@pytest.mark.parametrize("bytes_per_document", [128, 10**8], ids=["one pass", "many passes"])
def test_the_first_copy_stays(paths, monkeypatch, bytes_per_document):
    monkeypatch.setattr(hashes, "_SORT_BYTES_PER_DOCUMENT", bytes_per_document)
    selected = select(*paths, deduplicate=True, keep="id", shard_size="8kB")
    assert selected.table().to_pydict() == {"text": DISTINCT, "id": [*range(1, 601), *[-1] * 400]}
    assert selected.facts["rows"] == {"read": 1122, "kept": 1000, "dropped": {"null": 1, "empty": 1, "duplicate": 120}}


def test_no_copy_lands_on_both_sides_and_training_sees_no_validation(paths):
    train, validation, training = views(select(*paths, validation=0.2))
    assert len(train) + len(validation) == 1120
    assert set(train).isdisjoint(validation) and training == train
    assert 160 < len(set(validation)) < 240


def test_the_sample_is_a_seeded_part_of_the_train_split(paths):
    settings = {"deduplicate": True, "validation": 0.5, "sample": 0.5}
    train, validation, sample = views(select(*paths, **settings))
    assert set(sample) < set(train) and 200 < len(sample) < 300
    assert views(select(*paths, shard_size="4kB", workers=2, **settings)) == [train, validation, sample]
    _, other_validation, other_sample = views(select(*paths, seed=1, **settings))
    assert other_validation != validation and other_sample != sample


@pytest.mark.parametrize(("settings", "remedy"), [({"sample": 1e-9}, "Raise"), ({"validation": 1 - 1e-9}, "Lower")])
def test_nothing_left_to_train_on_is_refused(paths, settings, remedy):
    with pytest.raises(TokenmillError, match=f"{remedy} --{next(iter(settings))}"):
        select(*paths, **settings)


@pytest.mark.parametrize("settings", [{}, {"keep": "id", "deduplicate": True, "validation": 0.1, "sample": 0.5}])
def test_the_written_files_hold_the_splits_in_name_order(paths, settings):
    selected = select(*paths, shard_size="4kB", **settings)
    outputs, _ = shard_outputs(selected.run, selected.corpus)
    for split, shards in selected.corpus.splits.items():
        names = sorted(name for name in outputs if name.startswith("part" if split == "train" else split))
        written = duckdb.read_parquet([str(outputs[name]) for name in names]).to_arrow_table().to_pylist()
        assert written == selected.table(shards).to_pylist()
