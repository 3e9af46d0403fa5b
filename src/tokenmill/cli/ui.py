"""`tokenmill ui`: a Prefect server with the history of local runs, which later runs find and use."""

import argparse
import signal
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError
from tokenmill.runners.environment import set_library_defaults

if TYPE_CHECKING:
    from tokenmill.runners.server import OwnServer, ServerAddress

DEFAULT_PORT = 4200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_port(parser)
    parser.add_argument("--no-browser", action="store_true", help="Print the address, and open nothing.")


def add_port(parser: argparse.ArgumentParser) -> None:
    def port(text: str) -> int:
        if not 0 <= int(text) <= 65535:
            raise ValueError
        return int(text)

    parser.add_argument(
        "--port",
        type=port,
        default=DEFAULT_PORT,
        help=f"The server's port on 127.0.0.1. If it is taken, or 0, a free one is used. Default: {DEFAULT_PORT}.",
    )


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.runners.server import history_folder, running_ui, users_api

    set_library_defaults()
    if users_api():
        print("Warning: PREFECT_API_URL is set, so new runs go to that server and not to this one.", file=sys.stderr)
    if address := running_ui():
        print(f"The Prefect UI is already running at {address.url}")
        _invite(address, arguments)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ui_server(arguments.port) as server:
        print(f"The Prefect UI is at {server.address.url}")
        _invite(server.address, arguments)
        print("Runs use this server until you stop it with Ctrl-C.", flush=True)
        while server.process.poll() is None:  # a wait without a limit can miss Ctrl-C
            time.sleep(0.5)
        raise TokenmillError(f"The Prefect server has stopped; {history_folder() / 'server.log'} may say why.")


@contextmanager
def ui_server(port: int) -> Iterator["OwnServer"]:
    from tokenmill.flows.commands import history_relayed
    from tokenmill.runners.server import announced, own_server

    print("Starting a Prefect server", file=sys.stderr, flush=True)
    with own_server(port) as server, history_relayed(server) as wait_for_earlier_runs:
        server.wait_until_ready()
        wait_for_earlier_runs()
        with announced(server):
            yield server


def _invite(address: "ServerAddress", arguments: argparse.Namespace) -> None:
    from tokenmill.runners.server import users_password

    if not address.password:
        raise TokenmillError("An earlier release started it without a password. Stop it, and run `tokenmill ui` again.")
    is_known = address.password == users_password()
    print("Password:", "the one that you have set for Prefect" if is_known else address.password, flush=True)
    if sys.stdout.isatty() and not arguments.no_browser:
        webbrowser.open(f"{address.url}/runs")
