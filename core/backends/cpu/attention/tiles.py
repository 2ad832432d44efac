"""Attention's register tiles, and the two kernels of each kind of KV cache that run them over a list of visits.

All sums are exact integers, so neither the grouping of pages nor Winograd's identity changes a bit. What a page holds
beyond its last position meets weights of zero.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from heddle.core.backends.cpu.attention.kv_cache import CORRECTIONS, KEY_SCALES
from heddle.core.backends.cpu.attention.softmax import SCORE_STRIDE
from heddle.core.backends.cpu.attention.visits import (
    HIGH,
    KEYS,
    KEYS_PREFETCH,
    LOW,
    OFFSET,
    SIZE,
    VALUES,
    VALUES_PREFETCH,
    VISIT_WORDS,
    prefetch_scales,
)
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline
from heddle.core.backends.cpu.form import FORM, SPARE_ADDERS, VNNI
from heddle.core.backends.cpu.linear import pair_count, quantized_words, row_words
from heddle.core.backends.cpu.primitives import I16, I32, I64, as_words, primitive
from heddle.core.backends.cpu.tile import PANEL, ByteTile, Int16Tile

# Winograd's identity is for jobs of this many tiles. They repay the values' corrections, and have time to prefetch.
WINOGRAD_TILES = 3
_WINOGRAD_HEIGHTS = range(FORM.rows - FORM.rows // WINOGRAD_TILES, FORM.rows + 1) if SPARE_ADDERS else range(0)
# The ways to multiply. With WINOGRAD, the caller takes both corrections off the values' sums. CORRECTION adds up the
# values' corrections, in one row.
PLAIN, WINOGRAD, CORRECTION = range(3)


class _Widening(Int16Tile):
    """A line is 32 pairs of bytes, which are widened to int16."""

    line_words = PANEL // 2

    def line(self, pair: Any, columns: range) -> list[Any]:
        narrow, wide = (ir.VectorType(kind, 2 * self.form.lanes) for kind in (ir.IntType(8), I16))
        loaded = (self.load(self.w, narrow, pair, self.line_words, at // 2) for at in columns)
        return [self.builder.bitcast(self.builder.sext(each, wide), self.words) for each in loaded]


class KeyTile(Int16Tile):
    """scores = Q @ K for one page, times the keys' scales. The queries' scales are left to the softmax."""

    def sweep(self, rows: int, columns: range) -> None:
        """Passes over `Int16Tile.sweep`: no other core reads the scores, and the job chooses Winograd's identity."""
        super(Int16Tile, self).sweep(rows, columns)

    def begin_at_corrections(self, sums: Any, of_columns: list[Any]) -> None:
        """Start each sum at minus its row's correction and its column's, which leaves less to do at the end."""
        builder = self.builder
        negated = [self.opaque(builder.neg(correction), "v") for correction in of_columns]
        for row, row_sums in enumerate(sums):
            of_row = self.opaque(self.broadcast_a(I32, row, builder.add(self.pairs, I64(1))), "v")
            for variable, of_column in zip(row_sums, negated, strict=True):
                builder.store(self.opaque(builder.sub(of_column, of_row), "v"), variable)

    def finish(self, total: Any, row: int, column: int, out: Any) -> Any:
        scales = self.load(self.w, self.floats, self.tail(), PANEL, column + KEY_SCALES)
        return self.builder.fmul(self.builder.sitofp(self.paired(total), self.floats), scales)


class _WinogradKeyTile(KeyTile):
    heights = _WINOGRAD_HEIGHTS
    winograd = True

    def multiply(self, columns: range, sums: Any) -> None:
        self.begin_at_corrections(
            sums, [self.load(self.w, self.words, self.tail(), PANEL, at + CORRECTIONS) for at in columns]
        )
        super().multiply(columns, sums)


class _ByteKeyTile(KeyTile, ByteTile):
    """Keys and queries are both bytes, four to a word."""

    def multiply(self, columns: range, sums: Any) -> None:
        self.begin_at_corrections(sums, [self.zero() for _ in columns])
        super().multiply(columns, sums)


class _WideningKeyTile(KeyTile, _Widening):
    def tail(self) -> Any:
        return self.builder.lshr(self.pairs, I64(1))


class ValueTile(Int16Tile):
    """sums += weights @ V for one panel of values, over a run of visits that have the same rows.

    In place of W and its length it takes the visits and their number, and in place of the address to prefetch, the
    number of lines before the panel in a page's values.
    """

    line_words = PANEL

    def sweep(self, rows: int, columns: range) -> None:
        weights, visits, count, first_line = arguments = self.a, self.w, self.pairs, self.prefetch
        builder = self.builder
        sums = [[cgutils.alloca_once_value(builder, self.zero()) for _ in columns] for _ in range(rows)]
        with cgutils.for_range(builder, count) as loop:
            offset, size, values, prefetch = (
                self.load(visits, I64, loop.index, 2 * VISIT_WORDS, 2 * field)
                for field in (OFFSET, SIZE, VALUES, VALUES_PREFETCH)
            )
            self.a = self.at(weights, I32, builder.lshr(offset, I64(1)), 1, 0)
            self.w = self.at(builder.inttoptr(values, weights.type), I32, first_line, self.line_words, 0)
            self.prefetch = self.at(builder.inttoptr(prefetch, weights.type), I32, first_line, self.prefetch_step, 0)
            self.pairs = builder.lshr(builder.add(size, I64(1)), I64(1))
            self.multiply(columns, sums)
        self.a, self.w, self.pairs, self.prefetch = arguments
        for row, row_sums in enumerate(sums):
            for column, variable in zip(columns, row_sums, strict=True):
                out = self.at(self.c, self.words, row, self.c_stride, column)
                total = self.paired(builder.load(variable))
                builder.store(builder.add(builder.load(out, align=4), total), out, align=4)


