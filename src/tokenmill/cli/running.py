"""Running a flow from the terminal. The checks, imports and kernels all load while a temporary server starts."""

import gc
import os
import signal
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tokenmill.cli.main import INTERRUPTED
from tokenmill.core.collector import no_collections
from tokenmill.flows.warming import warm_up
from tokenmill.job import Job
from tokenmill.runners.environment import default_environment, reach_loopback_directly, set_library_defaults, use_server
from tokenmill.runners.server import (
    SERVER_BYTES,
    ServerAddress,
    check_answers,
    own_server,
    running_ui,
    users_api,
)

if TYPE_CHECKING:
    from tokenmill.flows.session import Caller

_CLIENT_DEFAULTS = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # the terminal is ours; the logs still go to the server
}
# While one of Prefect's threads runs Python, a worker waits this long after each kernel. The default is 5 ms.
_SWITCH_SECONDS = 0.0002


def configure_libraries() -> None:
    """Before they are imported."""
    set_library_defaults()
    default_environment(_CLIENT_DEFAULTS)


def run_flow(name: str, job: Job) -> None:
    configure_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with ExitStack() as whole, ExitStack() as stack:
        api = users_api()
        ui = None if api else running_ui()
        server = None if api or ui else stack.enter_context(own_server(temporary=True))
        if address := server.address if server else ui:
            use_server(address.api, address.password)
        from tokenmill.core.progress.displays import terminal_listener

        with ExitStack() as showing:
            listener = showing.enter_context(terminal_listener())
            with no_collections():
                from tokenmill.cli.deadline import deadline_after_interrupt
                from tokenmill.flows.plan import PREFECT_BYTES, make_plan

                whole.enter_context(deadline_after_interrupt())
                plan = make_plan(name, job, PREFECT_BYTES + (SERVER_BYTES if server else 0))
                with listener.waiting("Loading Prefect"):
                    from tokenmill.flows.commands import call_flow, recorded
                    from tokenmill.flows.session import Caller
                gc.freeze()  # they stay to the end of the command
            reach_loopback_directly()
            if api:
                check_answers(api)
            warm_up(plan, listener)
            if server:
                task = "Creating Prefect's database (only once)" if server.is_new else "Starting a Prefect server"
                with listener.waiting(f"{task}; a running `tokenmill ui` saves this wait"):
                    server.wait_until_ready()
            caller = Caller(plan, listener, has_own_server=not api)
            _remember_interrupts(caller)
            stack.enter_context(recorded(caller, wait=server is not None))
            call_flow(name, job, caller)
        if caller.report:
            _print_outcome(caller, job, ui)
    if not caller.report:
        print(
            "Cancelled in Prefect. Finished steps are kept: run the same command to go on.", file=sys.stderr, flush=True
        )
        os._exit(INTERRUPTED)  # a normal exit would wait for threads inside compiled loops


def _remember_interrupts(caller: "Caller") -> None:
    """Python drops a KeyboardInterrupt that is raised in a finalizer. The run then stops at its next look."""

    def interrupt(*_: object) -> None:
        caller.interrupted = True
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, interrupt)


def _print_outcome(caller: "Caller", job: Job, ui: ServerAddress | None) -> None:
    from tokenmill.output.publishing.destinations import located
    from tokenmill.output.report.terminal import print_report
    from tokenmill.wording import printable

    assert caller.report
    print_report(caller.report)
    print(f"\nResults: {printable(str(located(job.out)))}")
    if ui:
        print(f"In Prefect: {ui.url}/v2/runs/flow-run/{caller.flow_run_id}")
    sys.stdout.flush()
