"""Running a module of ours as a child process, and ending it with its parent."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_module(
    module: str, *arguments: object, variables: Mapping[str, str | None] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start `python -m module`. `variables` change its environment (None unsets one), and `options` are Popen's.

    It imports from where this process does, but not from the current folder, where a user's `random.py` may lie.
    """
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    changed = {**os.environ, "PYTHONPATH": search_path, **(variables or {})}
    environment = {name: value for name, value in changed.items() if value is not None}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *map(str, arguments)], env=environment, **options)


def ask_module(module: str, *arguments: object, variables: Mapping[str, str | None] | None = None) -> Any:
    """The JSON on the last line that the module prints. If it fails, ChildProcessError has its last complaint."""
    with start_module(module, *arguments, variables=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            answer, complaints = child.communicate()
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        complaint = complaints.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(complaint or f"its process ended with status {child.returncode}")
    return json.loads(answer.splitlines()[-1])


def end_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends. That also reaches a long call which holds
    the GIL. On other systems a process must notice that its pipe has closed."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def when_parent_lets_go(call: Callable[[], object]) -> None:
    """Call `call` on a thread once the standard input has closed. A parent holds it open, so that this is
    when the parent ends, however it ends.

    The pipe is moved away from descriptor 0 first. On Windows, a library such as NumPy examines the standard input
    while it loads, and would wait for ever behind a thread that is reading it.
    """
    pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        while os.read(pipe, 1):
            pass
        call()

    threading.Thread(target=wait, daemon=True).start()
