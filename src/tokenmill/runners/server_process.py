"""The process of tokenmill's own Prefect server: `python -m tokenmill.runners.server_process MODE PORT`.

It prints its port, then `ready`. It ends when its standard input closes, which also happens when its parent is killed.
"""

import asyncio
import gc
import os
import socket
import sys
import threading
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

_SHUTDOWN_SECONDS = 5
_USED_BY_RUNS = ("/flows", "/flow_runs", "/task_runs", "/logs", "/artifacts", "/events")


class Lifeline:
    """Ends the process once the parent lets go."""

    def __init__(self) -> None:
        self.server: Any = None
        self.upgrading = threading.Lock()  # half an upgrade would ruin the history

    def watch(self) -> None:
        while os.read(0, 1):
            pass
        if self.server and self.server.started:
            self.server.should_exit = True
            threading.Event().wait(_SHUTDOWN_SECONDS)
        with self.upgrading:
            os._exit(0)


def main(mode: str, port: str) -> None:
    lifeline = Lifeline()
    threading.Thread(target=lifeline.watch, daemon=True).start()
    listener = _listen(int(port))
    _tell(str(listener.getsockname()[1]))
    # Prefect's default lets any web page that the user opens call the API.
    os.environ.setdefault("PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS", f"http://127.0.0.1:{listener.getsockname()[1]}")
    gc.disable()  # the imports leave little garbage, and looking for it takes a fifth of their time
    asyncio.run(_serve(listener, lifeline, temporary=mode == "temporary"))


def _listen(port: int) -> socket.socket:
    """On `port`, or on any free one if that is taken."""
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", port))
    return socket.create_server(("127.0.0.1", 0))


def _tell(line: str) -> None:
    with suppress(OSError):
        os.write(1, f"{line}\n".encode())


async def _serve(listener: socket.socket, lifeline: Lifeline, temporary: bool) -> None:
    import uvicorn
    from prefect.server.api import server as api

    await _prepare_database(Path(os.environ["PREFECT_HOME"]), lifeline)
    # A request builds every router that comes before its own.
    api.API_ROUTERS = tuple(sorted(api.API_ROUTERS, key=lambda router: router.prefix not in _USED_BY_RUNS))  # type: ignore[assignment]
    app = api.create_app(ephemeral=temporary, final=False)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1))
    lifeline.server = server
    serving = asyncio.create_task(server.serve([listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    gc.freeze()
    gc.enable()
    if server.started:
        _tell("ready")
    await serving
    os._exit(0)  # all is written, and taking the modules apart would keep the user waiting


async def _prepare_database(home: Path, lifeline: Lifeline) -> None:
    """Migrate only when Prefect has changed: finding that there is nothing to do takes it a second."""
    from filelock import FileLock
    from prefect.server.database import provide_database_interface

    stamp = home / "prefect-version"
    with FileLock(home / "database.lock"):
        if not (stamp.exists() and (home / "prefect.db").exists()):
            for path in (stamp, *home.glob("prefect.db*"), home / "memo_store.toml"):  # left by a killed first start
                path.unlink(missing_ok=True)
            await provide_database_interface().create_db()
        elif stamp.read_text() != version("prefect"):
            with lifeline.upgrading:
                await provide_database_interface().create_db()
        else:
            return
        stamp.write_text(version("prefect"))


if __name__ == "__main__":
    main(*sys.argv[1:])
