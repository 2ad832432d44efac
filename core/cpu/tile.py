"""The register tile that does all the multiplying: C[rows, 32] = A[rows, K] @ W[K, 32], emitted as LLVM IR.

W is a panel of 32-bit words, [K / 2][32], each holding two neighbours along K. The tile streams it once, front to back,
with every running sum in a register, and fetches memory ahead as it goes. Each output adds its terms in one order
whatever `rows` is, which is why a row's result does not depend on its batch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from heddle.core.cpu.form import FORM, Form
from heddle.core.cpu.primitives import F32, I16, I32, I64, call, primitive
from heddle.core.cpu.vectors import broadcast

PANEL = 32
PAIRED = FORM.name == "avx512-bf16"  # whether a bfloat16 tile takes A as bfloat16, not float32


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 32)


class _Tile:
    """The loops. A subclass says how a word is multiplied. Strides and `ahead_step` count 32-bit words."""

    tallest = 12

    def __init__(self, form: Form, builder: Any, *arguments: Any) -> None:
        self.form, self.builder = form, builder
        self.a, self.a_stride, self.w, self.pairs, self.c, self.c_stride, self.ahead, self.ahead_step = arguments
        self.words, self.floats = ir.VectorType(I32, form.lanes), ir.VectorType(F32, form.lanes)

    @classmethod
    def callable(cls) -> Any:
        """tile(rows, a, a_stride, w, pairs, c, c_stride, ahead, ahead_step), where pairs is K / 2."""

        @primitive(lambda *kinds: types.void(*(k if isinstance(k, types.CPointer) else types.int64 for k in kinds)))
        def tile(builder: Any, rows: Any, *arguments: Any) -> None:
            cls(FORM, builder, *arguments).emit(rows)

        return tile

    def emit(self, rows: Any) -> None:
        done = self.builder.append_basic_block()
        switch = self.builder.switch(rows, done)
        for count in range(1, min(self.form.rows, self.tallest) + 1):
            switch.add_case(I64(count), block := self.builder.append_basic_block())
            self.builder.position_at_end(block)
            # A short tile has registers to spare, so it takes more of the panel's width in one pass.
            width = next(w for w in (32, 16, 8) if count * w // self.form.lanes <= self.form.sums)
            for first in range(0, PANEL, width):
                self.sweep(count, range(first, first + width, self.form.lanes))
            self.builder.branch(done)
        self.builder.position_at_end(done)

    def sweep(self, rows: int, columns: range) -> None:
        builder = self.builder
        sums = [[cgutils.alloca_once_value(builder, self.zero()) for _ in columns] for _ in range(rows)]
        self.multiply(columns, sums)
        for row, row_sums in enumerate(sums):
            for column, variable in zip(columns, row_sums, strict=True):
                out = self.at(self.c, self.floats, row, self.c_stride, column)
                builder.store(self.finish(builder.load(variable), row, column, out), out, align=4)

    def multiply(self, columns: range, sums: Any) -> None:
        with cgutils.for_range(self.builder, self.pairs) as loop:
            if columns.start == 0:
                for extra in (I64(0), self.builder.lshr(self.ahead_step, I64(1))):
                    self.fetch(self.ahead, loop.index, self.ahead_step, extra)
            self.step(loop.index, [self.load(self.w, self.words, loop.index, PANEL, at) for at in columns], sums)

    def fetch(self, base: Any, *place: Any) -> None:
        line = self.at(base, ir.IntType(8), *place)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def at(self, base: Any, kind: Any, *place: Any) -> Any:
        """A pointer to `kind`, index * stride + offset words after `base`."""
        index, stride, offset = (I64(term) if isinstance(term, int) else term for term in place)
        start = self.builder.gep(self.builder.bitcast(base, I32.as_pointer()), [self.builder.mul(index, stride)])
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def load(self, base: Any, kind: Any, *place: Any) -> Any:
        return self.builder.load(self.at(base, kind, *place), align=4)

    def of_a(self, kind: Any, row: int, offset: Any) -> Any:
        return broadcast(self.builder, self.load(self.a, kind, row, self.a_stride, offset), self.form.lanes)

    def accumulate(self, sums: Any, weights: list[Any], kind: Any, offset: Any) -> None:
        for row, row_sums in enumerate(sums):
            x = self.of_a(kind, row, offset)
            for variable, weight in zip(row_sums, weights, strict=True):
                self.builder.store(self.product(self.builder.load(variable), weight, x), variable)

    def step(self, pair: Any, words: list[Any], sums: Any) -> None:
        self.accumulate(sums, words, I32, pair)

    def zero(self) -> Any:
        raise NotImplementedError

    def product(self, total: Any, weight: Any, x: Any) -> Any:
        raise NotImplementedError

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        raise NotImplementedError


class Int16Tile(_Tile):
    """A row of A is K int16 and a float scale. The panel ends in 32 scales and 32 biases. The sums are exact."""

    def zero(self) -> Any:
        # The portable form keeps a pair's two products apart to the end, which is ARM's widening multiply-add.
        return ir.VectorType(I32, self.form.lanes * (2 if self.form.name == "portable" else 1))(None)

    def tail(self) -> Any:
        """The panel's line that has the scales."""
        return self.pairs

    def product(self, total: Any, weight: Any, x: Any) -> Any:
        builder = self.builder
        shorts = [builder.bitcast(word, ir.VectorType(I16, 2 * self.form.lanes)) for word in (weight, x)]
        if self.form.name == "portable":
            return builder.add(total, builder.mul(*(builder.sext(short, total.type) for short in shorts)))
        name = "llvm.x86.avx2.pmadd.wd" if self.form.name == "avx2" else "llvm.x86.avx512.pmaddw.d.512"
        return builder.add(total, call(builder, name, self.words, *shorts))

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        builder = self.builder
        if total.type != self.words:
            halves = (self.words(list(range(first, 2 * self.form.lanes, 2))) for first in (0, 1))
            total = builder.add(*(builder.shuffle_vector(total, total, half) for half in halves))
        scale, bias = (self.load(self.w, self.floats, self.tail(), PANEL, column + extra) for extra in (0, PANEL))
        scale = builder.fmul(scale, self.of_a(F32, row, self.pairs))
        return builder.fadd(builder.fmul(builder.sitofp(total, self.floats), scale), bias)


