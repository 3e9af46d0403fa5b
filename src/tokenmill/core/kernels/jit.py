"""The decorators of all compiled code."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from tokenmill.core.workspace.keys import make_key

_PACKAGES = Path(__file__).parents[3]
_LOCK_SECONDS = 10
_IMPORT = re.compile(r"^from (tokenmill[\w.]*) import (\w*)", re.MULTILINE)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, cached on disk, and free to run on threads."""
    return _cached(function, allocates=True)


def borrowing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that allocates nothing. It skips reference counts, which cost more than a look-up does."""
    return _cached(function, allocates=False)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few lines of a hot loop, which allocate nothing. Only kernels call its compiled form."""
    return register_jitable(error_model="numpy", _nrt=False, forceinline=True, no_cfunc_wrapper=True)(function)


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel that allocates nothing. With no entry from Python, it compiles in half the time."""
    return register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(function)


def _cached(function: Callable[..., Any], allocates: bool) -> Callable[..., Any]:
    compiled = numba.njit(nogil=True, error_model="numpy", _nrt=allocates, no_cfunc_wrapper=True)(_stamped(function))
    compiled._cache = _DiskCache(function, allocates)
    compiled._compilation_chain_init_hook = lambda: None  # compiling loads other packages' plug-ins by itself
    return compiled


class _DiskCache(NullCache):
    """Numba's cache, without its loading of the whole compiler, which takes half a second and 60 MB.

    Where no folder can be written, as in a read-only install without a home, kernels are compiled in each process.
    """

    def __init__(self, function: Callable[..., Any], allocates: bool) -> None:
        self._function, self._allocates = function, allocates

    @cached_property
    def _files(self) -> FunctionCache | None:
        try:
            return FunctionCache(self._function)
        except RuntimeError:
            return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self._allocates:
            rtsys.initialize(context)
        return self._files and self._files._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        """Two processes that save other signatures at the same moment would choose the same file, hence the lock."""
        from filelock import FileLock

        if self._files:
            lock = FileLock(Path(self._files.cache_path, "kernels.lock"), timeout=_LOCK_SECONDS)
            with suppress(OSError), lock:  # a full disk costs the next run its time, and this run nothing
                self._files.save_overload(signature, result)


def _stamped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache goes by the function's name and its own file. After an upgrade that changes what it calls in
    another file, it would run the old code. So the name holds a hash of those files too.
    """
    function.__qualname__ += f"_{_stamp(function.__module__)}"
    return function


@cache
def _stamp(module: str) -> str:
    """Of the module, and of all compiled code that it imports, directly or not."""
    path = _PACKAGES.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.exists() else ""
    if "tokenmill.core.kernels" not in source and not module.startswith("tokenmill.core.kernels."):
        return ""
    imported = [name for home, first in _IMPORT.findall(source) for name in (home, f"{home}.{first}")]
    return make_key(source, [_stamp(name) for name in imported], bool(numba.config.BOUNDSCHECK))[:10]
