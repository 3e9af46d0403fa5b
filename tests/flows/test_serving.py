"""`tokenmill serve` with its own server: across a reboot, beside another job, and from the form in a browser."""

import json
import re
import signal
from contextlib import contextmanager, suppress
from subprocess import PIPE
from types import SimpleNamespace

import jsonschema
import psutil
import pytest

import tokenmill
from tests.flows.support import (
    TOKENMILL,
    Server,
    background,
    eventually,
    holding_a_step,
    is_gone,
    matching,
    write_corpus,
)
from tests.sources.web import refusing_url
from tokenmill.job import Job

pytestmark = pytest.mark.slow


@contextmanager
def serving(job_file, env, workspace):
    env = env | {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "TOKENMILL_WORKSPACE": str(workspace)}
    with background(*TOKENMILL, "serve", job_file, "--port", 0, env=env, stdout=PIPE) as process:
        server = Server(process.stdout.readline().split()[-1], env, process.pid)
        name = process.stdout.readline().split()[1]
        [deployment] = eventually(lambda: server.post("/deployments/filter", deployments={"name": {"any_": [name]}}))

        def start(**fields):
            return server.post(f"/deployments/{deployment['id']}/create_flow_run", **fields)

        yield SimpleNamespace(process=process, server=server, deployment=deployment, start=start)


def job_in(folder):
    write_corpus(folder / "corpus", [0], documents=20)
    (folder / "nightly.yaml").write_text("sources: corpus\nvocab_size: 400")
    return folder / "nightly.yaml"


def signal_all(process, number):
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    eventually(lambda: all(map(is_gone, family)), 50)


def has_crashed(server, run):
    return server.state_of(run) == "CRASHED" and server.task_states(run) <= {"COMPLETED", "CRASHED", "CANCELLED"}


def test_a_job_goes_on_after_a_reboot_a_restart_and_a_killed_run(env, workspace, tmp_path):
    job = job_in(tmp_path)
    tokenmill.run(tmp_path / "corpus", out=tmp_path / "by-hand-out", vocab_size=400, workspace=tmp_path / "by-hand")
    with holding_a_step(workspace, "train", tmp_path / "by-hand"):
        with serving(job, env, workspace) as served:
            rebooted = served.start()
            served.server.running_task("train")
            signal_all(served.process, signal.SIGKILL)
        with serving(job, env, workspace) as served:
            assert has_crashed(served.server, rebooted)
            restarted = served.start()
            served.server.running_task("train")
            signal_all(served.process, signal.SIGTERM)
            assert served.process.wait() == 0
        with serving(job, env, workspace) as served:
            assert has_crashed(served.server, restarted) and not served.deployment["paused"]
            killed = served.start()
            served.server.running_task("train")
            [child] = matching(served.process.children(), lambda child: "spawn_main" in " ".join(child.cmdline()))
            child.kill()
            eventually(lambda: has_crashed(served.server, killed), 120)
    with refusing_url() as url, serving(job, env | {"ALL_PROXY": url.replace("http", "socks")}, workspace) as served:
        run = served.start(name="my-own-name")
        eventually(lambda: served.server.state_of(run) not in ("SCHEDULED", "PENDING", "RUNNING"))
        run = served.server.last_run()
        assert (run["name"], run["state_name"]) == ("my-own-name", "Completed")
    stages = json.loads((tmp_path / "out/report.json").read_bytes())["stages"]
    assert {stage["name"] for stage in stages if stage["cached"]} == {"select", "count", "merge"}


