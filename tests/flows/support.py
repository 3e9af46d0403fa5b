"""Real processes, a real server's API, and a small corpus."""

import json
import os
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, TimeoutExpired

import httpx
import psutil

from tests.flows.zygote import ROOT

SAMPLE = ROOT / "data" / "sample.jsonl"
TOKENMILL = [sys.executable, "-m", "tokenmill"]
PREFECT = [sys.executable, "-m", "prefect"]
VICTIMS = "tests.flows.victims"
PATIENCE_SECONDS = 300


def environment(home, **more):
    """With a Prefect home of its own, and none of the user's Prefect settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # each of the many processes would compile the package anew
    return inherited | {"PREFECT_HOME": str(home), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | more


def write_corpus(folder, numbers, documents=20):
    """A file for each number, each with other documents of the sample."""
    lines = SAMPLE.read_bytes().splitlines(keepends=True)
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (folder / f"{number}.jsonl").write_bytes(b"".join(lines[number::11][:documents]))
    return folder


def results(out):
    """All that a run wrote but the reports, which hold times."""
    paths = (path for part in ("tokenizer", "dataset") for path in (out / part).rglob("*") if path.is_file())
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}


def task_count(out):
    return sum(stage["tasks"] for stage in json.loads((out / "report.json").read_bytes())["stages"])


def work_done(out):
    """How many tasks of each stage were not cached."""
    stages = json.loads((out / "report.json").read_bytes())["stages"]
    return {stage["name"]: done for stage in stages if (done := stage["tasks"] - stage["cached"])}


def eventually(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def matching(processes, condition):
    """Any of them may end while it is looked at."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if condition(process):
                found.append(process)
    return found


@contextmanager
def background(*command, env, **options):
    """A process that is stopped at the end, with all that it has started."""
    process = psutil.Popen([str(word) for word in command], env=env, text=True, **options)
    try:
        yield process
    finally:
        family = [] if process.poll() is not None else [process, *process.children(recursive=True)]
        with suppress(psutil.Error, TimeoutExpired):
            process.terminate()
            process.communicate(timeout=30)
        for member in family:
            with suppress(psutil.Error):
                member.kill()


class Server:
    def __init__(self, url, env, pid):
        self.url, self.env, self.pid = url, env, pid
        self.password = json.loads(Path(env["PREFECT_HOME"], "tokenmill/ui.json").read_bytes())["password"]
        self.settings = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": self.password}
        self.client = httpx.Client(
            base_url=f"{url}/api", auth=tuple(self.password.split(":")), trust_env=False, timeout=60
        )

    def process(self):
        """That of Prefect's server. The other child of `tokenmill ui` is the relay."""
        [found] = matching(psutil.Process(self.pid).children(), lambda child: "server_process" in str(child.cmdline()))
        return found

    def log_in(self, page):
        page.route(lambda url: not url.startswith(self.url), lambda route: route.abort())
        page.goto(f"{self.url}/runs")
        page.locator("input[type=password]").fill(self.password)
        page.keyboard.press("Enter")
        page.wait_for_url(lambda url: "login" not in url)

    def choose(self, page, run, action):
        """Choose an action in the run's menu, and confirm it."""
        page.goto(f"{self.url}/v2/runs/flow-run/{run['id']}")
        page.get_by_role("button", name="Open menu").click()
        page.get_by_role("menuitem", name=action).click()
        dialog = page.locator("[role=dialog], [role=alertdialog]")
        dialog.get_by_role("button", name=action).click()
        dialog.wait_for(state="hidden")

    def post(self, path, **body):
        while (answer := self.client.post(path, json=body)).status_code == 503:  # its database is busy: ask again
            time.sleep(0.2)
        return answer.raise_for_status().json()

    def flow_runs(self, **filters):
        return self.post("/flow_runs/filter", sort="EXPECTED_START_TIME_ASC", **filters)

    def last_run(self):
        return self.post("/flow_runs/filter", sort="START_TIME_DESC", flow_runs={"start_time": {"is_null_": False}})[0]

    def run_of(self, command):
        """The flow run whose address a finished command printed."""
        assert command.returncode == 0, command.stderr
        return self.client.get(f"/flow_runs/{command.stdout.rsplit('/', 1)[-1].strip()}").raise_for_status().json()

    def state_of(self, run):
        return self.client.get(f"/flow_runs/{run['id']}").raise_for_status().json()["state_type"]

    def running_task(self, stage):
        """Wait until a task of the stage is running, and give it."""
        wanted = {"name": {"like_": f"{stage} "}, "state": {"type": {"any_": ["RUNNING"]}}}
        return eventually(lambda: self.post("/task_runs/filter", task_runs=wanted))[0]

    def task_states(self, run):
        return {task["state_type"] for task in self.of_run("task_runs", run)}

    def of_run(self, kind, run):
        """The run's `artifacts`, `task_runs` or `logs`."""
        if kind == "task_runs":
            return self.post("/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
        return self.post(f"/{kind}/filter", **{kind: {"flow_run_id": {"any_": [run["id"]]}}})

    def finished_tasks(self, run, expected):
        """The run's task runs that had steps, once the server has recorded as many as expected."""

        def recorded():
            tasks = self.of_run("task_runs", run)
            worked = [task for task in tasks if task["state_name"] not in ("Skipped", "Written")]
            return sum(task["state_type"] == "COMPLETED" for task in worked) == expected and worked

        return eventually(recorded)


def states(tasks):
    """How many tasks of each stage ended in each state."""
    return Counter((task["name"].split()[0], task["state_name"]) for task in tasks)


@contextmanager
def ui(env):
    with background(*TOKENMILL, "ui", "--port", 0, env=env, stdout=PIPE) as process:
        yield Server(process.stdout.readline().split()[-1], env, process.pid)


@contextmanager
def holding_a_step(workspace, stage, finished_workspace):
    """Make a run wait at one step of `stage`, by taking its lock. An earlier run of the job tells its key."""
    from tokenmill.core.workspace.store import Workspace

    with Workspace.open(workspace).locked(f"{stage}-{min(Path(finished_workspace, stage).iterdir()).name}") as held:
        assert held
        yield
