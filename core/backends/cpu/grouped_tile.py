"""The int16 tile for weights of fewer bits, which it widens as it reads them.

For each group of inputs, a panel has a line of 32 head words and then lines of codes. The words' low halves are one
stream of bits with the codes of even inputs, signed and lowest first, and their high halves another with those of odd
ones. A share is a code moved to the top of a short. The panel ends in the usual TAIL.

- 4 and 8 bits hold a checkpoint's codes. A head is a step and a centre, and a weight is centre + step * share / 2**15.
- The BARE sizes are our own, and take half as many instructions. A head is a step for each stream, and there is no
  centre. The bits below a share are not cleared: each code was chosen with those before it in mind.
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

BARE = 5, 10
BITS = 4, 8, *BARE
FUSED_ROWS = 8 if FORM.lanes == 16 else 2

Use = Callable[[int, Any, list[Any]], None]  # takes a pair's turn in the loop's body, its index, and its words


class GroupedTile(Int16Tile):
    """Takes three more arguments: a group's number of pairs, the bits, and where the widened panel may go.

    It fetches ahead for each line that it reads, not for each pair.
    """

    heights, keeps = range(1, FUSED_ROWS + 1), False

    def __init__(self, form: Form, builder: Any, *arguments: Any) -> None:
        super().__init__(form, builder, *arguments[:-3])
        self.group_pairs, self.bits, self.plain = arguments[-3:]

    def multiply(self, columns: range, sums: Any) -> None:
        builder = self.builder
        # A short tile takes turns between sets of sums, so that no product waits for the last.
        others = [
            [[cgutils.alloca_once_value(builder, self.zero()) for _ in row] for row in sums]
            for _ in range(4 // len(sums) - 1)
        ]
        sets = [sums, *others]
        self.walk(columns, lambda turn, pair, words: self.step(pair, words, sets[turn % len(sets)]))
        for other in others:
            for totals, parts in zip(sums, other, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    builder.store(builder.add(builder.load(total), builder.load(part)), total)

    def tail(self) -> Any:
        builder = self.builder
        codes = builder.udiv(builder.mul(self.pairs, self.bits), I64(16))
        return builder.add(builder.udiv(self.pairs, self.group_pairs), codes)

    def walk(self, columns: range, use: Use) -> None:
        done = self.builder.append_basic_block()
        switch = self.builder.switch(self.bits, done)
        for bits in BITS:
            switch.add_case(I64(bits), block := self.builder.append_basic_block())
            self.builder.position_at_end(block)
            self._walk(columns, use, bits)
            self.builder.branch(done)
        self.builder.position_at_end(done)
        for line in range(TAIL if self.keeps else 0):
            for column in range(line * PANEL + columns.start, line * PANEL + columns.stop, self.form.lanes):
                tail = self.load(self.w, self.words, self.tail(), PANEL, column)
                self.builder.store(tail, self.at(self.plain, self.words, self.pairs, PANEL, column), align=4)

    def _walk(self, columns: range, use: Use, bits: int) -> None:
        builder, count = self.builder, 2 * self.form.lanes
        shorts, places = ir.VectorType(I16, count), ir.VectorType(I32, count)
        turns = max(4, 16 // math.gcd(16, bits))  # pairs that end with a line
        lines = builder.udiv(builder.mul(self.group_pairs, I64(bits)), I64(16))  # of codes in a group

        def read(line: Any) -> list[Any]:
            self.fetch_ahead(line, columns)
            return [self.load(self.w, shorts, line, PANEL, column) for column in columns]

        with cgutils.for_range(builder, builder.udiv(self.pairs, self.group_pairs)) as group:
            heads = read(top := builder.mul(group.index, builder.add(lines, I64(1))))
            if bits not in BARE:
                halves = [places([at // 2 * 2 + half for at in range(count)]) for half in (0, 1)]
                heads = [[builder.shuffle_vector(head, head, half) for half in halves] for head in heads]
            with cgutils.for_range(builder, builder.udiv(self.group_pairs, I64(turns))) as lap:
                first = builder.add(builder.mul(group.index, self.group_pairs), builder.mul(lap.index, I64(turns)))
                start = builder.add(top, builder.mul(lap.index, I64(turns * bits // 16)))
                codes: list[list[Any]] = []
                for turn in range(turns):
                    if (end := (turn + 1) * bits) > 16 * len(codes):
                        codes.append(read(builder.add(start, I64(1 + len(codes)))))
                    words = [
                        builder.bitcast(self._weight(head, stream, -end % 16, bits), self.words)
                        for head, *stream in zip(heads, *codes[-2:], strict=True)
                    ]
                    use(turn, pair := builder.add(first, I64(turn)), words)
                    for column, word in zip(columns, words, strict=True) if self.keeps else ():
                        builder.store(word, self.at(self.plain, self.words, pair, PANEL, column), align=4)

    def _weight(self, head: Any, stream: list[Any], above: int, bits: int) -> Any:
        """Its code ends so many bits below the top of the stream's last line."""
        builder, kind = self.builder, stream[-1].type
        shift = kind([above] * kind.count)
        if above + bits > 16:
            share = call(builder, f"llvm.fshl.v{kind.count}i16", kind, stream[-1], stream[-2], shift)
        else:
            share = builder.shl(stream[-1], shift)
        if bits in BARE:
            return self._scaled(share, head)
        step, centre = head
        return builder.add(self._scaled(builder.and_(share, kind([-(1 << 16 - bits)] * kind.count)), step), centre)

    def _scaled(self, share: Any, step: Any) -> Any:
        """round(share * step / 2**15)"""
        builder, count = self.builder, 2 * self.form.lanes
        if self.form.name != "portable":
            name = "llvm.x86.avx2.pmul.hr.sw" if self.form.name == "avx2" else "llvm.x86.avx512.pmul.hr.sw.512"
            return call(builder, name, share.type, share, step)
        wide = ir.VectorType(I32, count)
        product = builder.add(builder.mul(builder.sext(share, wide), builder.sext(step, wide)), wide([2**14] * count))
        return builder.trunc(builder.ashr(product, wide([15] * count)), share.type)


class KeepingTile(GroupedTile):
    """Also writes the panel that `Int16Tile` would read. Widening takes the pipes that its products leave free."""

    heights, keeps = range(FUSED_ROWS, FUSED_ROWS + 1), True


grouped_tile, keeping_tile = GroupedTile.callable(), KeepingTile.callable()


@primitive(lambda w, pairs, out, group, bits: types.void(w, types.int64, out, types.int64, types.int64))
def widen(builder: Any, w: Any, pairs: Any, out: Any, group_pairs: Any, bits: Any) -> None:
    tile = KeepingTile(FORM, builder, None, None, w, pairs, None, None, w, I64(PANEL), group_pairs, bits, out)
    for first in range(0, PANEL, 2 * FORM.lanes):
        tile.walk(range(first, first + 2 * FORM.lanes, FORM.lanes), lambda *_: None)
