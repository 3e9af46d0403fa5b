"""Small real steps, for tests of what executes and stores them."""

import ctypes
import os
import signal
import time
import warnings
from functools import partial

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.steps import Step


def write(content, task):
    (task.folder / "data").write_bytes(content)
    task.advance(rows=1, size=len(content))
    return {"size": len(content)}


def writing(content=b"hello", stage="count"):
    return Step(f"{len(content)} bytes", make_key(content.hex()), partial(write, content), len(content), stage=stage)


def doing(work, key="work", stage="count"):
    return Step(key, make_key(key), work, stage=stage)


def busy(task):
    task.warn("from a step")
    warnings.warn("from a library", stacklevel=1)
    print("a library's noise")
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        task.advance(size=1)
    with task.create("data") as file:
        file.write(b"done")
    return {}


def fail(error, task):
    raise error


def die(task):
    os.kill(os.getpid(), signal.SIGKILL)


def hold_the_gil(folder, task):
    """For five minutes, in one call. It leaves a file with the process's id."""
    (folder / str(os.getpid())).touch()
    ctypes.PyDLL(None).sleep(300)
