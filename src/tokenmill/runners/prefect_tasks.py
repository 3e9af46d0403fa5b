"""The task of each stage. All do the same: have the workspace complete its steps, and say how they went."""

from functools import cache
from importlib import import_module
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed, Failed

from tokenmill.errors import TokenmillError
from tokenmill.wording import counted, printable
from tokenmill.workspace.records import Record
from tokenmill.workspace.steps import Cancelled, ProgressCallback, Step
from tokenmill.workspace.store import Workspace

_LONGEST_NAME = 120


class StepBatch:
    """A task's one parameter. It is a plain class, since Prefect walks through and copies any that it knows."""

    def __init__(self, workspace: Workspace, steps: list[Step], watch: ProgressCallback | None = None) -> None:
        self.workspace, self.steps, self.watch = workspace, steps, watch

    @property
    def name(self) -> str:
        stage, label = self.steps[0].stage, printable(self.steps[0].label)
        if len(label) > _LONGEST_NAME:
            label = f"…{label[-_LONGEST_NAME:]}"
        others = f" and {counted(len(self.steps) - 1, 'other')}" if len(self.steps) > 1 else ""
        return (label if label.startswith(f"{stage} ") else f"{stage} {label}") + others


class StepResults:
    """A task's result. Prefect would walk through a list, too."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records


def complete_steps(order: StepBatch) -> State:
    try:
        records = [order.workspace.complete(step, order.watch) for step in order.steps]
    except Cancelled:
        return CancelledState(message="The run was stopped.")
    except TokenmillError as error:  # raised, it would be logged with its causes, which may quote a signed URL
        return Failed(message=str(error), data=TokenmillError(str(error)))
    logger = get_run_logger()
    lines = [f"{printable(record.label)}: {_summary(record)}" for record in records]
    logger.info("%s", "\n".join(lines) if len(records) > 1 else _summary(records[0]))
    for warning in dict.fromkeys(warning for record in records for warning in record.warnings):
        logger.warning("%s", warning)
    return Completed(
        name="Cached" if all(record.cached for record in records) else "Completed", data=StepResults(records)
    )


@cache
def task_of(stage: str) -> Task[Any, State]:
    return Task(
        complete_steps,
        name=stage,
        description=import_module(f"tokenmill.tasks.{stage}").__doc__,
        task_run_name="{order.name}",
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _summary(record: Record) -> str:
    timing = record.timing
    if record.cached:
        return f"Found in the workspace, which saves {timing.wall_seconds:.2f} s."
    return (
        f"{timing.rows:,} rows and {timing.bytes:,} bytes in {timing.wall_seconds:.2f} s, "
        f"of which {timing.read_seconds:.2f} s reading and {timing.write_seconds:.2f} s writing."
    )
