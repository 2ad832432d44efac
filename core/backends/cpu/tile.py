"""The register tile, or microkernel, of every matmul: C[rows, 32] = A[rows, K] @ W[K, 32], emitted as LLVM IR.

W is a panel of 32-bit words, [K / 2][32], each holding a pair of neighbours along K. A line is one row of 32 words. The
tile streams the panel once, front to back, with every accumulator in a register, and prefetches as it goes. Each output
adds its terms in one order whatever `rows` is, which is why a row's result does not depend on its batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from heddle.core.backends.cpu.form import FORM, SPARE_ADDERS, VNNI, Form
from heddle.core.backends.cpu.primitives import F32, I16, I32, I64, call, emit_prefetch, primitive
from heddle.core.backends.cpu.vectors import broadcast

PANEL = 32  # outputs in a panel
TAIL = 3  # lines after an int16 panel's weights: scales, Winograd corrections and biases
LINE_WORDS = 16  # in a cache line
FEW_LINES = 3  # enough prefetches for four pairs, where three or more tiles share a panel's
WINOGRAD_ROWS = 5  # a tile of fewer rows is bound by memory, and gains nothing from Winograd's identity


class _Tile:
    """The loops of a tile. A subclass says how a word is multiplied. Strides and `prefetch_step` count 32-bit words."""

    heights = range(1, 13)

    def __init__(self, form: Form, builder: Any, *arguments: Any) -> None:
        self.form = form
        self.builder = builder
        self.a, self.a_stride, self.w, self.pairs, self.c, self.c_stride, self.prefetch, self.prefetch_step = arguments
        self.words = ir.VectorType(I32, form.lanes)
        self.floats = ir.VectorType(F32, form.lanes)

    @classmethod
    def callable(cls) -> Any:
        """Make tile(rows, a, a_stride, w, pairs, c, c_stride, prefetch, prefetch_step), where pairs is K / 2."""

        @primitive(lambda *kinds: types.void(*(k if isinstance(k, types.CPointer) else types.int64 for k in kinds)))
        def tile(builder: Any, rows: Any, *arguments: Any) -> None:
            cls(FORM, builder, *arguments).emit(rows)

        return tile

    def emit(self, rows: Any) -> None:
        """Emit the code for each height, and a switch on `rows` between them."""
        done = self.builder.append_basic_block()
        switch = self.builder.switch(rows, done)
        for count in (height for height in self.heights if height <= self.form.rows):
            block = self.builder.append_basic_block()
            switch.add_case(I64(count), block)
            self.builder.position_at_end(block)
            # A short tile has registers to spare, so it takes more of the panel's width in one pass.
            width = next(w for w in (32, 16, 8) if count * w // self.form.lanes <= self.max_sums(self.form))
            for first in range(0, PANEL, width):
                self.sweep(count, range(first, first + width, self.form.lanes))
            self.builder.branch(done)
        self.builder.position_at_end(done)

    @classmethod
    def max_sums(cls, form: Form) -> int:
        return form.sums

    @classmethod
    def one_pass_rows(cls) -> int:
        """The tallest tile that reads its panel front to back, and so can prefetch just ahead of itself."""
        return cls.max_sums(FORM) * FORM.lanes // PANEL

    def sweep(self, rows: int, columns: range) -> None:
        """One pass over the panel, for some of its columns."""
        builder = self.builder
        sums = [[cgutils.alloca_once_value(builder, self.zero()) for _ in columns] for _ in range(rows)]
        self.multiply(columns, sums)
        for row, row_sums in enumerate(sums):
            for column, variable in zip(columns, row_sums, strict=True):
                out = self.at(self.c, self.floats, row, self.c_stride, column)
                builder.store(self.finish(builder.load(variable), row, column, out), out, align=4)

    def multiply(self, columns: range, sums: Any) -> None:
        with cgutils.for_range(self.builder, self.pairs) as loop:
            self.prefetch_pair(loop.index, columns)
            self.step(loop.index, self.line(loop.index, columns), sums)

    def prefetch_pair(self, pair: Any, columns: range) -> None:
        if columns.start == 0:
            for extra in (I64(0), self.builder.lshr(self.prefetch_step, I64(1))):
                self.prefetch_at(self.prefetch, pair, self.prefetch_step, extra)

    def line(self, pair: Any, columns: range) -> list[Any]:
        return [self.load(self.w, self.words, pair, PANEL, at) for at in columns]

    def prefetch_at(self, base: Any, *place: Any, for_writing: bool = False) -> None:
        emit_prefetch(self.builder, self.at(base, I32, *place), for_writing)

    def at(self, base: Any, kind: Any, *place: Any) -> Any:
        """A pointer to `kind`, index * stride + offset words after `base`."""
        index, stride, offset = (I64(term) if isinstance(term, int) else term for term in place)
        start = self.builder.gep(self.builder.bitcast(base, I32.as_pointer()), [self.builder.mul(index, stride)])
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def load(self, base: Any, kind: Any, *place: Any) -> Any:
        return self.builder.load(self.at(base, kind, *place), align=4)

    def broadcast_a(self, kind: Any, row: int, offset: Any) -> Any:
        """A value of A, broadcast to every lane."""
        return broadcast(self.builder, self.load(self.a, kind, row, self.a_stride, offset), self.form.lanes)

    def accumulate(self, sums: Any, weights: list[Any], kind: Any, offset: Any) -> None:
        for row, row_sums in enumerate(sums):
            x = self.broadcast_a(kind, row, offset)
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
    """A row of A is K int16, a float scale and its correction. The panel ends in the TAIL. The sums are exact.

    Where the processor has adders to spare, two of every four pairs take one product, by Winograd's identity: a0 w0 +
    a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1. The correction of a row of A, or of a column of W, is its sum of those
    last terms. In integers this gives the same bits.
    """

    winograd = unsigned = False

    def sweep(self, rows: int, columns: range) -> None:
        if columns.start == 0:  # another core has probably read C last, and the tile's stores would wait for its lines
            for row, column in itertools.product(range(rows), range(0, PANEL, LINE_WORDS)):
                self.prefetch_at(self.c, row, self.c_stride, column, for_writing=True)
        self.winograd = SPARE_ADDERS and rows >= WINOGRAD_ROWS and not self.unsigned
        super().sweep(rows, columns)

    def multiply(self, columns: range, sums: Any) -> None:
        if not self.winograd:
            return super().multiply(columns, sums)
        builder = self.builder
        further = self.further_rows()
        needs_more = builder.icmp_signed(">", self.prefetch_step, I64(FEW_LINES * LINE_WORDS // 4))
        with cgutils.for_range_slice(builder, I64(0), self.pairs, I64(4)) as (first, _):
            self._prefetch_lines(first, range(FEW_LINES))
            with builder.if_then(needs_more):  # a line that is left out would stall the tile
                self._prefetch_lines(first, range(FEW_LINES, 4 * PANEL // LINE_WORDS))
            lines = (self.line(builder.add(first, I64(pair)), columns) for pair in range(4))
            self.winograd_steps(first, 4, lines, further, sums)

    def _prefetch_lines(self, pair: Any, lines: range) -> None:
        for line in lines:
            self.prefetch_at(self.prefetch, pair, self.prefetch_step, line * LINE_WORDS)

    def prefetch_pair(self, pair: Any, columns: range) -> None:
        """Where the tile takes several passes, each prefetches its share, so that memory is busy throughout."""
        builder = self.builder
        width = columns.stop - columns.start
        if width == PANEL:
            return super().prefetch_pair(pair, columns)
        step = builder.udiv(builder.add(self.prefetch_step, I64(PANEL // width - 1)), I64(PANEL // width))
        earlier = builder.mul(self.tail(), I64(columns.start // width))
        self.prefetch_at(self.prefetch, builder.add(earlier, pair), step, 0)

    def further_rows(self) -> list[Any]:
        """The offsets of A's third and fourth rows, which a loop of `winograd_steps` keeps in registers."""
        return [self.opaque(self.builder.mul(self.a_stride, I64(rows))) for rows in (2, 3)]

    def winograd_steps(self, first: Any, count: int, lines: Iterator[Any], further: list[Any], sums: Any) -> None:
        """Multiply `count` pairs from `first` on, four at a time. `lines` emits their weights as they are needed."""
        builder = self.builder
        # Left to itself, LLVM works out each row's address anew, and this loop has no instruction to spare.
        bases = [self.opaque(self.at(self.a, I32, row, self.a_stride, first)) for row in range(0, len(sums), 4)]
        offsets = [I64(0), self.a_stride, *further]
        rows = [builder.gep(bases[row // 4], [offsets[row % 4]]) for row in range(len(sums))]
        for start, pairs in itertools.product(range(0, count, 4), [(0, 1), (2,), (3,)]):
            weights = [next(lines) for _ in pairs]
            for row, row_sums in zip(rows, sums, strict=True):
                xs = [broadcast(builder, self.load(row, I32, 0, 0, start + pair), self.form.lanes) for pair in pairs]
                for variable, *words in zip(row_sums, *weights, strict=True):
                    factors = (*words, *xs) if len(pairs) == 1 else map(self.added, words, reversed(xs))
                    builder.store(self.product(builder.load(variable), *factors), variable)

    def added(self, *words: Any) -> Any:
        return self.builder.add(
            *(self.builder.bitcast(word, ir.VectorType(I16, 2 * self.form.lanes)) for word in words)
        )

    def opaque(self, value: Any, registers: str = "r") -> Any:
        """The same value. LLVM cannot see where it came from, and moves no load past it."""
        return self.builder.asm(
            ir.FunctionType(value.type, [value.type]), "", f"={registers},0,~{{memory}}", [value], True
        )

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
        total = builder.add(total, call(builder, name, self.words, *shorts))
        # LLVM would load a row's next words early, and run out of registers.
        return self.opaque(total, "v") if self.form.lanes == 16 else total

    def paired(self, total: Any) -> Any:
        """A sum for each column."""
        if total.type == self.words:
            return total
        halves = (self.words(list(range(first, 2 * self.form.lanes, 2))) for first in (0, 1))
        return self.builder.add(*(self.builder.shuffle_vector(total, total, half) for half in halves))

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        builder = self.builder
        total = self.paired(total)
        if self.winograd:
            total = builder.sub(total, self.load(self.w, self.words, self.tail(), PANEL, column + PANEL))
        if self.winograd or self.unsigned:
            total = builder.sub(total, self.broadcast_a(I32, row, builder.add(self.pairs, I64(1))))
        scale, bias = (self.load(self.w, self.floats, self.tail(), PANEL, column + line * PANEL) for line in (0, 2))
        scale = builder.fmul(scale, self.broadcast_a(F32, row, self.pairs))
        return builder.fadd(builder.fmul(builder.sitofp(total, self.floats), scale), bias)


class ByteTile(Int16Tile):
    """The W8A8 tile. A word is four bytes, as `w8a8.py` lays them out."""

    heights = _Tile.heights if VNNI else range(0)
    unsigned = True

    def product(self, total: Any, weight: Any, x: Any) -> Any:
        total = call(self.builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.form.lanes}", self.words, total, weight, x)
        return self.opaque(total, "v") if self.form.lanes == 16 else total


int16_tile = Int16Tile.callable()
byte_tile = ByteTile.callable()
