"""Nothing wrong is ever stored as done: not from a source that changes, and not in a record that is damaged."""

import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from tests.sources.places import parquet_bytes
from tests.workspace.steps import doing, write, writing
from tokenmill.core.workspace import source_files
from tokenmill.core.workspace.records import read_record
from tokenmill.core.workspace.source_files import SourceFile, Stamp, stamp_of
from tokenmill.core.workspace.steps import StepContext
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.sources import fingerprints
from tokenmill.errors import TokenmillError

TEXTS = [f"document {number:04} of the corpus" for number in range(600)]
WRITERS = {
    "txt": lambda texts: "\n".join(texts).encode(),
    "csv": lambda texts: "\n".join(["text", *texts]).encode(),
    "jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n" for text in texts).encode(),
    "parquet": lambda texts: parquet_bytes(pa.table({"text": texts}), compression="none"),
}


def edit_in_place(path, other):
    """With its size and its time of modification as they were, as `rsync --inplace --times` leaves a file."""
    stat = path.stat()
    path.write_bytes(other)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CHANGES = {
    "cut": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path, other: path.write_bytes(b""),
    "grown": lambda path, other: path.write_bytes(path.read_bytes() + other),
    "edited": edit_in_place,
    "replaced": lambda path, other: (path.with_name(".new").write_bytes(other), path.with_name(".new").replace(path)),
    "removed": lambda path, other: path.unlink(),
}


def selected(source, out, **options):
    tokenmill.select(source, out, workers=1, shard_size="8KB", **options)
    return pq.read_table(sorted(out.glob("*.parquet")))["text"].to_pylist()


@settings(max_examples=30)
@given(
    kind=st.sampled_from(list(WRITERS)),
    change=st.sampled_from(list(CHANGES)),
    moment=st.floats(0, 1, exclude_max=True),
    undone_after=st.sampled_from([None, 1, 3]),
    deduplicate=st.booleans(),
)
def test_a_source_that_changes_at_any_moment_never_spoils_a_rerun(kind, change, moment, undone_after, deduplicate):
    """The moments are those at which a run hashes, starts a step or gets on with one."""
    content, other = WRITERS[kind](TEXTS), WRITERS[kind]([text.upper() for text in TEXTS])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        root, passed, events = Path(folder), [], {}
        source = root / f"a.{kind}"

        def with_events(function):
            def call(*arguments, **options):
                events.pop(len(passed), lambda: None)()
                passed.append(function)
                return function(*arguments, **options)

            return call

        hooks = (fingerprints, "make_key"), (Workspace, "load"), (StepContext, "__init__"), (StepContext, "advance")
        for owner, name in hooks:
            patch.setattr(owner, name, with_events(getattr(owner, name)))
        patch.setattr(fingerprints, "_SETTLE_NS", 0)  # so that hashes are remembered, as those of older files are
        source.write_bytes(content)
        patch.setenv("TOKENMILL_WORKSPACE", str(root / "rehearsal"))
        assert selected(source, root / "first", deduplicate=deduplicate) == TEXTS
        turn = len(passed) + int(moment * len(passed))
        events[turn] = lambda: CHANGES[change](source, other)
        if undone_after:
            events[turn + undone_after] = lambda: source.write_bytes(content)
        patch.setenv("TOKENMILL_WORKSPACE", str(root / "workspace"))
        options = {"deduplicate": deduplicate}
        try:
            assert selected(source, root / "out", **options) == TEXTS
        except TokenmillError as error:
            assert str(error).startswith((f"{source} changed while", f"{source} was removed while"))
        assert turn not in events
        events.clear()
        source.write_bytes(content)
        assert selected(source, root / "out", **options) == TEXTS
        source.write_bytes(other)
        assert selected(source, root / "out", **options) == [text.upper() for text in TEXTS]


def test_a_step_whose_input_has_changed_stores_nothing(workspace, tmp_path):
    (path := tmp_path / "a.txt").write_text("one")
    file = SourceFile(path, "a.txt", 3, 0, stamp=stamp_of(path.stat()))
    step = doing(lambda context: path.write_text("three") and write(b"wrong", context))
    with pytest.raises(TokenmillError, match="^a.txt changed while"):
        Workspace.open(workspace).complete(replace(step, inputs=(file,)))
    assert not list(workspace.rglob("record.json"))


def test_a_file_system_that_keeps_whole_seconds_is_waited_for(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    now = time.time_ns() // 10**9 * 10**9
    for changed in (now - 5 * 10**9, now + 3600 * 10**9, now):
        source_files.wait_until_stamps_tell([Stamp(changed, changed, 1)])
    assert len(pauses) == 1 and 0 < pauses[0] <= 2


def test_no_flipped_bit_in_a_record_goes_unnoticed(workspace):
    record = Workspace.open(workspace).complete(writing())
    content = record.path("record.json").read_bytes()
    assert read_record(content).facts == record.facts
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        assert read_record(bytes(damaged)) is None


def as_first_format(record):
    stored = json.loads(record.path("record.json").read_bytes()) | {"format_version": 1}
    del stored["checksum"], stored["checked"]
    record.path("record.json").write_text(json.dumps(stored))


def as_made_from_the_first_format(record):
    record.path("record.json").write_bytes(record.model_copy(update={"checked": False}).stored())


@pytest.mark.parametrize("age", [as_first_format, as_made_from_the_first_format])
def test_what_was_stored_without_the_check_is_redone_once(run, age):
    age(run.workspace.complete(writing()))
    assert [run.workspace.complete(writing()).cached for _ in range(2)] == [False, True]
