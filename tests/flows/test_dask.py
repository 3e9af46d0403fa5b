"""The same flow on a real Dask scheduler with two worker processes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from distributed import Client

from tests.flows.support import background, eventually, holding_a_step, results, states, task_count, write_corpus

pytestmark = pytest.mark.slow

LOOPBACK = "--host 127.0.0.1 --dashboard-address 127.0.0.1:0 --no-dashboard"
ON_WORKERS = ("clean", "count", "merge", "train", "tokenize")
WORKER = "worker --nthreads 1 --memory-limit 2GB --no-nanny"


@pytest.fixture(scope="module")
def cluster(env, tmp_path_factory):
    """Each process starts in a folder of its own, so `/proc/self/cwd` is a path that they do not share."""
    contact = tmp_path_factory.mktemp("dask") / "scheduler.json"

    def start(words):
        words = [sys.executable, "-m", "dask", *words.split(), *LOOPBACK.split(), "--scheduler-file", contact]
        return stack.enter_context(background(*words, env=env, cwd=tmp_path_factory.mktemp("dask")))

    with ExitStack() as stack:
        scheduler = start("scheduler --port 0")
        workers = {name: start(f"{WORKER} --name {name}") for name in ("one", "two")}
        eventually(contact.exists)
        client = stack.enter_context(Client(scheduler_file=str(contact), set_as_default=False, timeout=300))
        client.wait_for_workers(2, timeout=300)
        yield SimpleNamespace(address=client.scheduler.address, client=client, scheduler=scheduler, workers=workers)


def test_a_cluster_gives_the_same_bytes(command, server, cluster, local_job, workspace, tmp_path):
    job = local_job("--deduplicate", "--near-duplicates", "--quality", "gopher_repetition")
    run = server.run_of(command(*job, "--dask", cluster.address))
    assert results(tmp_path / "out") == results(tmp_path / "expected")
    assert states(server.finished_tasks(run, task_count(tmp_path / "out")))["count", "Completed"] == 2
    records = [
        json.loads(path.read_bytes()) for stage in ON_WORKERS for path in workspace.glob(f"{stage}/*/record.json")
    ]
    processes = {int(record["timing"]["worker"].partition("/")[0]) for record in records}
    assert processes == {worker.pid for worker in cluster.workers.values()}

    again = server.run_of(command(*job, "--dask", cluster.address))
    assert {task["state_name"] for task in server.finished_tasks(again, task_count(tmp_path / "out"))} == {"Cached"}


def test_a_mistake_on_a_worker_gets_the_same_message(command, cluster, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    local, remote = (command("select", "broken.jsonl", *options) for options in ([], ["--dask", cluster.address]))
    assert remote.returncode == 1 and "Traceback" not in remote.stderr
    assert remote.stderr.splitlines()[-1] == local.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_that_cannot_see_the_workspace_is_reported_before_any_work(command, cluster, tmp_path):
    write_corpus(tmp_path / "corpus", [0])
    done = command("select", "corpus", "--dask", cluster.address, "--workspace", "/proc/self/cwd/unshared")
    assert done.returncode == 1 and "cannot see the workspace" in done.stderr
    assert not list(tmp_path.glob("unshared/select/*"))


def test_a_killed_worker_changes_nothing(command, cluster, local_job, workspace, tmp_path):
    job = local_job()

    def only_busy_worker():
        busy = [address for address, tasks in cluster.client.processing().items() if tasks]
        return len(list(workspace.glob("count/*"))) == 1 and len(busy) == 1 and busy[0]

    with ThreadPoolExecutor() as pool:
        with holding_a_step(workspace, "count", tmp_path / "local"):
            running = pool.submit(command, *job, "--dask", cluster.address)
            address = eventually(only_busy_worker)
            victim = cluster.workers[cluster.client.scheduler_info()["workers"][address]["name"]]
            victim.kill()
            victim.wait()
        assert running.result().returncode == 0, running.result().stderr
    assert results(tmp_path / "out") == results(tmp_path / "expected")


def test_losing_the_scheduler_gets_one_message(command, server, cluster, local_job, workspace, tmp_path):
    job = local_job()
    with ThreadPoolExecutor() as pool, holding_a_step(workspace, "count", tmp_path / "local"):
        running = pool.submit(command, *job, "--dask", cluster.address)
        eventually(lambda: any(cluster.client.processing().values()))  # at the latest, with the step that is held
        cluster.scheduler.kill()
        done = running.result(120)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"Error: The connection to the Dask scheduler at {cluster.address}")
    assert server.last_run()["state_type"] == "FAILED"
