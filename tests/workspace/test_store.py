import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.workspace.steps import doing, write, writing
from tokenmill.core.workspace import store
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback, Step, on_stop
from tokenmill.core.workspace.store import Workspace
from tokenmill.errors import TokenmillError


@pytest.fixture
def space(workspace):
    return Workspace.open(workspace)


def test_a_step_is_built_once_and_leaves_only_its_result(space):
    first, second = space.complete(writing()), space.complete(writing())
    assert (first.cached, second.cached) == (False, True)
    assert second.path("data").read_bytes() == b"hello"
    assert (second.facts, second.timing.rows, second.timing.bytes) == ({"size": 5}, 1, 5)
    assert not [*(space.root / "partial").iterdir(), *(space.root / "locks").iterdir()]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "data").unlink(),
        lambda folder: (folder / "data").write_bytes(b"hel"),
        lambda folder: ((folder / "data").write_bytes(b"jello"), os.utime(folder / "data", (1, 1))),
        lambda folder: (folder / "record.json").write_text('{"stage": "cou'),
        lambda folder: (folder / "record.json").write_bytes(b"\xff\x00"),
    ],
    ids=["deleted", "cut short", "edited", "record cut short", "record garbled"],
)
def test_a_damaged_result_is_rebuilt(space, damage):
    damage(space.complete(writing()).folder)
    record = space.complete(writing())
    assert not record.cached and record.path("data").read_bytes() == b"hello"


def test_a_touched_or_copied_result_stays_cached(space):
    os.utime(space.complete(writing()).path("data"), (1, 1))
    assert space.complete(writing()).cached


def test_verify_finds_an_edit_that_kept_the_size_and_time(space):
    record = space.complete(writing())
    record.path("data").write_bytes(b"jello")
    os.utime(record.path("data"), ns=(0, record.files["data"].mtime_ns))
    assert space.load(writing())
    assert not Workspace(space.root, verify=True).load(writing())


def test_after_a_reboot_a_file_that_never_reached_the_disk_is_made_again(space, monkeypatch):
    whole, lost = space.complete(writing(b"whole")), space.complete(writing())
    lost.path("data").write_bytes(bytes(5))
    os.utime(lost.path("data"), ns=(0, lost.files["data"].mtime_ns))
    monkeypatch.setattr(store, "_BOOT_TIME", time.time() + 1)
    assert space.complete(writing(b"whole")).timing == whole.timing
    assert space.complete(writing()).path("data").read_bytes() == b"hello"


@pytest.mark.parametrize("exists", [False, True])
def test_the_default_workspace_is_private_and_a_named_one_follows_the_umask(tmp_path, monkeypatch, exists):
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual/file").touch()
    if exists:
        (tmp_path / "tokenmill").mkdir()
        (tmp_path / "tokenmill").chmod(0o775)
    monkeypatch.setenv("TOKENMILL_WORKSPACE", str(tmp_path / "team"))
    assert Workspace.open().root.stat().st_mode == (tmp_path / "usual").stat().st_mode
    monkeypatch.delenv("TOKENMILL_WORKSPACE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Workspace.open(tmp_path / "named").root.stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert Workspace.open().root.stat().st_mode & 0o777 == 0o700
    linked_into_outputs = Workspace.open().complete(writing()).path("data")
    assert linked_into_outputs.stat().st_mode == (tmp_path / "usual/file").stat().st_mode


def test_ctrl_c_interrupts_one_call_and_does_not_wait_for_another(run):
    interrupted, freed, began = threading.Event(), threading.Event(), threading.Barrier(2)

    def listening(task):
        with on_stop(interrupted.set):
            began.wait()
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait()
        return {}

    def deaf(task):
        began.wait()
        freed.wait()
        return {}

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), run.stage("count"):
        run.execute([doing(listening, "listening"), doing(deaf, "deaf")])
    signal.signal(signal.SIGINT, earlier)
    assert interrupted.is_set() and not run.workspace.load(doing(listening, "listening"))
    freed.set()


def test_of_many_that_want_one_step_one_builds_it(space):
    builds = []

    def work(task):
        builds.append(1)
        time.sleep(0.05)
        return write(b"x", task)

    with ThreadPoolExecutor(6) as pool:
        records = list(pool.map(space.complete, [doing(work)] * 6))
    assert len(builds) == 1 and sorted(record.cached for record in records) == [False] + [True] * 5


def test_a_stopped_run_does_not_wait_for_a_lock(space):
    step, progress = writing(), ProgressCallback()
    with space.locked(f"{step.stage}-{step.key}"), pytest.raises(Cancelled):
        threading.Timer(0.05, progress.stop.set).start()
        space.complete(step, progress)


def test_a_failure_stops_the_other_steps_and_keeps_the_finished_ones(run):
    def fail(task):
        raise TokenmillError("wrong column")

    def endless(task):
        while True:
            task.advance()
            time.sleep(0.01)

    with pytest.raises(TokenmillError, match="wrong column"), run.stage("count"):
        run.execute([doing(endless, "endless"), writing(), doing(fail)])
    assert run.workspace.load(writing())
    assert not list((run.workspace.root / "partial").iterdir())


def test_a_cached_step_repeats_its_warnings(run):
    step = doing(lambda task: task.warn("careful") or {})
    run.workspace.complete(step)
    with run.stage("count") as stage:
        run.execute([step])
    assert run.log.warnings == ["careful"] and stage.records[0].cached and stage.peak_memory_bytes > 0


def test_a_workspace_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TokenmillError, match="Cannot write to .*file.*--workspace"):
        Workspace.open(tmp_path / "file")


def test_a_fault_that_only_quotes_a_full_disk_is_not_taken_for_one(space):
    def work(task):
        raise TokenmillError(f"Line 3 is malformed: {os.strerror(errno.ENOSPC)}")

    with pytest.raises(TokenmillError, match="^Line 3"):
        space.complete(doing(work))


def test_a_file_that_is_hashed_as_it_is_written_passes_verification(tmp_path):
    def work(task):
        for pieces in ([b"abandoned"], [b"small", bytes(100_000), memoryview(b"end")]):
            with task.create("large") as file:
                file.writelines(pieces)
        return {}

    step = Step("shard", "key", work, stage="count")
    assert Workspace.open(tmp_path).complete(step).files["large"].size == 100_008
    assert Workspace.open(tmp_path, verify=True).load(step)
