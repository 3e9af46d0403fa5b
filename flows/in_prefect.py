"""A session inside a flow run that Prefect has started, for a deployment or for a program that calls the flow."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, cast

from prefect import Flow
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import Abort, Pause
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from pydantic_core import PydanticSerializationError, to_jsonable_python

from tokenmill.core.workspace.threads import STOP_SECONDS
from tokenmill.errors import held_warnings
from tokenmill.flows.plan import make_plan
from tokenmill.flows.relay import Relay, add_tags, flow_context
from tokenmill.flows.run_names import run_name, run_tags, with_fewer_sources
from tokenmill.flows.session import CANCELLED, RunStopped, Session
from tokenmill.job import Job
from tokenmill.runners.dead_runs import RunLock
from tokenmill.runners.server import history_folder, running_ui
from tokenmill.runners.transcripts import Transcript, TranscriptWriter


class PipelineFlow(Flow[..., Any]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows."""
        try:
            stored = to_jsonable_python(parameters)  # Prefect's own way has to import FastAPI
        except PydanticSerializationError:
            stored = super().serialize_parameters(parameters)
        return {name: with_fewer_sources(value) if isinstance(value, dict) else value for name, value in stored.items()}


class FormFlow(PipelineFlow):
    """Its function gets the parameters as the form has sent them, and checks them together with the job file."""

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters


def pipeline_flow(function: Callable[..., Any], kind: type[PipelineFlow] = PipelineFlow) -> PipelineFlow:
    return kind(function, name=f"tokenmill-{function.__name__.replace('_', '-')}", persist_result=False)


@held_warnings()
def run_in_prefect(flow: str, job: Job) -> State | None:
    flow_run = cast(FlowRun, flow_context().flow_run)
    with _known_to_be_alive(str(flow_run.id)):
        if not flow_run.deployment_id or flow_run.auto_scheduled:  # else it keeps the name that it has in the form
            flow_run.name = run_name(flow, job)
            flow_context().client.set_flow_run_name(flow_run.id, flow_run.name)
        add_tags(run_tags(flow, job))
        plan = make_plan(flow, job)
        try:
            with _relayed() as (writer, relay):
                Session(writer).run(plan)
        except RunStopped as stopped:
            if stopped.how == "suspended":  # Resume starts the flow again, which goes on from the workspace
                raise Pause(str(stopped), state=relay.state) from None
            if stopped.how == "deleted":  # there is no run left to take a state
                raise Abort(str(stopped)) from None
            return Cancelled(message=CANCELLED)
    return None


@contextmanager
def _relayed() -> Iterator[tuple[TranscriptWriter, Relay]]:
    """The relay talks to the server on a thread of its own, so that the work never waits for an answer."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-", ignore_cleanup_errors=True) as folder:
        relay = Relay(transcript := Transcript.new(Path(folder)))
        thread = threading.Thread(target=copy_context().run, args=(relay.follow,), name="relay", daemon=True)
        patience = None
        try:
            with closing(TranscriptWriter(transcript, thread.is_alive)) as writer:
                thread.start()
                yield writer, relay
        except BaseException as error:
            patience = None if isinstance(error, Exception) else STOP_SECONDS
            raise
        finally:
            if thread.is_alive():
                thread.join(patience)


@contextmanager
def _known_to_be_alive(run_id: str) -> Iterator[None]:
    """If the process dies inside this block, Prefect is told by another. See runners/dead_runs.py."""
    lock = None
    with suppress(OSError):  # a home that cannot be written to must not stop the run
        lock = RunLock(history_folder(), run_id)
        settings = get_current_settings()
        if settings.api.url and not ((ui := running_ui()) and settings.api.url == ui.api):
            lock.start_watchdog(settings.to_environment_variables(exclude_unset=True))
    is_ending_in_order = True
    try:
        yield
    except BaseException as error:
        # After a signal, Prefect may not get to report the tasks.
        is_ending_in_order = isinstance(error, Exception | Pause | Abort)
        raise
    finally:
        if lock and is_ending_in_order:
            lock.release()
