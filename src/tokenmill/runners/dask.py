"""Executing a run's steps as Prefect tasks on a Dask cluster, whose workers share the workspace."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from prefect.settings import get_current_settings

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.bundles import bundles
from tokenmill.runners.prefect_threads import ThreadExecutor, Window
from tokenmill.units import format_bytes
from tokenmill.workspace.budget import LEAST_WORKER_BYTES, LIBRARY_BYTES, Budget, machine_memory
from tokenmill.workspace.files import explain_os_errors
from tokenmill.workspace.records import Record
from tokenmill.workspace.steps import ProgressCallback, Step
from tokenmill.workspace.store import Workspace

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 120
_USABLE_SHARE = 0.8  # Dask pauses a worker above this share of its limit


@dataclass(frozen=True)
class Cluster:
    """The executor of a run on Dask."""

    runner: Any
    budget: Budget  # of the smallest worker process, but for `cores`: the cluster's threads
    width: int
    local: ThreadExecutor

    def __call__(
        self,
        workspace: Workspace,
        steps: Sequence[Step],
        workers: int,
        watch: ProgressCallback,
        done: Callable[[int, Record], None],
    ) -> None:
        """Steps that the workspace has stay here: the trip to a worker would cost more than they do."""
        from distributed import KilledWorker

        stored = [index for index, step in enumerate(steps) if workspace.load(step)]
        self.local(workspace, [steps[index] for index in stored], 1, watch, lambda at, found: done(stored[at], found))
        missing = sorted(set(range(len(steps))) - set(stored))
        window = Window(self.runner, self.width, self.local.on_submit)
        try:
            for index, record in window.complete(workspace, steps, bundles(steps, missing, self.budget.cores)):
                done(index, record.model_copy(update={"remote": True}))
        except KilledWorker:
            raise TokenmillError(
                "One step has killed several Dask workers, most likely by using up their memory. "
                "Give the workers more, or lower --memory or --shard-size."
            ) from None
        finally:
            for future in window.running:
                future.cancel()


@contextmanager
def connect(job: Job, workspace: Workspace, local: ThreadExecutor) -> Iterator[Cluster]:
    """Connect to the scheduler, and refuse a cluster on which the job could not run."""
    from prefect_dask import DaskTaskRunner

    with DaskTaskRunner(address=job.dask, client_kwargs={"timeout": _CONNECT_SECONDS}) as runner:
        try:
            client = runner.client
        except (OSError, ValueError):
            raise TokenmillError(
                f"No Dask scheduler answers at {job.dask}. Give the address that `dask scheduler` printed."
            ) from None
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise TokenmillError(f"The cluster has no workers. Start some with `dask worker {job.dask}`.") from None
        _check_workers(client, job, workspace)
        budget = _plan_budget(job, client.scheduler_info(n_workers=-1)["workers"])
        yield Cluster(runner, budget, job.workers or 2 * budget.cores, local)


def _plan_budget(job: Job, workers: dict[str, Any]) -> Budget:
    threads = max(worker["nthreads"] for worker in workers.values())
    limit = min(worker["memory_limit"] or machine_memory() for worker in workers.values())
    total = job.memory or int(limit * _USABLE_SHARE)
    if total < (least := LIBRARY_BYTES + threads * LEAST_WORKER_BYTES):
        raise TokenmillError(
            f"{format_bytes(total)} of memory is too little for a Dask worker with --nthreads {threads}: it needs "
            f"{format_bytes(least)}. Raise --memory or the workers' --memory-limit, or give them fewer threads."
        )
    alone = Budget(total, total - LIBRARY_BYTES, threads, threads)
    return replace(alone, cores=sum(worker["nthreads"] for worker in workers.values()))


def _check_workers(client: Any, job: Job, workspace: Workspace) -> None:
    """Only a file written just now proves that a folder is the same one, and not another with the same path."""
    proof = workspace.root / "leases" / f"{uuid.uuid4().hex}.proof"
    paths = [os.path.abspath(source) for source in job.paths if os.path.exists(source)]
    api = urlsplit(get_current_settings().api.url or "")
    host = socket.gethostname() if api.hostname in ("127.0.0.1", "localhost", "::1", None) else None
    with explain_os_errors(workspace.root, "--workspace"):
        proof.parent.mkdir(exist_ok=True)
        proof.touch()
    try:
        faults = client.run(_fault_of_worker, proof, paths, version("tokenmill"), host, on_error="return")
    except Exception as error:  # a worker without tokenmill cannot even unpickle the question
        faults = {"": error}
    finally:
        proof.unlink()
    for address, fault in sorted(faults.items()):
        if isinstance(fault, Exception):
            fault = f"cannot run tokenmill ({fault}). Install tokenmill[dask] on every worker."
        if fault:
            raise TokenmillError(f"The Dask worker {address} {fault}" if address else f"A Dask worker {fault}")


def _fault_of_worker(proof: Path, paths: list[str], release: str, api_host: str | None) -> str | None:
    workspace = proof.parents[1]
    if (own := version("tokenmill")) != release:
        return f"has tokenmill {own}, and this machine has {release}. Install the same version on all."
    if not proof.exists():
        return f"cannot see the workspace {workspace}. Choose a --workspace that all workers mount at the same path."
    if not os.access(workspace / "partial", os.W_OK):
        return f"cannot write to the workspace {workspace}. Run the workers as a user who can."
    if unseen := [path for path in paths if not os.access(path, os.R_OK)]:
        return f"cannot read {unseen[0]}. Put the sources where all workers mount them at the same path."
    if api_host and api_host != socket.gethostname():
        return "cannot reach a Prefect server on this machine's loopback. Set PREFECT_API_URL to one that it can reach."
    return None
