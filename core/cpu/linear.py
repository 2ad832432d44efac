"""Matrix products in 16-bit integers.

Each row of weights, and each row of activations, is scaled to a length of at most 46,000. No dot product of two such
rows can overflow an int32, so the sum is exact in any order and needs no groups. It is both closer to float32 than
bfloat16 is, and twice as many terms for each instruction.

A matrix is panels of 32 outputs, as `Int16Tile` reads them. A staged row is `width` int16 and then its scale.
Widths are padded with zeros to a multiple of 32.
"""

import math

from numba import float32, int16

from heddle.core.cpu.compiler import Floats, Ints, Kernel, Words, routine, shared
from heddle.core.cpu.form import FORM
from heddle.core.cpu.primitives import as_floats, as_shorts
from heddle.core.cpu.tile import PANEL, int16_tile
from heddle.core.cpu.vectors import LANES, ROUNDER, bits_of, larger, largest, load, multiply_add, splat, store, total

LENGTH = 46_000  # leaves room for rounding, up to a width of 400,000
TILE_ROWS = FORM.rows
GROUP_ROWS = 192  # that one task multiplies by one panel; their staged rows stay in the second-level cache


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
    return (pair_count(width) + 2) * PANEL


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
    least = math.sqrt(largest(peak)) / float32(32_700)  # at which the largest value still fits an int16
    if least > scale:
        scale = least
    inverse = float32(1) / scale
    for i in range(0, 2 * pairs, LANES):
        store(as_shorts(out) + i, bits_of(multiply_add(load(row + i), inverse, ROUNDER)))
    as_floats(out)[pairs] = scale


@Kernel
def stage(row: int, thread: int, x: Floats, width: int, staged: Words) -> None:
    stage_row(x + row * row_words(width), width, staged + row * staged_words(width))


@Kernel
def pack(panel: int, thread: int, staged: Words, width: int, panels: Words) -> None:
    """Turn 32 staged rows on their side. Their scales come to lie after the weights."""
    rows, out = staged + panel * PANEL * staged_words(width), panels + panel * panel_words(width)
    for pair in range(pair_count(width) + 1):
        for column in range(PANEL):
            out[pair * PANEL + column] = rows[column * staged_words(width) + pair]


@Kernel
def embed(row: int, thread: int, tokens: Ints, first: int, panels: Words, outputs: int, width: int, x: Floats) -> None:
    """Read a token's row back out of the panels, so that a tied table is in memory once."""
    token, out = tokens[row] - first, x + row * row_words(width)
    if not 0 <= token < outputs:  # another rank has it
        for i in range(2 * pair_count(width)):
            out[i] = 0
        return
    column = panels + (token // PANEL * panel_words(width) + token % PANEL)
    scale = as_floats(column)[pair_count(width) * PANEL]
    for pair in range(pair_count(width)):
        word = column[pair * PANEL]
        out[2 * pair], out[2 * pair + 1] = scale * int16(word), scale * int16(word >> 16)


@Kernel
def multiply(
    task: int, thread: int, counts: Ints, staged: Words, width: int, panels: Words, outputs: int, out: Floats
) -> None:
    """One group of rows by one panel. `counts` holds the number of rows, then of groups.

    A single tile is bound by memory, and fetches a little ahead of itself. Several tiles share the fetching of the
    next panel, which is this thread's next task.
    """
    group, panel = divmod(task, -(-outputs // PANEL))
    first = counts[0] * group // counts[1]
    rows = counts[0] * (group + 1) // counts[1] - first
    tiles, size = -(-rows // TILE_ROWS), panel_words(width)
    weights, stride, out_stride = panels + panel * size, staged_words(width), row_words(outputs)
    for tile in range(tiles):
        low, high = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
        ahead = weights + (1024 if tiles == 1 else size + size * tile // tiles)
        a, c = staged + low * stride, out + (low * out_stride + panel * PANEL)
        int16_tile(high - low, a, stride, weights, pair_count(width), c, out_stride, ahead, -(-PANEL // tiles))
