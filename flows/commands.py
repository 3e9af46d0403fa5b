"""How a command's run gets into Prefect. The command itself never loads Prefect: it keeps a transcript for a relay."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill.core.processes import start_module
from tokenmill.core.workspace.files import explain_os_errors
from tokenmill.errors import TokenmillError
from tokenmill.runners.environment import server_variables
from tokenmill.runners.server import OwnServer, history_folder, make_history_folder, running_ui
from tokenmill.runners.transcripts import READ_SECONDS, Transcript, TranscriptWriter, is_locked, relay_lock

_CATCH_UP_SECONDS = 10
_EXIT_SECONDS = 10
_RELAY_VARIABLES = {
    "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.2",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # the terminal is the command's
}


@contextmanager
def transcript_for_history() -> Iterator[TranscriptWriter]:
    """It waits in the history's folder until `tokenmill ui` runs. A home that cannot be written to keeps no history."""
    writer = TranscriptWriter()
    with suppress(TokenmillError, OSError):
        folder = _transcripts_folder()
        writer = TranscriptWriter(Transcript.new(folder), lambda: bool(running_ui()) and is_locked(relay_lock(folder)))
    with closing(writer):
        yield writer


@contextmanager
def transcript_for_users_server() -> Iterator[TranscriptWriter]:
    """Its relay loads while the work starts. If this process is killed, the relay tells the server, and then ends."""
    with explain_os_errors(Path(tempfile.gettempdir()), "TMPDIR"):
        folder = Path(tempfile.mkdtemp(prefix="tokenmill-"))
        writer = TranscriptWriter(Transcript.new(folder), lambda: relay.poll() is None)
    relay = _start_relay("once", folder, {}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with closing(writer):
            yield writer
    finally:
        if not writer.has_begun:
            relay.kill()
        with suppress(subprocess.TimeoutExpired):  # after Ctrl-C, it may go on alone for some seconds
            relay.communicate(timeout=_EXIT_SECONDS if writer.answer().is_done or not writer.has_begun else 0)
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def history_relayed(server: OwnServer) -> Iterator[Callable[[], None]]:
    """While the block runs, the server hears of every command. Call what it yields once the server is ready: that
    returns when the server has the earlier runs too, unless they are very many."""
    folder, log_path = _transcripts_folder(), history_folder() / "relay.log"
    variables = {**server_variables(server.address.api, server.address.password), "PREFECT_API_KEY": None}
    with explain_os_errors(folder, "PREFECT_HOME"), open(log_path, "wb") as log:
        relay = _start_relay("history", folder, variables, stdout=subprocess.PIPE, stderr=log)

    def catch_up() -> None:
        assert relay.stdin and relay.stdout
        earlier = [transcript.path for transcript in Transcript.all_in(folder) if not transcript.is_being_written()]
        with suppress(OSError):
            os.write(relay.stdin.fileno(), b"\n")
        if not relay.stdout.readline():
            raise TokenmillError(f"The runs cannot be taken to the Prefect server; {log_path} says why.")
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while any(map(Path.exists, earlier)) and time.monotonic() < deadline:
            time.sleep(READ_SECONDS)

    try:
        yield catch_up
    finally:
        try:
            relay.communicate(timeout=_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            relay.kill()
            relay.wait()


def _transcripts_folder() -> Path:
    with explain_os_errors(history_folder(), "PREFECT_HOME"):
        (folder := make_history_folder() / "transcripts").mkdir(exist_ok=True)
    return folder


def _start_relay(mode: str, folder: Path, variables: Mapping[str, str | None], **pipes: Any) -> subprocess.Popen[bytes]:
    """It has a session of its own, since Ctrl-C must not reach it before it has told the end of the run."""
    options = pipes | {"stdin": subprocess.PIPE, "start_new_session": True}
    return start_module("tokenmill.flows.relay", mode, folder, variables={**_RELAY_VARIABLES, **variables}, **options)
