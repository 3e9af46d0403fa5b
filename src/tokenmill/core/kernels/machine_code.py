"""Where the kernels' machine code is stored, for which CPUs, and how it is loaded.

An installed package brings it along for a few named CPUs. What that lacks is compiled for this very CPU, and stored in
the user's cache folder. A file is a checksum, a line of JSON that names the kernel, and an object file.
"""

import ctypes
import json
import os
import platform
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tokenmill.core.kernels.argument_types import Signature, to_json

Entry = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
INSTALLED = Path(__file__).with_name("built")  # a checkout has none
_PYTHON = EXTENSION_SUFFIXES[0].split(".")[1]  # such as cpython-311-x86_64-linux-gnu
_CHECKSUM_BYTES = 16
_ENTRY = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
_LOADING = threading.Lock()


class Cpu(NamedTuple):
    name: str  # as LLVM knows it
    features: str

    @property
    def folder(self) -> str:
        return f"{_PYTHON}-{self.name}-{xxhash.xxh32_hexdigest(self.features.encode())}"


_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
_X86 = [Cpu("x86-64-v4", _V4), Cpu("x86-64-v3", _V3), Cpu("x86-64-v2", _V2)]
_ARM = [Cpu("generic", "+neon")]
NAMED_CPUS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(platform.machine().lower(), [])


def checks_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")


@cache
def this_cpu() -> Cpu:
    """The one that Numba compiles for in this process. Its variables can name another, as tests do."""
    import llvmlite.binding as llvm

    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and name != "generic":
        with suppress(RuntimeError):
            features = llvm.get_host_cpu_features().flatten()
    return Cpu(name or llvm.get_host_cpu_name(), features or "")


@cache
def best_named_cpu() -> Cpu:
    """Else this one."""
    if NAMED_CPUS is _ARM:  # all have NEON, but not every system lists it
        return this_cpu() if "NUMBA_CPU_NAME" in os.environ else _ARM[0]
    present = set(this_cpu().features.split(","))
    return next((cpu for cpu in NAMED_CPUS if present.issuperset(cpu.features.split(","))), this_cpu())


def cache_folder() -> Path:
    """Not in the workspace, which may be shared with other users: whoever can write here can run code as this one."""
    if named := os.environ.get("TOKENMILL_KERNEL_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tokenmill-kernels")


def find(key: str) -> bytes | None:
    for root in (INSTALLED, cache_folder()):
        for cpu in (best_named_cpu(), this_cpu()):
            if stored := read(root / cpu.folder / key):
                return stored.code
    return None


class Stored(NamedTuple):
    key: str
    label: bytes  # JSON: the kernel's name and signature
    code: bytes


def read(path: Path) -> Stored | None:
    """None for a file that is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return Stored(path.name, *rest.split(b"\n", 1)) if checksum == xxhash.xxh3_128_digest(rest) else None


def cached() -> Iterator[Stored]:
    return filter(None, map(read, cache_folder().glob(f"{_PYTHON}-*/*")))


def save(root: Path, cpu: Cpu, key: str, kernel: str, signature: Signature, code: bytes) -> None:
    rest = json.dumps([kernel, to_json(signature)]).encode() + b"\n" + code
    unfinished = root / cpu.folder / f"{key}.{uuid.uuid4().hex}"
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        unfinished.write_bytes(xxhash.xxh3_128_digest(rest) + rest)
        unfinished.replace(unfinished.with_name(key))
    finally:
        unfinished.unlink(missing_ok=True)


def remember(cpu: Cpu, key: str, kernel: str, signature: Signature, code: bytes) -> None:
    """A full disk or a read-only home costs the next run its time, and this run nothing."""
    if cache_folder().is_absolute() or os.environ.get("TOKENMILL_KERNEL_CACHE"):  # "~" stays for a user without a home
        with suppress(OSError):
            save(cache_folder(), cpu, key, kernel, signature, code)


def entry_name(key: str) -> str:
    return f"tokenmill_{key}"


def target_machine(cpu: Cpu) -> Any:
    """With the choices that Numba makes for code that is linked in memory."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    return target.create_target_machine(cpu.name, cpu.features, 3, relocation, "jitdefault", jit=True)


def load(key: str, code: bytes) -> Entry:
    import llvmlite.binding as llvm

    with _LOADING:
        linker = _linker()
        if not (address := linker.get_function_address(entry_name(key))):
            linker.add_object_file(llvm.ObjectFileRef.from_data(code))
            linker.finalize_object()
            address = linker.get_function_address(entry_name(key))
    return _ENTRY(address)


@cache
def _linker() -> Any:
    """It lives as long as the process does, since a thread may be inside a kernel until the end."""
    import llvmlite.binding as llvm

    machine = target_machine(this_cpu())
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
