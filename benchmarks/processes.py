"""Starting a measurement, watching the memory of all its processes, and stopping it if it goes too far."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks import checks
from benchmarks.measuring import ROOT
from tokenmill.core.workspace.budget import machine_memory

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_CHILD_SEARCH = 10
_MOST_MEMORY_SHARE = 0.9
_UNTIMED_SECONDS = 900  # for a warm-up that compiles, a check, or the start of a server
_LOG_LINES_SHOWN = 15


class Failed(Exception):
    """Its message is recorded in place of figures, so it holds no path."""


class TimedOut(Failed):
    """The tool takes at least the timeout, which bounds its ratio."""


@dataclass(frozen=True)
class Server:
    """A `tokenmill ui`. It is paused between its turns, so that its polling slows no other tool."""

    home: Path
    processes: list[psutil.Process]

    def pause(self) -> None:
        for process in self.processes:
            process.suspend()

    @contextmanager
    def serving(self) -> Iterator[dict[str, str]]:
        """The variables with which a command finds the server and its password."""
        for process in self.processes:
            process.resume()
        try:
            yield {"PREFECT_HOME": str(self.home)}
        finally:
            self.pause()


def environment(scratch: Path) -> dict[str, str]:
    """No server or settings of the user's, and no telemetry."""
    unwanted = ("PREFECT_", "TOKENMILL_", "PYTHONDONTWRITEBYTECODE", "TOKENIZERS_PARALLELISM", "NUMBA_BOUNDSCHECK")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)} | {
        "DO_NOT_TRACK": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_OFFLINE": "1",
        "PREFECT_HOME": str(scratch / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }


def measure(order: dict[str, Any], scratch: Path, timeout: float, variables: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        (folder / "order.json").write_text(json.dumps(order))
        os.sync()  # what the last tool wrote must not be flushed during this one's turn
        command = [order["python"], "-m", "benchmarks.clock", name]
        with started(command, environment(scratch) | variables | order["variables"], folder / "log") as process:
            peak = _watch(process, folder, timeout, order["in_new_process"])
        if process.returncode:
            _show_end(folder / "log")
            raise Failed(f"failed with exit status {process.returncode}")
        result = json.loads((folder / "result.json").read_bytes())
        result |= {"peak_memory_bytes": max(peak, result["peak_memory_bytes"])}
        if order["check"] == "compression":
            return result | checks.compression(folder / "timed/out", Path(order["held_out"]))
        return result | (checks.fingerprint(folder / "timed/out", order["check"]) if order["check"] else {})


@contextmanager
def prefect_server(scratch: Path) -> Iterator[Server]:
    home, log = scratch / "served", scratch / "server.log"
    command = [sys.executable, "-m", "tokenmill", "ui", "--port", "0"]
    with started(command, environment(scratch) | {"PREFECT_HOME": str(home)}, log) as process:
        deadline = time.monotonic() + _UNTIMED_SECONDS
        while "Password:" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                _show_end(log)
                raise SystemExit("The Prefect server did not start.")
            time.sleep(0.2)
        server = Server(home, _tree(process.pid))
        server.pause()
        yield server


def _show_end(log: Path) -> None:
    print(*log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:], sep="\n")


@contextmanager
def started(command: list[str], variables: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    with open(log, "wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in _tree(process.pid):  # some have groups of their own
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [root := psutil.Process(pid), *root.children(recursive=True)]
    return []


def _watch(process: subprocess.Popen, folder: Path, timeout: float, only_children: bool) -> int:
    """The peak resident memory of the process tree while the clock ran."""
    most_memory, launched = machine_memory() * _MOST_MEMORY_SHARE, time.monotonic()
    peak = samples = 0
    began = None
    while process.poll() is None and not (folder / "stopped").exists():
        if samples % _SAMPLES_PER_CHILD_SEARCH == 0:
            tree = _tree(process.pid)[only_children:]
        samples += 1
        began = began or ((folder / "started").exists() and time.monotonic())
        resident = sum(map(_resident_bytes, tree))
        if began and not (folder / "stopped").exists():
            peak = max(peak, resident)
        if resident > most_memory:
            raise Failed(f"out of memory at {resident / 1e9:.0f} GB")
        if began and time.monotonic() - began > timeout:
            raise TimedOut(f"stopped after {timeout:g} s")
        if not began and time.monotonic() - launched > _UNTIMED_SECONDS:
            raise Failed("hung while warming up")
        time.sleep(_SAMPLE_SECONDS)
    process.wait(_UNTIMED_SECONDS)
    return peak


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
