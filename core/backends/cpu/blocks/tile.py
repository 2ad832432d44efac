"""The byte tile, and the passes that unpack weights for it, emitted as LLVM IR.

Each group's dot product is an exact integer. It is scaled and added to the output in float32, group after group, so a
row's bits depend neither on the tile's height nor on whether the codes were unpacked first.

Unpacked weights have UNPACKED_LINES for each group: three of floats, and then a line of bytes for each step.
"""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from heddle.core.backends.cpu.blocks import activations
from heddle.core.backends.cpu.blocks.activations import RECORD_WORDS, STEPS, SUMS_IN_HALVES, WINOGRAD_STEPS
from heddle.core.backends.cpu.blocks.encoding import SECTION_GROUPS, BlockEncoding
from heddle.core.backends.cpu.encodings import looked_up_nibbles
from heddle.core.backends.cpu.form import ARM_DOT_PRODUCTS, FORM, VNNI
from heddle.core.backends.cpu.primitives import F32, I16, I32, I64, call, emit_prefetch
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import broadcast

# SECOND has the offsets, or the scales of the group's second half. WINOGRAD has the weights' correction, plus ROUNDER.
SCALES, SECOND, WINOGRAD, BYTES = range(4)
UNPACKED_LINES = BYTES + STEPS

MAX_ROWS = 6 if FORM.lanes == 16 else 4  # of a tile
MAX_FUSED_ROWS = 2 * MAX_ROWS  # for more rows than this, it pays to unpack the codes first

_MIN_TILES = 3  # that share an unpacked chunk, since it has more than MAX_FUSED_ROWS
_MIN_UNPACKED_ROWS = (MAX_FUSED_ROWS + 1) // _MIN_TILES  # of such a tile
_LANES = FORM.lanes
_WORDS, _FLOATS = ir.VectorType(I32, _LANES), ir.VectorType(F32, _LANES)
_SHORTS, _BYTES = ir.VectorType(I16, 2 * _LANES), ir.VectorType(ir.IntType(8), 4 * _LANES)
_CACHE_LINE_WORDS = 16
_HALF = STEPS // 2


