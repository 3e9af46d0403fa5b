"""A job on a schedule, by `tokenmill serve` and by `prefect deploy` with a process worker."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.flows.support import (
    PREFECT,
    TOKENMILL,
    background,
    environment,
    eventually,
    holding_a_step,
    results,
    states,
    write_corpus,
)
from tests.flows.zygote import ROOT
from tokenmill.errors import TokenmillError
from tokenmill.flows.job_files import deployed_job, shown_in_form
from tokenmill.job import Job, make_job
from tokenmill.runners.environment import NO_TELEMETRY

EVERY_FIVE_SECONDS = "* * * * * */5"
POLLING = {"PREFECT_RUNNER_POLL_FREQUENCY": "2", "PREFECT_WORKER_QUERY_SECONDS": "2"}


def runs_of(server, deployment, *types):
    return server.flow_runs(
        deployments={"name": {"any_": [deployment]}}, flow_runs={"state": {"type": {"any_": types}}}
    )


def tasks_of_first_run(server, deployment, count):
    def ended():
        assert not runs_of(server, deployment, "FAILED", "CRASHED")
        return runs_of(server, deployment, "COMPLETED")

    run = eventually(ended)[0]
    assert run["auto_scheduled"]
    return states(server.finished_tasks(run, count))


@pytest.mark.slow
def test_serve_works_on_the_new_file_alone_and_never_runs_twice_at_once(command, server, workspace, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", range(3), documents=5)
    (tmp_path / "daily.yaml").write_text("sources: corpus\nvocab_size: 400")
    assert command("run", "corpus", "--vocab-size", 400, "--workspace", "by-hand", "--out", "expected").returncode == 0
    (corpus / "2.jsonl").unlink()
    assert command("run", "--config", "daily.yaml").returncode == 0
    write_corpus(corpus, [2], documents=5)

    words = ["serve", tmp_path / "daily.yaml", "--cron", EVERY_FIVE_SECONDS]
    with background(*TOKENMILL, *words, env=server.env | POLLING | {"TOKENMILL_WORKSPACE": str(workspace)}) as process:
        with holding_a_step(workspace, "merge", tmp_path / "by-hand"):
            eventually(lambda: runs_of(server, "daily", "RUNNING") and runs_of(server, "daily", "CANCELLED"))
            assert len(runs_of(server, "daily", "PENDING", "RUNNING")) == 1
        seen = tasks_of_first_run(server, "daily", 12)
        process.terminate()
        assert process.wait(60) == 0
    assert [seen[stage, state] for stage in ("select", "count") for state in ("Completed", "Cached")] == [1, 2, 1, 2]
    assert results(tmp_path / "out") == results(tmp_path / "expected")

    [deployment] = server.post("/deployments/filter", deployments={"name": {"any_": ["daily"]}})
    form = deployment["parameter_openapi_schema"]["definitions"]["Job"]["properties"]
    assert form.keys() == Job.model_fields.keys() and all(field["description"] for field in form.values())
    assert deployment["paused"]
    assert runs_of(server, "daily", "COMPLETED")[0]["name"] == "run corpus, 400 tokens like gpt2"


@pytest.mark.slow
def test_a_deployment_with_a_fixed_tokenizer_tokenizes_the_new_file_alone(command, server, workspace, tmp_path):
    folder = shutil.copytree(ROOT / "deployments", tmp_path / "deployments")
    settings = folder / "prefect.yaml"
    settings.write_text(settings.read_text().replace("0 2 * * *", EVERY_FIVE_SECONDS))
    corpus = write_corpus(tmp_path / "data/corpora/incoming", range(2), documents=5)
    assert command("train", corpus, "--vocab-size", 400, "--out", "out/sample").returncode == 0
    assert command("run", "--config", folder / "nightly.yaml").returncode == 0
    write_corpus(corpus, [2], documents=5)

    server.post("/work_pools/", name="tokenmill", type="process")
    env = server.env | POLLING | server.settings | {"TOKENMILL_WORKSPACE": str(workspace)}
    deploying = shutil.copytree(folder, tmp_path / "another-machine")
    subprocess.run([*PREFECT, "--no-prompt", "deploy", "--name", "nightly"], cwd=deploying, env=env, check=True)
    shutil.rmtree(deploying)
    assert str(tmp_path) not in str(server.post("/deployments/filter", deployments={"name": {"any_": ["nightly"]}}))
    env["TOKENMILL_JOBS"] = str(folder)
    with background(*PREFECT, "worker", "start", "--pool", "tokenmill", env=env, cwd=tmp_path):
        [started, *_] = eventually(lambda: runs_of(server, "nightly", "PENDING", "RUNNING", "COMPLETED"))
        server.client.post(f"/deployments/{started['deployment_id']}/pause_deployment").raise_for_status()
        seen = tasks_of_first_run(server, "nightly", 6)
    assert seen == {(s, state): n for s in ("select", "tokenize") for state, n in (("Completed", 1), ("Cached", 2))}
    assert len(list(tmp_path.glob("out/nightly/dataset/train/*.arrow"))) == 3


@pytest.mark.slow
def test_the_manuals_recipe_for_a_worker_runs_a_job_and_tells_of_a_failure(webhook, workspace, tmp_path):
    [recipe] = re.findall(r"```sh.*\n(prefect server start[^`]*)```", (ROOT / "docs/running.md").read_text())
    for folder in ("deployments", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("corpora"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        recipe = recipe.replace("4200", str(free.getsockname()[1]))
    spoil = f"echo 'colum: text' >> sample.yaml\n! {recipe.splitlines()[-1]}\nwait"
    script = f"trap 'kill $(jobs -p)' EXIT\n{recipe}{spoil}"
    env = environment(tmp_path / "prefect", **POLLING, **NO_TELEMETRY, WEBHOOK=webhook.url)
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "TOKENMILL_WORKSPACE": str(workspace)}
    with (
        open(tmp_path / "log", "w") as log,
        background("bash", "-ec", script, env=env, cwd=tmp_path, stdout=log, stderr=log) as shell,
    ):
        eventually(lambda: webhook.posts or shell.poll() is not None)
        assert webhook.posts, (tmp_path / "log").read_text()
    assert list(tmp_path.glob("out/sample/dataset/train/*.arrow"))
    [post] = webhook.posts
    assert "Failed" in post["text"] and 'There is no setting "colum"' in post["text"] and "/flow-run/" in post["text"]


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    posts = []
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{listener.server_port}/hook", posts=posts)
        listener.shutdown()


def test_a_run_takes_the_job_file_as_it_is_now_under_what_was_typed(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "sources: a\nvocab_size: 1k\nkeep: ['x,y']\nwhere: id > 1\nvalidation: 0.1"
    )
    shown = shown_in_form(file)
    assert str(tmp_path) not in str(shown)
    untouched = make_job(shown).model_dump(mode="json")  # the form fills in every default
    file.write_text(file.read_text().replace("1k", "2k") + "\ndeduplicate: true")
    job = deployed_job(file, untouched, shown)
    assert (job.vocab_size, job.deduplicate, job.keep, job.out) == ([2048], True, ["x,y"], str(tmp_path / "out"))

    typed = {"vocab_size": ["3k,4k"], "keep": ["x,y", "id, source"], "where": ["id > 2"]}
    typed["sources"] = ["a", {"path": "b", "keep": ["c,d"]}]
    job = deployed_job(
        file, {name: value for name, value in (untouched | typed).items() if name != "validation"}, shown
    )
    assert (job.vocab_size, job.keep, job.where) == ([3072, 4096], ["x,y", "id", "source"], ["id > 2"])
    assert job.paths == [str(tmp_path / "a"), str(tmp_path / "b")] and job.sources[1].keep == ["c", "d"]
    assert not job.validation

    job = deployed_job(file, {"where": ["id < 9"], "out": "elsewhere"})
    assert (job.where, job.vocab_size, job.out) == (["id > 1", "id < 9"], [2048], str(tmp_path / "elsewhere"))


def test_a_schedule_is_refused_where_the_server_would_never_start_it(monkeypatch):
    from tokenmill.flows import serving

    monkeypatch.setattr(serving, "version", {"prefect": "3.7.0", "sqlalchemy": "2.0.44"}.get)
    serving.check_own_scheduler()
    monkeypatch.setattr(serving, "version", {"prefect": "3.7.0", "sqlalchemy": "2.1.0"}.get)
    with pytest.raises(TokenmillError, match=r"sqlalchemy<2\.1"):
        serving.check_own_scheduler()


def test_an_output_that_the_worker_would_delete_is_refused(monkeypatch):
    from tokenmill.flows.pipeline import run_file

    with tempfile.TemporaryDirectory(suffix="prefect") as scratch, monkeypatch.context() as patch:
        (clone := Path(scratch, "clone")).mkdir()
        (clone / "job.yaml").write_text("sources: a")
        patch.chdir(clone)
        with pytest.raises(TokenmillError, match="The worker will delete"):
            run_file.fn("job.yaml")


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--cron", "nightly"], "is not a schedule"), (["--cron", "0 2 * * *", "--timezone", "Mars"], "no time zone")],
)
def test_a_wrong_schedule_is_refused(command, tmp_path, options, message):
    write_corpus(tmp_path / "corpus", [0])
    (tmp_path / "job.yaml").write_text("sources: corpus")
    done = command("serve", "job.yaml", *options)
    assert done.returncode == 1 and message in done.stderr
