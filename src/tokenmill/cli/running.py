"""Running a job from the terminal. The work starts at once, whether a Prefect server is to hear of it or not."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

from tokenmill.cli.main import INTERRUPTED
from tokenmill.core.collector import no_collections
from tokenmill.errors import TokenmillWarning, held_warnings
from tokenmill.flows.commands import transcript_for_history, transcript_for_users_server
from tokenmill.flows.run_names import run_name, run_tags, with_fewer_sources
from tokenmill.job import Job
from tokenmill.runners.environment import default_environment, set_library_defaults
from tokenmill.runners.server import running_ui, users_api
from tokenmill.runners.transcripts import RunBegan, TranscriptWriter

if TYPE_CHECKING:
    from tokenmill.flows.session import Session
    from tokenmill.output.report.schema import Report

_PATIENCE_SECONDS_AFTER_INTERRUPT = 2


def configure_libraries() -> None:
    """Before they are imported."""
    set_library_defaults()
    default_environment({"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"})  # the terminal is ours


def run_flow(name: str, job: Job, with_prefect: bool = True) -> None:
    configure_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    uses_theirs = with_prefect and bool(users_api())
    with ExitStack() as stack:
        stack.enter_context(_all_warnings_held())
        writer = stack.enter_context(_transcript(with_prefect, uses_theirs))
        with no_collections():
            from tokenmill.cli.deadline import deadline_after_interrupt
            from tokenmill.core.progress.displays import terminal_listener
            from tokenmill.flows.plan import PREFECT_BYTES, make_plan
            from tokenmill.flows.session import PATIENCE_SECONDS, RunStopped, Session

            stack.enter_context(deadline_after_interrupt())
            plan = make_plan(name, job, PREFECT_BYTES if uses_theirs else 0)
            gc.freeze()  # they stay to the end of the command
        if writer.transcript:
            settings = with_fewer_sources(job.model_dump(warnings=False))
            writer.write(RunBegan(name, run_name(name, job), run_tags(name, job), settings))
        patience, stopped = PATIENCE_SECONDS, None
        try:
            with terminal_listener() as display:
                _remember_interrupts(session := Session(writer, display))
                report = session.run(plan)
            _print_outcome(report, job)
        except RunStopped as error:
            stopped = error
        except KeyboardInterrupt:
            patience = _PATIENCE_SECONDS_AFTER_INTERRUPT
            raise
        finally:
            answer = writer.wait_for(lambda answer: answer.is_done, patience)
    if stopped:
        print(stopped, "Finished steps are kept: run the same command to go on.", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # a normal exit would wait for threads inside compiled loops
    if answer.fault:
        print(f"Warning: {answer.fault} It has not heard how this run ended.", file=sys.stderr)
    elif uses_theirs and not answer.is_done:
        print("Warning: The Prefect server may not have heard all of this run.", file=sys.stderr)
    elif answer.run_id and not uses_theirs and (ui := running_ui()):
        print(f"In Prefect: {ui.url}/v2/runs/flow-run/{answer.run_id}", flush=True)


def _transcript(with_prefect: bool, uses_theirs: bool) -> AbstractContextManager[TranscriptWriter]:
    if not with_prefect:
        return nullcontext(TranscriptWriter())
    return transcript_for_users_server() if uses_theirs else transcript_for_history()


@contextmanager
def _all_warnings_held() -> Iterator[None]:
    """Those of a library or of the user's function go to the run too. They may quote a row: hence the line end."""
    with held_warnings() as held:
        earlier = warnings.showwarning
        warnings.showwarning = lambda message, category, *_, **__: held.append(
            str(message) if category is TokenmillWarning else f"Python gave a {category.__name__}:\n{message}"
        )
        try:
            yield
        finally:
            warnings.showwarning = earlier


def _remember_interrupts(session: "Session") -> None:
    def interrupt(*_: object) -> None:
        session.is_interrupted = True
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, interrupt)


def _print_outcome(report: "Report", job: Job) -> None:
    from tokenmill.output.publishing.destinations import located
    from tokenmill.output.report.terminal import print_report
    from tokenmill.wording import printable

    print_report(report)
    print(f"\nResults: {printable(str(located(job.out)))}", flush=True)
