"""The Prefect task of each stage. All do the same: have a worker complete some steps, and say how that went."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from prefect import Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import TaskRunContext
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed, Failed

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Cancelled, Step
from tokenmill.errors import TokenmillError
from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_seconds, printable, shorten

_LONGEST_LABEL = 100
_LEADING_FOLDERS = re.compile(r"^((?:\w+ )?)/.*/(?=[^/]+/[^/]+$)")


class StepBatch:
    """A task's one parameter. It is a plain class, since Prefect walks through and copies any that it knows."""

    def __init__(
        self, stage: str, steps: Sequence[Step], complete: Callable[[], list[Record]], writes: bool = False
    ) -> None:
        self.stage, self.steps, self.complete = stage, steps, complete
        self.writes = writes  # the output, which takes no steps

    @property
    def name(self) -> str:
        if not self.steps:
            return f"{self.stage} the output" if self.writes else f"{self.stage} (nothing to do)"
        label = shorten(_LEADING_FOLDERS.sub(r"\1…/", printable(self.steps[0].label)), _LONGEST_LABEL)
        others = f" and {counted(len(self.steps) - 1, 'other')}" if len(self.steps) > 1 else ""
        return f"{self.stage} {label.removeprefix(f'{self.stage} ')}{others}"


@cache
def task_of(stage: str) -> Task[Any, State]:
    return Task(
        complete_steps,
        name=stage,
        description=import_module(f"tokenmill.tasks.{stage}").__doc__,
        task_run_name="{batch.name}",
        cache_policy=NO_CACHE,  # Prefect's cache would not notice an edited source or a deleted result
        persist_result=False,
    )


def complete_steps(batch: StepBatch) -> State:
    if batch.writes:
        return Completed(name="Written")
    if not batch.steps:
        return Completed(name="Skipped", message="The files are used as they are.")
    started = time.perf_counter()
    try:
        records = batch.complete()
    except Cancelled:
        return CancelledState(message="The run was stopped.")
    except TokenmillError as error:  # raised, it would be logged with its causes, which may quote a signed URL
        return Failed(message=str(error), data=TokenmillError(str(error)))
    logger = get_run_logger()
    logger.info("%s", _summary(records, batch.steps[0].unit))
    for warning in dict.fromkeys(warning for record in records for warning in record.warnings):
        logger.warning("%s", warning)
    if all(record.cached for record in records):
        return Completed(name="Cached")
    if context := TaskRunContext.get():
        # The UI rounds a duration to whole seconds, and most tasks take less than one.
        seconds = time.perf_counter() - started
        context.task_run.name += f" · {format_seconds(seconds) if seconds >= 1 else f'{seconds * 1000:.0f} ms'}"
    return Completed()


def _summary(records: list[Record], unit: str) -> str:
    made = [record.timing for record in records if not record.cached]
    if not made:
        saved = sum(record.timing.wall_seconds for record in records)
        return f"Found in the workspace, which saves {format_seconds(saved)}."
    rows, size = sum(timing.rows for timing in made), sum(timing.bytes for timing in made)
    if unit == "tokens":
        work = f"Learned {counted(size, 'token')} from {counted(rows, 'word')}"
    else:
        amounts = [counted(rows, "row")] * bool(rows) + [format_bytes(size)] * bool(size)
        work = f"Worked through {' and '.join(amounts)}" if amounts else "Finished"
    wall, reading, writing = (
        format_seconds(sum(getattr(timing, f"{kind}_seconds") for timing in made)) for kind in ("wall", "read", "write")
    )
    return f"{work} in {wall}, of which {reading} went to reading and {writing} to writing."
