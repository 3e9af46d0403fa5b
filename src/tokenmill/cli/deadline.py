"""Ending a command some seconds after Ctrl-C, if it has not ended by itself.

A user's function may hold the GIL for ever, as a regular expression does, and then no Python runs: not even a signal's
handler. But Python's part in C still writes the signal's number to a pipe, where a compiled thread waits for it.
Whatever the command has started ends with its process, and runners/dead_runs.py tells Prefect.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tokenmill.cli.main import INTERRUPTED, INTERRUPTED_MESSAGE
from tokenmill.core.kernels.jit import External, kernel

_GRACE_SECONDS = 5
_SIGINT, _SIGTERM = int(signal.SIGINT), int(signal.SIGTERM)
_SHOW_CURSOR = "\x1b[?25h\n"  # the progress bars hide it

_read = External("read", "intp", "intc", "uintp", "uintp")
_write = External("write", "intp", "intc", "uintp", "uintp")
_sleep = External("sleep", "uintc", "uintc")
_exit = External("_exit", "void", "intc")


@contextmanager
def deadline_after_interrupt() -> Iterator[None]:
    if os.name != "posix":
        yield
        return
    text = f"{_SHOW_CURSOR * sys.stderr.isatty()}{INTERRUPTED_MESSAGE}\n"
    arguments = np.zeros(1, np.uint8), np.frombuffer(bytearray(text.encode()), np.uint8), INTERRUPTED
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    _exit_after_signal(-1, *arguments)  # loaded now, the thread needs the GIL only to start

    def wait() -> None:
        _exit_after_signal(signals, *arguments)
        os.close(signals)

    threading.Thread(target=wait, name="deadline", daemon=True).start()
    earlier = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # A signal to a process that the user's function has forked is not meant for us.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(wakeup)


@kernel
def _exit_after_signal(signals: int, number: np.ndarray, message: np.ndarray, status: int) -> None:
    """It returns when the pipe is closed. A signal that this very thread is handed cuts a read or a sleep short."""
    while signals >= 0:
        count = _read(signals, number.ctypes.data, 1)
        if count == 0:
            return
        if count > 0 and (number[0] == _SIGINT or number[0] == _SIGTERM):
            left = _sleep(_GRACE_SECONDS)
            while left:
                left = _sleep(left)
            _write(2, message.ctypes.data, len(message))
            _exit(status)
