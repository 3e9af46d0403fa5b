"""Ending a helper process with its parent, however the parent ends. The parent holds the helper's input open."""

import os
import threading
from collections.abc import Callable


def when_parent_lets_go(call: Callable[[], object]) -> None:
    """Call `call` on a thread once the standard input has closed.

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
