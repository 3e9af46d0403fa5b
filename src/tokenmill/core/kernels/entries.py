"""The way from Python into a kernel, as machine code, so that a call holds the GIL for less than a microsecond.

An entry takes two tuples: the arguments, and what it expects. That is `NotImplemented`, which it returns for arguments
of other types; a function that raises a pickled exception; and the `marks_of` arguments that fit. It calls Python's
stable C interface, reads the public fields of NumPy 2's arrays, and follows Numba's documented calling convention.
"""

from itertools import count
from typing import Any

import numpy as np
from llvmlite import ir

from tokenmill.core.kernels.argument_types import NONE, ArrayType, Signature

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _BYTE.as_pointer()
_HEAD = object.__basicsize__  # the class is the last field of an object's head
_CLASS = _HEAD - 8
_DATA, _DIMENSIONS, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + place for place in (0, 8, 16, 24, 40, 48))
_CONTIGUOUS, _WRITABLE = 0x1, 0x400
_EQUAL = 2  # Py_EQ
_RETURNED_NONE = -2  # a status beside 0; any other is an exception


def entry_module(name: str, kernel_symbol: str, signature: Signature, result: Any) -> ir.Module:
    """`result` is the type of what the kernel returns, written like those of its arguments."""
    module = ir.Module()
    _Entry(ir.Function(module, ir.FunctionType(_POINTER, [_POINTER] * 2), name)).write(kernel_symbol, signature, result)
    return module


class _Entry:
    def __init__(self, function: ir.Function) -> None:
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._arguments, self._expected = function.args
        self._places = count(2)

    def write(self, kernel_symbol: str, signature: Signature, result: Any) -> None:
        builder = self._builder
        returned, exception = builder.alloca(_stored_type(result)), builder.alloca(_POINTER)
        values = self._unpack(self._arguments, signature)
        with builder.if_then(builder.icmp_unsigned("!=", self._call("PyErr_Occurred", _POINTER), _POINTER(None))):
            builder.ret(_POINTER(None))  # an int of more than 64 bits
        thread = self._call("PyEval_SaveThread", _POINTER)
        status = self._call(kernel_symbol, _INT32, returned, exception, *values)
        self._call("PyEval_RestoreThread", ir.VoidType(), thread)
        has_failed = builder.and_(*(builder.icmp_signed("!=", status, _INT32(fine)) for fine in (0, _RETURNED_NONE)))
        with builder.if_then(has_failed, likely=False):
            found = builder.load(exception)
            size = builder.sext(self._field(found, 8, _INT32), _INT64)
            pickled = self._call("PyBytes_FromStringAndSize", _POINTER, self._field(found, 0, _POINTER), size)
            raised = self._call(
                "PyObject_CallObject", _POINTER, self._item(self._expected, 1), held := self._tuple([pickled])
            )
            self._call("Py_DecRef", ir.VoidType(), held)
            builder.ret(raised)
        builder.ret(self._pack(builder.load(returned), result))

    def _unpack(self, value: Any, kind: Any) -> list[Any]:
        """As Numba passes it, in many small arguments."""
        self._require(self._field(value, _CLASS, _POINTER), self._next_mark())
        if isinstance(kind, tuple):
            self._require(self._call("PyTuple_Size", _INT64, value), _INT64(len(kind) - 1))
            return [part for at, item in enumerate(kind[1:]) for part in self._unpack(self._item(value, at), item)]
        if kind == NONE:
            return [_POINTER(None)]
        if "[" in kind:
            return self._unpack_array(value, ArrayType.parse(kind))
        if kind == "bool":
            return [self._builder.trunc(self._call("PyObject_IsTrue", _INT32, value), _BYTE)]
        if kind.startswith("float"):
            return [self._builder.fptrunc(self._call("PyFloat_AsDouble", ir.DoubleType(), value), _stored_type(kind))]
        reader = "PyLong_AsUnsignedLongLongMask" if kind == "uint64" else "PyLong_AsLongLong"
        return [self._builder.trunc(self._call(reader, _INT64, value), _stored_type(kind))]

    def _unpack_array(self, array: Any, kind: ArrayType) -> list[Any]:
        builder, dtype = self._builder, self._field(array, _DTYPE, _POINTER)
        self._require(
            self._call("PyObject_RichCompareBool", _INT32, dtype, self._next_mark(), _INT32(_EQUAL)), _INT32(1)
        )
        self._require(self._field(array, _DIMENSIONS, _INT32), _INT32(kind.dimensions))
        flags = builder.and_(self._field(array, _FLAGS, _INT32), _INT32(_CONTIGUOUS | _WRITABLE))
        self._require(flags, _INT32(_CONTIGUOUS * (kind.layout == "C") | _WRITABLE * (not kind.is_const)))
        shape, strides = (
            [self._field(numbers, 8 * axis, _INT64) for axis in range(kind.dimensions)]
            for numbers in (self._field(array, _SHAPE, _POINTER), self._field(array, _STRIDES, _POINTER))
        )
        items = _INT64(1)
        for length in shape:
            items = builder.mul(items, length)
        no_owner, item_bytes = [_POINTER(None)] * 2, _INT64(kind.dtype.itemsize)
        return [*no_owner, items, item_bytes, self._field(array, _DATA, _POINTER), *shape, *strides]

    def _pack(self, value: Any, kind: Any) -> Any:
        builder = self._builder
        if isinstance(kind, tuple):
            return self._tuple([self._pack(builder.extract_value(value, at), item) for at, item in enumerate(kind[1:])])
        if kind == NONE:
            none = builder.module.globals.get("_Py_NoneStruct") or ir.GlobalVariable(
                builder.module, _BYTE, "_Py_NoneStruct"
            )
            return self._call("Py_NewRef", _POINTER, none)
        if kind == "bool":
            return self._call("PyBool_FromLong", _POINTER, builder.zext(builder.and_(value, _BYTE(1)), _INT64))
        if kind.startswith("float"):
            return self._call("PyFloat_FromDouble", _POINTER, builder.fpext(value, ir.DoubleType()))
        if kind.startswith("uint"):
            return self._call("PyLong_FromUnsignedLongLong", _POINTER, builder.zext(value, _INT64))
        return self._call("PyLong_FromLongLong", _POINTER, builder.sext(value, _INT64))

    def _next_mark(self) -> Any:
        return self._item(self._expected, next(self._places))

    def _require(self, found: Any, wanted: Any) -> None:
        builder = self._builder
        with builder.if_then(builder.icmp_unsigned("!=", found, wanted), likely=False):
            builder.ret(self._call("Py_NewRef", _POINTER, self._item(self._expected, 0)))

    def _field(self, address: Any, offset: int, kind: ir.Type) -> Any:
        return self._builder.load(
            self._builder.bitcast(self._builder.gep(address, [_INT64(offset)]), kind.as_pointer())
        )

    def _item(self, items: Any, place: int) -> Any:
        return self._call("PyTuple_GetItem", _POINTER, items, _INT64(place))

    def _tuple(self, items: list[Any]) -> Any:
        made = self._call("PyTuple_New", _POINTER, _INT64(len(items)))
        for place, item in enumerate(items):
            self._call("PyTuple_SetItem", _INT32, made, _INT64(place), item)
        return made

    def _call(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        module, kind = self._builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
        return self._builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def _stored_type(kind: Any) -> ir.Type:
    if isinstance(kind, tuple):
        return ir.LiteralStructType([_stored_type(item) for item in kind[1:]])
    known = {NONE: _POINTER, "float32": ir.FloatType(), "float64": ir.DoubleType()}
    return known.get(kind) or ir.IntType(8 * np.dtype(kind).itemsize)
