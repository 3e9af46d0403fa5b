"""A function of the user's, such as a transform or a scorer: loading it, and the key of its results.

Nobody can see all that a function depends on. Its results are therefore reused only under a `code_version`.
"""

import importlib
import inspect
import site
import sys
import sysconfig
import threading
import traceback
import types
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError

Function = Callable[..., Any]

_FORM = "Write FILE.py:FUNCTION, like clean.py:fix."
_loading = threading.RLock()


@dataclass(eq=False)
class UserFile:
    """A Python file as one job read it. It travels to a worker as its content, and runs there once."""

    path: Path
    code: bytes = field(repr=False)
    job: str
    earlier_modules: frozenset[str] = field(default=frozenset(), repr=False)  # imported here before it ran
    _module: types.ModuleType | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.path, self.code, self.job)

    def module(self) -> types.ModuleType:
        with _loading:
            if not self._module:
                self.earlier_modules = frozenset(sys.modules)
                self._module = _run_file(self.path, self.code)
            return self._module


@lru_cache(maxsize=8)
def _arrived(path: Path, code: bytes, job: str) -> UserFile:
    return UserFile(path, code, job)


@dataclass(frozen=True)
class UserFunction:
    name: str  # without folders, so that it may be stored in an output
    key: str  # for the steps that call it
    is_cached: bool  # if not, `key` is new in each job
    _home: Function | UserFile = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def function(self) -> Function:
        return _attribute(self._home.module(), self.name) if isinstance(self._home, UserFile) else self._home

    @property
    def file(self) -> UserFile | None:
        """If it was named by its file."""
        return self._home if isinstance(self._home, UserFile) else None


class JobFunctions:
    """The functions of one job. Each file is read and run once, however many sources name it."""

    def __init__(self) -> None:
        self._job = uuid.uuid4().hex
        self._files: dict[Path, UserFile] = {}
        self._namesakes: dict[tuple[str, str], list[Function]] = {}

    def load(self, setting: str | Function | UserFunction, code_version: str | None) -> UserFunction:
        """`setting` is a function, or names one as `clean.py:fix` or `package.module:fix`."""
        if isinstance(setting, UserFunction):
            return setting
        if isinstance(setting, str):
            name, home = self._named(setting)
        else:
            name, home = _name_of(setting), _callable(setting, _name_of(setting))
        function = _attribute(home.module(), name) if isinstance(home, UserFile) else home
        line, code = (0, home.code) if isinstance(home, UserFile) else _definition(function)
        content = xxhash.xxh3_128_hexdigest(code)
        # Closures and partials of one function share its name and file.
        namesakes = self._namesakes.setdefault((name, content), [])
        namesakes += [] if function in namesakes else [function]
        job = self._job if code_version is None else None
        key = make_key("function", code_version, job, name, line, content, namesakes.index(function))
        return UserFunction(name, key, code_version is not None, home)

    def _named(self, setting: str) -> tuple[str, Function | UserFile]:
        place, _, name = setting.rpartition(":")
        if not place or not all(part.isidentifier() for part in name.split(".")):
            raise TokenmillError(f'"{setting}" does not name a function. {_FORM}')
        if not place.endswith(".py"):
            return setting, _attribute(_imported(place), setting)
        path = Path(place).expanduser().absolute()
        if path not in self._files:
            try:
                self._files[path] = UserFile(path, path.read_bytes(), self._job)
            except OSError as error:
                raise TokenmillError(f"Cannot read {place}: {error.strerror}. Check the path.") from None
        return f"{path.name}:{name}", self._files[path]


def describe_failure(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if not is_installed(frame.filename)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    message = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function)


def _name_of(function: Any) -> str:
    function = _unwrapped(function)
    return str(getattr(function, "__qualname__", type(function).__name__))


def _definition(function: Function) -> tuple[int, bytes]:
    """The line that defines it, which tells lambdas apart, and the content of its file. A notebook's has no file."""
    function = _unwrapped(function)
    line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
    with suppress(TypeError, OSError):
        return line, Path(inspect.getfile(function if inspect.isroutine(function) else type(function))).read_bytes()
    return line, b""


def _run_file(path: Path, code: bytes) -> types.ModuleType:
    module = types.ModuleType(f"tokenmill_function_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look for their module there
    sys.path.insert(0, str(path.parent))
    try:
        with _read_anew(path.parent):
            exec(compile(code, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise TokenmillError(f"Cannot load {path}: {describe_failure(error)}. Mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
    return module


@contextmanager
def _read_anew(folder: Path) -> Iterator[None]:
    """Forget the user's modules in `folder` that are imported meanwhile, so that the next job here sees an edit."""
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python's own cache misses an edit of the same size within one second
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_bytecode
        for name in [name for name in set(sys.modules) - before if _lies_in(sys.modules[name], folder)]:
            del sys.modules[name]


def _lies_in(module: types.ModuleType, folder: Path) -> bool:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or spec.name.partition(".")[0] == "tokenmill":
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return any(Path(place).is_relative_to(folder) and not is_installed(place) for place in places)


def _imported(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise TokenmillError(f"Cannot import the module {name}: {describe_failure(error)}. {_FORM}") from error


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
        raise TokenmillError(f"{name} is a {type(function).__name__}, not a function. {_FORM}")
    return function  # type: ignore[no-any-return]


def is_installed(file: str) -> bool:
    return file.startswith(_library_folders()) or "site-packages" in Path(file).parts  # also another environment's


@cache
def _library_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
