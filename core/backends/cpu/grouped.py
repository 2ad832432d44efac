"""Kernels for weights of fewer than 16 bits, which `grouped_tile.py` widens on their way into the int16 tile.

So they share its exact sums and its 16-bit activations: nothing saturates, and a batch changes no bit. A few rows are
bound by memory, and widen the weights in registers. With more, the first tile leaves them in the thread's scratch.
"""

import math
from typing import Any

from numba import float32, int16, int32

from heddle.core.backends.cpu.compiler import Bytes, Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.grouped_tile import FUSED_ROWS, grouped_tile, keeping_tile, widen
from heddle.core.backends.cpu.linear import (
    AHEAD,
    LENGTH,
    PEAK,
    locate,
    pair_count,
    panel_words,
    row_words,
    run_tiles,
    staged_words,
)
from heddle.core.backends.cpu.primitives import as_floats
from heddle.core.backends.cpu.tile import PANEL, TAIL
from heddle.core.backends.cpu.vectors import (
    LANES,
    ROUNDER,
    bits_of,
    joined,
    larger,
    load,
    magnitude,
    pair_products,
    splat,
    store,
    to_floats,
)


@shared
def grouped_words(width: int, bits: int, size: int) -> int:
    """Of a panel. One of 16 bits has no groups."""
    pairs = pair_count(width)
    return ((2 * pairs // size if size else 0) + pairs * bits // 16 + TAIL) * PANEL


@routine
def _plain(panel: Words, width: int, bits: int, size: int, scratch: Words) -> Any:
    """The panel in 16 bits."""
    if not size:
        return panel
    widen(panel, pair_count(width), scratch, size // 2, bits)
    return scratch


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
    pairs, own = pair_count(width), scratch + thread * panel_words(width)
    if rows <= FUSED_ROWS:
        grouped_tile(rows, a, stride, weights, pairs, c, out_stride, weights + AHEAD, PANEL, size // 2, bits, own)
        return
    # Each tile fetches its part of the next panel. The first takes a little longer than its rows would suggest.
    step, later = min(PANEL, -(-PANEL * (FUSED_ROWS + 2) // rows)), weights + words
    keeping_tile(FUSED_ROWS, a, stride, weights, pairs, c, out_stride, later, step, size // 2, bits, own)
    a, c, fetched = a + FUSED_ROWS * stride, c + FUSED_ROWS * out_stride, words // PANEL * step
    run_tiles(rows - FUSED_ROWS, a, width, own, c, out_stride, later + fetched, words - fetched)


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
    unit = max(math.sqrt(squares) / LENGTH, peak / PEAK) + 0 * peak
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
    as_floats(column)[words - TAIL * PANEL] = unit


@inline
def _halves(words: Any) -> tuple[Any, Any]:
    return to_floats(words << 16) * 2.0**-16, to_floats(words >> 16 << 16) * 2.0**-16


@inline
def _appended(stream: Any, filled: int, x: Any, bits: int) -> Any:
    """With the code that comes nearest to `x`, given the bits that will lie below it in its share."""
    half, below = float32(1 << bits - 1), to_floats(stream << 16 >> filled >> bits) / float32(1 << 16 - bits)
    within = larger(larger(x - below, -half) * -1.0, float32(1) - half) * -1.0
    return stream + (bits_of(within + ROUNDER) << 32 - bits >> 32 - bits << filled)


@routine
def _round_group(plain: Words, pairs: int, bits: int, out: Words) -> None:
    """Sixteen outputs' weights of one group."""
    even_top, odd_top, half = splat(0.0), splat(0.0), float32(1 << bits - 1)
    for pair in range(pairs):
        even, odd = _halves(load(plain + pair * PANEL))
        even_top, odd_top = larger(even_top, magnitude(even)), larger(odd_top, magnitude(odd))
    margin = half / (half - float32(0.5))
    store(out, joined(bits_of(even_top * margin + ROUNDER), bits_of(odd_top * margin + ROUNDER)))
    even_step, odd_step = _halves(load(out))
    even_unit, odd_unit = half / larger(even_step, 1.0), half / larger(odd_step, 1.0)
    evens, odds, filled = splat(0), splat(0), 0
    for pair in range(pairs):
        even, odd = _halves(load(plain + pair * PANEL))
        evens, odds = _appended(evens, filled, even * even_unit, bits), _appended(odds, filled, odd * odd_unit, bits)
        filled += bits
        if filled >= 16:
            store(out + (pair + 1) * bits // 16 * PANEL, joined(evens, odds))
            evens, odds, filled = evens >> 16, odds >> 16, filled - 16


@Kernel
def narrow(
    panel: int,
    thread: int,
    width: int,
    panels: Words,
    bits: int,
    size: int,
    scratch: Words,
    all_out: Words,
    out_bits: int,
    out_size: int,
) -> None:
    """A copy of a panel in fewer bits, which are bare."""
    source, pairs = panels + panel * grouped_words(width, bits, size), pair_count(width)
    plain = _plain(source, width, bits, size, scratch + thread * panel_words(width))
    out = all_out + panel * grouped_words(width, out_bits, out_size)
    for pair in range(0, pairs, out_size // 2):
        for column in range(0, PANEL, LANES):
            _round_group(plain + (pair * PANEL + column), out_size // 2, out_bits, out + column)
        out = out + (1 + out_size * out_bits // 32) * PANEL
    for i in range(0, TAIL * PANEL, LANES):
        store(out + i, load(plain + (pairs * PANEL + i)))


@Kernel
def cross(panel: int, thread: int, width: int, panels: Words, bits: int, size: int, scratch: Words) -> None:
    """Completes a panel with the crossings of its weights as they are widened."""
    words = grouped_words(width, bits, size)
    plain = _plain(panels + panel * words, width, bits, size, scratch + thread * panel_words(width))
    for column in range(0, PANEL, LANES):
        crossings = splat(0)
        for i in range(column, pair_count(width) * PANEL, 4 * PANEL):
            crossings += pair_products(load(plain + i), load(plain + (i + PANEL)))
        store(panels + ((panel + 1) * words - 2 * PANEL + column), crossings)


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
    scratch: Words,
) -> None:
    """Read a token's row back out of the panels, so that a tied table is in memory once."""
    token, out = tokens[row] - first, x + row * row_words(width)
    for i in range(2 * pair_count(width)):
        out[i] = 0
    if not 0 <= token < outputs:  # another rank has it
        return
    panel = panels + token // PANEL * grouped_words(width, bits, size)
    column = _plain(panel, width, bits, size, scratch + thread * panel_words(width)) + token % PANEL
    scale = as_floats(column)[pair_count(width) * PANEL] * factor[0]
    for i in range(width):
        out[i] = scale * int16(column[i // 2 * PANEL] >> i % 2 * 16)
