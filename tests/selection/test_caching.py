"""Later stages are cached by the keys of shards, so these say what a change costs."""

import os
import random
import shutil

import pytest

from tests.selection.selecting import jsonl, parquet, select, write
from tokenmill.corpus.sources import fingerprints


def keys(selected):
    return [shard.key for shard in selected.corpus.training]


def numbered_files(folder, count):
    return [write(folder / f"{number:03}.txt", f"file {number}\n") for number in range(count)]


@pytest.fixture
def paths(tmp_path):
    return [
        write(tmp_path / "a.jsonl", jsonl([{"text": "one"}, {"text": "copy"}])),
        parquet(tmp_path / "b.parquet", {"text": ["two", "copy"]}),
        write(tmp_path / "c.csv", "text\nthree\n"),
    ]


@pytest.fixture
def remembered(monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLE_NS", -1)


def test_the_same_content_redoes_nothing_wherever_it_lies(paths):
    first = select(*paths, deduplicate=True)
    again = select(*(path.rename(path.with_stem(f"moved-{path.stem}")) for path in paths), deduplicate=True, workers=2)
    assert first.redone and not again.redone
    assert keys(again) == keys(first) and again.facts["rows"] == first.facts["rows"]
    assert again.texts() == ["one", "copy", "two", "three"]


def test_an_edited_file_redoes_its_own_shards_alone(paths):
    first = select(*paths)
    write(paths[2], "text\nTHREE\n")
    again = select(*paths)
    assert again.redone == [str(paths[2])] and again.texts()[-1] == "THREE"
    assert keys(again)[:2] == keys(first)[:2] and keys(again)[2] != keys(first)[2]


def test_a_file_added_at_the_end_leaves_masked_shards_alone(paths, tmp_path):
    first = select(*paths, deduplicate=True)
    again = select(*paths, added := write(tmp_path / "d.txt", "copy\nfour\n"), deduplicate=True)
    assert keys(again)[:3] == keys(first)
    assert again.redone == [str(added), f"hash {added}", "copies and splits"]


@pytest.mark.parametrize(("count", "position"), [(32, 32), (200, 100), (200, 0)])
def test_a_file_added_to_many_redoes_few_shards(tmp_path, count, position):
    paths = numbered_files(tmp_path / "corpus", count)
    first = select(*paths, shard_size="1MB")
    paths.insert(position, write(tmp_path / "corpus" / "new.txt", "new\n"))
    again = select(*paths, shard_size="1MB")
    assert again.texts() == [path.read_text().strip() for path in paths]
    assert 1 <= len(again.redone) <= 2 and len(set(keys(first)) - set(keys(again))) <= 1


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10)], ids=["deleted", "cut"])
def test_a_damaged_shard_is_rebuilt(paths, damage):
    damage(select(*paths).corpus.training[0].parts[0].path)
    again = select(*paths)
    assert again.redone == [str(paths[0])] and again.texts()[0] == "one"


def test_a_cached_run_repeats_its_warnings_under_the_present_name(tmp_path):
    path = write(tmp_path / "a.csv", "Title\n\ntext,id\ncafé,1\nbroken\n")
    select(path, on_error="skip")
    again = select(copy := shutil.copy(path, tmp_path / "b.csv"), on_error="skip")
    assert again.redone == ["skipped rows"]
    assert "b.csv has a title" in again.warnings and again.skipped[0]["file"] == str(copy)


@pytest.mark.parametrize("count", [1, 40])
def test_an_edit_behind_the_old_size_and_time_is_seen(tmp_path, remembered, count):
    paths = numbered_files(tmp_path, count)
    select(*paths)
    stat, edited = paths[-1].stat(), paths[-1].read_text().upper()
    while paths[-1].stat().st_ctime_ns == stat.st_ctime_ns:
        os.utime(write(paths[-1], edited), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert select(*paths).texts()[-1] == edited.strip()


def test_an_unchanged_file_is_not_read_again(paths, remembered, monkeypatch):
    first = select(*paths)
    monkeypatch.delattr(fingerprints, "read_ahead")
    assert keys(select(*paths)) == keys(first)


def test_the_hash_of_a_file_that_was_just_written_is_not_remembered(paths, workspace, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLE_NS", 10**12)
    select(*paths)
    assert not list((workspace / "hashes").iterdir())


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_every_byte_of_a_large_file_s_text_counts(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fingerprints, "_SEGMENT_BYTES", 300_001)
    lines = random.Random(0).randbytes(600_000).hex("\n", 500).split()
    path = tmp_path / name
    if name == "a.txt":
        write(path, "\n".join(lines))
    else:
        parquet(
            path, {"id": range(1200), "text": lines}, compression="none", row_group_size=400, write_statistics=False
        )
    content, seen = path.read_bytes(), {*keys(select(path))}
    for line in (lines[0], lines[399], lines[700], lines[-1]):
        seen.update(keys(select(write(path, content.replace(line.encode(), line[:-1].encode() + b"X")), workers=2)))
    assert len(seen) == 5
