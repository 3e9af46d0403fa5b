"""What all benchmarks share. It needs only the standard library, since clock.py also runs in peers' environments."""

import argparse
import inspect
import json
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CORPORA = ROOT / "data" / "corpora"
PROSE = CORPORA / "prose.parquet"


class Stopwatch:
    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), cpu_seconds()

    def read(self) -> dict[str, float]:
        wall, cpu = time.perf_counter() - self._wall, cpu_seconds() - self._cpu
        return {"wall_seconds": round(wall, 3), "cpu_seconds": round(cpu, 3)}


def cpu_seconds() -> float:
    """Of this process and of those that it has waited for."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def peak_bytes() -> int:
    """Of this process alone. `getrusage` would also count what its parent held when it was started."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def median_run(runs: list[dict[str, Any]], figure: str) -> dict[str, Any]:
    return sorted(runs, key=lambda run: run[figure])[len(runs) // 2]


def hold_to(cores: int | None) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def new_process(cores: int | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hold_to, (cores,))


def in_new_process(function: Callable[..., Any], *arguments: Any, cores: int | None = None) -> Any:
    with new_process(cores) as process:
        return process.submit(function, *arguments).result()


def command_line(*functions: Callable[..., Any]) -> None:
    """Call the function, or the one that is named, and print its figures. Each parameter is an option."""
    plain = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, **plain)
    commands = parser.add_subparsers(required=True) if len(functions) > 1 else None
    for function in functions:
        doc = inspect.getdoc(function) or ""
        command = commands.add_parser(function.__name__, help=doc.partition("\n")[0], **plain) if commands else parser
        command.epilog = doc
        command.set_defaults(function=function)
        for name, parameter in inspect.signature(function).parameters.items():
            kind = {"action": "store_true"} if parameter.annotation is bool else {"type": parameter.annotation}
            flag = f"--{name.replace('_', '-')}"
            command.add_argument(flag, default=parameter.default, help="default: %(default)s", **kind)
    arguments = vars(parser.parse_args())
    if figures := arguments.pop("function")(**arguments):
        print(json.dumps(figures, indent=1))
