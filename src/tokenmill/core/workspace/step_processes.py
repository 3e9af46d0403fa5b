"""Moving the work of steps into worker processes, where the GIL would keep the workers waiting.

Only the work moves. A thread of the run still holds the step's lock, waits, and stores the result, so an executor
notices no difference.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenmill.core.collector import release_freed_memory
from tokenmill.core.workspace.budget import Budget, Pace
from tokenmill.core.workspace.process_pool import NoProcess, ProcessEnded, ProcessPool, tell_caller
from tokenmill.core.workspace.records import Facts, TaskTiming
from tokenmill.core.workspace.steps import Cancelled, ProgressCallback, Step, StepContext, result_of
from tokenmill.core.workspace.store import Workspace
from tokenmill.errors import TokenmillError

_REPORT_SECONDS = 0.1


class StepProcesses:
    """Of one run. They last from one batch of steps to the next, as long as those are of use to them."""

    def __init__(self, workspace: Workspace, budget: Budget) -> None:
        self._workspace, self._budget = workspace, budget
        self._pool: ProcessPool | None = None

    def place(self, steps: Sequence[Step]) -> tuple[Sequence[Step], int]:
        """The steps, with the work of some moved if that saves time, and how many may run at once."""
        pace = self._deciding_pace(steps)
        if self._pool and not (pace and self._has_pool_for(pace)):
            self.close()  # these steps count on all the memory
        if not pace:
            return steps, self._budget.workers
        pool = self._pool = self._pool or ProcessPool(self._budget.processes(pace), pace.threads)
        moved = [replace(step, work=partial(_hand_over, pool, step)) if step.pace else step for step in steps]
        return moved, self._budget.workers_in_processes(pace)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _has_pool_for(self, pace: Pace) -> bool:
        wanted = (self._budget.processes(pace), pace.threads)
        return self._pool is not None and (self._pool.size, self._pool.threads) == wanted

    def _deciding_pace(self, steps: Sequence[Step]) -> Pace | None:
        """The pace for which processes pay, if there is one. A step whose folder exists is almost always cached."""
        for pace in sorted({step.pace for step in steps if step.pace}, key=lambda pace: pace.threads):
            own = [step for step in steps if step.pace == pace]
            least = 0 if self._has_pool_for(pace) else pace.least_bytes
            if self._budget.processes(pace) and sum(step.size for step in own) >= least:
                new = [step for step in own if not (self._workspace.root / step.stage / step.key).exists()]
                if len(new) > pace.threads and sum(step.size for step in new) >= least:
                    return pace
        return None


def _hand_over(pool: ProcessPool, step: Step[Facts], context: StepContext) -> Facts:
    call = pool.submit(partial(_perform, step, context.folder), context.progress.on_bytes)
    try:
        facts, context.warnings, context.hashes, context.timing = result_of(call)
    except Cancelled:
        pool.close()  # before the step's folder is cleared away
        raise
    except NoProcess:
        return step.work(context)
    except ProcessEnded as error:
        raise TokenmillError(
            f"The process that worked on {step.label} ended with status {error}. If memory ran out, give a smaller "
            "--memory or fewer --workers. Finished steps are kept."
        ) from None
    return facts


# In the worker process.

_stage = ""


def _perform(step: Step[Facts], folder: Path) -> tuple[Facts, list[str], dict[Path, str], TaskTiming]:
    global _stage
    if _stage != step.stage:
        _stage = step.stage
        release_freed_memory()
    untold, told_at = 0, time.monotonic()

    def advanced(amount: int) -> None:
        nonlocal untold, told_at
        untold += amount
        if untold and (now := time.monotonic()) - told_at > _REPORT_SECONDS:
            tell_caller(untold)
            untold, told_at = 0, now

    context = StepContext(folder, ProgressCallback(advanced))
    with context.clocked():
        facts = context.perform(step.work)
    tell_caller(untold)
    return facts, context.warnings, context.hashes, context.timing
