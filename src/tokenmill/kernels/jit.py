"""The decorators of all compiled code."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from tokenmill.workspace.keys import make_key

_PACKAGES = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (tokenmill[\w.]*) import (\w*)", re.MULTILINE)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, cached on disk, and free to run on threads."""
    return numba.njit(nogil=True, cache=True, error_model="numpy")(_stamped(function))


def borrowing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that allocates nothing. It skips reference counts, which cost more than a look-up does."""
    return numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(_stamped(function))


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few lines of a hot loop, which allocate nothing."""
    return numba.njit(nogil=True, error_model="numpy", _nrt=False, forceinline=True)(function)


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
    if "tokenmill.kernels" not in source and not module.startswith("tokenmill.kernels."):
        return ""
    imported = [name for home, first in _IMPORT.findall(source) for name in (home, f"{home}.{first}")]
    return make_key(source, [_stamp(name) for name in imported], bool(numba.config.BOUNDSCHECK))[:10]
