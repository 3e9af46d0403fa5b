"""Dask workers as Slurm jobs, which last as long as the run. The Dask scheduler is a thread of the flow's process."""

import ipaddress
import os
import shlex
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue import SLURMCluster

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.dask import USABLE_SHARE, DaskCluster, dask_client
from tokenmill.runners.environment import PASSWORD_SETTING
from tokenmill.runners.workers import RERUN_ADVICE, Cluster, Requirements, worker_budget
from tokenmill.settings import ClusterSettings
from tokenmill.units import GB

_DEFAULT_CORES = 8
_DEFAULT_BYTES_PER_CORE = 2 * GB
_MIB = 2**20
_SQUEUE_SECONDS = 5
_REPLACEMENTS = 2  # for each job, while no task finishes
_HOPELESS_REASONS = ("PartitionTimeLimit", "PartitionConfig", "PartitionNodeLimit", "BadConstraints")
# Dask serves HTTP even without a dashboard, and knows no password. So that stays on the loopback, and has no pages.
_NO_DASHBOARD = "127.0.0.1:0"
_NO_SCHEDULER_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": []}
_NO_WORKER_PAGES = "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"


@dataclass(frozen=True)
class Node:
    host: str
    cores: int
    memory: int  # 0 if Slurm does not keep track of it


class SlurmCluster(DaskCluster):
    """It submits its jobs when the first step needs a worker, so a run that is all cached waits in no queue."""

    def __init__(self, required: Requirements, client: Any, script: str, name: str, jobs: int, threads: int) -> None:
        super().__init__(required, client)
        self._script, self._name, self._jobs, self._wanted_threads = script, name, jobs, threads
        self._submitted = 0  # since a task last finished
        self._listed_at = float("-inf")

    def check_staffing(self, threads: int) -> None:
        """Replace the jobs that have ended: they may have been cancelled, or reached their time limit."""
        if threads >= self._wanted_threads or time.monotonic() - self._listed_at < _SQUEUE_SECONDS:
            return
        self._listed_at = time.monotonic()
        reasons = _slurm("squeue", "--noheader", f"--name={self._name}", "--states=PD,CF,R,S", "--format=%r")
        if hopeless := [reason for reason in reasons if reason in _HOPELESS_REASONS]:
            raise TokenmillError(f"Slurm will never start the jobs ({hopeless[0]}). Change the `cluster` section.")
        allowed = self._jobs * (1 + _REPLACEMENTS) - self._submitted
        if not reasons and allowed <= 0:
            raise TokenmillError(f"{self._submitted} Slurm jobs have ended early. {self._last_words()}{RERUN_ADVICE}")
        output = str(self.required.folder).replace("%", "%%") + "/%j.log"
        for _ in range(min(self._jobs - len(reasons), allowed)):
            _slurm("sbatch", f"--job-name={self._name}", f"--output={output}", script=self._script)
            self._submitted += 1

    def call(self, function: Callable[[], Any], while_waiting: Callable[[], None]) -> Any:
        result = super().call(function, while_waiting)
        self._submitted = 0
        return result

    def _last_words(self) -> str:
        logs = sorted(self.required.folder.glob("*.log"), key=lambda path: path.stat().st_mtime)
        if not logs:
            return f"None wrote a log, so the nodes may not see the workspace {self.required.workspace}. "
        return f"The last one's log ends with: {' '.join(logs[-1].read_text(errors='replace').splitlines()[-2:])}\n"


