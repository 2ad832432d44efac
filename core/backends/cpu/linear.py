"""Matmul in 16-bit integers, with activations that are quantized on the fly.

Each row of weights, and each row of activations, is scaled to a Euclidean norm of at most 46,000. No dot product of two
such rows can overflow an int32, so the sum is exact in any order and needs no quantization groups. This is closer to
float32 than bfloat16 is, and has twice as many terms for each instruction.

A matrix is stored as panels of 32 outputs, as `Int16Tile` reads them. A quantized row is `width` int16, its scale and
its Winograd correction. Widths are padded with zeros to a multiple of 32. Sizes are counted in 32-bit words.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.form import FORM, SPARE_ADDERS
from heddle.core.backends.cpu.primitives import as_floats, as_shorts, prefetch_for_writing
from heddle.core.backends.cpu.tile import PANEL, TAIL, Int16Tile, byte_tile, int16_tile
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

MAX_NORM = 46_000  # leaves room for rounding, up to a width of 100,000
# The largest value. It lets the tile add an activation to a weight, even to one that five bits have rounded up.
MAX_VALUE = 16_000
PREFETCH_WORDS = 2048  # the prefetch distance of a tile that is bound by memory, in words
TILE_ROWS = FORM.rows
ONE_PASS_ROWS = Int16Tile.one_pass_rows()
GROUP_ROWS = 192  # the most rows that one task multiplies by one panel; quantized, they stay in the L2 cache
GROUP_WORDS = 3  # a row group's fields: its first row, its end, and its matrix in a stack


@shared
def pair_count(width: int) -> int:
    """The words that a padded row of int16 takes."""
    return -(-width // PANEL) * PANEL // 2


@shared
def row_words(width: int) -> int:
    """The stride of a float row: padded, and one more cache line so that rows fall in different cache sets."""
    return 2 * pair_count(width) + LANES


@shared
def quantized_words(width: int) -> int:
    """The stride of a quantized row."""
    return pair_count(width) + LANES


@shared
def panel_words(width: int) -> int:
    return (pair_count(width) + TAIL) * PANEL


@inline
def winograd_correction(row: Words, pairs: int) -> int:
    """The sum of a0 a1 in `Int16Tile`'s identity, which is used on the first two of every four words."""
    products = splat(0)
    for i in range(0, pairs, LANES):
        products += pair_products(load(row + i), load(row + i + 1))
    return lane(products, 0) + lane(products, 4) + lane(products, 8) + lane(products, 12)


@routine
def quantize_row(row: Floats, width: int, out: Words) -> None:
    """Quantize a row to int16. A NaN or an infinity passes into the scale, and from there into every product."""
    pairs = pair_count(width)
    for i in range(width, 2 * pairs):
        row[i] = 0
    squares = splat(1e-36)
    max_square = splat(0.0)
    for i in range(0, 2 * pairs, LANES):
        prefetch_for_writing(out + i // 2)  # the other threads' matmuls have read these lines
        x = load(row + i)
        squares = multiply_add(x, x, squares)
        max_square = larger(x * x, max_square)
    scale = math.sqrt(total(squares)) / float32(MAX_NORM)
    min_scale = math.sqrt(largest(max_square)) / float32(MAX_VALUE)
    if min_scale > scale:
        scale = min_scale
    inverse = float32(1) / scale
    for i in range(0, 2 * pairs, LANES):
        store(as_shorts(out) + i, bits_of(multiply_add(load(row + i), inverse, ROUNDER)))
    as_floats(out)[pairs] = scale
    out[pairs + 1] = winograd_correction(out, pairs) if SPARE_ADDERS else 0


@Kernel
def reorder(row: int, thread: int, x: Floats, width: int, order: Ints, count: int, out: Floats) -> None:
    """Permute a row's columns, for weights whose groups are shuffled. An index of -1 gives a zero."""
    for i in range(count):
        out[row * row_words(count) + i] = x[row * row_words(width) + order[i]] if order[i] >= 0 else 0


@Kernel
def pack(panel: int, thread: int, quantized: Words, width: int, panels: Words) -> None:
    """Transpose 32 quantized rows into a panel. Their scales and corrections come to lie after the weights."""
    rows = quantized + panel * PANEL * quantized_words(width)
    out = panels + panel * panel_words(width)
    for pair in range(pair_count(width) + 2):
        for column in range(PANEL):
            out[pair * PANEL + column] = rows[column * quantized_words(width) + pair]


@inline
def locate(task: int, counts: Ints, outputs: int) -> tuple[int, int, int, int]:
    """A task is one row group by one panel. `counts` holds the numbers of rows and of row groups, and then the groups.

    Returns the task's first row, its number of rows, its panel's index in the stack, and its first output.
    """
    panels = -(-outputs // PANEL)
    group = counts + (2 + task // panels * GROUP_WORDS)
    panel = task % panels
    return group[0], group[1] - group[0], group[2] * panels + panel, panel * PANEL


def _tiling(tile: Any) -> Any:
    """Make a routine that multiplies any number of rows by one panel, in tiles of nearly equal height."""

    @routine
    def run(rows: int, a: Words, width: int, panel: Words, c: Floats, stride: int, prefetch: Words, words: int) -> None:
        """Between them, the tiles prefetch `words` words from `prefetch` on."""
        tiles = -(-rows // TILE_ROWS)
        pairs = pair_count(width)
        step = -(-words // (tiles * (pairs + TAIL)))
        for index in range(tiles):
            low = rows * index // tiles
            high = rows * (index + 1) // tiles
            tile_prefetch = prefetch + words * index // tiles
            tile_a = a + low * quantized_words(width)
            out = c + low * stride
            tile(high - low, tile_a, quantized_words(width), panel, pairs, out, stride, tile_prefetch, step)

    return run


run_tiles = _tiling(int16_tile)
_run_byte_tiles = _tiling(byte_tile)


@Kernel
def multiply(
    task: int,
    thread: int,
    counts: Ints,
    quantized: Words,
    width: int,
    panels: Words,
    outputs: int,
    out: Floats,
    bits: int,
) -> None:
    """Multiply a row group by a panel.

    A single pass is bound by memory, and prefetches a little ahead of itself. Several passes prefetch the next panel,
    which is this thread's next task.
    """
    first, rows, index, column = locate(task, counts, outputs)
    words = panel_words(width)
    stride = row_words(outputs)
    panel = panels + index * words
    a = quantized + first * quantized_words(width)
    c = out + (first * stride + column)
    prefetch = panel + (PREFETCH_WORDS if rows <= ONE_PASS_ROWS else words)
    if bits == 8:
        _run_byte_tiles(rows, a, width, panel, c, stride, prefetch, words)
    else:
        run_tiles(rows, a, width, panel, c, stride, prefetch, words)
