"""From a kernel to an object file that needs only Python and the C library. The one module that imports Numba."""

import ctypes
import os
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.extending import intrinsic, overload, typeof_impl

from tokenmill.core.kernels import jit
from tokenmill.core.kernels.argument_types import NONE, ArrayType, Signature
from tokenmill.core.kernels.entries import entry_module
from tokenmill.core.kernels.machine_code import Cpu, entry_name, target_machine

# `_nrt` is private, but the only way to do without reference counts.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_ADDRESSES = "numba.dynamic.globals"  # how Numba names an address in this process
_intrinsics: dict[jit.Intrinsic, Any] = {}


class Compiled:
    """A kernel with its entry, as LLVM's instructions."""

    def __init__(self, kernel: jit.Kernel, signature: Signature) -> None:
        _declare()
        function = numba.njit(**OPTIONS)(kernel.function)
        function.compile(arguments := tuple(map(_numba_type, signature[1:])))
        [made], text = function.overloads.values(), function.inspect_llvm(arguments)
        symbol, name = made.fndesc.mangled_name, entry_name(kernel.key(signature))
        entry = entry_module(name, symbol, signature, _result_type(made.signature.return_type))
        self._context = llvm.create_context()
        self._module, around = (llvm.parse_assembly(part, self._context) for part in (text, str(entry)))
        passed, taken = (str(module.get_function(symbol).global_value_type) for module in (around, self._module))
        if passed != taken:
            raise TypeError(f"Numba {numba.__version__} calls {kernel.name} as {taken}, and tokenmill as {passed}.")
        around.triple, around.data_layout = self._module.triple, self._module.data_layout
        self._module.link_in(around)
        self._keep_only(name)

    @property
    def stands_alone(self) -> bool:
        """Whether another process can run it. Not with a call into Numba's own library, or a large constant array."""
        values = [*self._module.functions, *self._module.global_variables]
        wanted = [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")]
        libraries = [ctypes.pythonapi, ctypes.CDLL(None if os.name == "posix" else "ucrtbase")]
        is_linked = all(any(hasattr(library, name) for library in libraries) for name in wanted)
        return is_linked and not any(value.name.startswith(_ADDRESSES) for value in values)

    def code_for(self, cpu: Cpu) -> bytes:
        """For the CPU that Numba has compiled for, or for one that has all its features."""
        code: bytes = target_machine(cpu).emit_object(self._module.clone())
        return code

    def _keep_only(self, name: str) -> None:
        for value in (*self._module.functions, *self._module.global_variables):
            if not value.is_declaration and value.name != name and not value.name.startswith("llvm."):
                value.linkage = "internal"
        machine = target_machine(Cpu("", ""))
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(self._module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _declare() -> None:
    while jit.declared:
        match jit.declared.pop():
            case jit.Part(function, is_inlined):
                _declare_part(function, is_inlined)
            case found:
                _intrinsics[found] = intrinsic(found.function)


def _declare_part(name: Any, is_inlined: bool) -> None:
    function = name.function if isinstance(name, jit.Kernel) else name
    overload(name, jit_options=OPTIONS | {"forceinline": is_inlined}, strict=False)(lambda *_, **__: function)


@typeof_impl.register(jit.Intrinsic)
def _type_of_intrinsic(value: jit.Intrinsic, _: Any) -> Any:
    return numba.core.registry.cpu_target.typing_context.resolve_value_type(_intrinsics[value])


@typeof_impl.register(jit.External)
def _type_of_external(value: jit.External, _: Any) -> Any:
    result, *arguments = (getattr(types, name) for name in value.types)
    return types.ExternalFunction(value.name, result(*arguments))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in kind[1:]], kind[0])
    if "[" in kind:
        array = ArrayType.parse(kind)
        return types.Array(numba.from_dtype(array.dtype), array.dimensions, array.layout, readonly=array.is_const)
    return getattr(types, "boolean" if kind == "bool" else kind)


def _result_type(kind: Any) -> Any:
    kind = types.unliteral(kind)
    if isinstance(kind, types.Tuple | types.UniTuple):
        return (tuple, *map(_result_type, kind))
    if not isinstance(kind, types.Boolean | types.Integer | types.Float | types.NoneType):
        raise TypeError(f"A kernel returns None, numbers or plain tuples of them, but not {kind}.")
    return NONE if kind == types.none else kind.name
