"""What kernels need and Numba lacks: pointer arithmetic, atomics, and calls through an address."""

import operator
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ARGUMENTS = 16  # the most that a kernel takes from a call table, after the task and the thread
_IS_X86 = platform.machine() == "x86_64"
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x40  # bits of x86's MXCSR register


def primitive(signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels from `emit(builder, *values)`. `signature(*types)` gives its Numba signature."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        def name(*arguments: Any) -> None:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        register(name, signature, lower)
        return name

    return define


def register(function: Any, signature: Callable[..., Any], lower: Any, *patterns: Any) -> None:
    """Teach Numba to type and to lower calls of `function`, for arguments that match one of `patterns`."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, _keywords: Any) -> Any:
            return signature(*map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


register(
    operator.add,
    lambda pointer, count: pointer(pointer, types.int64) if isinstance(pointer, types.CPointer) else None,
    lambda context, builder, signature, values: builder.gep(values[0], [values[1]]),
    (types.CPointer, types.Integer),
)


def _cast(kind: Any, element: Any) -> Any:
    @primitive(lambda source: types.CPointer(kind)(source))
    def cast(builder: Any, source: Any) -> Any:
        return (builder.inttoptr if source.type == I64 else builder.bitcast)(source, element.as_pointer())

    return cast


# Each views a pointer, or an address held in an integer, as a pointer of another type.
as_floats = _cast(types.float32, F32)
as_ints = _cast(types.int64, I64)
as_words = _cast(types.uint32, I32)
as_shorts = _cast(types.uint16, I16)
as_bytes = _cast(types.uint8, ir.IntType(8))


@primitive(lambda pointer: types.int64(pointer))
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


def record_reader(dtype: np.dtype) -> Any:
    """Makes `read(address, index)`, for an array of NumPy records."""

    @primitive(lambda address, index: from_dtype(dtype)(types.int64, types.int64))
    def read(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()), [index])

    return read


@primitive(lambda pointer, amount: types.int64(pointer, types.int64))
def atomic_add(builder: Any, pointer: Any, amount: Any) -> Any:
    """Returns the value from before."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@primitive(lambda pointer: types.int64(pointer))
def atomic_load(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "seq_cst", 8, typ=I64)


@primitive(lambda: types.void())
def pause(builder: Any) -> None:
    if _IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def emit_prefetch(builder: Any, pointer: Any, for_writing: bool = False) -> None:
    """Any address will do: a prefetch never faults. One for writing also takes the line from other cores' caches."""
    line = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(for_writing)), I32(3), I32(1))


prefetch = primitive(lambda pointer: types.void(pointer))(emit_prefetch)


@primitive(lambda pointer: types.void(pointer))
def prefetch_for_writing(builder: Any, pointer: Any) -> None:
    emit_prefetch(builder, pointer, for_writing=True)


def _set_float_mode(builder: Any, mode: Any) -> None:
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))


@primitive(lambda: types.int32())
def flush_denormals(builder: Any) -> Any:
    """Have this thread take denormal floats for zeros, on x86, where they are slow. Returns the mode to restore."""
    if not _IS_X86:
        return I32(0)
    place = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
    mode = builder.load(place)
    _set_float_mode(builder, builder.or_(mode, I32(_FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)))
    return mode


@primitive(lambda mode: types.void(types.int32))
def restore_float_mode(builder: Any, mode: Any) -> None:
    if _IS_X86:
        _set_float_mode(builder, mode)


@primitive(lambda: types.int32())
def sched_yield(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)


@primitive(lambda microseconds: types.int32(types.int32))
def usleep(builder: Any, microseconds: Any) -> Any:
    return call(builder, "usleep", I32, microseconds)


@primitive(lambda address, task, thread, arguments: types.void(types.int64, types.int64, types.int64, arguments))
def call_kernel(builder: Any, address: Any, task: Any, thread: Any, arguments: Any) -> None:
    """Passes all ARGUMENTS. In the C conventions of x86-64 and ARM64 a function may declare fewer than it is given."""
    values = [task, thread, *(builder.load(builder.gep(arguments, [I64(index)])) for index in range(ARGUMENTS))]
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values)