class Bfloat16Tile(_Tile):
    """The panel is bfloat16. A is bfloat16 where the processor multiplies such pairs, and otherwise float32."""

    def zero(self) -> Any:
        return self.floats(None)

    def step(self, pair: Any, words: list[Any], sums: Any) -> None:
        if self.form.name == "avx512-bf16":
            return super().step(pair, words, sums)
        builder, lanes = self.builder, self.form.lanes
        for half, (widen, operand) in enumerate([(builder.shl, 16), (builder.and_, -65536)]):
            weights = [builder.bitcast(widen(word, self.words([operand] * lanes)), self.floats) for word in words]
            self.accumulate(sums, weights, F32, builder.add(builder.add(pair, pair), I64(half)))

    def product(self, total: Any, weight: Any, x: Any) -> Any:
        if x.type == self.floats:
            return call(self.builder, f"llvm.fmuladd.v{self.form.lanes}f32", self.floats, x, weight, total)
        pairs = (self.builder.bitcast(word, _BFLOATS) for word in (weight, x))
        return call(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, *pairs)

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        return total


class AddingBfloat16Tile(Bfloat16Tile):
    """Adds to C."""

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        return self.builder.fadd(self.builder.load(out, align=4), total)


int16_tile, bfloat16_tile, adding_bfloat16_tile = (
    kind.callable() for kind in (Int16Tile, Bfloat16Tile, AddingBfloat16Tile)
)
