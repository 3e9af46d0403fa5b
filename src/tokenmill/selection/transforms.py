"""The `transform` setting: loading the user's function, and a key that changes whenever its code does."""

import importlib
import io
import pickle
import site
import sys
import sysconfig
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.workspace.keys import make_key

Function = Callable[[str], str | None]

_FORM = "Write FILE.py:FUNCTION, like clean.py:fix."
_loading = threading.RLock()
_modules: dict[str, types.ModuleType] = {}  # by the key of their transform


@dataclass(frozen=True)
class Transform:
    """A function from a text to a text or None. One from a file travels as the file's content."""

    name: str
    key: str
    given: Function | None = field(default=None, repr=False)
    path: Path | None = None
    code: bytes = field(default=b"", repr=False)

    def function(self) -> Function:
        if self.given or not self.path:
            return _callable(self.given, self.name)
        with _loading:
            if self.key not in _modules:
                _modules[self.key] = _run_file(self.path, self.code)[0]
        return _attribute(_modules[self.key], self.name)


def load_transform(setting: str | Function) -> Transform:
    """`setting` is a function, or names one as `clean.py:fix` or `package.module:fix`."""
    if not isinstance(setting, str):
        name = getattr(setting, "__qualname__", type(setting).__name__)
        return Transform(name, code_key(_callable(setting, name)), setting)
    place, _, name = setting.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise TokenmillError(f'The transform "{setting}" does not name a function. {_FORM}')
    if not place.endswith(".py"):
        function = _attribute(_imported(place), setting)
        return Transform(setting, code_key(function), function)
    path = Path(place).expanduser().absolute()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise TokenmillError(f"Cannot read the transform's file {place}: {error.strerror}. Check the path.") from None
    with _loading:
        module, neighbours = _run_file(path, code)
        function = _attribute(module, setting)
        # The values that the function uses count too, such as a list of words that the file read as it was loaded.
        key = make_key(
            name, [xxhash.xxh3_128_hexdigest(content) for content in (code, *neighbours)], code_key(function)
        )
        _modules[key] = module
    return Transform(setting, key, path=path, code=code)


def describe_failure(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not _is_installed(frame.filename) and not frame.filename.startswith("<frozen")]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    message = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


def code_key(function: Any) -> str:
    """A hash of the function's code, and of the user's functions, classes and values that it refers to."""
    return xxhash.xxh3_128_hexdigest(_describe(function, {}))


def _run_file(path: Path, code: bytes) -> tuple[types.ModuleType, list[bytes]]:
    """The file as a module, and the contents of the files beside it that it imported."""
    module = types.ModuleType(f"tokenmill_transform_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look for their module there
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # Python's own cache misses an edit of the same size within one second
    try:
        importlib.invalidate_caches()
        exec(compile(code, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise TokenmillError(f"Cannot load the transform's file {path}: {describe_failure(error)}. Mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = writes_bytecode
        files = {name: _own_file(sys.modules[name]) for name in sorted(set(sys.modules) - before)}
        neighbours = {name: file for name, file in files.items() if file and file.is_relative_to(path.parent)}
        for name in neighbours:
            del sys.modules[name]  # so that the next run in this process sees an edit to them
    return module, [file.read_bytes() for file in neighbours.values()]


def _imported(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise TokenmillError(
            f"Cannot import the transform's module {name}: {describe_failure(error)}. {_FORM}"
        ) from error


def _attribute(module: types.ModuleType, setting: str) -> Function:
    place, _, name = setting.rpartition(":")
    found: Any = module
    try:
        for part in name.split("."):
            found = getattr(found, part)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if isinstance(value, types.FunctionType)]
        raise TokenmillError(
            f'{place} has no function "{name}". Its functions: {", ".join(functions) or "none"}.'
        ) from None
    return _callable(found, setting)


def _callable(function: Any, name: str) -> Function:
    if not callable(function):
        raise TokenmillError(f"The transform {name} is a {type(function).__name__}, not a function. {_FORM}")
    return function  # type: ignore[no-any-return]


class _Describer(pickle.Pickler):
    """Writes a value so that equal code and data give equal bytes in every process. Nothing ever loads them.

    Plain pickling names a function instead of describing it, and writes a set in an order that differs between runs.
    """

    def __init__(self, file: io.BytesIO, seen: dict[int, Any]) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # without a memo, the bytes do not depend on which equal strings are the same object
        self._seen = seen

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, set | frozenset):
            return b"set" + b"".join(sorted(_describe(item, dict(self._seen)) for item in value))
        if isinstance(value, types.CodeType):
            parts = value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
            return _describe(parts, self._seen)
        if isinstance(value, types.MethodType):
            return _describe((value.__func__, value.__self__), self._seen)
        if isinstance(value, staticmethod | classmethod | property):
            return _describe(value.fget if isinstance(value, property) else value.__func__, self._seen)
        if not isinstance(value, types.FunctionType | types.ModuleType | type) and not _is_wrapper(value):
            return None
        if id(value) in self._seen:
            return b"again " + str(getattr(value, "__qualname__", value.__name__)).encode()
        self._seen[id(value)] = value
        return b"".join(_describe(part, self._seen) for part in _parts(value))


def _describe(value: Any, seen: dict[int, Any]) -> bytes:
    file, described = io.BytesIO(), len(seen)
    try:
        _Describer(file, seen).dump(value)
    except Exception:
        # A lock or a connection cannot be written. Whatever lies beside it in the same object still counts.
        while len(seen) > described:
            seen.popitem()  # the descriptions of these were lost with the attempt
        if id(value) in seen:
            return b"again"
        seen[id(value)] = value
        inside = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        members = [part for item in inside.items() for part in item] if isinstance(inside, dict) else inside
        return b"".join(_describe(member, seen) for member in (type(value), *members))
    return xxhash.xxh3_128_digest(file.getbuffer())


def _parts(value: Any) -> Iterator[Any]:
    """What decides the behaviour of a function, a class or a module. For an installed one that is its version."""
    if isinstance(value, types.ModuleType):
        file = _own_file(value)
        yield file.read_bytes() if file else (value.__name__, _version(value.__name__))
    elif isinstance(value, type):
        module = sys.modules.get(value.__module__)
        yield value.__qualname__, _version(value.__module__)
        if module is None or module.__name__ == "__main__" or _own_file(module):
            yield from value.__bases__
            yield from (item for item in vars(value).items() if not item[0].startswith("__") or callable(item[1]))
    elif not isinstance(value, types.FunctionType):
        yield value.__wrapped__
    else:
        yield from _function_parts(value)


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    yield function.__code__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    if _is_installed(function.__code__.co_filename):
        yield _version(function.__module__)
        return
    yield function.__defaults__
    yield function.__kwdefaults__
    names = list(dict.fromkeys(_names(function.__code__)))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, types.ModuleType) and _own_file(value):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_wrapper(value: Any) -> bool:
    """Such as what `functools.cache` makes of a function."""
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _version(module: str | None) -> str:
    return str(getattr(sys.modules.get((module or "").partition(".")[0]), "__version__", ""))


def _own_file(module: types.ModuleType) -> Path | None:
    """The module's file, if it is the user's own and not an installed library's."""
    name = getattr(module, "__dict__", {}).get("__file__")
    return Path(name) if isinstance(name, str) and not _is_installed(name) and Path(name).is_file() else None


def _is_installed(file: str) -> bool:
    return file.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