@contextmanager
def connect(job: Job, required: Requirements) -> Iterator[Cluster]:
    settings = job.cluster or ClusterSettings()
    nodes = _nodes(settings.queue)
    smallest = min(nodes, key=lambda node: node.cores)
    cores = settings.cores or min(_DEFAULT_CORES, smallest.cores)
    fair_memory = smallest.memory * cores // smallest.cores or cores * _DEFAULT_BYTES_PER_CORE
    memory = settings.memory or min(cores * _DEFAULT_BYTES_PER_CORE, fair_memory)
    if not (threads := cores // settings.processes):
        raise TokenmillError(f"A Slurm job with {cores} cores cannot hold {settings.processes} processes.")
    all_threads = threads * settings.processes * settings.jobs
    remedy = "Raise `memory` or lower `cores` in the job file's `cluster` section."
    budget = worker_budget(job.memory or int(memory / settings.processes * USABLE_SHARE), threads, all_threads, remedy)
    name = f"tokenmill-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        with dask.config.set(_NO_SCHEDULER_PAGES):
            scheduler = stack.enter_context(_scheduler(settings, nodes, cores, memory, required.folder))
        client = stack.enter_context(dask_client(cluster=scheduler))
        stack.enter_context(_cancelled_at_the_end(name))
        script = scheduler.job_script().replace(str(required.folder), shlex.quote(str(required.folder)))
        cluster = SlurmCluster(required, client, script, name, settings.jobs, all_threads)
        cluster.budget = budget
        yield cluster


def _scheduler(settings: ClusterSettings, nodes: list[Node], cores: int, memory: int, folder: Path) -> SLURMCluster:
    where = {"interface": settings.interface} if settings.interface else {"host": settings.host or _own_address(nodes)}
    tracks_memory = settings.memory or all(node.memory for node in nodes)
    try:
        return SLURMCluster(
            cores=cores,
            memory=f"{memory}B",
            job_mem=f"{memory // _MIB}M",
            processes=settings.processes,
            queue=settings.queue,
            account=settings.account,
            walltime=settings.walltime,
            job_directives_skip=["#SBATCH -t "] * (not settings.walltime) + ["--mem="] * (not tracks_memory),
            job_extra_directives=settings.directives,
            job_script_prologue=[*settings.setup, _NO_WORKER_PAGES],
            python=shlex.quote(sys.executable),
            worker_extra_args=["--name", "$SLURM_JOB_ID", "--no-dashboard", "--dashboard-address", _NO_DASHBOARD],
            scheduler_options=where | {"dashboard": False, "dashboard_address": _NO_DASHBOARD},
            # A scheduler runs whatever it is sent, so it accepts only those who can read this run's TLS key.
            security=True,
            shared_temp_directory=str(folder),
            silence_logs="critical",
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise TokenmillError(
            f"Cannot listen for the Slurm jobs on {next(iter(where.values()))}: {error}. "
            "Set `interface` or `host` in the job file's `cluster` section."
        ) from None


def _own_address(nodes: list[Node]) -> str:
    host = socket.gethostname()
    try:
        address = socket.gethostbyname(host)
    except OSError:
        address = "127.0.0.1"
    is_alone = all(node.host.partition(".")[0] in ("localhost", host.partition(".")[0]) for node in nodes)
    if ipaddress.ip_address(address).is_loopback and not is_alone:
        raise TokenmillError(
            f"The name {host} does not lead to an address at which Slurm's nodes can reach this machine. "
            "Set `interface` or `host` in the job file's `cluster` section."
        )
    return address


def _nodes(queue: str | None) -> list[Node]:
    rows = [line.split() for line in _slurm("sinfo", "--noheader", "--Node", "--format=%P %n %c %m")]
    # Slurm marks its default partition with a star, and gives 1 MiB to a node whose memory nobody has told it.
    nodes = [
        Node(host, int(cores), int(mebibytes) * _MIB if int(mebibytes) > 1 else 0)
        for partition, host, cores, mebibytes in rows
        if (partition.rstrip("*") in queue.split(",") if queue else partition.endswith("*"))
    ]
    if not nodes:
        known = ", ".join(sorted({row[0].rstrip("*") for row in rows}))
        missing = f'partition "{queue}"' if queue else "default partition"
        raise TokenmillError(
            f"Slurm has no {missing}. Set `queue` in the job file's `cluster` section to one of: {known}."
        )
    return nodes


@contextmanager
def _cancelled_at_the_end(name: str) -> Iterator[None]:
    """A shell cancels the jobs once its input closes, which also happens when this process is killed."""
    command = ["sh", "-c", 'trap "" TERM; read _; exec scancel --name="$0"', name]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet):
        yield


def _slurm(*command: str, script: str = "") -> list[str]:
    environment = {name: value for name, value in os.environ.items() if name != PASSWORD_SETTING}  # Slurm stores it
    done = subprocess.run(command, input=script, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise TokenmillError(
            f"Slurm's {command[0]} failed: {' '.join(done.stderr.split()).rstrip('.')}. "
            "Check that Slurm is up, and the job file's `cluster` section."
        )
    return done.stdout.splitlines()
