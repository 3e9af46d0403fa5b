"""A copy of a user's transform in a worker process, which stands in for it only as long as it does nothing but compute.

The copy holds all of the user's own code and data that the function refers to. So pickling it again shows any change
to them. Whatever else a call attempts, such as writing a file or printing, is stopped before it happens. In both cases
the results are thrown away, and the function itself takes over.

A library is imported anew in the worker, without what the user's program has set in it. So a copy may refer only to
libraries that have nothing to set, or that the function's own file has imported, which then runs in the worker too.
"""

import dis
import io
import locale
import os
import pickle
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import cloudpickle
import psutil

from tokenmill.corpus.selection.user_functions import Function, UserFile, UserFunction, is_installed
from tokenmill.units import MB

Outcome = bytes | None | BaseException  # of a call

_MOST_BYTES = 16 * MB
_PLAIN_LIBRARIES = frozenset(
    """abc array ast base64 binascii bisect blake2 builtins cloudpickle collections contextlib copy copyreg dataclasses
    datetime difflib enum fnmatch fractions functools future__ hashlib heapq hmac html io ipaddress itertools json
    keyword math operator pathlib posixpath re statistics string struct textwrap thread time token tokenize types typing
    unicodedata urllib zlib frozen_importlib frozen_importlib_external""".split()  # noqa: SIM905
)
_GPU_LIBRARIES = frozenset({"torch", "tensorflow", "jax", "cupy", "onnxruntime", "mlx"})
_UNCOPIED_BUILTINS = frozenset({"globals", "eval", "exec", "__import__", "hash"})  # each process has its own salt
_HIDING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")
# Python's audit events that change nothing outside the process. Opening and importing are judged apart.
_HARMLESS_EVENTS = (
    *("exec", "compile", "marshal.", "pickle.", "code.", "function.", "object.", "array.", "builtins.id", "sys._"),
    *("cpython.", "ctypes.", "gc.", "glob.", "pathlib.", "time.", "os.listdir", "os.scandir", "os.walk"),
    *("os.putenv", "os.unsetenv", "setopencodehook"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_copying = threading.Lock()


class NotCopied(BaseException):
    """No copy can stand in for the function. The argument says why. The user's `except Exception` lets it pass."""


def outcomes(function: Function, texts: Iterable[bytes]) -> Iterator[Outcome]:
    for text in texts:
        try:
            result = function(text.decode())
            if result is not None and not isinstance(result, str):
                raise TypeError(f"it returned {type(result).__name__}, not str or None")
            outcome: Outcome = None if result is None else result.encode()
        except (Exception, SystemExit) as error:
            outcome = error
        yield outcome


@dataclass(frozen=True)
class FunctionCopy:
    content: bytes
    file: UserFile | None  # if it must run, to set up libraries
    locale: str

    @classmethod
    def of(cls, transform: UserFunction) -> "FunctionCopy":
        content, libraries = _pickled(transform.function())
        file = transform.file
        for name in sorted(libraries):
            is_library = name not in sys.stdlib_module_names and _is_imported_library(name)
            if not (file and is_library and name not in file.earlier_modules):
                raise NotCopied(f"it uses {name}, which a worker process might not have as this one has it")
        return cls(content, file if libraries else None, locale.setlocale(locale.LC_ALL))


def _is_imported_library(name: str) -> bool:
    module = sys.modules.get(name)
    return is_installed(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), ""))


