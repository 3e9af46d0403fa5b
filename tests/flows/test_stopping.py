"""However a run is stopped, Prefect ends up with its true state."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.flows.support import VICTIMS, eventually, holding_a_step, is_gone, write_corpus
from tokenmill.core.workspace.steps import Step
from tokenmill.flows.session import _Scribe
from tokenmill.runners.transcripts import Transcript, TranscriptWriter

pytestmark = pytest.mark.slow

JOB = ("train", "corpus", "--vocab-size", 400)


@pytest.fixture
def stuck_command(server, forked, workspace, tmp_path):
    """Starts a command that waits in its train task. Gives its run, and the future of its outcome."""

    @contextmanager
    def start(**env):
        write_corpus(tmp_path / "corpus", [0], documents=5)
        assert forked.command(*JOB, "--workspace", "earlier", "--out", "earlier-out", cwd=tmp_path).returncode == 0
        with ThreadPoolExecutor() as pool, holding_a_step(workspace, "train", tmp_path / "earlier"):
            eventually(
                lambda: not server.post("/task_runs/count", task_runs={"state": {"type": {"any_": ["RUNNING"]}}})
            )
            outcome = pool.submit(forked.command, *JOB, cwd=tmp_path, env=env)
            yield {"id": server.running_task("train")["flow_run_id"]}, outcome

    return start


def test_cancel_in_the_ui_stops_a_command(server, stuck_command, tmp_path):
    with stuck_command() as (run, outcome):
        eventually(lambda: [bar for bar in server.of_run("artifacts", run) if bar["description"].startswith("train: ")])
        server.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
        done = outcome.result(60)
    assert done.returncode == 130 and done.stderr.splitlines()[-1].startswith("Cancelled in Prefect.")
    assert server.state_of(run) == "CANCELLED" and not (tmp_path / "out").exists()
    eventually(lambda: server.task_states(run) == {"COMPLETED", "CANCELLED"}, 60)


@pytest.mark.system
def test_the_ui_shows_a_rounded_progress_and_delete_stops_a_command_cleanly(server, stuck_command, page, tmp_path):
    with stuck_command() as (run, outcome):
        [bar] = eventually(lambda: server.of_run("artifacts", run))
        page.goto(f"{server.url}/v2/artifacts/artifact/{bar['id']}")
        page.get_by_text(re.compile(r"(?<![\d.])\d+%")).first.wait_for()
        server.choose(page, run, "Delete")
        done = outcome.result(60)
    assert done.returncode == 130 and done.stderr.splitlines()[-1].startswith("Deleted in Prefect.")
    assert "Traceback" not in done.stderr and not (tmp_path / "out").exists()
    eventually(lambda: not list(Path(server.env["PREFECT_HOME"]).glob("tokenmill/transcripts/*.jsonl")))


def test_progress_is_a_whole_number(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.flows.session._PROGRESS_SECONDS", 0.01)
    with closing(TranscriptWriter(transcript := Transcript.new(tmp_path))) as writer:
        scribe = _Scribe(writer)
        scribe.stage_started("count")
        scribe.planned([Step("a", "a", dict, size=7)])
        scribe.advanced(1)
        with scribe.noting_progress():
            assert eventually(transcript.new_entries)[0].percent == 14


def test_a_paused_command_waits_until_it_is_resumed(server, stuck_command, tmp_path):
    with stuck_command() as (run, outcome):
        server.post(f"/flow_runs/{run['id']}/set_state", state={"type": "PAUSED"})
        eventually(lambda: "Paused in Prefect" in str(server.of_run("logs", run)))
        server.post(f"/flow_runs/{run['id']}/resume")
    assert outcome.result(60).returncode == 0 and server.state_of(run) == "COMPLETED"


def test_a_signal_that_lands_inside_a_lock_is_no_failure(server, forked, tmp_path):
    write_corpus(tmp_path / "corpus", [0], documents=5)
    done = forked.call(f"{VICTIMS}:command_interrupted_inside_a_lock", "select", "corpus", cwd=tmp_path)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert server.last_run()["state_type"] == "CRASHED"


@pytest.mark.parametrize("whose", ["tokenmill's", "the user's"])
def test_a_killed_command_becomes_crashed(server, forked, stuck_command, tmp_path, whose):
    """To a command with another home, our server is as foreign as any."""
    foreign = server.settings | {"PREFECT_HOME": str(tmp_path / "home")}
    with stuck_command(**({} if whose == "tokenmill's" else foreign)) as (run, outcome):
        helpers = forked.child().children()
        assert len(helpers) == (whose == "the user's")
        forked.child().kill()
        outcome.result(60)
    eventually(lambda: server.state_of(run) == "CRASHED" and server.task_states(run) == {"COMPLETED", "CRASHED"}, 120)
    eventually(lambda: all(map(is_gone, helpers)))
