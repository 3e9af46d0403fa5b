"""`tokenmill serve`: a job file as a Prefect deployment, run by this process."""

import argparse
import re
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tokenmill.cli.ui import add_port, ui_server
from tokenmill.errors import TokenmillError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB.yaml", help="The job file. It is read once, at the start.")
    parser.add_argument("--cron", help="When to run, like '0 2 * * *'. Default: only when asked to in the UI.")
    parser.add_argument("--timezone", default="UTC", help="The time zone of --cron, like Asia/Kolkata. Default: UTC.")
    parser.add_argument("--name", help="The deployment's name. Default: the job file's.")
    add_port(parser)


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.flows.job_files import deployable_job
    from tokenmill.flows.plan import make_plan
    from tokenmill.job import make_job
    from tokenmill.runners.server import check_answers, running_ui, use_server, users_api

    settings = deployable_job(arguments.job)
    settings["workspace"] = str(make_plan("run", make_job(settings)).workspace.root)
    print("Loading Prefect", file=sys.stderr, flush=True)
    schedule = _schedule(arguments.cron, arguments.timezone)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if api := users_api():
            check_answers(api)
        elif url := running_ui():
            print(f"The Prefect UI is at {url}")
            use_server(url)
        else:
            use_server(stack.enter_context(ui_server(arguments.port)).url)
        name = re.sub(r"[/%&<>]", "-", arguments.name or Path(arguments.job).stem)  # Prefect forbids these
        when = f"at {arguments.cron} ({arguments.timezone})" if schedule else "when asked to in the UI"
        print(f"Running {name} {when}, until you stop this with Ctrl-C.", flush=True)
        _serve(name, settings, schedule)


def _schedule(cron: str | None, timezone: str) -> Any:
    from prefect.client.schemas.schedules import CronSchedule
    from pydantic import ValidationError

    try:
        return CronSchedule(cron=cron, timezone=timezone) if cron else None
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("timezone",):
            raise TokenmillError(f'There is no time zone "{timezone}". Write it like Europe/Paris.') from None
        raise TokenmillError(
            f"\"{cron}\" is not a schedule. Give minute, hour, day, month and weekday, in quotes: '0 2 * * *'."
        ) from None


def _serve(name: str, settings: dict[str, Any], schedule: Any) -> None:
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.types.entrypoint import EntrypointType

    from tokenmill.flows.pipeline import run

    run.serve(
        name,
        schedules=[schedule] if schedule else None,
        parameters={"job": settings},
        # A run that comes due during another is dropped: the next one sees the same files, and queues never shrink.
        global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        entrypoint_type=EntrypointType.MODULE_PATH,
        print_starting_message=False,
    )
