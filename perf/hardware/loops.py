"""The inner loops that find a processor's limits, as LLVM IR.

They skip LLVM's optimizer, which would find that their work is of no use, and go straight to its code generator.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

from heddle.core.backends.cpu.memory import CACHE_LINE_BYTES
from heddle.perf.hardware.instruction_sets import InstructionSet

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
PRODUCTS_PER_LANE = {"float32": 1, "int16": 2, "int8": 4}  # that one instruction adds to each 32-bit lane

# Emits one iteration. It takes the builder, the loop's index and the accumulators, and returns the next accumulators.
LoopBody = Callable[[Any, Any, list[Any]], list[Any]]


class Loop:
    """A compiled loop. `run(sums, data, count)` takes two addresses and the iterations, and releases the GIL.

    The accumulators are loaded from `sums` once, stay in registers, and are stored back at the end.
    """

    def __init__(self, isa: InstructionSet, accumulators: int, prepare: Callable[[Any, Any, Any], LoopBody]) -> None:
        """`prepare(builder, data, count)` emits what comes before the loop, and returns the loop's body."""
        module = _loop_module(isa.form.lanes, accumulators, prepare)
        self._jit = _compiled(module, isa)  # owns the machine code, so it has to outlive `run`
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.run = signature(self._jit.get_function_address("loop"))


def reading(isa: InstructionSet, streams: int, prefetch_bytes: int) -> Loop:
    """Adds up `streams` runs of `count` cache lines that lie end to end, prefetching that far ahead in each."""
    vectors_per_line = CACHE_LINE_BYTES // (4 * isa.form.lanes)

    def prepare(_builder: Any, data: Any, count: Any) -> LoopBody:
        def body(builder: Any, index: Any, sums: list[Any]) -> list[Any]:
            for stream in range(streams):
                line = builder.add(builder.mul(count, I64(stream)), index)
                start = builder.gep(data, [builder.mul(line, I64(vectors_per_line))])
                if prefetch_bytes:
                    ahead = builder.gep(builder.bitcast(start, I8.as_pointer()), [I64(prefetch_bytes)])
                    _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))
                for part in range(vectors_per_line):
                    sums[stream] = builder.add(sums[stream], builder.load(builder.gep(start, [I64(part)]), align=4))
            return sums

        return body

    return Loop(isa, streams, prepare)


def multiplying(isa: InstructionSet, dtype: str) -> Loop:
    """Adds to each accumulator, `count` times, its products with the one vector at `data`.

    There are enough independent accumulators to hide an instruction's latency. Each is its own factor, so that no
    product can be computed once and reused.
    """

    def prepare(builder: Any, data: Any, _count: Any) -> LoopBody:
        factor = builder.load(data, align=4)
        return lambda builder, _index, sums: [_multiply_add(builder, isa, dtype, total, factor) for total in sums]

    return Loop(isa, isa.form.sums, prepare)


def _loop_module(lanes: int, accumulators: int, prepare: Callable[[Any, Any, Any], LoopBody]) -> Any:
    module = ir.Module()
    pointer = ir.VectorType(I32, lanes).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer, I64]), "loop")
    sums_address, data, count = function.args
    start, loop, end = (function.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(start)
    addresses = [builder.gep(sums_address, [I64(index)]) for index in range(accumulators)]
    first_values = [I64(0), *(builder.load(address, align=4) for address in addresses)]
    body = prepare(builder, data, count)
    builder.branch(loop)

    builder.position_at_end(loop)
    variables = [builder.phi(value.type) for value in first_values]
    index, *sums = variables
    next_index = builder.add(index, I64(1))
    next_sums = body(builder, index, sums)
    for variable, first, following in zip(variables, first_values, [next_index, *next_sums], strict=True):
        variable.add_incoming(first, start)
        variable.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", next_index, count), loop, end)

    builder.position_at_end(end)
    for total, address in zip(next_sums, addresses, strict=True):
        builder.store(total, address, align=4)
    builder.ret_void()
    return module


def _multiply_add(builder: Any, isa: InstructionSet, dtype: str, total: Any, factor: Any) -> Any:
    """`total + total * factor`, with both read as `dtype`. As on x86, int8 takes the first factor as unsigned."""
    lanes = isa.form.lanes
    element = {"float32": F32, "int16": I16, "int8": I8}[dtype]
    operand_type = ir.VectorType(element, lanes * PRODUCTS_PER_LANE[dtype])
    a, b = (builder.bitcast(value, operand_type) for value in (total, factor))
    if dtype == "float32":
        return builder.bitcast(_call(builder, f"llvm.fmuladd.v{lanes}f32", operand_type, a, b, a), total.type)
    if isa.vnni:
        instruction = "vpdpwssd" if dtype == "int16" else "vpdpbusd"
        return _call(builder, f"llvm.x86.avx512.{instruction}.{32 * lanes}", total.type, total, total, factor)
    dot = _pmadd_dot if isa.features else _portable_dot
    return dot(builder, dtype, total, a, b)


def _pmadd_dot(builder: Any, dtype: str, total: Any, a: Any, b: Any) -> Any:
    """The integer dot product of x86 without VNNI: pmaddwd, after pmaddubsw for bytes."""
    lanes = total.type.count
    shorts = ir.VectorType(I16, 2 * lanes)
    if dtype == "int8":
        pmaddubsw = "llvm.x86.avx2.pmadd.ub.sw" if lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        a = _call(builder, pmaddubsw, shorts, a, b)
        b = shorts([1] * 2 * lanes)
    pmaddwd = "llvm.x86.avx2.pmadd.wd" if lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return builder.add(total, _call(builder, pmaddwd, total.type, a, b))


def _portable_dot(builder: Any, dtype: str, total: Any, a: Any, b: Any) -> Any:
    """The integer dot product without intrinsics: widen, multiply, and add neighbouring products."""
    lanes = total.type.count
    pairs = [(a, b)]
    if dtype == "int8":  # the odd bytes and the even ones, each widened in place
        shorts = ir.VectorType(I16, 2 * lanes)
        eight = shorts([8] * 2 * lanes)
        a, b = builder.bitcast(a, shorts), builder.bitcast(b, shorts)
        halves = (a, b), (builder.shl(a, eight), builder.shl(b, eight))
        pairs = [(builder.lshr(x, eight), builder.ashr(y, eight)) for x, y in halves]
    even, odd = (total.type(list(range(first, 2 * lanes, 2))) for first in (0, 1))
    for pair in pairs:
        products = builder.mul(*(builder.sext(operand, ir.VectorType(I32, 2 * lanes)) for operand in pair))
        neighbours = (builder.shuffle_vector(products, products, indices) for indices in (even, odd))
        total = builder.add(total, builder.add(*neighbours))
    return total


def _call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    intrinsic = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(intrinsic, arguments)


def _compiled(module: Any, isa: InstructionSet) -> Any:
    """Compiles for a generic processor with only these features, so that LLVM picks no other instructions."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = binding.Target.from_default_triple().create_target_machine(features=features, opt=3, jit=True)
    jit = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
    jit.finalize_object()
    return jit
