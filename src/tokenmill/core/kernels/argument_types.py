"""The types of a kernel's arguments, told without Numba.

A number's type is a name such as "int64". An array's is like "const uint8[C1]", for a read-only one that is contiguous
and has one dimension; "A" in place of "C" allows any strides. A tuple's type is its class and the types of its items.
"""

import ast
import pkgutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

Signature = tuple[Any, ...]  # the type of the tuple of all arguments
NONE = "none"
_NUMBERS = frozenset("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split())  # noqa: SIM905


class ArrayType(NamedTuple):
    dtype: np.dtype
    dimensions: int
    layout: str
    is_const: bool

    @classmethod
    def parse(cls, text: str) -> "ArrayType":
        item, shape = text.removeprefix("const ").removesuffix("]").rsplit("[", 1)
        dtype = np.dtype(item) if item in _NUMBERS else descr_to_dtype(ast.literal_eval(item))
        return cls(dtype, int(shape[1:]), shape[0], text.startswith("const "))


def signature_of(values: tuple[Any, ...]) -> Signature:
    kind = type(values) if hasattr(values, "_fields") else tuple
    return (kind, *(signature_of(value) if isinstance(value, tuple) else _type_of(value) for value in values))


def marks_of(value: Any) -> Iterator[Any]:
    """What machine code compares to know such a value again: its class, and its dtype or its items' marks."""
    yield type(value)
    if isinstance(value, np.ndarray):
        yield value.dtype
    elif isinstance(value, tuple):
        for item in value:
            yield from marks_of(item)


def to_json(signature: Signature) -> Any:
    kind, *items = signature
    written = [to_json(item) if isinstance(item, tuple) else item for item in items]
    return written if kind is tuple else {f"{kind.__module__}:{kind.__qualname__}": written}


def from_json(written: Any) -> Signature:
    [(name, items)] = written.items() if isinstance(written, dict) else [("builtins:tuple", written)]
    return (pkgutil.resolve_name(name), *(item if isinstance(item, str) else from_json(item) for item in items))


def _is_plain(dtype: np.dtype) -> bool:
    if dtype.names:
        return all(_is_plain(dtype[name].base) for name in dtype.names)
    return dtype.isnative and dtype.name in _NUMBERS


def _type_of(value: Any) -> str:
    if value is None:
        return NONE
    if isinstance(value, np.generic) and value.dtype.name in _NUMBERS:
        return value.dtype.name
    if isinstance(value, np.ndarray) and _is_plain(value.dtype):
        item = repr(value.dtype.descr) if value.dtype.names else value.dtype.name
        return f"{'const ' * (not value.flags.writeable)}{item}[{'C' if value.flags.c_contiguous else 'A'}{value.ndim}]"
    for kind, name in ((bool, "bool"), (int, "int64"), (float, "float64")):
        if isinstance(value, kind):
            return name
    what = getattr(value, "dtype", type(value).__name__)
    raise TypeError(f"A kernel takes numbers, arrays of numbers or records, None and tuples, but not {what}.")
