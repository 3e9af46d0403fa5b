"""What every flow does before and after its stages, and its line to the command that called it."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from prefect import Flow, runtime
from prefect.artifacts import create_markdown_artifact

from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import run_chain
from tokenmill.flows.listeners import Listeners, prefect_listener
from tokenmill.flows.outcome import publish_results
from tokenmill.flows.plan import make_plan
from tokenmill.job import Job
from tokenmill.report.markdown import artifacts
from tokenmill.runners.prefect_threads import ThreadExecutor
from tokenmill.sources.secrets import without_secrets
from tokenmill.tasks import Plan
from tokenmill.wording import printable
from tokenmill.workspace.run import Executor, Listener, Run

_DESCRIPTIONS = {
    "tokenmill-stages": "Where the time and the memory went.",
    "tokenmill-timeline": "When each stage and task ran.",
    "tokenmill-advice": "What to change, and the run's warnings.",
}


@dataclass
class Caller:
    """What a command and its flow share. None of it is a parameter, since Prefect stores those."""

    plan: Plan | None = None
    listener: Listener = field(default_factory=Listener)
    flow_run_id: str | None = None
    tasks: int = 0
    report: dict[str, Any] | None = None

    def count_task(self) -> None:
        self.tasks += 1

    def call(self, flow: Flow[[Job], None], job: Job) -> None:
        token = _caller.set(self)
        try:
            flow(job)
        finally:
            _caller.reset(token)


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def pipeline_flow(function: Callable[[Job], None]) -> Flow[[Job], None]:
    return Flow(function, name=f"tokenmill-{function.__name__}", flow_run_name=_run_name, persist_result=False)


def run_in_prefect(flow: str, job: Job) -> None:
    caller = _caller.get() or Caller()
    caller.flow_run_id = runtime.flow_run.id
    try:
        with ExitStack() as stack:
            plan = caller.plan or make_plan(flow, job)
            local = ThreadExecutor(caller.count_task)
            executor: Executor = local
            budget = plan.budget
            if job.dask:
                from tokenmill.runners.dask import connect

                executor = cluster = stack.enter_context(connect(job, plan.workspace, local))
                budget = cluster.budget
            listener = Listeners(caller.listener, stack.enter_context(prefect_listener()))
            run = stack.enter_context(Run(plan.workspace, budget, executor, listener))
            caller.report = publish_results(run, plan, run_chain(run, plan))
            for key, markdown in artifacts(caller.report).items():
                create_markdown_artifact(markdown, key=key, description=_DESCRIPTIONS.get(key))
    except TokenmillError as error:
        raise error from None  # Prefect logs the causes, which may quote a signed URL


def _run_name() -> str:
    job = Job.model_validate(runtime.flow_run.parameters["job"])
    names = [PurePosixPath(without_secrets(source).partition("?")[0]).name or source for source in job.paths]
    subject = " and ".join([*names[:1], f"{len(names) - 1} more"] if len(names) > 2 else names)
    return printable(f"{runtime.flow_run.flow_name.removeprefix('tokenmill-')} {subject}")
