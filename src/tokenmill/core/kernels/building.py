"""Compiling every kernel ahead of its use: when the wheel is built, and for `tokenmill warm`.

Only a call shows a kernel's argument types, so kernel_list.jsonl has those that the tests have met. Numba settles on a
CPU when it is imported. That is why this module also runs as a process of its own.
"""

import json
import multiprocessing
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

from tokenmill.core.kernels import machine_code
from tokenmill.core.kernels.argument_types import Signature, from_json
from tokenmill.core.kernels.jit import Kernel
from tokenmill.core.kernels.machine_code import NAMED_CPUS, Cpu
from tokenmill.core.processes import ask_module
from tokenmill.core.workspace.budget import machine_cores

KERNEL_LIST = Path(__file__).with_name("kernel_list.jsonl")
_MOST_PROCESSES = 4  # each takes 400 MB, and the largest kernel a quarter of the time
_COMPILED_AS = {"x86-64-v4": "x86-64-v3"}  # the kernels write the same instructions for both, so Numba runs once
_RARE = "x86-64-v2"  # older than AVX2


@dataclass
class Built:
    listed: int
    compiled: int = 0
    failures: list[str] = field(default_factory=list)


def usual_cpus() -> list[Cpu]:
    """With this machine's among them."""
    return list(dict.fromkeys([*(cpu for cpu in NAMED_CPUS if cpu.name != _RARE), machine_code.best_named_cpu()]))


def build(folder: Path, cpus: Sequence[Cpu]) -> Built:
    """Compile into `folder` what neither it nor the installed package has."""
    built = Built(len(KERNEL_LIST.read_text().splitlines()))
    families: dict[Cpu, list[Cpu]] = {}
    for cpu in cpus:
        base = next((named for named in NAMED_CPUS if named.name == _COMPILED_AS.get(cpu.name)), cpu)
        families.setdefault(base, []).append(cpu)
    for base, family in families.items():
        if missing := _missing(folder, family):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # to fail before the work
            variables = {name: None for name in os.environ if name.startswith("NUMBA_") and name != "NUMBA_BOUNDSCHECK"}
            chosen = {"NUMBA_CPU_NAME": base.name, "NUMBA_CPU_FEATURES": base.features, "NUMBA_DISABLE_INTEL_SVML": "1"}
            try:
                built.failures += ask_module(__name__, folder, json.dumps(family), variables={**variables, **chosen})
            except ChildProcessError as error:
                built.failures += [str(error)] * len(missing)
            built.compiled = max(built.compiled, len(missing))
    return built


def resolve(line: str) -> tuple[Kernel, Signature]:
    name, written = json.loads(line)
    if not isinstance(kernel := pkgutil.resolve_name(name), Kernel):
        raise TypeError(f"{name} is not a kernel.")
    return kernel, from_json(written)


def _missing(folder: Path, cpus: Sequence[Cpu]) -> list[str]:
    def is_stored(line: str) -> bool:
        try:
            key = Kernel.key(*resolve(line))
        except Exception:  # compiling it says why
            return False
        roots = (machine_code.INSTALLED, folder)
        return all(any(machine_code.read(root / cpu.folder / key) for root in roots) for cpu in cpus)

    return [line for line in KERNEL_LIST.read_text().splitlines() if not is_stored(line)]


def _compile(folder: Path, cpus: Sequence[Cpu], lines: list[str]) -> list[str]:
    """Gives the failures. One does not keep the other kernels from being compiled."""
    from tokenmill.core.kernels.compiler import Compiled

    failures = []
    for line in lines:
        try:
            kernel, signature = resolve(line)
            if not (compiled := Compiled(kernel, signature)).stands_alone:
                raise TypeError("It needs Numba's own library, or an array of more than 1 MB.")
            for cpu in cpus:
                machine_code.save(folder, cpu, kernel.key(signature), kernel.name, signature, compiled.code_for(cpu))
        except Exception as error:
            failures.append(f"{json.loads(line)[0]}: {type(error).__name__}: {error}")
    return failures


def _compile_missing(folder: Path, cpus: Sequence[Cpu]) -> list[str]:
    """A module's kernels share their parts, so one process compiles them all."""
    modules = [list(lines) for _, lines in groupby(_missing(folder, cpus), lambda line: line.partition(":")[0])]
    processes = max(min(machine_cores(), _MOST_PROCESSES, len(modules)), 1)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return [failure for failures in pool.map(partial(_compile, folder, cpus), modules) for failure in failures]


if __name__ == "__main__":
    print(json.dumps(_compile_missing(Path(sys.argv[1]), [Cpu(*cpu) for cpu in json.loads(sys.argv[2])])))
