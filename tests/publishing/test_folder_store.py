import json
import os
import shutil
from pathlib import Path

import pytest

from tests.publishing.outputs import flat, is_never_a_mix, output
from tests.sources.places import create
from tokenmill.errors import TokenmillError
from tokenmill.output.publishing.destinations import check_out, publish, published


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file() and ".tokenmill" not in path.parts)
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def test_a_part_replaces_itself_and_nothing_else(tmp_path):
    publish(tmp_path, {"dataset": {"dataset/old/a": b"a", "dataset/state": b"1"}, "tokenizer": {"tokenizer/t": b"t"}})
    (tmp_path / "dataset" / "notes.txt").write_bytes(b"mine")
    publish(tmp_path, {"dataset": {"dataset/b": b"b", "dataset/state": b"2"}})
    expected = {"dataset/b": b"b", "dataset/state": b"2", "dataset/notes.txt": b"mine", "tokenizer/t": b"t"}
    assert contents(tmp_path) == expected
    assert not (tmp_path / "dataset" / "old").exists()


def test_a_file_is_linked_and_survives_its_origin(tmp_path):
    origin, out = tmp_path / "origin", tmp_path / "out"
    origin.write_bytes(b"ids")
    for _ in range(2):
        publish(out, {"dataset": {"a": origin}})
    assert (out / "a").samefile(origin)
    origin.unlink()
    assert contents(out) == {"a": b"ids"}


@pytest.mark.parametrize("theirs", ["tokenizer/tokenizer.json", "tokenizer"])
def test_a_users_file_in_the_way_is_refused_before_anything_is_written(tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_bytes(b"mine")
    with pytest.raises(TokenmillError, match="another --out"):
        publish(tmp_path, {"report": {"report.json": b"{}"}, "tokenizer": {"tokenizer/tokenizer.json": b"{}"}})
    assert contents(tmp_path) == {theirs: b"mine"}


def test_a_folder_under_a_file_or_a_broken_link_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    for out in (tmp_path / "file", tmp_path / "file" / "out", tmp_path / "link"):
        with pytest.raises(TokenmillError, match="is not a folder"):
            check_out(out)


def test_a_folder_without_permission_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere, so answer as the system would for the owner
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode & 0o200))
    with pytest.raises(TokenmillError, match="no permission"):
        check_out(tmp_path / "out")


def test_a_manifest_cannot_claim_files_outside_its_folder(tmp_path):
    (tmp_path / "out" / ".tokenmill").mkdir(parents=True)
    (tmp_path / "out" / ".tokenmill" / "manifest.json").write_text('{"files": {"../mine": "report", "a": "report"}}')
    assert published(tmp_path / "out") == {"a": "report"}


def test_a_failure_while_staging_leaves_the_earlier_output(tmp_path):
    publish(tmp_path, {"dataset": {"a": b"1", "b": b"1"}})
    with pytest.raises((TokenmillError, OSError)):
        publish(tmp_path, {"dataset": {"a": b"2", "b": tmp_path / "missing"}})
    assert contents(tmp_path) == {"a": b"1", "b": b"1"}


def test_ctrl_c_between_two_renames_does_not_mix_old_and_new(tmp_path, monkeypatch):
    publish(tmp_path, {"dataset": {"a": b"1", "b": b"1"}})
    replace = Path.replace

    def interrupted(path, target):
        replace(path, target)
        if target.name == "a":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, {"dataset": {"a": b"2", "b": b"2"}})
    assert contents(tmp_path) == {"a": b"2", "b": b"2"}


@pytest.mark.parametrize(("before", "after"), [(0, 2), (3, 2), (2, 3)], ids=["first", "fewer shards", "more shards"])
def test_a_kill_at_any_moment_leaves_no_mix_that_opens_and_the_next_use_finishes(tmp_path, monkeypatch, before, after):
    """A copy of the folder, taken before each change to it, is what a kill at that moment would leave."""
    out, old, new, moments = tmp_path / "out", output(1, before), output(2, after), []
    publish(out, old if before else {})

    def watched(change):
        def copy_first(path, *arguments, **options):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return change(path, *arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "write_bytes"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        publish(out, new)
    assert len(moments) > 20 and contents(out) == flat(new)
    for moment in moments:
        assert is_never_a_mix(contents(moment), old, new)
        check_out(moment)
        assert contents(moment) in (flat(old) if before else {}, flat(new))
        assert published(moment).keys() == contents(moment).keys()


def test_a_rerun_leaves_unchanged_files_alone(tmp_path):
    publish(tmp_path, output(1))
    before = {name: (tmp_path / name).stat().st_ino for name in flat(output(1))}
    publish(tmp_path, output(1) | {"report": {"report.json": b"later"}})
    assert [name for name, inode in before.items() if (tmp_path / name).stat().st_ino != inode] == ["report.json"]


def test_a_journal_of_format_1_is_finished(tmp_path):
    lists = {"early": [], "withdrawn": [], "stale": ["part-1.parquet"], "late": ["part-0.parquet"]}
    plan = lists | {"blockers": {"part-unfinished.parquet": "shards"}}
    journal = {"format_version": 1, "files": {"part-0.parquet": "shards"}, "plan": plan}
    own = {"publishing.json": json.dumps(journal).encode(), "staging/part-0.parquet": b"2"}
    create(tmp_path / ".tokenmill", own)
    create(tmp_path, {"part-0.parquet": b"1", "part-1.parquet": b"1"})
    check_out(tmp_path, ["part-0.parquet"])
    assert contents(tmp_path) == {"part-0.parquet": b"2"} and published(tmp_path) == journal["files"]
