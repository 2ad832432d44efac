"""The int16 tile for group-quantized weights, which it widens as it reads them.

For each group of inputs, a panel has a line of 32 header words and then lines of codes. The words' low halves are one
stream of bits with the codes of even inputs, signed and lowest first, and their high halves another with those of odd
ones. A fraction is a code that has been shifted to the top of an int16. The panel ends in the usual TAIL.

- 4 and 8 bits hold a checkpoint's codes. A header is a scale and a centre, and a weight is centre + scale * fraction /
  2**15.
- The UNMASKED formats are our own, and take half as many instructions. A header is a scale for each stream, and there
  is no centre. The bits below a fraction are not cleared: each code was chosen with those before it in mind.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from heddle.core.backends.cpu.form import FORM, Form
from heddle.core.backends.cpu.primitives import I16, I32, I64, call, primitive
from heddle.core.backends.cpu.tile import PANEL, TAIL, Int16Tile

UNMASKED = 5, 10  # the bits of our own formats
BITS = 4, 8, *UNMASKED
FUSED_ROWS = 8 if FORM.lanes == 16 else 2  # the tallest tile that widens weights in registers

Use = Callable[[int, Any, list[Any]], None]  # takes a pair's place in the unrolled loop, its index, and its words


class GroupedTile(Int16Tile):
    """Takes three more arguments: the pairs in a group, the bits, and where the widened panel may go.

    It prefetches for each line that it reads, not for each pair.
    """

    heights = range(1, FUSED_ROWS + 1)
    keeps = False

    def __init__(self, form: Form, builder: Any, *arguments: Any) -> None:
        super().__init__(form, builder, *arguments[:-3])
        self.group_pairs, self.bits, self.widened = arguments[-3:]

    def multiply(self, columns: range, sums: Any) -> None:
        builder = self.builder
        # With AVX-512's 32 registers, a short tile alternates between sets of sums, so that no product waits for the
        # last. With 16 registers, further sets would be spilled to the stack.
        extra_sets = 4 // len(sums) - 1 if self.form.lanes == 16 else 0
        others = [
            [[cgutils.alloca_once_value(builder, self.zero()) for _ in row] for row in sums] for _ in range(extra_sets)
        ]
        sets = [sums, *others]

        def use(unrolled: int, pair: Any, words: list[Any]) -> None:
            self.step(pair, words, sets[unrolled % len(sets)])
            if self.form.name == "avx2":  # or LLVM puts the additions off to the loop's end, and spills the products
                for total in (total for row in sums for total in row):
                    builder.store(self.opaque(builder.load(total), "x"), total)

        self.walk(columns, use)
        for other in others:
            for totals, parts in zip(sums, other, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    builder.store(builder.add(builder.load(total), builder.load(part)), total)

    def tail(self) -> Any:
        builder = self.builder
        codes = builder.udiv(builder.mul(self.pairs, self.bits), I64(16))
        return builder.add(builder.udiv(self.pairs, self.group_pairs), codes)

    def walk(self, columns: range, use: Use) -> None:
        """Emit a loop over the panel for each format. It widens each pair of inputs, and hands it to `use`."""
        done = self.builder.append_basic_block()
        switch = self.builder.switch(self.bits, done)
        for bits in BITS:
            block = self.builder.append_basic_block()
            switch.add_case(I64(bits), block)
            self.builder.position_at_end(block)
            self._walk(columns, use, bits)
            self.builder.branch(done)
        self.builder.position_at_end(done)
        if self.keeps:
            self._copy_tail(columns)

    def _copy_tail(self, columns: range) -> None:
        for line in range(TAIL):
            for column in range(line * PANEL + columns.start, line * PANEL + columns.stop, self.form.lanes):
                tail = self.load(self.w, self.words, self.tail(), PANEL, column)
                self.builder.store(tail, self.at(self.widened, self.words, self.pairs, PANEL, column), align=4)

    def _walk(self, columns: range, use: Use, bits: int) -> None:
        builder = self.builder
        count = 2 * self.form.lanes
        shorts = ir.VectorType(I16, count)
        indices = ir.VectorType(I32, count)
        unroll = max(4, 16 // math.gcd(16, bits))  # the pairs to unroll, so that the loop ends with a line
        lines = builder.udiv(builder.mul(self.group_pairs, I64(bits)), I64(16))  # of codes, per group

        def read(line: Any) -> list[Any]:
            self.prefetch_pair(line, columns)
            return [self.load(self.w, shorts, line, PANEL, column) for column in columns]

        with cgutils.for_range(builder, builder.udiv(self.pairs, self.group_pairs)) as group:
            header_line = builder.mul(group.index, builder.add(lines, I64(1)))
            headers = read(header_line)
            if bits not in UNMASKED:
                halves = [indices([at // 2 * 2 + half for at in range(count)]) for half in (0, 1)]
                headers = [[builder.shuffle_vector(header, header, half) for half in halves] for header in headers]
            with cgutils.for_range(builder, builder.udiv(self.group_pairs, I64(unroll))) as loop:
                first = builder.add(builder.mul(group.index, self.group_pairs), builder.mul(loop.index, I64(unroll)))
                start = builder.add(header_line, builder.mul(loop.index, I64(unroll * bits // 16)))
                codes: list[list[Any]] = []
                for unrolled in range(unroll):
                    end = (unrolled + 1) * bits
                    if end > 16 * len(codes):
                        codes.append(read(builder.add(start, I64(1 + len(codes)))))
                    words = [
                        builder.bitcast(self._weight(header, stream, -end % 16, bits), self.words)
                        for header, *stream in zip(headers, *codes[-2:], strict=True)
                    ]
                    pair = builder.add(first, I64(unrolled))
                    use(unrolled, pair, words)
                    if self.keeps:
                        for column, word in zip(columns, words, strict=True):
                            builder.store(word, self.at(self.widened, self.words, pair, PANEL, column), align=4)

    def _weight(self, header: Any, stream: list[Any], above: int, bits: int) -> Any:
        """Widen the code that ends `above` bits below the top of the stream's last line."""
        builder = self.builder
        kind = stream[-1].type
        shift = kind([above] * kind.count)
        if above + bits > 16:
            fraction = call(builder, f"llvm.fshl.v{kind.count}i16", kind, stream[-1], stream[-2], shift)
        else:
            fraction = builder.shl(stream[-1], shift)
        if bits in UNMASKED:
            return self._scaled(fraction, header)
        scale, centre = header
        return builder.add(self._scaled(builder.and_(fraction, kind([-(1 << 16 - bits)] * kind.count)), scale), centre)

    def _scaled(self, fraction: Any, scale: Any) -> Any:
        """round(fraction * scale / 2**15)"""
        builder = self.builder
        count = 2 * self.form.lanes
        if self.form.name != "portable":
            name = "llvm.x86.avx2.pmul.hr.sw" if self.form.name == "avx2" else "llvm.x86.avx512.pmul.hr.sw.512"
            return call(builder, name, fraction.type, fraction, scale)
        wide = ir.VectorType(I32, count)
        product = builder.add(
            builder.mul(builder.sext(fraction, wide), builder.sext(scale, wide)), wide([2**14] * count)
        )
        return builder.trunc(builder.ashr(product, wide([15] * count)), fraction.type)


class KeepingTile(GroupedTile):
    """Also writes the panel that `Int16Tile` would read. Widening uses the pipes that the products leave free."""

    heights = range(FUSED_ROWS, FUSED_ROWS + 1)
    keeps = True


grouped_tile = GroupedTile.callable()
keeping_tile = KeepingTile.callable()


@primitive(lambda w, pairs, out, group, bits: types.void(w, types.int64, out, types.int64, types.int64))
def widen(builder: Any, w: Any, pairs: Any, out: Any, group_pairs: Any, bits: Any) -> None:
    """Write a panel in 16 bits, and multiply nothing."""
    tile = KeepingTile(FORM, builder, None, None, w, pairs, None, None, w, I64(PANEL), group_pairs, bits, out)
    for first in range(0, PANEL, 2 * FORM.lanes):
        tile.walk(range(first, first + 2 * FORM.lanes, FORM.lanes), lambda *_: None)
