"""Working on a Ray cluster whose nodes share the workspace."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from prefect_ray import RayTaskRunner
from prefect_ray.context import RemoteOptionsContext
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenmill.core.workspace.budget import LEAST_WORKER_BYTES, LIBRARY_BYTES, Budget
from tokenmill.core.workspace.threads import POLL_SECONDS
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.workers import RERUN_ADVICE, Cluster, Requirements
from tokenmill.units import format_bytes

_CONNECT_SECONDS = 10
_CENSUS_SECONDS = 2


class RayCluster(Cluster):
    """Ray gives each task a process of its own, so a node's memory must hold the libraries once for each."""

    def __init__(self, required: Requirements, address: str, memory: int | None) -> None:
        super().__init__(required)
        self._address = address
        if not (nodes := _working_nodes()):
            raise TokenmillError(f"The Ray cluster has no CPUs. Add a node with `ray start --address {address}`.")
        smallest = min((node["Resources"] for node in nodes), key=lambda has: has["memory"] / has["CPU"])
        total, cores = memory or int(smallest["memory"]), int(smallest["CPU"])
        if not (processes := min(cores, total // (LIBRARY_BYTES + LEAST_WORKER_BYTES))):
            least = format_bytes(LIBRARY_BYTES + LEAST_WORKER_BYTES)
            raise TokenmillError(f"{format_bytes(total)} of memory is too little for a Ray node. The least is {least}.")
        self._cores_per_task = -(-cores // processes)
        options = {"num_cpus": self._cores_per_task} | RemoteOptionsContext.get().current_remote_options
        self._remote = ray.remote(**options)(_call)
        self._slots, self._counted_at = 0, float("-inf")
        self.budget = Budget(total, total - processes * LIBRARY_BYTES, processes, self.slots())

    def slots(self) -> int:
        if time.monotonic() - self._counted_at > _CENSUS_SECONDS:
            if not _answers(self._address):
                raise TokenmillError(f"The connection to the Ray cluster at {self._address} was lost. {RERUN_ADVICE}")
            self._slots = sum(int(node["Resources"]["CPU"]) // self._cores_per_task for node in _working_nodes())
            self._counted_at = time.monotonic()
        return self._slots

    def call(self, function: Callable[[], Any], while_waiting: Callable[[], None]) -> Any:
        reference = self._remote.remote(function)
        try:
            while True:
                with suppress(GetTimeoutError):
                    return ray.get(reference, timeout=POLL_SECONDS)
                while_waiting()
        except (WorkerCrashedError, OutOfMemoryError):
            raise TokenmillError(
                "One step has killed several Ray workers, most likely by using up their memory. "
                "Lower --memory or --shard-size."
            ) from None
        except RayError as error:
            if getattr(error, "cause", None):  # raised by the step itself
                raise
            raise TokenmillError(f"Ray lost a task: {str(error).splitlines()[0]} {RERUN_ADVICE}") from None

    def check_nodes(self) -> None:
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in _working_nodes()]
        asked = [self._remote.options(num_cpus=0, scheduling_strategy=at).remote(self.required.fault) for at in places]
        try:
            faults = ray.get(asked)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            faults = [f"A Ray node cannot run tokenmill ({cause}). Install tokenmill on every node."]
        for fault in filter(None, faults):
            raise TokenmillError(fault)


@contextmanager
def connect(job: Job, required: Requirements) -> Iterator[Cluster]:
    """Ray's connection ends with the block, and so do all tasks that it has started."""
    address = str(job.ray)
    absent = TokenmillError(f"No Ray cluster answers at {address}. Give the address that `ray start --head` printed.")
    if address != "auto" and not _answers(address):  # Ray itself would try for many minutes
        raise absent
    # Given as the runner's own address, "auto" would start a new cluster where there is none.
    options = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        try:
            stack.enter_context(RayTaskRunner(init_kwargs=options))
        except ConnectionError:
            raise absent from None
        except RuntimeError as error:
            raise TokenmillError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
        found = ray.get_runtime_context().gcs_address if address == "auto" else address
        cluster = RayCluster(required, found, job.memory)
        cluster.check_nodes()
        yield cluster


def _call(function: Callable[[], Any]) -> Any:
    return function()


def _working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def _answers(address: str) -> bool:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True
