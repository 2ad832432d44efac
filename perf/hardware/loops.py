"""The inner loops that find a processor's limits, as LLVM IR.

They skip LLVM's optimizer, which would find that their work is of no use, and go straight to its code generator.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from msgspec import Struct

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
LINE = 64  # bytes in a cache line
PRODUCTS = {"float32": 1, "int16": 2, "int8": 4}  # that one instruction adds to each 32-bit lane

Step = Callable[[Any, Any, list[Any]], list[Any]]  # from the builder, the loop's index and the sums to the next sums


class Form(Struct, frozen=True):
    needs: tuple[str, ...]  # LLVM's names of processor features
    lanes: int  # 32-bit lanes in a register
    sums: int  # independent running sums: enough to hide an instruction's latency, and few enough for the registers
    vnni: bool = False


FORMS = {
    "avx512-vnni": Form(("avx512f", "avx512bw", "avx512vnni"), lanes=16, sums=24, vnni=True),
    "avx512": Form(("avx512f", "avx512bw"), lanes=16, sums=24),
    "avx-vnni": Form(("avx2", "fma", "avxvnni"), lanes=8, sums=12, vnni=True),
    "avx2": Form(("avx2", "fma"), lanes=8, sums=12),
    "portable": Form((), lanes=4, sums=12),
}


def usable_forms() -> list[str]:
    """The widest first."""
    features = binding.get_host_cpu_features()
    return [name for name, form in FORMS.items() if all(features.get(need) for need in form.needs)]


class Loop:
    """`loop(sums, data, count)` takes two addresses, and runs without the GIL. It loads and stores its sums once."""

    def __init__(self, form: Form, sums: int, prepare: Callable[[Any, Any, Any], Step]) -> None:
        """`prepare(builder, data, count)` emits what comes before the loop, and returns the loop's step."""
        module, words = ir.Module(), ir.VectorType(I32, form.lanes)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [words.as_pointer()] * 2 + [I64]), "loop")
        start, body, end = (function.append_basic_block() for _ in range(3))
        builder, (memory, data, count) = ir.IRBuilder(start), function.args
        places = [builder.gep(memory, [I64(index)]) for index in range(sums)]
        firsts = [I64(0), *(builder.load(place, align=4) for place in places)]
        step = prepare(builder, data, count)
        builder.branch(body)
        builder.position_at_end(body)
        index, *totals = variables = [builder.phi(first.type) for first in firsts]
        nexts = [builder.add(index, I64(1)), *step(builder, index, totals)]
        for variable, first, following in zip(variables, firsts, nexts, strict=True):
            variable.add_incoming(first, start)
            variable.add_incoming(following, body)
        builder.cbranch(builder.icmp_signed("<", nexts[0], count), body, end)
        builder.position_at_end(end)
        for total, place in zip(nexts[1:], places, strict=True):
            builder.store(total, place, align=4)
        builder.ret_void()
        self._engine = _compiled(module, form)  # it owns the code
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.run = kind(self._engine.get_function_address("loop"))


def reading(form: Form, streams: int, ahead: int) -> Loop:
    """Adds up `streams` runs of `count` cache lines that lie end to end, fetching `ahead` bytes early in each."""
    vectors = LINE // (4 * form.lanes)

    def prepare(_builder: Any, data: Any, count: Any) -> Step:
        def step(builder: Any, index: Any, sums: list[Any]) -> list[Any]:
            for stream in range(streams):
                line = builder.mul(builder.add(builder.mul(count, I64(stream)), index), I64(vectors))
                start = builder.gep(data, [line])
                if ahead:
                    later = builder.gep(builder.bitcast(start, I8.as_pointer()), [I64(ahead)])
                    _call(builder, "llvm.prefetch.p0", ir.VoidType(), later, I32(0), I32(2), I32(1))
                for part in range(vectors):
                    sums[stream] = builder.add(sums[stream], builder.load(builder.gep(start, [I64(part)]), align=4))
            return sums

        return step

    return Loop(form, streams, prepare)


def multiplying(form: Form, kind: str) -> Loop:
    """Adds to each sum, `count` times, its products with the one vector at `data`.

    A sum is its own factor, so that no product can be computed once and reused.
    """

    def prepare(builder: Any, data: Any, _count: Any) -> Step:
        factor = builder.load(data, align=4)
        return lambda builder, _index, sums: [_multiply_add(builder, form, kind, total, factor) for total in sums]

    return Loop(form, form.sums, prepare)


def _multiply_add(builder: Any, form: Form, kind: str, total: Any, factor: Any) -> Any:
    """As in x86's instructions, int8 takes the first factor as unsigned."""
    words, lanes, products = total.type, form.lanes, PRODUCTS[kind]
    element = {"float32": F32, "int16": I16, "int8": I8}[kind]
    a, b = (builder.bitcast(value, ir.VectorType(element, lanes * products)) for value in (total, factor))
    if kind == "float32":
        return builder.bitcast(_call(builder, f"llvm.fmuladd.v{lanes}f32", a.type, a, b, a), words)
    if form.vnni:
        name = f"llvm.x86.avx512.{'vpdpwssd' if kind == 'int16' else 'vpdpbusd'}.{32 * lanes}"
        return _call(builder, name, words, total, total, factor)
    shorts = ir.VectorType(I16, 2 * lanes)
    if not form.needs:
        pairs = [(a, b)]
        if kind == "int8":  # the odd bytes and the even ones, each widened in place
            a, b, eight = builder.bitcast(a, shorts), builder.bitcast(b, shorts), shorts([8] * 2 * lanes)
            halves = (a, b), (builder.shl(a, eight), builder.shl(b, eight))
            pairs = [(builder.lshr(x, eight), builder.ashr(y, eight)) for x, y in halves]
        for pair in pairs:
            terms = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * lanes)) for each in pair))
            picks = (words(list(range(first, 2 * lanes, 2))) for first in (0, 1))
            total = builder.add(total, builder.add(*(builder.shuffle_vector(terms, terms, pick) for pick in picks)))
        return total
    of_bytes, of_shorts = (
        ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if lanes == 8 else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    )
    if kind == "int8":
        a, b = _call(builder, f"llvm.x86.{of_bytes}", shorts, a, b), shorts([1] * 2 * lanes)
    return builder.add(total, _call(builder, f"llvm.x86.{of_shorts}", words, a, b))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def _compiled(module: Any, form: Form) -> Any:
    """For a plain processor with only the form's features, so that LLVM picks no other instructions."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ",".join(f"+{need}" for need in form.needs)
    target = binding.Target.from_default_triple().create_target_machine(features=features, opt=3, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
    engine.finalize_object()
    return engine
