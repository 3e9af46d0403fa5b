"""Finding the Prefect server to use: the user's own or a running `tokenmill ui`. And starting the server of that."""

import json
import os
import re
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tokenmill.core.processes import start_module
from tokenmill.core.workspace.files import explain_os_errors, make_private_folder, write_atomically
from tokenmill.errors import TokenmillError
from tokenmill.runners.environment import NO_TELEMETRY, PASSWORD_SETTING

ADDRESS_FORMAT = 2  # format 1 has no password
_SERVER_PASSWORD_SETTING = "PREFECT_SERVER_API_AUTH_STRING"
_EXIT_SECONDS = 60
_SERVER_DEFAULTS = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    # One write for each event falls behind a run of many short tasks.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # below 1, the server would never sleep
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PY_KEY_VALUE_DISABLE_BEARTYPE": "true",  # a dependency of Prefect would add type checks to itself at each start
}
# Settings that would tie our server to the database or the queues of the user's own, and proxies, which it never needs.
_FOREIGN = re.compile(
    r"PREFECT_(PROFILE|\w*(DATABASE|DOCKET|MESSAGING|_CAUSAL_ORDERING|_LEASE_STORAGE))|(?i:\w+_proxy$)"
)


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser().absolute()


def history_folder() -> Path:
    """Our server has a database of its own, so that it never migrates or schedules the user's."""
    return prefect_home() / "tokenmill"


def make_history_folder() -> Path:
    """It holds the settings of every run, and the password of `tokenmill ui`."""
    folder = history_folder()
    with explain_os_errors(folder, "PREFECT_HOME"):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        make_private_folder(folder)
    return folder


@dataclass(frozen=True)
class ServerAddress:
    url: str  # of the UI; the API is under /api
    password: str | None = field(repr=False)

    @property
    def api(self) -> str:
        return f"{self.url}/api"


@dataclass(frozen=True)
class OwnServer:
    process: subprocess.Popen[bytes]
    address: ServerAddress

    def wait_until_ready(self) -> None:
        _next_line(self.process)


@contextmanager
def own_server(port: int) -> Iterator[OwnServer]:
    """Start a server, and return before it is ready. It cannot outlive this process, however that ends."""
    folder, password = make_history_folder(), users_password() or f"tokenmill:{secrets.token_urlsafe(18)}"
    defaults = NO_TELEMETRY | _SERVER_DEFAULTS
    defaults["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    variables: dict[str, str | None] = {name: value for name, value in defaults.items() if name not in os.environ}
    variables |= dict.fromkeys(filter(_FOREIGN.match, os.environ))
    with explain_os_errors(folder, "PREFECT_HOME"), open(folder / "server.log", "wb") as log:
        process = start_module(
            "tokenmill.runners.server_process",
            port,
            variables=variables | {"PREFECT_HOME": str(folder), _SERVER_PASSWORD_SETTING: password},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            start_new_session=True,  # Ctrl-C must not reach it before it has recorded the end of the run
        )
    try:
        yield OwnServer(process, ServerAddress(f"http://127.0.0.1:{_next_line(process)}", password))
    finally:
        try:
            process.communicate(timeout=_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _next_line(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout
    if line := process.stdout.readline():
        return line.decode().strip()
    from importlib.metadata import version

    if version("prefect").startswith("3.7.") and not version("fastapi").startswith("0.136."):
        raise TokenmillError(
            f"The server of Prefect {version('prefect')} did not start under FastAPI {version('fastapi')}. "
            "Run `pip install fastapi==0.136.3`, or upgrade Prefect to 3.9."
        )
    folder = history_folder()
    raise TokenmillError(
        f"The Prefect server did not start; {folder / 'server.log'} says why. "
        f"Deleting {folder} loses only the history of runs."
    )


@contextmanager
def announced(server: OwnServer) -> Iterator[None]:
    """Let later commands find the server."""
    path = history_folder() / "ui.json"
    address = {"format_version": ADDRESS_FORMAT, **vars(server.address), "pid": server.process.pid}
    address["started"] = psutil.Process(server.process.pid).create_time()
    write_atomically(path, json.dumps(address).encode(), mode=0o600)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def running_ui() -> ServerAddress | None:
    """A running `tokenmill ui`. Its process tells, since its old port may be someone else's by now."""
    with suppress(OSError, ValueError, KeyError, psutil.Error):
        address = json.loads((history_folder() / "ui.json").read_bytes())
        process = psutil.Process(address["pid"])
        if abs(process.create_time() - address["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return ServerAddress(address["url"], address.get("password"))
    return None


def users_api() -> str | None:
    """The API that the user has set up for Prefect, unless that is the running `tokenmill ui`."""
    url = os.environ.get("PREFECT_API_URL") or ((settings := _settings_in_files(b"url")) and settings.api.url)
    is_ours = url and (ui := running_ui()) and url.rstrip("/").replace("//localhost:", "//127.0.0.1:") == ui.api
    return None if is_ours else url


def users_password() -> str | None:
    """The password that the user has set for Prefect's servers, or else for its clients."""
    if settings := _settings_in_files(b"auth_string"):
        secret = settings.server.api.auth_string or settings.api.auth_string
        return secret.get_secret_value() if secret else None
    return os.environ.get(_SERVER_PASSWORD_SETTING) or os.environ.get(PASSWORD_SETTING)


def _settings_in_files(word: bytes) -> Any:
    """Prefect's settings, if a file may hold one with this word in its name. Importing Prefect is slow."""
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml"
    clues = {profiles: b"", "prefect.toml": b"", ".env": b"prefect_", "pyproject.toml": b"[tool.prefect"}
    if not any(_holds(Path(name), clue, word) for name, clue in clues.items()):
        return None
    from prefect.settings import get_current_settings

    return get_current_settings()


def _holds(path: Path, *clues: bytes) -> bool:
    try:
        content = path.read_bytes().lower()
    except OSError:
        return False
    return all(clue in content for clue in clues)


def check_answers(api: str) -> None:
    """Refuse a server that does not answer, rather than let Prefect retry and fail with a traceback."""
    from prefect import get_client

    from tokenmill.core.places.secrets import scrub, without_secrets

    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            raise TokenmillError(
                f"The Prefect server at {without_secrets(api)} does not let you in. Set {PASSWORD_SETTING} to its "
                "password, or PREFECT_API_KEY for Prefect Cloud."
            ) from None
        raise TokenmillError(
            f"The Prefect server at {without_secrets(api)} does not answer: "
            f"{scrub(str(error)).partition(chr(10))[0].rstrip('.')}. "
            "Start it, or unset PREFECT_API_URL in your environment and profile. A run needs none with --no-prefect."
        ) from None