def _pickled(function: Function) -> tuple[bytes, set[str]]:
    """With the libraries that it needs, beyond the plain ones."""
    with _copying, ExitStack() as undo:
        pickler = _Pickler(file := _LimitedFile(), undo)
        try:
            pickler.dump(function)
        except Exception as error:
            raise NotCopied("it refers to something that cannot be copied, such as a lock or a connection") from error
    return file.getvalue(), pickler.libraries


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise NotCopied("it refers to much data")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file)
        self.libraries: set[str] = set()
        self._undo = undo

    def reducer_override(self, value: Any) -> Any:
        """It sees every object but plain numbers, texts and containers."""
        if isinstance(value, types.CodeType):
            self._check_code(value)
        elif isinstance(value, types.ModuleType):
            self._check_home(value.__name__, value)
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            is_own = self._check_home(value.__module__ or "builtins")
            if is_own and isinstance(value, type) and any(name in vars(value) for name in _HIDING_METHODS):
                raise NotCopied(f"the class {value.__name__} decides what is copied of it")
        elif isinstance(value, io.IOBase):
            raise NotCopied("it refers to an open file")
        elif hasattr(type(value), "cache_info"):
            raise NotCopied("it refers to a function with a cache")
        else:
            self._check_home(type(value).__module__)
        return super().reducer_override(value)

    def _check_code(self, code: types.CodeType) -> None:
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                self._check_library(instruction.argval)
            is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if is_global and instruction.argval in _UNCOPIED_BUILTINS and code.co_name != "__hash__":
                raise NotCopied(f"it calls {instruction.argval}")

    def _check_home(self, name: str, module: types.ModuleType | None = None) -> bool:
        """Whether the module is the user's own. Such a one is copied, and not imported by its name."""
        module = module or sys.modules.get(name)
        if module is None or name == "__main__":
            return True
        file = getattr(module, "__file__", None)
        if not file or not file.endswith(".py") or is_installed(file) or name.startswith("cloudpickle"):
            self._check_library(name)
            return False
        if sys.modules.get(name) is module and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return True

    def _check_library(self, module: str) -> None:
        name = module.partition(".")[0]
        if name.lstrip("_") not in _PLAIN_LIBRARIES:
            if name in _GPU_LIBRARIES:  # before a model is read out of the GPU
                raise NotCopied(f"it uses {name}")
            self.libraries.add(name)


# In the worker process, which makes one call at a time.

_attempts: list[str] | None = None  # what the user's code has tried to do, while it runs


def call_copy(copy: FunctionCopy, texts: list[bytes], memory: int) -> list[bytes | None | bool]:
    """False stands for a failure, which the function itself repeats for its traceback."""
    function, state = _loaded(copy)
    with _guarded(_Printing()):
        results = [False if isinstance(one, BaseException) else one for one in outcomes(function, texts)]
    if _pickled(function)[0] != state:
        raise NotCopied("it keeps something from one text to the next")
    if psutil.Process().memory_info().rss > memory:
        raise NotCopied("a copy of it takes too much memory")
    return results


@lru_cache(maxsize=8)
def _loaded(copy: FunctionCopy) -> tuple[Function, bytes]:
    locale.setlocale(locale.LC_ALL, copy.locale)
    with _guarded(io.StringIO()):  # what its file prints has been shown once
        if copy.file:
            copy.file.module()
        function = pickle.loads(copy.content)
    _pickled(function)  # pickling leaves a note in each class that it meets for the first time
    return function, _pickled(function)[0]


@contextmanager
def _guarded(output: io.StringIO) -> Iterator[None]:
    global _attempts
    _start_watching()
    _attempts = attempts = list[str]()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield
    finally:
        _attempts = None
    if attempts:  # it has caught the exception
        raise NotCopied(attempts[0])


class _Printing(io.StringIO):
    def write(self, text: str) -> int:
        _refuse("it prints")
        return len(text)


@cache
def _start_watching() -> None:
    sys.dont_write_bytecode = True
    sys.addaudithook(_judge_event)


def _judge_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _attempts is None or event.startswith(_HARMLESS_EVENTS):
        return
    if event == "open":
        if arguments[2] & _WRITING and arguments[0] != os.devnull:
            _refuse("it writes to a file")
    elif event != "import":
        _refuse(f"it calls {event}")
    elif arguments[0] in _GPU_LIBRARIES:
        _refuse(f"it uses {arguments[0]}")


def _refuse(reason: str) -> None:
    if _attempts is not None:
        _attempts.append(reason)
        raise NotCopied(reason)
