"""Matrix products in 16-bit integers.

Each row of weights, and each row of activations, is scaled to a length of at most 46,000. No dot product of two such
rows can overflow an int32, so the sum is exact in any order and needs no groups. It is both closer to float32 than
bfloat16 is, and twice as many terms for each instruction.

A matrix is panels of 32 outputs, as `Int16Tile` reads them. A staged row is `width` int16, its scale and its
crossing. Widths are padded with zeros to a multiple of 32.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.form import FORM, SPARE_ADDERS
from heddle.core.backends.cpu.primitives import as_floats, as_shorts
from heddle.core.backends.cpu.tile import PANEL, TAIL, byte_tile, int16_tile
from heddle.core.backends.cpu.vectors import (
    LANES,
    ROUNDER,
    bits_of,
    lane,
    larger,
    largest,
    load,
    multiply_add,
    pair_products,
    splat,
    store,
    total,
)

LENGTH = 46_000  # leaves room for rounding, up to a width of 100,000
PEAK = 16_000  # so that the tile may add an activation to a weight, even one that five bits have rounded up
AHEAD = 2048  # words, by which a tile that is bound by memory fetches ahead of itself
TILE_ROWS = FORM.rows
GROUP_ROWS = 192  # that one task multiplies by one panel; their staged rows stay in the second-level cache
GROUP_WORDS = 3  # its first row, its end, and its matrix in a stack


@shared
def pair_count(width: int) -> int:
    return -(-width // PANEL) * PANEL // 2


@shared
def row_words(width: int) -> int:
    """The stride of a float row: padded, and one more cache line so that rows fall in different cache sets."""
    return 2 * pair_count(width) + LANES


@shared
def staged_words(width: int) -> int:
    return pair_count(width) + LANES


@shared
def panel_words(width: int) -> int:
    return (pair_count(width) + TAIL) * PANEL


@inline
def _winograd_correction(row: Words, pairs: int) -> int:
    """The sum of a0 a1 in `Int16Tile`'s identity, which is used on the first two of every four words."""
    products = splat(0)
    for i in range(0, pairs, LANES):
        products += pair_products(load(row + i), load(row + i + 1))
    return lane(products, 0) + lane(products, 4) + lane(products, 8) + lane(products, 12)


@routine
def stage_row(row: Floats, width: int, out: Words) -> None:
    """A NaN or an infinity passes into the scale, and from there into every product."""
    pairs = pair_count(width)
    for i in range(width, 2 * pairs):
        row[i] = 0
    squares, peak = splat(1e-36), splat(0.0)
    for i in range(0, 2 * pairs, LANES):
        x = load(row + i)
        squares, peak = multiply_add(x, x, squares), larger(x * x, peak)
    scale = math.sqrt(total(squares)) / float32(LENGTH)
    least = math.sqrt(largest(peak)) / float32(PEAK)
    if least > scale:
        scale = least
    inverse = float32(1) / scale
    for i in range(0, 2 * pairs, LANES):
        store(as_shorts(out) + i, bits_of(multiply_add(load(row + i), inverse, ROUNDER)))
    as_floats(out)[pairs] = scale
    out[pairs + 1] = _winograd_correction(out, pairs) if SPARE_ADDERS else 0


@Kernel
def reorder(row: int, thread: int, x: Floats, width: int, order: Ints, count: int, out: Floats) -> None:
    for i in range(count):
        out[row * row_words(count) + i] = x[row * row_words(width) + order[i]] if order[i] >= 0 else 0


@Kernel
def pack(panel: int, thread: int, staged: Words, width: int, panels: Words) -> None:
    """Turn 32 staged rows on their side. Their scales and crossings come to lie after the weights."""
    rows, out = staged + panel * PANEL * staged_words(width), panels + panel * panel_words(width)
    for pair in range(pair_count(width) + 2):
        for column in range(PANEL):
            out[pair * PANEL + column] = rows[column * staged_words(width) + pair]


@inline
def locate(task: int, counts: Ints, outputs: int) -> tuple[int, int, int, int]:
    """A task is one group of rows by one panel. `counts` holds the number of rows, of groups, and then the groups.

    Returns its first row, its number of rows, its panel in the stack, and its first output.
    """
    panels = -(-outputs // PANEL)
    group, panel = counts + (2 + task // panels * GROUP_WORDS), task % panels
    return group[0], group[1] - group[0], group[2] * panels + panel, panel * PANEL


def _tiling(tile: Any) -> Any:
    @routine
    def run(rows: int, a: Words, width: int, panel: Words, c: Floats, stride: int, later: Words, words: int) -> None:
        """The tiles share the fetching of so many words from `later` on."""
        tiles, pairs = -(-rows // TILE_ROWS), pair_count(width)
        step = -(-words // (tiles * (pairs + TAIL)))
        for index in range(tiles):
            low, high, ahead = rows * index // tiles, rows * (index + 1) // tiles, later + words * index // tiles
            own, out = a + low * staged_words(width), c + low * stride
            tile(high - low, own, staged_words(width), panel, pairs, out, stride, ahead, step)

    return run


run_tiles, _run_byte_tiles = _tiling(int16_tile), _tiling(byte_tile)


@Kernel
def multiply(
    task: int, thread: int, counts: Ints, staged: Words, width: int, panels: Words, outputs: int, out: Floats, bits: int
) -> None:
    """A single tile is bound by memory, and fetches a little ahead of itself. Several fetch the next panel, which is
    this thread's next task."""
    first, rows, index, column = locate(task, counts, outputs)
    words, stride = panel_words(width), row_words(outputs)
    panel, a, c = panels + index * words, staged + first * staged_words(width), out + (first * stride + column)
    later = panel + (AHEAD if rows <= TILE_ROWS else words)
    if bits == 8:
        _run_byte_tiles(rows, a, width, panel, c, stride, later, words)
    else:
        run_tiles(rows, a, width, panel, c, stride, later, words)
