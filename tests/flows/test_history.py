"""Runs with no server leave a transcript. `tokenmill ui` shows them all afterwards."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from subprocess import PIPE
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.flows.support import (
    TOKENMILL,
    VICTIMS,
    background,
    environment,
    eventually,
    holding_a_step,
    is_gone,
    results,
    states,
    ui,
    work_done,
    write_corpus,
)
from tokenmill.runners.server import ServerAddress, running_ui
from tokenmill.runners.transcripts import Answer, RunBegan, TaskBegan, Transcript, TranscriptWriter

FILES = 20  # more events than the server records in one batch
MARKUP = "<img src=x onerror=ran=1> [a](b) **c**"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The first run on a machine."""
    folder = tmp_path_factory.mktemp("history")
    corpus = folder / "corpus"
    write_corpus(corpus, range(FILES), documents=2)
    (corpus / "0.jsonl").rename(corpus / f"{MARKUP}.jsonl")
    (corpus / f"{MARKUP}.png").touch()  # named in a warning
    env = environment(folder / "prefect", PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{folder}/own.db")
    words = [*TOKENMILL, "run", "corpus", "--vocab-size", "400", "--workspace", "workspace"]
    began = time.time()
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, env=env, done=done, out=folder / "out", began=began, ended=time.time())


def test_a_run_without_a_server_makes_no_database(first):
    assert "Prefect" not in first.done.stdout + first.done.stderr and not list(first.folder.rglob("*.db"))


