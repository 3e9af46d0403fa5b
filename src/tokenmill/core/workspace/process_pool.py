"""Worker processes, for calls that would hold the GIL. They run this module.

They are not `multiprocessing`'s. Those import the user's main module again, or are forks, which CUDA and threads do
not survive, and a Dask worker may not have any. A call and its result travel through the standard input and output.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from itertools import count
from queue import SimpleQueue
from typing import IO, Any, Literal, TypeVar

from tokenmill.core.processes import end_with_parent, start_module
from tokenmill.core.workspace.threads import DaemonPool

T = TypeVar("T")
Message = tuple[Literal["note", "warning", "seconds", "result", "error"], Any]

_GREETING = b"tokenmill's worker is ready\n"  # a site's hooks may print before it
_VARIABLES = {"OPENBLAS_NUM_THREADS": "1"} | (
    {"ARROW_DEFAULT_MEMORY_POOL": "system"} if sys.platform == "linux" else {}
)

living: set[int] = set()  # the ids of all pools' processes. The system adds their CPU time to ours only as they end.
# It is told the CPU time of the calls that this thread submits.
cpu_account: ContextVar[Callable[[float], None]] = ContextVar("cpu_account", default=lambda seconds: None)


class NoProcess(Exception):
    """None can be started, as in a frozen program or past a limit on processes. Nothing of the call has run."""


class ProcessEnded(Exception):
    """During the call. The argument is its exit status."""


class ProcessPool:
    """At most `size` processes, each of which works on `threads` calls at once. They start as calls need them."""

    def __init__(self, size: int, threads: int = 1) -> None:
        self.size, self.threads = size, threads
        self._callers = DaemonPool(size * threads, "caller")
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, call: Callable[[], T], on_note: Callable[[Any], object] = lambda note: None) -> Future[T]:
        """`call` must pickle. What it gives to `tell_caller` arrives at `on_note`."""
        return self._callers.submit(self._call, call, on_note, cpu_account.get())

    def close(self) -> None:
        """Once this returns, the processes are gone, whatever they were doing."""
        with self._lock:
            self._is_closed = True
        self._callers.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()

    def _call(self, call: Callable[[], T], on_note: Callable[[Any], object], charge: Callable[[float], None]) -> T:
        request = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            if self._is_closed:
                raise NoProcess
            self._workers = [worker for worker in self._workers if worker.status is None or not worker.has_greeted]
            if len(self._workers) < self.size and all(worker.calls for worker in self._workers):
                self._workers.append(_Worker(self.threads))
            worker = min(self._workers, key=lambda worker: len(worker.calls))
            number, answers = worker.book()
        try:
            worker.send(number, request)
            while True:
                kind, value = answers.get()
                if kind == "result":
                    return value  # type: ignore[no-any-return]
                if kind == "error":
                    raise value
                if kind == "warning":
                    text, category, filename, line = value
                    warnings.warn_explicit(text, category, filename, line, registry=_warned)
                else:
                    (on_note if kind == "note" else charge)(value)
        finally:
            del worker.calls[number]


_warned: dict[Any, Any] = {}


class _Worker:
    """One process, as the run's own process sees it."""

    def __init__(self, threads: int) -> None:
        self.calls: dict[int, SimpleQueue[Message]] = {}
        self.status: int | None = None  # once it has ended
        self.has_greeted = False
        self._numbers = count()
        self._process: subprocess.Popen[bytes] | None = None
        self._started, self._sending = threading.Event(), threading.Lock()
        self._keeper = threading.Thread(target=self._keep, args=(threads,), name="keeper", daemon=True)
        self._keeper.start()

    def book(self) -> tuple[int, SimpleQueue[Message]]:
        number, answers = next(self._numbers), SimpleQueue[Message]()
        self.calls[number] = answers
        if self.status is not None:
            answers.put(self._loss())
        return number, answers

    def send(self, number: int, request: bytes) -> None:
        self._started.wait()
        if self._process and self._process.stdin:
            with self._sending, suppress(OSError, ValueError):  # the keeper tells of its end
                _write(self._process.stdin, number, request)

    def kill(self) -> None:
        self._started.wait()
        if self._process:
            self._process.kill()

    def join(self) -> None:
        """For the process alone: a child of its own may hold the pipe that the keeper reads."""
        if self._process:
            self._process.wait()
            living.discard(self._process.pid)

    def _keep(self, threads: int) -> None:
        """Start the process, and pass on what it says. `end_with_parent` needs a thread that lasts as long as it."""
        try:
            with suppress(OSError):
                self._process = _start(threads)
            self._started.set()
            if (process := self._process) and process.stdin and process.stdout:
                living.add(process.pid)
                self.has_greeted = any(line.endswith(_GREETING) for line in process.stdout)
                for number, content in _read(process.stdout):
                    if answers := self.calls.get(number):
                        answers.put(_unpickled(content))
                with suppress(OSError):
                    process.stdin.close()
                process.stdout.close()
        finally:
            self._started.set()
            self.join()
            self.status = self._process.returncode if self._process else 1
            for answers in list(self.calls.values()):
                answers.put(self._loss())

    def _loss(self) -> Message:
        return "error", ProcessEnded(self.status) if self.has_greeted else NoProcess()