class _WinogradValueTile(ValueTile):
    """For full pages."""

    heights = _WINOGRAD_HEIGHTS
    winograd = True


class _CorrectionTile(ValueTile):
    heights = range(1, 2) if SPARE_ADDERS else range(0)

    def multiply(self, columns: range, sums: Any) -> None:
        builder = self.builder
        with cgutils.for_range_slice(builder, I64(0), self.pairs, I64(4)) as (first, _):
            lines = self.line(first, columns), self.line(builder.add(first, I64(1)), columns)
            for variable, *words in zip(sums[0], *lines, strict=True):
                builder.store(self.product(builder.load(variable), *words), variable)


def _scoring(plain: Any, winograd: Any, values_per_word: int) -> Any:
    @inline
    def score(visits: Ints, count: int, dim: int, queries: Words, scores: Floats, prefetched: int, way: int) -> None:
        stride = quantized_words(dim)
        lines = 2 * pair_count(dim) // values_per_word
        step = -(-prefetched // lines)
        for number in range(count):
            visit = visits + number * VISIT_WORDS
            a, out = queries + visit[LOW] * stride, scores + (visit[LOW] * SCORE_STRIDE + visit[OFFSET])
            keys, prefetch = as_words(visit[KEYS]), as_words(visit[KEYS_PREFETCH])
            if way == WINOGRAD:
                winograd(visit[HIGH] - visit[LOW], a, stride, keys, lines, out, SCORE_STRIDE, prefetch, step)
            else:
                prefetch_scales(prefetch + prefetched)
                plain(visit[HIGH] - visit[LOW], a, stride, keys, lines, out, SCORE_STRIDE, prefetch, step)

    return score


def _adding(*bases: type) -> Any:
    kinds: list[Any] = [type("Tile", (*bases, kind), {}) for kind in (ValueTile, _WinogradValueTile, _CorrectionTile)]
    plain, winograd, correction = (kind.callable() for kind in kinds)

    @inline
    def add(visits: Ints, count: int, dim: int, weights: Floats, sums: Words, prefetched: int, way: int) -> None:
        stride = row_words(dim)
        rows = visits[HIGH] - visits[LOW]
        step = -(-prefetched // pair_count(dim))
        for i in range(0, dim, PANEL):
            if way == PLAIN:
                plain(rows, weights, SCORE_STRIDE, visits, count, sums + i, stride, i // 2, step)
            elif way == WINOGRAD:
                winograd(rows, weights, SCORE_STRIDE, visits, count, sums + i, stride, i // 2, step)
            else:
                correction(1, weights, SCORE_STRIDE, visits, count, sums + i, stride, i // 2, step)

    return add


_score_int16 = _scoring(KeyTile.callable(), _WinogradKeyTile.callable(), 2)
_int8_key_tile = (_ByteKeyTile if VNNI else _WideningKeyTile).callable()
_score_int8 = _scoring(_int8_key_tile, _int8_key_tile, 4 if VNNI else 2)
_add_int16 = _adding()
_add_int8 = _adding(_Widening)


@Kernel
def score_int16(visits: Ints, count: int, dim: int, queries: Words, scores: Floats, prefetched: int, way: int) -> None:
    _score_int16(visits, count, dim, queries, scores, prefetched, way)


@Kernel
def score_int8(visits: Ints, count: int, dim: int, queries: Words, scores: Floats, prefetched: int, way: int) -> None:
    _score_int8(visits, count, dim, queries, scores, prefetched, PLAIN)


@Kernel
def add_int16(visits: Ints, count: int, dim: int, weights: Floats, sums: Words, prefetched: int, way: int) -> None:
    _add_int16(visits, count, dim, weights, sums, prefetched, way)


@Kernel
def add_int8(visits: Ints, count: int, dim: int, weights: Floats, sums: Words, prefetched: int, way: int) -> None:
    _add_int8(visits, count, dim, weights, sums, prefetched, way)


class TileKernels(NamedTuple):
    """Attention calls them through their addresses, so only those of the cache in use are ever compiled.

    In both, each visit prefetches `prefetched` words.
    """

    score: Kernel
    add_values: Kernel


TILE_KERNELS = {16: TileKernels(score_int16, add_int16), 8: TileKernels(score_int8, add_int8)}


@primitive(lambda *kinds: types.void(*(kind if isinstance(kind, types.CPointer) else types.int64 for kind in kinds)))
def call_at(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)
