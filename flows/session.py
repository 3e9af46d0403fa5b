"""What a command or a flow does around its stages: it keeps a transcript for Prefect, and heeds the answers."""

import logging
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tokenmill.core.progress.listeners import Display, MeteredListener
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.run import Listener, Run
from tokenmill.core.workspace.steps import Step
from tokenmill.core.workspace.threads import POLL_SECONDS
from tokenmill.core.workspace.timings import StageLog
from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import STAGES, run_chain
from tokenmill.output.report.schema import Report
from tokenmill.runners.executor import TaskExecutor
from tokenmill.runners.transcripts import LastLook, Logged, Progressed, Reported, RunEnded, Stop, TranscriptWriter
from tokenmill.tasks import Plan
from tokenmill.tasks.publish import PublishResult

PATIENCE_SECONDS = 30  # with a relay that does not answer
CANCELLED = "Cancelled. The finished steps are kept, and the output is as it was."
_PROGRESS_SECONDS = 3
_OUTPUT_STAGE = STAGES[-1]
_DESCRIPTIONS = {
    "tokenmill-stages": "Where the time and the memory went.",
    "tokenmill-timeline": "When each stage and task ran.",
    "tokenmill-advice": "What to change, and the run's warnings.",
}


class RunStopped(Exception):
    """Somebody has stopped the run in Prefect."""

    def __init__(self, how: Stop) -> None:
        super().__init__(f"{how.capitalize()} in Prefect.")
        self.how = how


class Session:
    def __init__(self, writer: TranscriptWriter, display: Display | None = None) -> None:
        self.is_interrupted = False  # Python drops a KeyboardInterrupt that is raised in a finalizer
        self._writer, self._display = writer, display
        self._is_publishing = False

    def run(self, plan: Plan) -> Report:
        with self._end_noted():
            report = self._run_stages(plan)
            if self._writer.transcript:
                from tokenmill.output.report.markdown import artifacts

                for key, markdown in artifacts(report).items():
                    self._writer.write(Reported(key, markdown, _DESCRIPTIONS.get(key)))
        return report

    def _run_stages(self, plan: Plan) -> Report:
        with ExitStack() as stack:
            scribe = _Scribe(self._writer)
            stack.enter_context(scribe.noting_progress())
            cluster = None
            if plan.job.on_cluster:
                from tokenmill.runners.clusters import connect

                with self._waiting("Connecting to the cluster"):
                    cluster = stack.enter_context(connect(plan.job, plan.workspace))
            if cluster or self._writer.transcript:
                write, workers = self._writer.write, plan.job.workers
                executor = TaskExecutor(write, _OUTPUT_STAGE, self._check_stop, self._waiting, cluster, workers)
                listener = _Listeners(*filter(None, [self._display, scribe, executor]))
                run = Run(plan.workspace, cluster.budget if cluster else plan.budget, executor, listener)
            else:
                run = Run(plan.workspace, plan.budget, listener=self._display)
            return run_chain(stack.enter_context(run), plan, self._before_stage).of(PublishResult).report

    def _before_stage(self, stage: str) -> None:
        """A Cancel leaves the output as it was, so one that comes after this look is too late."""
        if stage == _OUTPUT_STAGE:
            self._writer.write(LastLook())
            self._writer.wait_for(lambda answer: answer.has_looked or answer.fault, PATIENCE_SECONDS)
        self._check_stop()
        self._is_publishing = stage == _OUTPUT_STAGE

    def _check_stop(self) -> None:
        if self.is_interrupted:
            raise KeyboardInterrupt
        if self._is_publishing:
            return
        if (answer := self._writer.answer()).is_paused and self._writer.is_heard():
            with self._waiting("Paused in Prefect: no task starts until the run is resumed"):
                while (answer := self._writer.answer()).is_paused and self._writer.is_heard():
                    time.sleep(POLL_SECONDS)
        if answer.stop:
            raise RunStopped(answer.stop)
        if answer.fault and not answer.run_id:  # a server that fails later must not stop the work
            raise TokenmillError(answer.fault)

    @contextmanager
    def _waiting(self, text: str) -> Iterator[None]:
        self._writer.write(Logged(logging.INFO, text))
        with self._display.waiting(text) if self._display else ExitStack():
            yield

    @contextmanager
    def _end_noted(self) -> Iterator[None]:
        write = self._writer.write
        try:
            yield
        except RunStopped:
            write(RunEnded("Cancelled", CANCELLED))
            raise
        except TokenmillError as error:
            write(RunEnded("Failed", str(error)))
            raise error from None  # Prefect logs the causes, which may quote a signed URL
        except BaseException as error:
            # A signal's exception inside `threading` can come out as "release unlocked lock". The run was stopped.
            cause = error.__context__ if isinstance(error, RuntimeError) and error.__context__ else error
            if isinstance(cause, Exception):
                write(Logged(logging.ERROR, "".join(traceback.format_exception(error, chain=False))))
                write(RunEnded("Failed", repr(error)))
                raise
            write(RunEnded("Crashed", "It was stopped by a signal, such as Ctrl-C. The finished steps are kept."))
            raise cause from None
        write(RunEnded("Completed"))


class _Scribe(MeteredListener):
    """Writes the run's log and its progress bar into the transcript."""

    def __init__(self, writer: TranscriptWriter) -> None:
        super().__init__()
        self._write = writer.write

    def stage_finished(self, stage: StageLog) -> None:
        super().stage_finished(stage)
        self._write(Logged(logging.INFO, f"{stage.name}: {self.meters[stage.name].describe(self.clock())}"))

    def warned(self, message: str) -> None:
        self._write(Logged(logging.WARNING, message))

    @contextmanager
    def noting_progress(self) -> Iterator[None]:
        """The bar shows the current stage. A run that is over within seconds gets none."""
        ended = threading.Event()

        def note() -> None:
            while not ended.wait(_PROGRESS_SECONDS):
                if (meter := self._current).name:
                    text = f"{meter.name}: {meter.describe(self.clock())}"
                    self._write(Progressed(round(100 * (meter.fraction or 0)), text))

        threading.Thread(target=note, name="progress", daemon=True).start()
        try:
            yield
        finally:
            ended.set()


class _Listeners(Listener):
    """Passes every event on to several listeners."""

    def __init__(self, *listeners: Listener) -> None:
        self._listeners = listeners

    def stage_started(self, name: str) -> None:
        for listener in self._listeners:
            listener.stage_started(name)

    def planned(self, steps: Sequence[Step]) -> None:
        for listener in self._listeners:
            listener.planned(steps)

    def advanced(self, size: int) -> None:
        for listener in self._listeners:
            listener.advanced(size)

    def step_finished(self, step: Step, record: Record) -> None:
        for listener in self._listeners:
            listener.step_finished(step, record)

    def stage_finished(self, stage: StageLog) -> None:
        for listener in self._listeners:
            listener.stage_finished(stage)

    def warned(self, message: str) -> None:
        for listener in self._listeners:
            listener.warned(message)
