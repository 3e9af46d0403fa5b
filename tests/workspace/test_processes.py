"""Steps in worker processes give what they give on threads, and no process outlives its run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from functools import partial

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tests.chats import assistant, chat_tokenizer, user, write_rows
from tests.texts import sample_texts
from tests.workspace import steps
from tokenmill import TokenmillError
from tokenmill.core.workspace import step_processes
from tokenmill.core.workspace.budget import (
    COMPILED,
    LEAST_WORKER_BYTES,
    LIBRARY_BYTES,
    PYTHON,
    Pace,
    plan_budget,
)
from tokenmill.core.workspace.run import Listener, Run
from tokenmill.core.workspace.store import Workspace
from tokenmill.units import GB, MB

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
EAGER = Pace(threads=1, least_bytes=0)
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def execute(*works, pace=EAGER, workers=2, listener=None):
    with Run(Workspace.open(), plan_budget(64 * GB, workers), listener=listener) as run, run.stage("count"):
        return run, run.execute([replace(steps.doing(work, str(at)), pace=pace) for at, work in enumerate(works)])


def processes_of(records):
    return {int(record.timing.worker.partition("/")[0]) for record in records}


def test_progress_warnings_and_times_come_back():
    class Progress(Listener):
        amounts = []
        advanced = amounts.append

    with pytest.warns(UserWarning, match="from a library"):
        run, records = execute(steps.busy, steps.busy, listener=Progress())
    assert len(processes_of(records) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, processes_of(records)))
    assert [record.path("data").read_bytes() for record in records] == [b"done"] * 2
    assert sum(Progress.amounts) == sum(record.timing.bytes for record in records) > 0 and len(Progress.amounts) > 2
    assert run.log.warnings == ["from a step"]
    assert all(0.3 <= record.timing.cpu_seconds < record.timing.wall_seconds + 0.05 for record in records)
    assert run.log.stages["count"].cpu_seconds > 0.6


def test_many_workers_share_processes_of_a_few_threads():
    with warnings.catch_warnings(action="ignore"):
        _, records = execute(*[steps.busy] * 6, pace=Pace(threads=3, least_bytes=0), workers=6)
    assert len(processes_of(records) - {os.getpid()}) == 2
    assert len({record.timing.worker for record in records}) == 6


@pytest.mark.parametrize(
    "work, error, message",
    [
        (partial(steps.fail, TokenmillError("Mend it.")), TokenmillError, "^Mend it.$"),
        (partial(steps.fail, OSError(28, "No space left on device")), TokenmillError, "--workspace"),
        (partial(steps.fail, KeyError("ours")), KeyError, "(?s)ours.*steps.py.*in fail"),
        (steps.die, TokenmillError, "The process that worked on 1 ended with status -9"),
    ],
)
def test_a_failure_ends_the_other_steps_and_leaves_nothing(work, error, message, workspace, tmp_path):
    before = psutil.Process().children()
    with pytest.raises(error, match=message):
        execute(partial(steps.hold_the_gil, tmp_path), work)
    assert psutil.Process().children() == before and not list((workspace / "partial").iterdir())


def test_little_work_and_cached_work_start_no_process(monkeypatch):
    works = [partial(steps.write, b"a")] * 2
    monkeypatch.setattr(step_processes, "ProcessPool", None)
    assert processes_of(execute(*works, pace=PYTHON)[1]) == {os.getpid()}
    assert all(record.cached for record in execute(*works)[1])


@pytest.mark.parametrize("program", [shutil.which("false"), "/no/such/python"])
def test_threads_do_the_work_where_no_process_can_start(monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    assert processes_of(execute(*[partial(steps.write, b"a")] * 4)[1]) == {os.getpid()}


UNGUARDED = """
import sys
from functools import partial
from pathlib import Path
sys.path.append(str(Path.cwd()))
from tests.workspace import steps
from tokenmill.core.workspace.budget import Pace, plan_budget
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.store import Workspace

work = partial(steps.hold_the_gil, Path(sys.argv[1]))
with Run(Workspace.open(), plan_budget(None, 2)) as run, run.stage("count"):
    run.execute([Step(key, key, work, pace=Pace(1, 0)) for key in "ab"])
