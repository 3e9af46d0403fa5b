"""The decorators of all compiled code. Numba is imported only for a kernel whose machine code is not found."""

import inspect
import pickle
import threading
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import xxhash

from tokenmill.core.kernels import machine_code
from tokenmill.core.kernels.argument_types import Signature, marks_of, signature_of
from tokenmill.core.late_imports import LateModule
from tokenmill.core.workspace.timings import compiling

_COMPILER_VERSION = 1  # raise it when compiler.py or entries.py makes other code
_COMPILING = threading.Lock()


class Kernel:
    """A function that runs as machine code, without the GIL. Each mix of argument types has code of its own."""

    def __init__(self, function: FunctionType) -> None:
        update_wrapper(self, function)
        self.function = function
        self.name = f"{function.__module__}:{function.__qualname__}"
        self.signatures: dict[Signature, machine_code.Entry] = {}  # those that this process has called
        self._entries: list[tuple[machine_code.Entry, tuple[Any, ...]]] = []
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            arguments = inspect.signature(self.function).bind(*arguments, **named).args
        for entry, expected in self._entries:
            if (result := entry(arguments, expected)) is not NotImplemented:
                return result
        entry, expected = self._entry(signature_of(arguments)), (NotImplemented, _raise, *marks_of(arguments))
        self._entries.append((entry, expected))
        result = entry(arguments, expected)
        assert result is not NotImplemented, f"{self.name} does not know its own arguments"
        return result

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def key(self, signature: Signature) -> str:
        """Of all that decides what the machine code does. Numba's version does not."""
        digest = xxhash.xxh3_128()
        _hash((_COMPILER_VERSION, machine_code.checks_bounds(), self.name, self, signature), digest.update, set())
        return digest.hexdigest()

    def _entry(self, signature: Signature) -> machine_code.Entry:
        with self._lock:
            if signature not in self.signatures:
                key = self.key(signature)
                code = machine_code.find(key) or self._compiled(signature, key)
                self.signatures[signature] = machine_code.load(key, code)
            return self.signatures[signature]

    def _compiled(self, signature: Signature, key: str) -> bytes:
        with _COMPILING, compiling():
            compiled = import_module("tokenmill.core.kernels.compiler").Compiled(self, signature)
            cpu = machine_code.this_cpu()
            code: bytes = compiled.code_for(cpu)
        if compiled.stands_alone:
            machine_code.remember(cpu, key, self.name, signature, code)
        return code


class Part(NamedTuple):
    function: Any
    is_inlined: bool = False


class Intrinsic:
    """Stands in for `numba.extending.intrinsic`."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function


class External:
    """A function of the C library. `types` are names in `numba.types`: of its result, and then of its arguments."""

    def __init__(self, name: str, *types: str) -> None:
        self.name, self.types = name, types

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"Only a kernel can call {self.name}.")

    def __repr__(self) -> str:
        return f"External{self.name, *self.types}"


types: Any = LateModule("numba.core.types")
cgutils: Any = LateModule("numba.core.cgutils")
declared: list[Part | Intrinsic] = []  # what the compiler has yet to tell Numba of
_inlined: set[Any] = set()
_modules: set[str] = set()  # with kernels; those of tests lie outside the package


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel. It allocates nothing, and so skips reference counts, which cost more than a look-up does."""
    assert isinstance(function, FunctionType)
    made = Kernel(function)
    _modules.add(function.__module__)
    declared.append(Part(made))
    return made


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few lines of a hot loop. Only kernels call its compiled form."""
    declared.append(Part(function, is_inlined=True))
    _inlined.add(function)
    return function


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """A larger part of a kernel. Only kernels call its compiled form."""
    declared.append(Part(function))
    return function


def intrinsic(function: Any) -> Any:
    """A part of a kernel that writes its own instructions."""
    declared.append(made := Intrinsic(function))
    return made


def _raise(pickled: bytes) -> NoReturn:
    kind, arguments, _place = pickle.loads(pickled)
    raise kind(*arguments or ())


def _hash(value: Any, add: Callable[[Any], None], seen: set[Any]) -> None:
    """A value with all that it refers to: functions and constants, in whichever file.

    These are the objects that Numba would compile. Their files may have changed since they were imported.
    """
    parts: Any = ()
    if isinstance(value, Kernel | Intrinsic):
        text, parts = type(value).__name__, [value.function]
    elif isinstance(value, FunctionType | type):
        text = f"{value.__qualname__} {value in _inlined}"
        if value not in seen:
            seen.add(value)
            parts = _parts_of_class(value) if isinstance(value, type) else _parts_of_function(value)
    elif isinstance(value, CodeType):
        text = f"{value.co_code.hex()} {value.co_exceptiontable.hex()} {value.co_argcount} {value.co_names}"
        text, parts = f"{text} {value.co_varnames}", value.co_consts
    elif isinstance(value, np.ndarray):
        text = f"{value.dtype.str} {value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}"
    elif isinstance(value, tuple | list):
        text, parts = "sequence", [type(value), *value]
    elif isinstance(value, dict):
        text, parts = "dict", list(value.items())
    elif isinstance(value, set | frozenset):
        text, parts = "set", sorted(value, key=repr)
    elif isinstance(value, property | staticmethod | classmethod):
        text, parts = "method", [value.fget if isinstance(value, property) else value.__func__]
    elif hasattr(value, "__wrapped__"):
        text, parts = "wrapper", [value.__wrapped__]
    else:
        text = value.__name__ if isinstance(value, ModuleType) else repr(value).partition(" at 0x")[0]
    add(f"{len(text)} {text} {len(parts)} ".encode())
    for part in parts:
        _hash(part, add, seen)


def _is_ours(module: str) -> bool:
    return module.startswith("tokenmill.") or module in _modules


def _parts_of_class(kind: type) -> list[Any]:
    if issubclass(kind, tuple):
        return [getattr(kind, "_fields", ()), getattr(kind, "_field_defaults", {})]
    ours = [base for base in kind.__mro__ if _is_ours(base.__module__)]
    return [item for base in ours for item in vars(base).items() if item[0] == "__init__" or item[0][:2] != "__"]


def _parts_of_function(function: FunctionType) -> list[Any]:
    if not _is_ours(function.__module__):
        return []
    names, codes = {}, [function.__code__]
    for code in codes:
        names.update(dict.fromkeys(code.co_names))
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in used:
        if isinstance(value, ModuleType) and _is_ours(value.__name__):
            used += [vars(value)[name] for name in names if name in vars(value) and vars(value)[name] is not value]
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *enclosed, *used]
