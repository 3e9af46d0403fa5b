import io
import re
import sys

import pytest

from tests.report.logs import HOSTILE, task
from tokenmill import TokenmillWarning
from tokenmill.core.kernels.jit import kernel
from tokenmill.core.progress.displays import Lines, function_listener, terminal_listener
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.timings import StageLog
from tokenmill.units import MB


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


class Clock:
    now = 0

    def __call__(self):
        return self.now


def work(task):
    task.advance(10, 5 * MB)
    return {}


def steps(number, size, stage="count"):
    return [
        Step(f"shard {index}", f"key-{index}", work, size, "tokens" if stage == "train" else "bytes")
        for index in range(number)
    ]


def count_shards(run, listener):
    run = Run(run.workspace, run.budget, listener=listener)
    with run.stage("count"):
        run.execute(steps(4, 5 * MB))


@pytest.fixture
def lines():
    return Lines(clock=Clock())


def test_rate_and_time_left_leave_out_cached_shards(lines, capsys):
    planned = steps(4, 100 * MB)
    lines.stage_started("count")
    lines.planned(planned)
    lines.step_finished(planned[0], task(cached=True))
    lines.clock.now = 5
    lines.advanced(50 * MB)
    assert capsys.readouterr().err == ""
    lines.clock.now = 10
    lines.advanced(50 * MB)
    lines.advanced(0)
    assert capsys.readouterr().err == (
        "count: 33% of 300.0 MB, 10.0 MB/s, about 20.0 s left, 1 of 4 steps, 1 step from the cache\n"
    )


def lines_of(lines, capsys, stage, size, advances):
    lines.stage_started(stage)
    lines.planned(steps(1, size, stage))
    for lines.clock.now, amount in advances:
        lines.advanced(amount)
    return capsys.readouterr().err.splitlines()


def test_there_is_no_estimate_until_the_pace_is_steady(lines, capsys):
    """Training learns its first tokens slowly, and then ever faster."""
    slow_start = [(5, 10), (10, 10), (15, 200), (20, 3000)]
    assert lines_of(lines, capsys, "train", 32768, slow_start) == [
        "train: 0% of 32,768 tokens, 10.0 s so far",
        "train: 10% of 32,768 tokens, 20.0 s so far",
    ]
    lines.stage_finished(StageLog("train", 0, wall_seconds=21))
    assert capsys.readouterr().err == "train: 3,220 tokens in 21.0 s\n"


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        (10 * MB, "10.0 MB done, still working, 10.0 s so far"),
        (10 * MB - 1, "99% of 10.0 MB, 1000.0 kB/s, 10.0 s so far"),
    ],
)
def test_a_stage_that_is_still_working_never_looks_finished(lines, capsys, amount, expected):
    assert lines_of(lines, capsys, "merge", 10 * MB, [(1, amount), (10, 0)]) == [f"merge: {expected}"]


def test_a_command_writes_plain_lines_to_a_log(run, capsys):
    with terminal_listener() as listener:
        with listener.waiting("Starting Prefect"):
            listener.warned("a\x1b[2J[red]b")
        count_shards(run, listener)
    out, err = capsys.readouterr()
    assert out == "" and err.splitlines()[:2] == ["Starting Prefect", r"Warning: a\x1b[2J[red]b"]
    assert err.splitlines()[-1].startswith("count: 20.0 MB in ")


def test_a_command_draws_bars_in_a_terminal(run, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with terminal_listener() as listener, listener.waiting(f"for {HOSTILE}\x07"):
        count_shards(run, listener)
        listener.warned(f"{HOSTILE}\x1b]0;title\x07")
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", terminal.getvalue())
    assert re.search(r"count +━+ 20\.0 MB in ", shown)
    assert f"for {HOSTILE}" in shown and rf"Warning: {HOSTILE}\x1b]0;title\x07" in shown
    assert "\x07" not in shown and sys.stderr is terminal


@pytest.mark.parametrize(
    ("stream", "progress", "expected"),
    [
        (io.StringIO, None, ""),
        (io.StringIO, True, "count: 20.0 MB"),
        (Terminal, None, "━"),
        (Terminal, False, ""),
        (Notebook, None, "\rcount    " + "█" * 20),
    ],
)
def test_functions_show_progress_where_it_is_wanted(run, monkeypatch, stream, progress, expected):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", output := stream())
    with function_listener(progress) as listener:
        count_shards(run, listener)
    assert expected in output.getvalue() if expected else output.getvalue() == ""


def test_compiling_is_charged_to_its_stage(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_KERNEL_CACHE", str(tmp_path))
    with function_listener(None) as listener:
        run = Run(run.workspace, run.budget, listener=listener)
        with run.stage("count") as count:
            run.execute([Step("shard", "key", lambda task: {"sum": kernel(lambda: 1 + 1)()})])
        with run.stage("merge") as merge:
            pass
    assert 0 < count.compile_seconds <= count.wall_seconds and not merge.compile_seconds


def test_a_functions_warning_points_at_the_users_line(run):
    with pytest.warns(TokenmillWarning, match="too few words") as caught, function_listener(None) as listener:
        Run(run.workspace, run.budget, listener=listener).warn("too few words")
    assert caught[0].filename == __file__
