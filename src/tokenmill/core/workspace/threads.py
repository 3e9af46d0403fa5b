"""A pool of threads that a stopped run can leave behind. Python waits at its exit for those of its own pool."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

# No wait is longer than this without a look at whether to stop. Python acts on Ctrl-C only in the main thread, and a
# signal does not always end that thread's wait.
POLL_SECONDS = 0.2
STOP_SECONDS = 2  # a compiled loop cannot be interrupted, and Ctrl-C should not have to wait for a long one
_ending: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class DaemonPool(Executor):
    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._threads: list[threading.Thread] = []
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_cancelled = False

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(function, *arguments, **options)))
        with self._lock:
            if (count := len(self._threads)) < self._most:
                self._threads.append(threading.Thread(target=self._work, name=f"{self._name}_{count}", daemon=True))
                self._threads[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_cancelled |= cancel_futures
        self._calls.put(None)
        _ending.update(self._threads)
        for thread in self._threads if wait else []:
            thread.join()

    def _work(self) -> None:
        while call := self._calls.get():
            future, function = call
            if self._is_cancelled:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
        self._calls.put(None)  # for the next thread


@atexit.register
def _let_threads_end() -> None:
    """A thread that is still closing its DuckDB connection when Python ends would abort the process."""
    deadline = time.monotonic() + STOP_SECONDS
    for thread in list(_ending):
        thread.join(max(0, deadline - time.monotonic()))
