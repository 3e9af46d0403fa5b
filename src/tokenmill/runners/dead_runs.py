"""Telling Prefect about runs whose process has died, and so cannot say so itself.

A run holds the lock of a file that is named after it. The system frees the lock however the process ends, and at a
reboot. So a file that nobody has locked stands for a dead run. tokenmill's own server and `tokenmill serve` look for
such files. On any other server a flow starts a watchdog, `python -m tokenmill.runners.dead_runs`, which does the same.
A command needs none, since its relay outlives it.
"""

import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tokenmill.core.processes import start_module
from tokenmill.core.workspace.files import make_private_folder
from tokenmill.runners.environment import NO_TELEMETRY, reach_loopback_directly
from tokenmill.runners.transcripts import is_locked

LOOK_SECONDS = 5
OPEN_STATES = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
_FOLDER_NAME = "running"
DIED = "Its process ended without a word: it was killed, or its machine was restarted."
_RECORDING_SECONDS = 15  # a server may record a task this long after its start
_FORGET_SECONDS = 30 * 24 * 3600
_WATCHDOG_SECONDS = 120


class RunLock:
    def __init__(self, history: Path, run_id: str) -> None:
        self._path = _lock_path(history, run_id)
        self._lock = FileLock(self._path, thread_local=False)
        self._watchdog: subprocess.Popen[bytes] | None = None
        make_private_folder(history)
        self._path.parent.mkdir(exist_ok=True)
        self._lock.acquire()
        self._path.with_suffix(".run").touch()

    def start_watchdog(self, environment: Mapping[str, str]) -> None:
        """It wakes when its input closes. It has none of our output pipes, which it would keep open."""
        self._watchdog = start_module(
            __name__,
            self._path.parents[1],
            self._path.stem,
            variables={**NO_TELEMETRY, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def release(self) -> None:
        """Call it once the server knows how the run and all its tasks have ended."""
        self._path.with_suffix(".run").unlink(missing_ok=True)
        self._lock.release()
        self._path.unlink(missing_ok=True)
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()


def is_alive(history: Path, run_id: str) -> bool:
    path = _lock_path(history, run_id)
    return path.with_suffix(".run").exists() and is_locked(path)


def report_dead_runs(history: Path, client: Any) -> None:
    """`client` is Prefect's synchronous one. A run that its server does not know is left for another server."""
    for marker in (history / _FOLDER_NAME).glob("*.run"):
        with suppress(Exception):  # the next look tries again
            if is_alive(history, marker.stem):
                continue
            if not marker.stat().st_size:
                marker.write_text("dead")  # its time of change now tells since when
            dead_for = time.time() - marker.stat().st_mtime
            if (end_run(client, marker.stem) and dead_for > _RECORDING_SECONDS) or dead_for > _FORGET_SECONDS:
                marker.unlink()
                marker.with_suffix(".lock").unlink(missing_ok=True)


def end_run(client: Any, run_id: str) -> bool:
    """End a dead run and its open tasks, which frees its deployment's slot. False if the server has no such run."""

    def post(path: str, **body: Any) -> Any:
        return client.request("POST", path, json=body).json()

    only_this = {"id": {"any_": [run_id]}}
    if not (runs := post("/flow_runs/filter", flow_runs=only_this)):
        return False
    was_cancelled = runs[0]["state_type"] in ("CANCELLING", "CANCELLED")
    ending = {"type": "CANCELLED" if was_cancelled else "CRASHED", "message": DIED}
    if runs[0]["state_type"] in OPEN_STATES["type"]["any_"]:
        post(f"/flow_runs/{run_id}/set_state", state=ending, force=True)
    ended: set[str] = set()
    open_tasks = {"flow_runs": only_this, "task_runs": {"state": OPEN_STATES}}
    while found := {task["id"] for task in post("/task_runs/filter", **open_tasks)} - ended:
        for task_id in found:
            post(f"/task_runs/{task_id}/set_state", state=ending, force=True)
        ended |= found
    return True


def _lock_path(history: Path, run_id: str) -> Path:
    return history / _FOLDER_NAME / f"{run_id}.lock"


def _watch(history: Path, run_id: str) -> None:
    sys.stdin.buffer.read()
    from prefect import get_client

    reach_loopback_directly()
    deadline = time.monotonic() + _WATCHDOG_SECONDS
    with get_client(sync_client=True) as client:
        while _lock_path(history, run_id).with_suffix(".run").exists() and time.monotonic() < deadline:
            report_dead_runs(history, client)
            time.sleep(LOOK_SECONDS)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), sys.argv[2])
