"""Calling a flow for a command, and seeing that the server has heard all of it before the command ends."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import prefect.flow_engine
import prefect.task_engine  # noqa: F401  (a flow would import the engines only once its clock is running)
from httpx import HTTPError, HTTPStatusError
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import CancelledRun
from prefect.logging.handlers import APILogWorker

from tokenmill.errors import TokenmillError
from tokenmill.flows import pipeline
from tokenmill.flows.session import Caller
from tokenmill.job import Job
from tokenmill.runners.server import history_folder
from tokenmill.units import MB

# How long to wait for a server that records nothing new.
_PATIENCE_SECONDS = 30
_PATIENCE_SECONDS_AFTER_FAILURE = 2
_LEAST_FREE_BYTES = MB


def call_flow(name: str, job: Job, caller: Caller) -> None:
    """Afterwards the caller has the report, unless the run was cancelled."""
    with _explain_server_faults(caller.has_own_server), suppress(CancelledRun):
        caller.call(getattr(pipeline, name), job)


@contextmanager
def _explain_server_faults(own: bool) -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        folder = history_folder()
        if own and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            fault = f"The disk that holds {folder} is full. Free some space, or choose another PREFECT_HOME"
        elif isinstance(error, HTTPStatusError):
            log = folder / "server.log" if own else "its log"
            fault = f"The Prefect server answered with status {error.response.status_code}; {log} may say why"
        else:
            fault = "The Prefect server stopped answering"
        raise TokenmillError(f"{fault}. Finished steps are kept: run the same command to go on.") from None


@contextmanager
def recorded(caller: Caller, wait: bool) -> Iterator[None]:
    """Send what Prefect still holds. A server records task runs in its own time, so a temporary one is waited for."""
    try:
        yield
    finally:
        patience = _PATIENCE_SECONDS if caller.report else _PATIENCE_SECONDS_AFTER_FAILURE
        with suppress(Exception):  # the outcome of the run stands, whatever became of the server
            unsent = EventsWorker.drain_all(timeout=patience).not_done  # type: ignore[union-attr]
            APILogWorker.drain_all(timeout=patience)
            # Otherwise the lock's file stays, and whoever finds it ends what is still open.
            if not unsent and (not wait or _wait_for_tasks(caller, patience)) and caller.lock:
                caller.lock.release()


def _wait_for_tasks(caller: Caller, patience: float) -> bool:
    finished = {
        "flow_runs": {"id": {"any_": [caller.flow_run_id]}},
        "task_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}},
    }
    known, last_news = 0, time.monotonic()
    with get_client(sync_client=True) as client:
        while known < caller.graph.tasks and time.monotonic() - last_news < patience:
            time.sleep(0.05)
            if (count := client.request("POST", "/task_runs/count", json=finished).json()) > known:
                known, last_news = count, time.monotonic()
    return known >= caller.graph.tasks