def _start(threads: int) -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False):  # `sys.executable` is the user's whole program
        raise OSError
    variables = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In a group of its own, since Ctrl-C is for the run, which ends it. In a new session it would escape `nice`.
    return start_module(__name__, threads, variables=variables, process_group=0, **pipes)


def _unpickled(content: bytes) -> Message:
    try:
        return pickle.loads(content)  # type: ignore[no-any-return]
    except Exception as error:
        return "error", error


def _write(pipe: IO[bytes], number: int, content: bytes) -> None:
    pipe.write(number.to_bytes(8) + len(content).to_bytes(8))
    pipe.write(content)
    pipe.flush()


def _read(pipe: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    while len(head := pipe.read(16)) == 16:
        size = int.from_bytes(head[8:])
        if len(content := pipe.read(size)) == size:
            yield int.from_bytes(head[:8]), content


class SharedPool(ProcessPool):
    """For parts of steps. All the steps of this process share it, so one file can use it all, and many no more."""

    users = 0

    @property
    def share(self) -> int:
        """How many of its processes fall to each user."""
        return -(-self.size // self.users)


_sharing = threading.Lock()
_shared: dict[int, SharedPool] = {}  # by size


@contextmanager
def shared_pool(size: int) -> Iterator[SharedPool]:
    with _sharing:
        pool = _shared[size] = _shared.get(size) or SharedPool(size)
        pool.users += 1
    try:
        yield pool
    finally:
        with _sharing:
            pool.users -= 1
            if not pool.users:
                _shared.pop(size).close()


# In the worker process.

_current = threading.local()  # `answer` sends a message about this thread's call


def tell_caller(note: object) -> None:
    _current.answer(("note", note))


def serve(threads: int) -> None:
    end_with_parent()
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    with open(os.devnull, "r+") as nothing:  # what a library reads or prints must stay out of the pipes
        os.dup2(nothing.fileno(), 0)
        os.dup2((sys.stderr or nothing).fileno(), 1)
    answering, pool = threading.Lock(), DaemonPool(threads, "worker")

    def answer(number: int, message: Message) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with answering:
            _write(answers, number, content)

    def perform(number: int, request: bytes) -> None:
        _current.answer = partial(answer, number)
        started = time.thread_time()
        try:
            result = pickle.loads(request)()
            answer(number, ("seconds", time.thread_time() - started))
            answer(number, ("result", result))
        except BaseException as error:
            answer(number, ("error", _portable(error)))

    warnings.showwarning = _pass_warning_on
    answers.write(_GREETING)
    answers.flush()
    for number, request in _read(requests):
        pool.submit(perform, number, request)
    os._exit(0)


def _pass_warning_on(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """The filters and the display are those of the user's process."""
    with suppress(AttributeError, pickle.PicklingError):  # on a library's own thread, or of a local class
        _current.answer(("warning", (str(message), category, filename, lineno)))


def _portable(error: BaseException) -> BaseException:
    """The error, with its traceback as a note if it is a fault of ours."""
    from tokenmill.errors import TokenmillError

    frames = "".join(traceback.format_tb(error.__traceback__))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, TokenmillError):
        error.add_note(f"In a worker process:\n{frames}")
    return error


if __name__ == "__main__":
    import_module(__spec__.name).serve(int(sys.argv[1]))  # under its own name, as the calls import it
