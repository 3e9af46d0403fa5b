"""The process of tokenmill's own Prefect server: `python -m tokenmill.runners.server_process PORT`.

It prints its port, then `ready`. It ends when its standard input closes, which also happens when its parent is killed.
It also ends the runs whose process has died.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from tokenmill.core.processes import when_parent_lets_go
from tokenmill.runners.dead_runs import LOOK_SECONDS, report_dead_runs

_SHUTDOWN_SECONDS = 5
_SIGTERM_SECONDS = 30
_FLUSH_SECONDS = 0.2


class Shutdown:
    """Ends the process, whatever it is doing."""

    def __init__(self) -> None:
        self.server: Any = None
        self.upgrading = threading.Lock()  # half an upgrade would ruin the history

    def soon(self, *_: object) -> None:
        """A service manager sends SIGTERM to the runs too. They need the server to record their end."""
        threading.Timer(_SIGTERM_SECONDS, self.now).start()

    def now(self) -> None:
        if self.server and self.server.started:
            self.server.should_exit = True
            threading.Event().wait(_SHUTDOWN_SECONDS)
        with self.upgrading:
            os._exit(0)


def main(port: str) -> None:
    shutdown = Shutdown()
    when_parent_lets_go(shutdown.now)
    signal.signal(signal.SIGTERM, shutdown.soon)
    listener = _listen(int(port))
    _tell(str(listener.getsockname()[1]))
    # Prefect's default lets any web page that the user opens call the API.
    os.environ.setdefault("PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS", f"http://127.0.0.1:{listener.getsockname()[1]}")
    gc.disable()  # the imports leave little garbage, and looking for it takes a fifth of their time
    asyncio.run(_serve(listener, shutdown))


def _listen(port: int) -> socket.socket:
    """On `port`, or on any free one if that is taken."""
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", port))
    return socket.create_server(("127.0.0.1", 0))


def _tell(line: str) -> None:
    with suppress(OSError):
        os.write(1, f"{line}\n".encode())


async def _serve(listener: socket.socket, shutdown: Shutdown) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    home = Path(os.environ["PREFECT_HOME"])
    await _prepare_database(home, shutdown)
    _store_tasks_sooner()
    app = create_app()
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1))
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]
    shutdown.server = server
    serving = asyncio.create_task(server.serve([listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    gc.freeze()
    gc.enable()
    if server.started:
        threading.Thread(target=_look_after_runs, args=(home, listener.getsockname()[1]), daemon=True).start()
    await serving
    os._exit(0)  # all is written, and taking the modules apart would keep the user waiting


def _store_tasks_sooner() -> None:
    """A command ends once its last task is stored, and Prefect cuts the setting for that to whole seconds.

    If a later Prefect names these things otherwise, the setting holds.
    """
    with suppress(ImportError, AttributeError):
        from prefect.server.services import task_run_recorder

        consumer = task_run_recorder.consumer

        def sooner(*arguments: Any, **options: Any) -> Any:
            if "flush_every" in options:
                options["flush_every"] = _FLUSH_SECONDS
            return consumer(*arguments, **options)

        task_run_recorder.consumer = sooner


def _look_after_runs(history: Path, port: int) -> None:
    """The first look comes before `ready`, so that nobody sees a run from before a reboot as running."""
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.settings import get_current_settings

    password = get_current_settings().server.api.auth_string
    with SyncPrefectClient(
        f"http://127.0.0.1:{port}/api", auth_string=password.get_secret_value() if password else None
    ) as client:
        report_dead_runs(history, client)
        _tell("ready")
        while True:
            time.sleep(LOOK_SECONDS)
            report_dead_runs(history, client)


async def _prepare_database(home: Path, shutdown: Shutdown) -> None:
    """Migrate only when Prefect has changed: finding that there is nothing to do takes it a second."""
    from prefect.server.database import provide_database_interface

    stamp = home / "prefect-version"
    with FileLock(home / "database.lock"):
        if not (stamp.exists() and (home / "prefect.db").exists()):
            for path in (stamp, *home.glob("prefect.db*"), home / "memo_store.toml"):  # left by a killed first start
                path.unlink(missing_ok=True)
            await provide_database_interface().create_db()
        elif stamp.read_text() != version("prefect"):
            with shutdown.upgrading:
                await provide_database_interface().create_db()
        else:
            return
        stamp.write_text(version("prefect"))


if __name__ == "__main__":
    main(*sys.argv[1:])