def test_a_home_that_cannot_be_written_to_stops_no_run(first, forked, tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    env = {"PREFECT_HOME": str(tmp_path / "a.txt/home")}
    done = forked.call(f"{VICTIMS}:command_without_prefect_loaded", "select", "a.txt", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr


def status_of(url, auth=None):
    return httpx.post(f"{url}/api/flow_runs/count", json={}, auth=auth, trust_env=False, timeout=60).status_code


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_command_leaves_no_process_and_keeps_its_shards(first, forked, workspace, tmp_path, sent, status):
    corpus = shutil.copytree(first.folder / "corpus", tmp_path / "stopped", ignore=lambda _, names: sorted(names)[3:])
    options = {"vocab_size": 400, "workspace": tmp_path / "undisturbed"}
    assert forked.call(f"{VICTIMS}:run", corpus, tmp_path / "expected", options).returncode == 0
    out = shutil.copytree(first.out, tmp_path / "out")
    words = ["run", corpus, "--vocab-size", 400, "--workspace", workspace, "--workers", 2, "--out", out]
    with (
        holding_a_step(workspace, "tokenize", tmp_path / "undisturbed"),
        background(*TOKENMILL, *words, env=first.env, stdout=PIPE, stderr=PIPE) as process,
    ):
        eventually(lambda: len(list(workspace.glob("tokenize/*"))) == 2)
        children = process.children(recursive=True)
        # The system may hand a signal to any thread. On Linux, the id of one asks for that one.
        os.kill(process.threads()[1].id if sys.platform == "linux" else process.pid, sent)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == status and "Traceback" not in errors
        assert eventually(lambda: all(map(is_gone, children)))
    assert results(out) == results(first.out)
    assert forked.call(f"{VICTIMS}:run", corpus, out, {"vocab_size": 400}).returncode == 0
    assert work_done(out) == {"tokenize": 1, "evaluate": 1}
    assert results(out) == results(tmp_path / "expected")


def test_ctrl_c_ends_a_command_whose_function_holds_the_gil(first, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 60 + "!")
    (tmp_path / "slow.py").write_text("import re\ndef fix(text):\n open('began', 'w')\n re.match('(a+)+$', text)")
    words = ["select", "a.txt", "--transform", "slow.py:fix", "--workspace", "workspace"]
    with background(*TOKENMILL, *words, env=first.env, cwd=tmp_path, stderr=PIPE) as process:
        eventually(lambda: (tmp_path / "began").exists() or process.poll())
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 130 and errors.splitlines()[-1].startswith("Interrupted.")
        assert eventually(lambda: all(map(is_gone, children)))


def test_a_password_in_the_users_profile_wins_and_is_not_printed(first):
    (profiles := first.folder / "profiles.toml").write_text(
        'active = "mine"\n[profiles.mine]\nPREFECT_SERVER_API_AUTH_STRING = "me:secret"'
    )
    env = first.env | {"PREFECT_PROFILES_PATH": str(profiles)}
    with background(*TOKENMILL, "ui", "--port", 0, env=env, stdout=PIPE) as process:
        url = process.stdout.readline().split()[-1]
        assert process.stdout.readline() == "Password: the one that you have set for Prefect\n"
        assert (status_of(url), status_of(url, ("me", "secret"))) == (401, 200)


def test_the_address_of_a_ui_without_a_password_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    (tmp_path / "tokenmill").mkdir()
    stored = {"format_version": 1, "url": "http://ui", "pid": os.getpid(), "started": psutil.Process().create_time()}
    (tmp_path / "tokenmill/ui.json").write_text(json.dumps(stored))
    assert running_ui() == ServerAddress("http://ui", None)


@pytest.fixture(scope="module")
def server(first):
    """Started only now: the commands above must find none."""
    with ui(first.env) as running:
        eventually(lambda: not list(first.folder.glob("prefect/tokenmill/transcripts/*.jsonl")))
        yield running


def test_the_ui_spares_the_users_database(first, server):
    assert not (first.folder / "own.db").exists() and not (first.folder / "prefect/prefect.db").exists()


def test_the_ui_listens_on_the_loopback_alone_and_only_once(first, server):
    child = server.process()
    assert [c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    again = subprocess.run([*TOKENMILL, "ui", "--port", "0"], env=first.env, capture_output=True, text=True)
    assert again.stdout == f"The Prefect UI is already running at {server.url}\nPassword: {server.password}\n"


def test_the_ui_sleeps_while_it_has_nothing_to_do(server):
    def are_asleep():
        time.sleep(0.005)
        return all(child.status() == psutil.STATUS_SLEEPING for child in psutil.Process(server.pid).children())

    eventually(lambda: all(are_asleep() for _ in range(10)))


def test_only_the_user_can_learn_the_password(first, server):
    history, child = first.folder / "prefect/tokenmill", server.process()
    assert status_of(server.url) == 401 and server.password not in " ".join(child.cmdline())
    holders = [path for path in history.glob("*.*") if server.password.encode() in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o077) for path in holders] == [("ui.json", 0)]
    assert history.stat().st_mode & 0o077 == 0


def test_the_ui_starts_with_no_stopped_command_shown_as_running(server):
    assert len(server.flow_runs()) > 1
    for run in server.flow_runs()[1:]:
        assert run["state_type"] == "CRASHED" and "RUNNING" not in server.task_states(run)


def test_no_task_run_was_lost(first, server):
    run = server.flow_runs()[0]
    assert (run["name"], run["state_name"]) == ("run corpus, 400 tokens like gpt2", "Completed")
    tasks = server.of_run("task_runs", run)
    counts = {
        "select": FILES,
        "count": FILES,
        "merge": work_done(first.out)["merge"],
        "train": 1,
        "tokenize": FILES,
        "evaluate": 1,
    }
    assert states(tasks) == {(stage, "Completed"): n for stage, n in counts.items()} | {
        ("download", "Skipped"): 1,
        ("publish", "Written"): 1,
    }
    assert {"count corpus/7.jsonl", f"select corpus/{MARKUP}.jsonl"} <= {t["name"].split(" · ")[0] for t in tasks}


def test_a_run_has_the_times_of_its_work_although_prefect_heard_of_it_later(first, server):
    def span(item):
        start, end = (datetime.fromisoformat(item[name]).timestamp() for name in ("start_time", "end_time"))
        assert item["total_run_time"] == pytest.approx(end - start, abs=0.001)
        return start, end

    run = server.flow_runs()[0]
    start, end = span(run)
    assert first.began < start < end < first.ended
    tasks = {task["id"]: task for task in server.of_run("task_runs", run)}
    for task in tasks.values():
        assert start <= span(task)[0] <= span(task)[1] <= end
        assert all(span(tasks[used["id"]])[1] <= span(task)[0] for used in task["task_inputs"].get("wait_for", []))
    assert sum(len(task["task_inputs"].get("wait_for", [])) for task in tasks.values()) > 3 * FILES
    logged = [datetime.fromisoformat(log["timestamp"]).timestamp() for log in server.of_run("logs", run)]
    assert logged and start <= min(logged) and max(logged) < end + 0.01


def test_a_transcript_that_was_cut_off_or_half_relayed_gives_one_crashed_run(first, server):
    folder, half = first.folder / "prefect/tokenmill/transcripts", server.flow_runs()[-1]
    transcript = Transcript.new(folder)
    transcript.give(Answer(run_id=half["id"]))
    with closing(TranscriptWriter(transcript)) as writer:
        writer.write(RunBegan("run", "cut off", [], {}))
        writer.write(TaskBegan(1, "select", None, "select a", []))
        with open(transcript.path, "ab") as file:
            file.write(b'\0\0\n["TaskEnd')
    eventually(lambda: not transcript.path.exists())
    run = server.last_run()
    assert (run["name"], run["state_type"], server.task_states(run)) == ("cut off", "CRASHED", {"CRASHED"})
    assert half["id"] not in [other["id"] for other in server.flow_runs()]


@pytest.mark.system
def test_a_browser_opens_the_run_and_its_artifacts(server, page):
    page.goto(f"{server.url}/v2/runs/flow-run/{server.flow_runs()[0]['id']}?tab=Artifacts")
    for key, shown in {
        "tokenmill-stages": page.get_by_role("cell", name="tokenize"),
        "tokenmill-timeline": page.get_by_role("img", name="When each stage and task ran"),
        "tokenmill-advice": page.get_by_text(MARKUP),
    }.items():
        page.get_by_text(key).click()
        expect(shown.first).to_be_visible(timeout=120_000)
        assert page.evaluate("window.ran") is None
        if key == "tokenmill-timeline":  # its labels are of 13 px at its full width
            assert shown.evaluate("image => 13 * image.width / image.naturalWidth") >= 12
        page.go_back()
