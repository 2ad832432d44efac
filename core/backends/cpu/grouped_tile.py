"""The int16 tile for quantized weights, which it widens as it reads them. `encodings.py` has their formats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from heddle.core.backends.cpu.encodings import CODEBOOK_STEP, FLOAT_CODES, Encoding, encodings
from heddle.core.backends.cpu.form import FORM, Form
from heddle.core.backends.cpu.primitives import I64, primitive
from heddle.core.backends.cpu.tile import PANEL, TAIL, Int16Tile

FUSED_ROWS = {16: 8, 8: 4, 4: 2}[FORM.lanes]  # the tallest tile that widens weights in registers

# Takes the first pair of an unrolled loop, the number of its pairs, and each one's words, which are emitted on demand.
Use = Callable[[Any, int, Iterator[list[Any]]], object]


class GroupedTile(Int16Tile):
    """Takes three more arguments: the pairs in a group, the encoding's number, and where the widened panel may go.

    It prefetches for each line that it reads, not for each pair.
    """

    heights = range(1, FUSED_ROWS + 1)
    keeps = False

    def __init__(self, form: Form, builder: Any, *arguments: Any) -> None:
        super().__init__(form, builder, *arguments[:-3])
        self.group_pairs, self.encoding, self.widened = arguments[-3:]
        self.kind = builder.urem(self.encoding, I64(CODEBOOK_STEP))  # whichever its codebook

    @classmethod
    def max_sums(cls, form: Form) -> int:
        """Widening needs two of AVX2's registers."""
        return form.sums - 2 if form.name == "avx2" else form.sums

    def multiply(self, columns: range, sums: Any) -> None:
        builder = self.builder
        if self.winograd:
            return self.walk(columns, partial(self.winograd_steps, further=self.further_rows(), sums=sums))
        # With AVX-512's 32 registers, a short tile alternates between sets of sums, so that no product waits for the
        # last. With 16 registers, further sets would be spilled to the stack.
        extra_sets = 4 // len(sums) - 1 if self.form.lanes == 16 else 0
        others = [
            [[cgutils.alloca_once_value(builder, self.zero()) for _ in row] for row in sums] for _ in range(extra_sets)
        ]
        sets = [sums, *others]

        def use(first: Any, _: int, lines: Iterator[list[Any]]) -> None:
            for unrolled, words in enumerate(lines):
                self.step(builder.add(first, I64(unrolled)), words, sets[unrolled % len(sets)])
                if self.form.name == "avx2":  # or LLVM puts the additions off to the loop's end, and spills products
                    for total in (total for row in sums for total in row):
                        builder.store(self.opaque(builder.load(total), "x"), total)

        self.walk(columns, use)
        for other in others:
            for totals, parts in zip(sums, other, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    builder.store(builder.add(builder.load(total), builder.load(part)), total)

    def tail(self) -> Any:
        builder = self.builder
        bits = builder.urem(self.encoding, I64(FLOAT_CODES))
        sharing = builder.udiv(self.kind, I64(FLOAT_CODES))  # 1 if two groups share a header
        headers = builder.lshr(builder.add(builder.udiv(self.pairs, self.group_pairs), sharing), sharing)
        return builder.add(headers, builder.udiv(builder.mul(self.pairs, bits), I64(16)))

    def walk(self, columns: range, use: Use) -> None:
        """Emit a loop over the panel for each format. It widens the pairs of inputs, and hands them to `use`."""
        done = self.builder.append_basic_block()
        switch = self.builder.switch(self.kind, done)
        for encoding in encodings(self.form, self.builder):
            block = self.builder.append_basic_block()
            switch.add_case(I64(encoding.number), block)
            self.builder.position_at_end(block)
            encoding.begin(self.encoding)
            self._walk(columns, use, encoding)
            self.builder.branch(done)
        self.builder.position_at_end(done)
        if self.keeps:
            self._copy_tail(columns)

    def _copy_tail(self, columns: range) -> None:
        for line in range(TAIL):
            for column in range(line * PANEL + columns.start, line * PANEL + columns.stop, self.form.lanes):
                tail = self.load(self.w, self.words, self.tail(), PANEL, column)
                self.builder.store(tail, self.at(self.widened, self.words, self.pairs, PANEL, column), align=4)

    def _walk(self, columns: range, use: Use, encoding: Encoding) -> None:
        builder = self.builder
        bits, unroll = encoding.bits, encoding.unroll
        lines = builder.udiv(builder.mul(self.group_pairs, I64(bits)), I64(16))  # of codes, per group
        sharing = I64(encoding.groups_per_header)

        def read(line: Any) -> list[Any]:
            self.prefetch_pair(line, columns)
            return [self.load(self.w, encoding.shorts, line, PANEL, column) for column in columns]

        def widened(first: Any, start: Any, headers: list[Any]) -> Iterator[list[Any]]:
            codes: list[list[Any]] = []
            for unrolled in range(unroll):
                if (unrolled + 1) * bits > 16 * len(codes):
                    codes.append(read(builder.add(start, I64(1 + len(codes)))))
                words = [
                    builder.bitcast(encoding.weights(header, stream, unrolled), self.words)
                    for header, *stream in zip(headers, *codes[-2:], strict=True)
                ]
                if self.keeps:
                    pair = builder.add(first, I64(unrolled))
                    for column, word in zip(columns, words, strict=True):
                        builder.store(word, self.at(self.widened, self.words, pair, PANEL, column), align=4)
                yield words

        with cgutils.for_range(builder, builder.udiv(self.pairs, self.group_pairs)) as group:
            place = builder.urem(group.index, sharing)
            stride = builder.add(builder.mul(lines, sharing), I64(1))
            header_line = builder.mul(builder.udiv(group.index, sharing), stride)
            headers = [encoding.header(words, place) for words in read(header_line)]
            before_codes = builder.add(header_line, builder.mul(place, lines))
            with cgutils.for_range(builder, builder.udiv(self.group_pairs, I64(unroll))) as loop:
                first = builder.add(builder.mul(group.index, self.group_pairs), builder.mul(loop.index, I64(unroll)))
                start = builder.add(before_codes, builder.mul(loop.index, I64(unroll * bits // 16)))
                use(first, unroll, widened(first, start, headers))


class KeepingTile(GroupedTile):
    """Also writes the panel that `Int16Tile` would read. Widening uses the pipes that the products leave free."""

    heights = range(FUSED_ROWS, FUSED_ROWS + 1)
    keeps = True


grouped_tile = GroupedTile.callable()
keeping_tile = KeepingTile.callable()


@primitive(lambda w, pairs, out, group, encoding: types.void(w, types.int64, out, types.int64, types.int64))
def widen(builder: Any, w: Any, pairs: Any, out: Any, group_pairs: Any, encoding: Any) -> None:
    """Write a panel in 16 bits, and multiply nothing."""
    tile = KeepingTile(FORM, builder, None, None, w, pairs, None, None, w, I64(PANEL), group_pairs, encoding, out)
    for first in range(0, PANEL, 2 * FORM.lanes):
        tile.walk(range(first, first + 2 * FORM.lanes, FORM.lanes), lambda first, count, lines: list(lines))
