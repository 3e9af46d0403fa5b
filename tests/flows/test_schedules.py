"""A job on a schedule, by `tokenmill serve` and by `prefect deploy` with a process worker."""

import shutil
import subprocess

import pytest

from tests.flows.support import (
    PREFECT,
    TOKENMILL,
    background,
    eventually,
    holding_a_step,
    results,
    states,
    write_corpus,
)
from tests.flows.zygote import ROOT
from tokenmill.job import Job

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
    subprocess.run([*PREFECT, "--no-prompt", "deploy", "--name", "nightly"], cwd=folder, env=env, check=True)
    with background(*PREFECT, "worker", "start", "--pool", "tokenmill", env=env, cwd=tmp_path):
        [started, *_] = eventually(lambda: runs_of(server, "nightly", "PENDING", "RUNNING", "COMPLETED"))
        server.client.post(f"/deployments/{started['deployment_id']}/pause_deployment").raise_for_status()
        seen = tasks_of_first_run(server, "nightly", 6)
    assert seen == {(s, state): n for s in ("select", "tokenize") for state, n in (("Completed", 1), ("Cached", 2))}
    assert len(list(tmp_path.glob("out/nightly/dataset/train/*.arrow"))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--cron", "nightly"], "is not a schedule"), (["--cron", "0 2 * * *", "--timezone", "Mars"], "no time zone")],
)
def test_a_wrong_schedule_is_refused(command, tmp_path, options, message):
    write_corpus(tmp_path / "corpus", [0])
    (tmp_path / "job.yaml").write_text("sources: corpus")
    done = command("serve", "job.yaml", *options)
    assert done.returncode == 1 and message in done.stderr
