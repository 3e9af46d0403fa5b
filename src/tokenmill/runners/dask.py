"""Working on a Dask cluster whose workers share the workspace."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import KilledWorker
from distributed.client import ClosedClientError
from prefect_dask import DaskTaskRunner

from tokenmill.core.workspace.budget import machine_memory
from tokenmill.core.workspace.threads import POLL_SECONDS
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.workers import RERUN_ADVICE, Cluster, Requirements, worker_budget

USABLE_SHARE = 0.8  # Dask pauses a worker above this share of its memory limit
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 120  # how long a cluster may be without any worker
_CENSUS_SECONDS = 2


class DaskCluster(Cluster):
    def __init__(self, required: Requirements, client: Any) -> None:
        super().__init__(required)
        self.client = client
        self.address = client.scheduler.address
        self._threads = 0
        self._counted_at = float("-inf")
        self._staffed_at = time.monotonic()

    def slots(self) -> int:
        """Workers come and go, so they are counted again and again."""
        if time.monotonic() - self._counted_at > (_CENSUS_SECONDS if self._threads else POLL_SECONDS):
            with self._explain_faults():
                self._threads = sum(self.client.nthreads().values())
            self._counted_at = time.monotonic()
            self.check_staffing(self._threads)
        return self._threads

    def check_staffing(self, threads: int) -> None:
        if threads:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > _WORKER_SECONDS:
            raise TokenmillError(f"The cluster has no workers. Start some with `dask worker {self.address}`.")

    def call(self, function: Callable[[], Any], while_waiting: Callable[[], None]) -> Any:
        with self._explain_faults():
            future = self.client.submit(function, key=f"tokenmill-{time.time_ns()}-{id(function)}", pure=False)
            ended = threading.Event()
            future.add_done_callback(lambda _: ended.set())
            try:
                while not ended.wait(POLL_SECONDS):  # Dask's own timeout races with a result that arrives just then
                    while_waiting()
                return future.result()
            finally:
                future.release()

    @contextmanager
    def _explain_faults(self) -> Iterator[None]:
        lost = TokenmillError(f"The connection to the Dask scheduler at {self.address} was lost. {RERUN_ADVICE}")
        if self.client.status != "running":
            raise lost
        try:
            yield
        except KilledWorker:
            raise TokenmillError(
                "One step has killed several Dask workers, most likely by using up their memory. "
                "Give the workers more, or lower --memory or --shard-size."
            ) from None
        except (CancelledError, ClosedClientError, OSError):
            raise lost from None
        except Exception:
            if self.client.status != "running":
                raise lost from None
            raise


@contextmanager
def connect(job: Job, required: Requirements) -> Iterator[Cluster]:
    """Connect to the scheduler, and refuse a cluster on which the job could not run."""
    with ExitStack() as stack:
        try:
            cluster = DaskCluster(required, stack.enter_context(dask_client(address=job.dask)))
        except (OSError, ValueError):
            raise TokenmillError(
                f"No Dask scheduler answers at {job.dask}. Give the address that `dask scheduler` printed."
            ) from None
        while not cluster.slots():
            time.sleep(POLL_SECONDS)
        _check_workers(cluster.client, required)
        workers = cluster.client.scheduler_info(n_workers=-1)["workers"].values()
        threads = [worker["nthreads"] for worker in workers]
        limit = min(worker["memory_limit"] or machine_memory() for worker in workers)
        remedy = "Raise --memory or the workers' --memory-limit, or lower their --nthreads."
        cluster.budget = worker_budget(job.memory or int(limit * USABLE_SHARE), max(threads), sum(threads), remedy)
        yield cluster


@contextmanager
def dask_client(**where: Any) -> Iterator[Any]:
    """Dask logs a traceback for each broken connection. Our own message says the same, so its log is silenced."""
    with ExitStack() as stack:
        for name in ("distributed", "distributed.client", "tornado.application"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield stack.enter_context(DaskTaskRunner(**where, client_kwargs={"timeout": _CONNECT_SECONDS})).client


def _check_workers(client: Any, required: Requirements) -> None:
    try:
        faults = client.run(required.fault, on_error="return")
    except Exception as error:  # a worker without tokenmill cannot even unpickle the question
        faults = {"": error}
    for fault in faults.values():
        if isinstance(fault, Exception):
            fault = f"A Dask worker cannot run tokenmill ({fault}). Install tokenmill on every worker."
        if fault:
            raise TokenmillError(fault)
