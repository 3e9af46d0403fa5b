"""Loading the compiled kernels before the first stage, so that its figures are those of the work.

Numba compiles on one core. So on a first run, this module also runs as a second process, which compiles the
trainer's kernels into the cache on disk. They share none with the other stages.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.runners.lifeline import when_parent_lets_go
from tokenmill.units import MB

if TYPE_CHECKING:
    from tokenmill.progress.listeners import Display
    from tokenmill.tasks import Plan
    from tokenmill.tokenizer.base import Base

_COMPILER_BYTES = 500 * MB


def warm_up(plan: "Plan", display: "Display") -> None:
    if not plan.base or plan.job.on_cluster:
        return
    has_room = plan.budget.workers > 1 and plan.budget.working > _COMPILER_BYTES
    compilers: list[subprocess.Popen[bytes]] = []

    def on_compiling() -> None:
        stack.enter_context(display.waiting("Compiling for this machine (only on the first run)"))
        if plan.learns and has_room and stage != "train":
            compilers.append(stack.enter_context(_second_compiler(plan.tokenizer)))

    with display.waiting("Loading the compiled code"), ExitStack() as stack, _at_first_compilation(on_compiling):
        for stage in ["count"] * plan.learns + ["tokenize"] * plan.tokenizes + ["train"] * plan.learns:
            if stage == "train" and compilers:
                compilers[0].wait()  # if it has failed, they are compiled here
            _load(stage, plan.tokenizer)


def _load(stage: str, base: "Base") -> None:
    import_module(f"tokenmill.tasks.{stage}").warm_up(base)


def _at_first_compilation(call: Callable[[], None]) -> Any:
    from numba.core import event

    pending = [call]

    class Listener(event.Listener):
        def on_start(self, _: object) -> None:
            if pending:
                pending.pop()()

        def on_end(self, _: object) -> None: ...

    return event.install_listener("numba:compile", Listener())


@contextmanager
def _second_compiler(base: "Base") -> Iterator[subprocess.Popen[bytes]]:
    """It ends when its standard input closes, which also happens when this process is killed."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-P", "-m", __name__], bufsize=0, stdin=subprocess.PIPE, **quiet) as process:
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps(base))
        yield process


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    import_module("numpy")  # on Windows, it cannot load while a thread reads the standard input
    when_parent_lets_go(lambda: os._exit(1))
    _load("train", given)
    os._exit(0)