"""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_the_processes_end_with_the_run_even_inside_a_call_that_holds_the_gil(tmp_path, sent):
    command = [sys.executable, "-c", UNGUARDED, tmp_path]
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, process_group=0, preexec_fn=restore) as parent:
        while len(marks := list(tmp_path.iterdir())) < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        workers = [psutil.Process(int(mark.name)) for mark in marks]
        os.killpg(parent.pid, sent)
        complaints = parent.communicate(timeout=30)[1]  # the workers hold this pipe too
    assert complaints.count(b"Traceback") == (sent == signal.SIGINT)
    for worker in psutil.wait_procs(workers, 0.5)[1]:
        assert worker.status() == psutil.STATUS_ZOMBIE


@given(
    st.integers(700 * MB, 300 * GB),
    st.integers(1, 200),
    st.sampled_from([PYTHON, COMPILED, PYTHON.with_tokenizer(" " * 9 * MB)]),
)
def test_the_budget_covers_every_process(memory, workers, pace):
    budget = plan_budget(memory, workers)
    share, processes = budget.per_worker_at(pace), budget.processes(pace)
    assert share >= LEAST_WORKER_BYTES and LIBRARY_BYTES + budget.workers * share <= memory
    assert LIBRARY_BYTES + processes * pace.process_bytes + budget.workers_in_processes(pace) * share <= memory


def in_processes(monkeypatch):
    """However little there is to do."""
    deciding = step_processes.StepProcesses._deciding_pace

    def eager(self, steps):
        return deciding(self, [replace(step, size=100 * GB) for step in steps])

    monkeypatch.setattr(step_processes.StepProcesses, "_deciding_pace", eager)


def outcome(folder):
    """The files, and the stages that used other processes."""
    files = [path for part in ("dataset", "tokenizer") for path in sorted((folder / part).rglob("*")) if path.is_file()]
    stages = json.loads((folder / "report.json").read_text())["stages"]
    workers = {stage["name"]: {task["worker"].partition("/")[0] for task in stage["task_list"]} for stage in stages}
    moved = {name for name, own in workers.items() if own - {str(os.getpid())}}
    return {path.relative_to(folder): path.read_bytes() for path in files}, moved


def test_one_file_of_chats_spreads_over_processes_with_the_same_result(tmp_path, monkeypatch):
    rows = [{"messages": [user(f"Question {at % 700}"), assistant(f"Answer {at % 700}")]} for at in range(1000)]
    write_rows(source := tmp_path / "a.jsonl", [*rows, {"messages": [user("No answer")]}, {"messages": "broken"}])
    settings = {"chat": "messages", "shard_size": "30KB", "on_error": "skip", "deduplicate": True, "progress": False}
    tokenize = partial(tokenmill.tokenize, source, chat_tokenizer(), workers=2, **settings)
    first = tokenize(tmp_path / "threads", workspace=tmp_path / "first")
    in_processes(monkeypatch)
    second = tokenize(tmp_path / "processes", workspace=tmp_path / "second")
    files, moved = outcome(tmp_path / "threads")
    assert not moved and first.dropped == second.dropped == {"malformed": 2, "duplicate": 300}
    assert outcome(tmp_path / "processes") == (files, {"select", "split", "tokenize"})


@pytest.mark.slow
def test_a_large_machine_gets_the_same_result_from_its_processes(tmp_path, monkeypatch):
    write_rows(source := tmp_path / "a.jsonl", [{"text": text} for text in sample_texts()])
    settings = {"vocab_size": 600, "near_duplicates": 0.8, "mask": "email", "validation": 0.1, "progress": False}
    run = partial(tokenmill.run, source, shard_size=source.stat().st_size // 12, memory="64GB", **settings)
    run(tmp_path / "threads", workspace=tmp_path / "first", workers=2)
    in_processes(monkeypatch)
    run(tmp_path / "processes", workspace=tmp_path / "second", workers=2 * COMPILED.threads)
    files, moved = outcome(tmp_path / "processes")
    assert files == outcome(tmp_path / "threads")[0]
    assert moved >= {"select", "clean", "split", "mask", "count", "tokenize"}


@pytest.mark.slow
def test_tokenizing_in_one_pass_moves_too(tmp_path, monkeypatch):
    write_rows(source := tmp_path / "a.jsonl", [{"text": text} for text in sample_texts()])
    settings = {"shard_size": source.stat().st_size // 12, "memory": "64GB", "progress": False}
    tokenize = partial(tokenmill.tokenize, source, chat_tokenizer(), **settings)
    tokenize(tmp_path / "threads", workspace=tmp_path / "first", workers=2)
    in_processes(monkeypatch)
    tokenize(tmp_path / "processes", workspace=tmp_path / "second", workers=2 * COMPILED.threads)
    assert outcome(tmp_path / "processes") == (outcome(tmp_path / "threads")[0], {"tokenize"})