@pytest.fixture(scope="module")
def served(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with serving(
        job_in(folder / "first" / "a").rename(folder / "first/a/weekly.yaml"), server.env, folder / "ws"
    ) as found:
        found.folder = folder / "first"
        yield found


def test_two_job_files_of_one_name_are_two_deployments(command, server, served, workspace):
    other = job_in(served.folder / "b").rename(served.folder / "b/weekly.yaml")
    with serving(other, server.env, workspace) as second:
        assert (served.deployment["name"], second.deployment["name"]) == ("weekly", "b-weekly")
    again, taken = command("serve", served.folder / "a/weekly.yaml"), command("serve", other, "--name", "weekly")
    assert again.returncode == 1 and "is already being served as weekly" in again.stderr
    assert taken.returncode == 1 and f"belongs to {served.folder / 'a/weekly.yaml'}" in taken.stderr


@pytest.mark.system
def test_the_form_takes_values_as_the_command_line_does(server, served, page):
    folder = served.folder / "a"
    write_corpus(folder / "more", [1])
    with open(folder / "weekly.yaml", "a") as job_file:
        job_file.write("\nadd_eos: true")
    page.goto(f"{server.url}/v2/deployments/deployment/{served.deployment['id']}/run")
    page.get_by_label("Run Name").fill("typed by me")
    page.locator("textarea, input").filter(has_text="400").fill("1k,2k")
    for title, text in {"Keep": "id,source", "Shares": "3,1"}.items():
        label = page.get_by_text(re.compile(rf"^\s*{title}\s*(\(Optional\))?\s*$")).first
        label.locator("xpath=following::button[contains(., 'Add item')][1]").click()
        label.locator("xpath=following::*[self::textarea or self::input][1]").fill(text)
    page.get_by_role("button", name="Add item").first.click()
    page.get_by_role("tab", name="Source", exact=True).last.click()
    source = page.get_by_role("tabpanel", name="Source", exact=True)
    assert re.findall(r"- text: (\w+)", source.aria_snapshot())[:3] == ["Path", "Name", "Share"]
    source.get_by_role("textbox", name="Path").fill("more")

    def is_submitted():
        """A click that comes right after the last key is sometimes lost."""
        page.wait_for_timeout(2000)
        if runs := server.flow_runs(flow_runs={"name": {"any_": ["typed by me"]}}):
            return runs
        page.get_by_role("button", name="Submit").click()

    eventually(is_submitted)
    wanted = {"name": {"any_": ["typed by me"]}, "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
    [run] = eventually(lambda: page.wait_for_timeout(100) or server.flow_runs(flow_runs=wanted))
    assert run["state_type"] == "COMPLETED", run["state"]["message"]
    assert run["parameters"]["job"]["sources"] == ["corpus", {"path": "more"}]
    assert {"vocab_size=1024,2048", "keep=id,source", "shares=3.0,1.0", "add_eos"} <= set(run["tags"])
    assert json.loads((folder / "out/report.json").read_bytes())["sources"] == ["corpus", "more"]


@pytest.mark.system
def test_a_served_run_is_paused_and_resumed_and_another_is_deleted(server, served, page):
    (folder := served.folder / "a").joinpath("held.py").write_text(
        "import os, time\ndef wait(text):\n while os.path.exists(__file__ + '.held'): time.sleep(0.2)\n return text"
    )
    (folder / "held.py.held").touch()

    def is_idle():
        return not matching(served.process.children(), lambda child: "spawn_main" in " ".join(child.cmdline()))

    for action in ("Delete", "Pause"):
        run = served.start(parameters={"job": {"transform": "held.py:wait", "out": action}})
        eventually(lambda run=run: "RUNNING" in server.task_states(run))
        server.choose(page, run, action)
        eventually(is_idle)
    state = server.client.get(f"/flow_runs/{run['id']}").json()["state"]
    assert (state["name"], state["state_details"]["pause_timeout"]) == ("Suspended", None)
    assert not (folder / "Delete").exists() and not (folder / "Pause").exists()
    (folder / "held.py.held").unlink()
    server.choose(page, run, "Resume")
    eventually(lambda: server.state_of(run) not in ("PAUSED", "SCHEDULED", "PENDING", "RUNNING"))
    assert server.state_of(run) == "COMPLETED" and (folder / "Pause/report.json").exists()


@pytest.mark.system
def test_the_form_of_a_workers_deployment_sends_only_what_is_typed(server, page):
    from tokenmill.flows.pipeline import run_file

    deployment = server.post(
        "/deployments/",
        name="on-a-worker",
        flow_id=server.post("/flows/", name=run_file.name)["id"],
        parameters={"path": "job.yaml"},
        parameter_openapi_schema=run_file.parameters.model_dump_for_openapi(),
    )
    page.goto(f"{server.url}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("tab", name="Options").click()
    page.get_by_role("textbox", name="Out (Optional)", exact=True).fill("elsewhere")
    page.get_by_role("button", name="Submit").click()
    wanted = {"id": {"any_": [deployment["id"]]}}
    [run] = eventually(lambda: page.wait_for_timeout(100) or server.flow_runs(deployments=wanted))
    assert run["parameters"] == {"path": "job.yaml", "options": {"out": "elsewhere"}}


def test_the_forms_defaults_fit_its_schema():
    """The form sends every default, and the server checks them all."""
    schema = Job.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        for field in model.get("properties", {}).values():
            if "default" in field:
                jsonschema.validate(field["default"], field | {"$defs": schema["$defs"]})
