"""`tokenmill serve`: a job file as a Prefect deployment, run by this process."""

import argparse
import json
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tokenmill.cli.ui import add_port, ui_server
from tokenmill.errors import TokenmillError

_MOST_PARAMETER_BYTES = 500_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.yaml", help="The job file. Each run reads it anew.")
    parser.add_argument("--cron", help="When to run, like '0 2 * * *'. Default: only when asked to in the UI.")
    parser.add_argument("--timezone", default="UTC", help="The time zone of --cron, like Asia/Kolkata. Default: UTC.")
    parser.add_argument(
        "--name", help="The deployment's name. Default: the job file's, with its folder's if that is taken."
    )
    add_port(parser)


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.flows.job_files import deployed_job, shown_in_form
    from tokenmill.flows.plan import make_plan
    from tokenmill.runners.environment import reach_loopback_directly, set_library_defaults, use_server
    from tokenmill.runners.server import check_answers, running_ui, users_api
    from tokenmill.wording import printable

    job_file, settings = Path(arguments.job).absolute(), shown_in_form(arguments.job)
    make_plan("run", deployed_job(job_file, {}))
    if len(json.dumps(settings)) > _MOST_PARAMETER_BYTES:
        raise TokenmillError(f"{arguments.job} lists more than Prefect can store. Name a folder or a glob instead.")
    print("Loading Prefect", file=sys.stderr, flush=True)
    set_library_defaults()
    from tokenmill.flows.serving import check_own_scheduler, claimed_name, parse_schedule, serve

    reach_loopback_directly()
    schedule = parse_schedule(arguments.cron, arguments.timezone)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if api := users_api():
            check_answers(api)
        else:
            if schedule:
                check_own_scheduler()
            address = running_ui() or stack.enter_context(ui_server(arguments.port)).address
            print(f"The Prefect UI is at {address.url}", flush=True)
            print("`tokenmill ui` prints its password.", file=sys.stderr)  # what a service prints goes to a log
            use_server(address.api, address.password)

        name = stack.enter_context(claimed_name(job_file.resolve(), arguments.name))
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signals.append(received))
        when = f"at {arguments.cron} ({arguments.timezone})" if schedule else "when asked to in the UI"
        ready = f"Running {printable(name)} {when}, until you stop this with Ctrl-C."
        serve(name, job_file, settings, schedule, lambda: print(ready, flush=True), lambda: bool(signals))
