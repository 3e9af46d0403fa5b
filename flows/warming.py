"""Compiling the kernels on a first run, and loading them before the first stage.

Numba compiles on one core. So when it begins, this module also runs as a second process, which compiles the kernels of
the later stages into the cache on disk.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill.core.processes import start_module, when_parent_lets_go
from tokenmill.units import MB

if TYPE_CHECKING:
    from tokenmill.core.progress.displays import Display
    from tokenmill.tasks import Plan
    from tokenmill.tokenizer.base import Base

_COMPILER_BYTES = 500 * MB


def warm_up(plan: "Plan", display: "Display") -> None:
    """For the commands, which wait for Prefect anyway. The stages' figures are then those of the work."""
    if not plan.base or plan.job.on_cluster:
        return

    def say_so() -> None:
        stack.enter_context(display.waiting("Compiling for this machine (only on the first run)"))

    with display.waiting("Loading the compiled code"), ExitStack() as stack, _at_first_compilation(say_so):
        before_stage = stack.enter_context(second_compiler(plan))
        for stage in ["count"] * plan.learns + _later_stages(plan):
            before_stage(stage)
            _load(stage, plan.tokenizer)


@contextmanager
def second_compiler(plan: "Plan") -> Iterator[Callable[[str], None]]:
    """Yields a function to call before each stage. It waits for the second process where that saves compiling twice."""
    compilers: list[subprocess.Popen[bytes]] = []
    is_wanted = plan.learns and plan.budget.workers > 1 and plan.budget.working > _COMPILER_BYTES

    def start() -> None:
        if is_wanted:
            with suppress(OSError):
                compilers.append(stack.enter_context(_compiling(_later_stages(plan), plan.tokenizer)))

    def before_stage(name: str) -> None:
        nonlocal is_wanted
        is_wanted = is_wanted and name != "train"
        if compilers and name == "train":
            compilers[0].wait()  # if it has failed, they are compiled here

    with ExitStack() as stack, _at_first_compilation(start):
        yield before_stage


def _later_stages(plan: "Plan") -> list[str]:
    return ["train"] * plan.learns + ["tokenize"] * plan.tokenizes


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
def _compiling(stages: list[str], base: "Base") -> Iterator[subprocess.Popen[bytes]]:
    """The process ends when its standard input closes, which also happens when this one is killed."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with start_module(__name__, bufsize=0, stdin=subprocess.PIPE, **quiet) as process:
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps((stages, base)))
        yield process


if __name__ == "__main__":
    wanted, given = pickle.load(sys.stdin.buffer)
    when_parent_lets_go(lambda: os._exit(1))
    for name in wanted:
        _load(name, given)
    os._exit(0)