def _filled(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


class PanelReader:
    """Reads a section of a packed panel."""

    def __init__(self, builder: Any, encoding: BlockEncoding) -> None:
        self.builder = builder
        self.encoding = encoding

    def unpack_scales(self, header: Any, unpacked: Any, ahead: Any) -> None:
        """It prefetches as many words as it reads, from `ahead` on."""
        self.prefetch(ahead, range(self.encoding.header_lines * PANEL))
        for column in range(0, PANEL, _LANES):
            for group, pair in enumerate(self._scales(header, column)):
                for line, floats in zip((SCALES, SECOND), pair, strict=False):
                    self.store(floats, unpacked, (group * UNPACKED_LINES + line) * PANEL + column)

    def unpack_codes(self, codes: Any, groups: Any, unpacked: Any) -> None:
        builder, encoding = self.builder, self.encoding
        with cgutils.for_range(builder, groups) as loop:
            group = self.advanced(codes, loop.index, encoding.bits * PANEL)
            out = self.advanced(unpacked, loop.index, UNPACKED_LINES * PANEL)
            for column in range(0, PANEL, _LANES):
                steps = [self.codes(group, step, column) for step in range(STEPS)]
                if encoding.uses_winograd:
                    self.store(self._prepare_winograd(steps), out, WINOGRAD * PANEL + column)
                for step, words in enumerate(steps):
                    self.store(words, out, (BYTES + step) * PANEL + column)

    def _prepare_winograd(self, steps: list[Any]) -> Any:
        """Shift the paired steps so that an activation can be added to each, and return their correction."""
        limit = self.encoding.row_format.limit
        correction = _filled(_WORDS, activations.ROUNDER_BITS)
        for step in range(WINOGRAD_STEPS):
            steps[step] = self.added(steps[step], _filled(_BYTES, limit - 128))
            steps[step + _HALF] = self.added(steps[step + _HALF], _filled(_BYTES, limit))
            correction = self.dot(correction, steps[step + _HALF], steps[step])
        return correction

    def codes(self, group: Any, step: int, column: int) -> Any:
        """A step's unsigned bytes."""
        builder = self.builder
        merged = None
        for lowest, bits in self.encoding.planes:
            line, field = divmod(step, 8 // bits)
            words = self.load(_WORDS, group, (lowest + line) * PANEL + column)
            shift = field * bits - lowest
            words = (builder.lshr if shift > 0 else builder.shl)(words, _filled(_WORDS, abs(shift)))
            words = builder.and_(words, _filled(_WORDS, 0x01010101 * (2**bits - 1 << lowest)))
            merged = words if merged is None else builder.or_(merged, words)
        if levels := self.encoding.levels:
            table = _BYTES([level - min(levels) for level in levels] * (_BYTES.count // len(levels)))
            return builder.bitcast(looked_up_nibbles(builder, FORM, table, builder.bitcast(merged, _BYTES)), _WORDS)
        return merged

    def _scales(self, header: Any, column: int) -> list[tuple[Any, ...]]:
        """For each group of a header, its SCALES and any SECOND."""
        builder, encoding = self.builder, self.encoding
        scaling = encoding.scaling
        sizes = encoding.header_fields
        fields = iter(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))

        def read(is_signed: bool = False) -> Any:
            return self._field(header, column, *next(fields), is_signed)

        def read_all() -> list[Any]:
            count = SECTION_GROUPS * encoding.parts
            if not scaling.multiple_bits:
                return [self._unit(read()) for _ in range(count)]
            unit = self._unit(read())
            return [builder.fmul(unit, builder.sitofp(read(not scaling.has_minimums), _FLOATS)) for _ in range(count)]

        scales = read_all()
        if not scaling.has_minimums:
            return [tuple(scales[first : first + encoding.parts]) for first in range(0, len(scales), encoding.parts)]
        offsets = read_all()
        if encoding.zero_point:
            zero_point = _filled(_FLOATS, encoding.zero_point)
            offsets = [
                self.multiply_add(scale, zero_point, offset) for scale, offset in zip(scales, offsets, strict=True)
            ]
        return list(zip(scales, offsets, strict=True))

    def _field(self, header: Any, column: int, start: int, bits: int, is_signed: bool) -> Any:
        builder = self.builder
        line, lowest = divmod(start, 32)
        words = self.load(_WORDS, header, line * PANEL + column)
        if lowest + bits > 32:
            following = self.load(_WORDS, header, (line + 1) * PANEL + column)
            words = call(builder, f"llvm.fshr.v{_LANES}i32", _WORDS, following, words, _filled(_WORDS, lowest))
            lowest = 0
        words = builder.shl(words, _filled(_WORDS, 32 - bits - lowest))
        return (builder.ashr if is_signed else builder.lshr)(words, _filled(_WORDS, 32 - bits))

    def _unit(self, words: Any) -> Any:
        builder, encoding = self.builder, self.encoding
        if encoding.scaling.unit_bits == 8:
            unit = builder.bitcast(builder.shl(words, _filled(_WORDS, 23)), _FLOATS)
        else:
            halves = builder.trunc(words, ir.VectorType(I16, _LANES))
            unit = builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), _LANES)), _FLOATS)
        return builder.fmul(unit, _filled(_FLOATS, encoding.level_unit))

    def dot(self, total: Any, unsigned: Any, signed: Any) -> Any:
        """Adds the products of each word's bytes to it, or with SUMS_IN_HALVES those of each half to that."""
        builder = self.builder
        if self.encoding.is_signed:
            unsigned = self.added(unsigned, _filled(_BYTES, -self.encoding.zero_point))
        factors = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
        if VNNI:
            return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", _WORDS, total, unsigned, signed)
        if ARM_DOT_PRODUCTS:
            return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _WORDS, total, *factors)
        name = "llvm.x86.avx2.pmadd.ub.sw" if _LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        products = call(builder, name, _SHORTS, *factors)
        return builder.bitcast(builder.add(builder.bitcast(total, _SHORTS), products), _WORDS)

    def added(self, *vectors: Any) -> Any:
        """Byte by byte, wrapping around."""
        builder = self.builder
        return builder.bitcast(builder.add(*(builder.bitcast(each, _BYTES) for each in vectors)), _WORDS)

    def multiply_add(self, *terms: Any) -> Any:
        return call(self.builder, f"llvm.fma.v{_LANES}f32", _FLOATS, *terms)

    def advanced(self, pointer: Any, index: Any, words: int) -> Any:
        return self.builder.gep(pointer, [self.builder.mul(index, I64(words))])

    def load(self, kind: Any, pointer: Any, offset: int) -> Any:
        return self.builder.load(self.builder.gep(pointer, [I64(offset)]), align=4, typ=kind)

    def store(self, value: Any, pointer: Any, offset: int) -> None:
        place = self.builder.bitcast(self.builder.gep(pointer, [I64(offset)]), value.type.as_pointer())
        self.builder.store(value, place, align=4)

    def prefetch(self, pointer: Any, words: range) -> None:
        for offset in (word for word in words if word % _CACHE_LINE_WORDS == 0):
            emit_prefetch(self.builder, self.builder.gep(pointer, [I64(offset)]))


