"""Products with 4- and 8-bit weights, which are widened on their way into the int16 tile.

So they share its exact sums and its 16-bit activations: nothing saturates, and a batch changes no bit. A few rows are
bound by memory, and widen the weights in registers. More rows widen a panel once, into the thread's scratch.

For each group, a panel has 32 words with an int16 step and centre, and then its codes. A word's low half has those of
even inputs and its high half those of odd ones, signed and lowest first. The panel ends as `Int16Tile`'s does.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import float32, int16, int32, types
from numba.core import cgutils

from heddle.core.cpu.compiler import Bytes, Floats, Ints, Kernel, Words, shared
from heddle.core.cpu.form import FORM
from heddle.core.cpu.linear import LENGTH, locate, pair_count, panel_words, row_words, run_tiles, staged_words
from heddle.core.cpu.primitives import I16, I32, I64, as_floats, call, primitive
from heddle.core.cpu.tile import PANEL, Int16Tile

FUSED_ROWS = 4 if FORM.lanes == 16 else 2
AHEAD = 1024  # words


@shared
def grouped_words(width: int, bits: int, size: int) -> int:
    return (2 * pair_count(width) // size * (1 + size * bits // 32) + 2) * PANEL


class GroupedTile(Int16Tile):
    """It fetches for itself. So `ahead` is a group's number of pairs, and `ahead_step` the number of bits."""

    tallest = FUSED_ROWS

    def multiply(self, columns: range, sums: Any) -> None:
        def add(pairs: list[tuple[Any, list[Any]]]) -> None:
            fresh = [[cgutils.alloca_once_value(self.builder, self.zero()) for _ in row] for row in sums]
            for pair, words in pairs:  # apart from the running sums, so that no product waits for the last
                self.step(pair, words, fresh)
            for totals, parts in zip(sums, fresh, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    self.builder.store(self.builder.add(self.builder.load(total), self.builder.load(part)), total)

        self.walk(columns, add)

    def widen(self) -> None:
        """Writes to C the panel that `Int16Tile` would read."""
        for first in range(0, PANEL, 2 * self.form.lanes):
            self.walk(columns := range(first, first + 2 * self.form.lanes, self.form.lanes), self._writer(columns))
        for line in range(2):
            for column in range(0, PANEL, self.form.lanes):
                tail = self.load(self.w, self.words, self.tail(), PANEL, line * PANEL + column)
                self.builder.store(tail, self.at(self.c, self.words, self.pairs, PANEL, line * PANEL + column), align=4)

    def tail(self) -> Any:
        builder = self.builder
        codes = builder.udiv(builder.mul(self.pairs, self.ahead_step), I64(16))
        return builder.add(builder.udiv(self.pairs, self.ahead), codes)

    def walk(self, columns: range, use: Callable[[list[tuple[Any, list[Any]]]], None]) -> None:
        with self.builder.if_else(self.builder.icmp_signed("==", self.ahead_step, I64(4))) as branches:
            for branch, bits in zip(branches, (4, 8), strict=True):
                with branch:
                    self._walk(columns, use, bits)

    def _walk(self, columns: range, use: Callable[[list[tuple[Any, list[Any]]]], None], bits: int) -> None:
        builder, count = self.builder, 2 * self.form.lanes
        shorts, places = ir.VectorType(I16, count), ir.VectorType(I32, count)
        lines = builder.udiv(self.ahead, I64(16 // bits))  # of codes in a group

        def read(line: Any) -> list[Any]:
            for extra in (AHEAD, AHEAD + PANEL // 2) if columns.start == 0 else ():
                self.fetch(self.w, line, PANEL, extra)
            return [self.load(self.w, shorts, line, PANEL, column) for column in columns]

        with cgutils.for_range(builder, builder.udiv(self.pairs, self.ahead)) as group:
            heads = read(top := builder.mul(group.index, builder.add(lines, I64(1))))
            steps, centres = (
                [
                    builder.shuffle_vector(head, head, places([at // 2 * 2 + half for at in range(count)]))
                    for head in heads
                ]
                for half in (0, 1)
            )
            with cgutils.for_range(builder, builder.udiv(self.ahead, I64(4))) as quad:
                first = builder.add(builder.mul(group.index, self.ahead), builder.mul(quad.index, I64(4)))
                start = builder.add(top, builder.mul(quad.index, I64(bits // 4)))
                codes, pairs = [read(builder.add(start, I64(1 + line))) for line in range(bits // 4)], []
                for turn in range(4):
                    line, low = divmod(turn * bits, 16)
                    shift, mask = shorts([16 - bits - low] * count), shorts([-(1 << 16 - bits)] * count)
                    shares = [builder.and_(builder.shl(code, shift), mask) for code in codes[line]]
                    words = [
                        builder.bitcast(builder.add(self._scaled(share, step), centre), self.words)
                        for share, step, centre in zip(shares, steps, centres, strict=True)
                    ]
                    pairs.append((builder.add(first, I64(turn)), words))
                use(pairs)

    def _scaled(self, share: Any, step: Any) -> Any:
        """round(share * step / 2**15)"""
        builder, count = self.builder, 2 * self.form.lanes
        if self.form.name != "portable":
            name = "llvm.x86.avx2.pmul.hr.sw" if self.form.name == "avx2" else "llvm.x86.avx512.pmul.hr.sw.512"
            return call(builder, name, share.type, share, step)
        wide = ir.VectorType(I32, count)
        product = builder.add(builder.mul(builder.sext(share, wide), builder.sext(step, wide)), wide([2**14] * count))
        return builder.trunc(builder.ashr(product, wide([15] * count)), share.type)

    def _writer(self, columns: range) -> Callable[[list[tuple[Any, list[Any]]]], None]:
        def write(pairs: list[tuple[Any, list[Any]]]) -> None:
            for pair, words in pairs:
                for column, word in zip(columns, words, strict=True):
                    self.builder.store(word, self.at(self.c, self.words, pair, PANEL, column), align=4)

        return write


grouped_tile = GroupedTile.callable()


@primitive(lambda w, pairs, out, group, bits: types.void(w, types.int64, out, types.int64, types.int64))
def widen(builder: Any, w: Any, pairs: Any, out: Any, group_pairs: Any, bits: Any) -> None:
    GroupedTile(FORM, builder, None, None, w, pairs, out, None, group_pairs, bits).widen()


@Kernel
def multiply(
    task: int,
    thread: int,
    counts: Ints,
    staged: Words,
    width: int,
    panels: Words,
    outputs: int,
    out: Floats,
    bits: int,
    size: int,
    scratch: Words,
) -> None:
    first, rows, index, column = locate(task, counts, outputs)
    words, stride, out_stride = grouped_words(width, bits, size), staged_words(width), row_words(outputs)
    weights, a, c = panels + index * words, staged + first * stride, out + (first * out_stride + column)
    if rows <= FUSED_ROWS:
        grouped_tile(rows, a, stride, weights, pair_count(width), c, out_stride, size // 2, bits)
    else:
        own = scratch + thread * panel_words(width)
        widen(weights, pair_count(width), own, size // 2, bits)
        run_tiles(rows, a, width, own, c, out_stride, weights + words, words)


@Kernel
def pack(
    row: int,
    thread: int,
    codes: Bytes,
    scales: Floats,
    offsets: Floats,
    width: int,
    bits: int,
    size: int,
    panels: Words,
) -> None:
    """One output's weights. As for 16-bit weights, their length and their largest value bound the row's unit."""
    own, half, groups = codes + row * width, 1 << bits - 1, width // size
    squares, peak = 1e-36, 0.0
    for group in range(groups):
        scale, offset = scales[row * groups + group], offsets[row * groups + group]
        total = square = int32(0)
        for i in range(group * size, (group + 1) * size):
            total, square = int32(total + own[i]), int32(square + int32(own[i]) * own[i])
        squares += max(0.0, scale * (1.0 * scale * square + 2.0 * offset * total) + 1.0 * size * offset * offset)
        peak = max(peak, abs(scale) * half + abs(offset + scale * half)) + 0 * (scale + offset)  # NaN stays
    unit = max(math.sqrt(squares) / LENGTH, peak / 32_700) + 0 * peak
    words = grouped_words(width, bits, size)
    column, line = panels + (row // PANEL * words + row % PANEL), 0
    for group in range(groups):
        scale, offset = scales[row * groups + group], offsets[row * groups + group]
        column[line] = round(scale * half / unit) & 0xFFFF | round((offset + scale * half) / unit) << 16
        for first in range(group * size, (group + 1) * size, 32 // bits):
            word = 0
            for pair in range(16 // bits):
                word |= (own[first + 2 * pair] ^ half | (own[first + 2 * pair + 1] ^ half) << 16) << pair * bits
            line += PANEL
            column[line] = word
        line += PANEL
    as_floats(column)[words - 2 * PANEL] = unit


@Kernel
def embed(
    row: int,
    thread: int,
    tokens: Ints,
    first: int,
    panels: Words,
    outputs: int,
    width: int,
    factor: Floats,
    x: Floats,
    bits: int,
    size: int,
) -> None:
    token, out, words = tokens[row] - first, x + row * row_words(width), grouped_words(width, bits, size)
    for i in range(2 * pair_count(width)):
        out[i] = 0
    if 0 <= token < outputs:
        column = panels + (token // PANEL * words + token % PANEL)
        unit, each = as_floats(column)[words - 2 * PANEL] * factor[0], 32 // bits
        for group in range(width // size):
            head = column + group * (1 + size // each) * PANEL
            for i in range(size):
                code = head[(1 + i // each) * PANEL] >> i % 2 * 16 + i % each // 2 * bits
                share = float32(int16(code << 16 - bits)) / float32(2**15)
                out[group * size + i] = unit * (share * int16(head[0]) + int16(head[0] >> 16))
