"""Real Ray, a real one-node Slurm, and Dask across networks. All run in network namespaces, which takes root."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from subprocess import PIPE

import httpx
import pytest

from tests.flows.support import (
    background,
    eventually,
    holding_a_step,
    matching,
    results,
    states,
    task_count,
    write_corpus,
)
from tests.flows.zygote import ROOT

pytestmark = pytest.mark.system

CLONE_NEWNET = 0x40000000
RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES MaxTime=60 State=UP
"""


def shell(line, env=None):
    return subprocess.run(line.split(), env=os.environ | (env or {}), check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module", autouse=True)
def own_network():
    """This thread, and all that it starts, gets a network with nothing but a loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        shell("ip link set lo up")
        shell("ip address add 10.78.0.1/32 dev lo")  # Slurm resolves no name on a machine that has only 127.0.0.1
        yield
        libc.setns(outer.fileno(), CLONE_NEWNET)


@pytest.fixture
def held_run(forked, server, local_job, workspace, tmp_path):
    """Starts a job that waits at one of its count steps until the block ends. Gives the future of its outcome."""

    @contextmanager
    def start(*options, env):
        job = local_job()
        with ThreadPoolExecutor() as pool, holding_a_step(workspace, "count", tmp_path / "local"):
            outcome = pool.submit(forked.command, *job, *options, cwd=tmp_path, env=env)
            eventually(lambda: outcome.done() or list(workspace.glob("count/*")))
            assert not outcome.done(), outcome.result().stderr
            yield outcome

    return start


def assert_equals_the_local_run(server, done, tmp_path):
    run = server.run_of(done)
    assert results(tmp_path / "out") == results(tmp_path / "expected") != {}
    assert states(server.finished_tasks(run, task_count(tmp_path / "out")))["count", "Completed"] == 2


def test_dask_workers_that_cannot_reach_the_prefect_server(command, server, env, local_job, workspace, tmp_path):
    def dask(words, host, inside=()):
        words = [*words.split(), "--host", host, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return stack.enter_context(background(*inside, sys.executable, "-m", "dask", *words, env=env))

    with ExitStack() as stack:
        shell("ip link add hub type bridge")
        shell("ip address add 10.77.0.1/24 dev hub")
        shell("ip link set hub up")
        dask("scheduler --port 8786", "10.77.0.1")
        for number in (2, 3):
            name = f"tokenmill-{uuid.uuid4().hex[:8]}"
            shell(f"ip netns add {name}")
            stack.callback(shell, f"ip netns delete {name}")
            shell(f"ip link add to{number} master hub up type veth peer name cable netns {name}")
            for words in (f"address add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                shell(f"ip -n {name} {words}")
            words = "worker tcp://10.77.0.1:8786 --nthreads 1 --memory-limit 2GB --no-nanny"
            dask(words, f"10.77.0.{number}", inside=["ip", "netns", "exec", name])
        assert_equals_the_local_run(server, command(*local_job(), "--dask", "tcp://10.77.0.1:8786"), tmp_path)
    assert server.url.startswith("http://127.0.0.1:")


@pytest.fixture(scope="module")
def ray(env):
    with (
        tempfile.TemporaryDirectory() as folder,  # a short path, since it holds sockets
        background(
            sys.executable,
            "-m",
            "tests.flows.ray_head",
            folder,
            env=env | RAY_ON_LOOPBACK,
            stdin=PIPE,
            stdout=PIPE,
            cwd=ROOT,
        ) as head,
    ):
        head.address = head.stdout.readline().strip()
        yield head


def busy_workers(head):
    return matching(head.children(recursive=True), lambda child: " ".join(child.cmdline()).startswith("ray::_call"))


def test_ray_gives_the_same_bytes_though_a_worker_is_killed(server, ray, held_run, tmp_path):
    with held_run("--ray", ray.address, env=RAY_ON_LOOPBACK) as outcome:
        for worker in eventually(lambda: busy_workers(ray)):
            worker.kill()
    assert_equals_the_local_run(server, outcome.result(), tmp_path)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_ray_task(forked, ray, held_run, sent):
    with held_run("--ray", ray.address, env=RAY_ON_LOOPBACK) as outcome:
        eventually(lambda: busy_workers(ray))
        forked.child().send_signal(sent)
        assert outcome.result(60).returncode == 130
        eventually(lambda: not busy_workers(ray), 60)


def test_losing_ray_gets_one_message(command, ray, held_run):
    with held_run("--ray", ray.address, env=RAY_ON_LOOPBACK) as outcome:
        [control] = matching(ray.children(), lambda child: child.name() == "gcs_server")
        control.kill()
        done = outcome.result(120)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"Error: The connection to the Ray cluster at {ray.address} was lost" in done.stderr
    assert f"No Ray cluster answers at {ray.address}" in command("select", "corpus", "--ray", ray.address).stderr


@pytest.fixture(scope="module")
def slurm(env, tmp_path_factory):
    """The environment in which Slurm's commands find it."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().partition(".")[0], folder=folder))
    found = {"SLURM_CONF": str(folder / "slurm.conf")}
    with background("slurmctld", "-D", env=env | found), background("slurmd", "-D", env=env | found):
        eventually(
            lambda: (
                subprocess.run(["sinfo", "-h", "-t", "idle", "-o", "%D"], env=env | found, stdout=PIPE).stdout.strip()
                == b"1"
            ),
            60,
        )
        yield found


def jobs(slurm, states="PD,CF,R"):
    return shell(f"squeue --noheader --states={states} --format=%i", slurm).split()


def is_plain_http(connection):
    with suppress(httpx.TransportError):
        url = f"http://127.0.0.1:{connection.laddr.port}"
        return connection.status == "LISTEN" and httpx.get(url, trust_env=False, timeout=60) is not None


def job_file(tmp_path, **cluster):
    (tmp_path / "job.yaml").write_text(json.dumps({"cluster": {"host": "127.0.0.1", "cores": 1} | cluster}))
    return "--config", "job.yaml"


def test_slurm_gives_the_same_bytes_though_its_jobs_are_cancelled(forked, server, slurm, held_run, tmp_path):
    options = job_file(tmp_path)
    with held_run(*options, env=slurm) as outcome:
        first = jobs(slurm)
        assert len(first) == 2
        [scheduler] = [c.laddr.port for c in forked.child().net_connections() if is_plain_http(c)]
        assert httpx.get(f"http://127.0.0.1:{scheduler}/json/identity.json", trust_env=False).status_code == 404
        shell(f"scancel {' '.join(first)}", slurm)
        eventually(lambda: not set(jobs(slurm, "all")) <= set(first))
    assert_equals_the_local_run(server, outcome.result(), tmp_path)
    assert not jobs(slurm)

    submitted = jobs(slurm, "all")
    cached = forked.command("run", "corpus", "--vocab-size", 400, *options, cwd=tmp_path, env=slurm)
    assert cached.returncode == 0 and jobs(slurm, "all") == submitted


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_no_slurm_job(forked, slurm, held_run, tmp_path, sent, status):
    with held_run(*job_file(tmp_path, cores=2), env=slurm) as outcome:
        assert len(jobs(slurm, "PD")) == len(jobs(slurm, "R")) == 1
        forked.child().send_signal(sent)
        done = outcome.result(60)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        eventually(lambda: not jobs(slurm), 10)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"queue": "gpu"}, 'Slurm has no partition "gpu"'),
        ({"memory": "1TB"}, "Slurm's sbatch failed: "),
        ({"walltime": "9:00:00"}, "Slurm will never start the jobs (PartitionTimeLimit)"),
        ({"jobs": 1, "setup": "echo no such module; exit 1"}, "log ends with: no such module"),
    ],
)
def test_jobs_that_cannot_work_get_one_message(forked, server, slurm, tmp_path, cluster, message):
    write_corpus(tmp_path / "corpus", [0])
    done = forked.command("select", "corpus", *job_file(tmp_path, **cluster), cwd=tmp_path, env=slurm)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert not jobs(slurm)