class Operands(NamedTuple):
    """A tile's arguments. Strides count words."""

    a: Any
    a_stride: Any
    codes: Any
    unpacked: Any
    groups: Any
    addend: Any
    addend_stride: Any
    c: Any
    c_stride: Any
    prefetch: Any
    prefetch_step: Any  # for each group


class BlockTile(PanelReader):
    """C = A @ W + addend. A fused tile reads the packed codes, and the others read the unpacked bytes.

    Where the processor has adders to spare, two steps of an unpacked tile take one product, by Winograd's identity as
    in `Int16Tile`. The row's correction starts the sum, and the weights' is subtracted as it becomes a float.
    """

    def __init__(self, builder: Any, encoding: BlockEncoding, operands: Operands, is_fused: bool) -> None:
        super().__init__(builder, encoding)
        self.operands = operands
        self.is_fused = is_fused
        self.winograd = encoding.uses_winograd and not is_fused

    def emit(self, rows: Any) -> None:
        """Emit the code for each height, and a switch on `rows` between them."""
        builder = self.builder
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1 if self.is_fused else _MIN_UNPACKED_ROWS, MAX_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(count), block)
            builder.position_at_end(block)
            width = next(width for width in (32, 16, 8) if count * width // _LANES <= FORM.sums * 2 // 3)
            for first in range(0, PANEL, width):
                self._sweep(count, range(first, first + width, _LANES))
            builder.branch(done)
        builder.position_at_end(done)

    def _sweep(self, rows: int, columns: range) -> None:
        """One pass over the panel, for some of its columns."""
        builder, operands = self.builder, self.operands
        code_words = self.encoding.bits * PANEL
        addends = [builder.gep(operands.addend, [builder.mul(operands.addend_stride, I64(row))]) for row in range(rows)]
        totals = [
            [cgutils.alloca_once_value(builder, self.load(_FLOATS, addend, column)) for column in columns]
            for addend in addends
        ]
        # Totals for which there is no register stay in memory, where LLVM would rather spill the sums.
        self._spills = 2 * rows * len(columns) > FORM.sums
        starts = [builder.gep(operands.a, [builder.mul(operands.a_stride, I64(row))]) for row in range(rows)]
        with cgutils.for_range(builder, operands.groups) as loop:
            self._ahead = builder.gep(operands.prefetch, [builder.mul(loop.index, operands.prefetch_step)])
            if not self.is_fused and columns.start == 0:
                self.prefetch(self._ahead, range(code_words // _MIN_TILES + 1))
            self._records = [self.advanced(start, loop.index, RECORD_WORDS) for start in starts]
            self._codes = self.advanced(operands.codes, loop.index, code_words)
            self._unpacked = self.advanced(operands.unpacked, loop.index, UNPACKED_LINES * PANEL)
            for part in range(self.encoding.parts):
                self._scale(part, columns, self._multiply(part, columns), totals)
        for row, row_totals in enumerate(totals):
            out = builder.gep(operands.c, [builder.mul(operands.c_stride, I64(row))])
            for column, total in zip(columns, row_totals, strict=True):
                self.store(builder.load(total), out, column)

    def _multiply(self, part: int, columns: range) -> list[list[Any]]:
        """The integer sums of the steps that share a scale."""
        if self.winograd or self.encoding.zero_point:
            field = activations.SECOND if part or self.winograd else activations.CORRECTION
            sums = [[self._field_of(record, field)] * len(columns) for record in self._records]
        else:
            sums = [[_WORDS(None)] * len(columns) for _ in self._records]
        count = STEPS // self.encoding.parts
        paired = range(WINOGRAD_STEPS if self.winograd else 0)
        for step in paired:
            lows, highs = self._weights(step, columns), self._weights(step + _HALF, columns)
            for record, row in zip(self._records, sums, strict=True):
                x, y = self._field_of(record, step), self._field_of(record, step + _HALF)
                for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
                    row[index] = self.dot(row[index], self.added(high, x), self.added(low, y))
                row[:] = map(self._pinned, row)
        for step in range(part * count, (part + 1) * count):
            if step % _HALF not in paired:
                weights = self._weights(step, columns)
                for record, row in zip(self._records, sums, strict=True):
                    x = self._field_of(record, step)
                    row[:] = [self._pinned(self.dot(*pair, x)) for pair in zip(row, weights, strict=True)]
        return sums

    def _scale(self, part: int, columns: range, sums: list[list[Any]], totals: list[list[Any]]) -> None:
        builder = self.builder

        def line(number: int) -> list[Any]:
            return [self.load(_FLOATS, self._unpacked, number * PANEL + column) for column in columns]

        scales, offsets, corrections = line(SECOND if part else SCALES), line(SECOND), line(WINOGRAD)
        for record, row_sums, row_totals in zip(self._records, sums, totals, strict=True):
            scale, row_total = (self._field_of(record, field, F32) for field in (activations.SCALE, activations.TOTAL))
            for index, (words, variable) in enumerate(zip(row_sums, row_totals, strict=True)):
                if self.winograd:
                    exact = builder.fsub(builder.bitcast(words, _FLOATS), corrections[index])
                else:
                    exact = builder.sitofp(self._joined(words), _FLOATS)
                total = self.multiply_add(builder.fmul(exact, scales[index]), scale, builder.load(variable))
                if self.encoding.scaling.has_minimums:
                    total = self.multiply_add(offsets[index], row_total, total)
                builder.store(total, variable)
                if self._spills:
                    self._escape(variable)

    def _weights(self, step: int, columns: range) -> list[Any]:
        if self.is_fused:
            share = self.encoding.bits * PANEL // STEPS
            if columns.start == 0:  # a few at each step, since a burst of prefetches stalls the core
                self.prefetch(self._ahead, range(step * share, (step + 1) * share))
            return [self.codes(self._codes, step, column) for column in columns]
        return [self.load(_WORDS, self._unpacked, (BYTES + step) * PANEL + column) for column in columns]

    def _field_of(self, record: Any, field: int, kind: Any = I32) -> Any:
        return broadcast(self.builder, self.load(kind, record, field), _LANES)

    def _joined(self, words: Any) -> Any:
        """The int32 sums, from what `dot` has given."""
        if not SUMS_IN_HALVES:
            return words
        name = "llvm.x86.avx2.pmadd.wd" if _LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return call(self.builder, name, _WORDS, self.builder.bitcast(words, _SHORTS), _filled(_SHORTS, 1))

    def _pinned(self, vector: Any) -> Any:
        """The same value, which has to be in a register by now. Else LLVM reorders the loop, and runs out of them."""
        registers = "w" if ARM_DOT_PRODUCTS else "v"
        return self.builder.asm(ir.FunctionType(_WORDS, [_WORDS]), "", f"={registers},0", [vector], True)

    def _escape(self, variable: Any) -> None:
        """Keeps a variable in memory, by letting empty assembly see its address."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "X,~{memory}", [variable], True)
