"""A job as a Prefect deployment that this process runs, and that survives a kill or a reboot."""

import asyncio
import multiprocessing
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast
from uuid import UUID

from filelock import FileLock, Timeout
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy, State
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from tokenmill.core.workspace.files import explain_os_errors
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.threads import POLL_SECONDS
from tokenmill.errors import TokenmillError, held_warnings
from tokenmill.flows.in_prefect import FormFlow, pipeline_flow, run_in_prefect
from tokenmill.flows.job_files import deployed_job
from tokenmill.flows.pipeline import run
from tokenmill.runners.dead_runs import LOOK_SECONDS, OPEN_STATES, end_run, is_alive, report_dead_runs
from tokenmill.runners.environment import reach_loopback_directly
from tokenmill.runners.server import history_folder, make_history_folder

_DESCRIPTION = "Served by tokenmill from the job file "
_RUNNER_STOP_SECONDS = 10
_KILL_SECONDS = 4  # a run whose function holds the GIL never hears of SIGTERM


class _ServedFlow(FormFlow):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Prefect starts a process for each run, and unpickles the flow there. That process is ours to set up."""
        reach_loopback_directly()
        vars(self).update(state)


def _flow_of(job_file: Path, shown: dict[str, Any]) -> Flow[..., Any]:
    """It looks like `run` to Prefect, with the same form. But it reads the job file when it runs."""

    @wraps(run.fn)
    def served(job: dict[str, Any]) -> State | None:
        with held_warnings():
            return run_in_prefect("run", deployed_job(job_file, job, shown))

    return pipeline_flow(served, _ServedFlow)


def parse_schedule(cron: str | None, timezone: str) -> CronSchedule | None:
    try:
        return CronSchedule(cron=cron, timezone=timezone) if cron else None
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("timezone",):
            raise TokenmillError(f'There is no time zone "{timezone}". Write it like Europe/Paris.') from None
        raise TokenmillError(
            f"\"{cron}\" is not a schedule. Give minute, hour, day, month and weekday, in quotes: '0 2 * * *'."
        ) from None


def check_own_scheduler() -> None:
    """This pair of versions serves the UI, but fails to store a schedule's runs, and says so only in its log."""
    if version("prefect").startswith("3.7.") and not version("sqlalchemy").startswith("2.0."):
        raise TokenmillError(
            f"The server of Prefect {version('prefect')} starts no scheduled run under SQLAlchemy "
            f"{version('sqlalchemy')}. Run `pip install 'sqlalchemy<2.1'`, or upgrade Prefect to 3.9."
        )


@contextmanager
def claimed_name(job_file: Path, wanted: str | None) -> Iterator[str]:
    """A name for the deployment that no other job file has. Prefect would replace one of the same name."""
    parts = [*job_file.parts[1:-1], job_file.stem]
    names = [wanted] if wanted else ["-".join(parts[start:]) for start in reversed(range(len(parts)))]
    with get_client(sync_client=True) as client:
        for name in (re.sub(r"[/%&<>]", "-", name) for name in names):  # Prefect forbids these
            lock = FileLock(make_history_folder() / "served" / f"{make_key(str(client.api_url), name)}.lock")
            other = _job_file_of(client, name)
            if other in (None, job_file) or not other.exists():
                try:
                    with explain_os_errors(history_folder(), "PREFECT_HOME"):
                        lock.acquire(blocking=False)
                    break
                except Timeout:
                    if other == job_file:
                        raise TokenmillError(
                            f"{job_file} is already being served as {name}. Stop that first."
                        ) from None
        else:
            raise TokenmillError(
                f"The deployment {name} belongs to {other or 'another job file'}. "
                "Choose another --name, or delete that deployment in the Prefect UI."
            )
    try:
        yield name
    finally:
        lock.release()


def serve(
    name: str,
    job_file: Path,
    settings: dict[str, Any],
    schedule: CronSchedule | None,
    on_ready: Callable[[], None],
    is_stopped: Callable[[], bool],
) -> None:
    """Prefect's runner gets a thread, so that the signals stay ours: it would wait for its run without a limit."""
    runner = Runner(name=name, pause_on_shutdown=False)
    deployment_id = runner.add_flow(
        _flow_of(job_file, settings),
        name,
        schedules=[schedule] if schedule else None,
        parameters={"job": settings},
        description=f"{_DESCRIPTION}{job_file.resolve()}",
        # A run that comes due during another is dropped: the next one sees the same files, and queues never shrink.
        concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    with get_client(sync_client=True) as client:
        _end_leftover_runs(client, cast(UUID, deployment_id))
        client.resume_deployment(cast(UUID, deployment_id))  # an earlier `serve` paused it when it stopped
        on_ready()
        polling = threading.Thread(target=copy_context().run, args=(_poll, runner), daemon=True)
        polling.start()
        while polling.is_alive() and not runner.started:  # until then it cannot be stopped
            time.sleep(POLL_SECONDS)
        looked = time.monotonic()
        while polling.is_alive() and not is_stopped():
            time.sleep(POLL_SECONDS)
            if time.monotonic() - looked > LOOK_SECONDS:
                report_dead_runs(history_folder(), client)
                looked = time.monotonic()
        stopping = threading.Thread(target=copy_context().run, args=(_stop, runner, client, deployment_id), daemon=True)
        stopping.start()
        stopping.join(3 * _RUNNER_STOP_SECONDS)  # a server that is gone would be asked again and again
    if not is_stopped():
        raise TokenmillError("The Prefect server stopped answering, so no more runs can start. Serve the job again.")


def _poll(runner: Runner) -> None:
    with suppress(Exception):  # the runner has logged it
        asyncio.run(runner.start())


def _stop(runner: Runner, client: SyncPrefectClient, deployment_id: UUID) -> None:
    _end_processes()
    with suppress(Exception):
        runner.execute_in_background(runner.astop).result(_RUNNER_STOP_SECONDS)
    _end_processes()  # the runner may have started another meanwhile
    with suppress(Exception):
        client.pause_deployment(deployment_id)
        _end_leftover_runs(client, deployment_id)


def _end_processes() -> None:
    for process in multiprocessing.active_children():
        process.terminate()
        process.join(_KILL_SECONDS)
        process.kill()


def _end_leftover_runs(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """Only this process starts the deployment's runs. So one that is open and has no process here is dead."""
    wanted = {"deployments": {"id": {"any_": [str(deployment_id)]}}, "flow_runs": {"state": OPEN_STATES}}
    run_ids = [found["id"] for found in client.request("POST", "/flow_runs/filter", json=wanted).json()]
    dead = [run_id for run_id in run_ids if not is_alive(history_folder(), run_id)]
    for run_id in dead:
        end_run(client, run_id)
    # The server stores the slot in its database, but keeps in memory the lease that would free it.
    limit = client.read_deployment(deployment_id).global_concurrency_limit
    if limit and limit.active_slots and dead == run_ids:
        client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))


def _job_file_of(client: SyncPrefectClient, name: str) -> Path | None:
    """None also for a deployment that `serve` has not made, which does not say."""
    try:
        description = client.read_deployment_by_name(f"{run.name}/{name}").description or ""
    except ObjectNotFound:
        return None
    return Path(description.removeprefix(_DESCRIPTION)) if description.startswith(_DESCRIPTION) else None
