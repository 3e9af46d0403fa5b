"""What every flow does around its stages, and its line to the command that called it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from prefect import Flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from pydantic_core import PydanticSerializationError, to_jsonable_python

from tokenmill.core.progress.listeners import Display
from tokenmill.core.workspace.run import Run
from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import STAGES, run_chain
from tokenmill.flows.plan import make_plan
from tokenmill.flows.prefect_listener import Listeners, RunCancelled, prefect_listener
from tokenmill.flows.run_names import run_name, run_tags
from tokenmill.job import Job
from tokenmill.output.report.markdown import artifacts
from tokenmill.output.report.schema import Report
from tokenmill.runners.clusters import connect
from tokenmill.runners.dead_runs import RunLock
from tokenmill.runners.executor import TaskExecutor, TaskGraph
from tokenmill.runners.server import history_folder, running_ui
from tokenmill.tasks import Plan
from tokenmill.tasks.publish import PublishResult

_OUTPUT_STAGE = STAGES[-1]
_STORED_SOURCES = 100
_DESCRIPTIONS = {
    "tokenmill-stages": "Where the time and the memory went.",
    "tokenmill-timeline": "When each stage and task ran.",
    "tokenmill-advice": "What to change, and the run's warnings.",
}


@dataclass
class Caller:
    """What a command and its flow share. None of it is a parameter, since Prefect stores those."""

    plan: Plan | None = None
    display: Display | None = None
    has_own_server: bool = False
    interrupted: bool = False
    flow_run_id: str | None = None
    lock: RunLock | None = None  # the command releases it, once the server has heard everything
    graph: TaskGraph = field(default_factory=TaskGraph)
    report: Report | None = None

    def call(self, flow: Flow[[Job], Any], job: Job) -> None:
        token = _caller.set(self)
        try:
            flow(job)
        finally:
            _caller.reset(token)


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


class PipelineFlow(Flow[[Job], Any]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows. It refuses more than 512 kB, which a shell's glob can easily give."""
        try:
            stored = to_jsonable_python(parameters)  # Prefect's own way has to import FastAPI
        except PydanticSerializationError:
            stored = super().serialize_parameters(parameters)
        sources = stored["job"].get("sources") if isinstance(stored.get("job"), dict) else None
        if isinstance(sources, list) and len(sources) > _STORED_SOURCES:
            stored["job"]["sources"] = [*sources[:_STORED_SOURCES], f"… and {len(sources) - _STORED_SOURCES:,} more"]
        return stored


def pipeline_flow(function: Callable[[Job], Any], kind: type[PipelineFlow] = PipelineFlow) -> Flow[[Job], Any]:
    return kind(function, name=f"tokenmill-{function.__name__}", flow_run_name=_name, persist_result=False)


def run_in_prefect(flow: str, job: Job) -> State | None:
    caller, context = _caller.get() or Caller(), _context()
    flow_run = cast(FlowRun, context.flow_run)
    caller.flow_run_id = str(flow_run.id)
    with _known_to_be_alive(caller):
        context.client.update_flow_run(flow_run.id, tags=list(dict.fromkeys(flow_run.tags + run_tags(flow, job))))
        try:
            _run_stages(caller, caller.plan or make_plan(flow, job))
        except RunCancelled:
            return Cancelled(message="Cancelled. The finished steps are kept, and the output is as it was.")
        except TokenmillError as error:
            raise error from None  # Prefect logs the causes, which may quote a signed URL
        except RuntimeError as error:
            # A signal's exception inside `threading` can come out as "release unlocked lock". The run was stopped.
            if error.__context__ and not isinstance(error.__context__, Exception):
                raise error.__context__ from None
            raise
    return None


def _run_stages(caller: Caller, plan: Plan) -> None:
    is_publishing = False

    def check_stop() -> None:
        if caller.interrupted:
            raise KeyboardInterrupt
        if in_prefect.is_cancelled and not is_publishing:
            raise RunCancelled

    def last_look(stage: str) -> None:
        """A Cancel leaves the output as it was, so one that comes later is too late."""
        nonlocal is_publishing
        if stage == _OUTPUT_STAGE:
            in_prefect.ask_for_cancel()
            check_stop()
            is_publishing = True

    @contextmanager
    def waiting(text: str) -> Iterator[None]:
        get_run_logger().info("%s", text)
        with caller.display.waiting(text) if caller.display else ExitStack():
            yield

    with ExitStack() as stack:
        in_prefect = stack.enter_context(prefect_listener())
        cluster = None
        if plan.job.on_cluster:
            with waiting("Connecting to the cluster"):
                cluster = stack.enter_context(connect(plan.job, plan.workspace))
        executor = TaskExecutor(caller.graph, _OUTPUT_STAGE, check_stop, waiting, cluster, plan.job.workers)
        listener = Listeners(*filter(None, [caller.display, in_prefect, executor]))
        run = stack.enter_context(Run(plan.workspace, cluster.budget if cluster else plan.budget, executor, listener))
        caller.report = run_chain(run, plan, last_look).of(PublishResult).report
    for key, markdown in artifacts(caller.report).items():
        create_markdown_artifact(markdown, key=key, description=_DESCRIPTIONS.get(key))


@contextmanager
def _known_to_be_alive(caller: Caller) -> Iterator[None]:
    """If the process dies inside this block, Prefect is told by another. See runners/dead_runs.py."""
    with suppress(OSError):  # a home that cannot be written to must not stop the run
        caller.lock = RunLock(history_folder(), str(caller.flow_run_id))
        settings = get_current_settings()
        is_ours = caller.has_own_server or ((ui := running_ui()) and settings.api.url == ui.api)
        if settings.api.url and not is_ours:
            caller.lock.start_watchdog(settings.to_environment_variables(exclude_unset=True))
    is_ending_in_order = True
    try:
        yield
    except BaseException as error:
        is_ending_in_order = isinstance(error, Exception)  # after a signal, Prefect may not get to report the tasks
        raise
    finally:
        if caller.lock and is_ending_in_order and not _caller.get():
            caller.lock.release()


def _name() -> str:
    """A run that a person has started from a deployment keeps the name that it has in the form."""
    context = _context()
    flow_run = cast(FlowRun, context.flow_run)
    if flow_run.deployment_id and not flow_run.auto_scheduled:
        return flow_run.name
    flow = cast(Flow[[Job], Any], context.flow).name.removeprefix("tokenmill-")
    return run_name(flow, Job.model_validate((context.parameters or {})["job"]))


def _context() -> FlowRunContext:
    return cast(FlowRunContext, FlowRunContext.get())
