"""The decorators of all compiled code.

Numba's cache notices a change to a kernel's own file only. After editing a function that other files call,
run `make clean-kernels`.
"""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, cached on disk, and free to run on threads."""
    return numba.njit(nogil=True, cache=True, error_model="numpy")(function)


def borrowing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that allocates nothing. It skips reference counts, which cost more than a look-up does."""
    return numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A few lines of a hot loop, which allocate nothing."""
    return numba.njit(nogil=True, error_model="numpy", _nrt=False, forceinline=True)(function)
