"""Kernels for group-quantized weights, which `grouped_tile.py` widens on their way into the int16 tile.

They share that tile's exact sums and 16-bit activations, so nothing saturates, and the batch changes no bit. A few rows
are bound by memory, and widen the weights in registers. With many rows, the first tile leaves the widened weights in
the thread's scratch for the others.
"""

import math
from typing import Any

from numba import float32, int16, int32

from heddle.core.backends.cpu.compiler import Bytes, Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.encodings import FLOAT_CODES
from heddle.core.backends.cpu.form import SPARE_ADDERS
from heddle.core.backends.cpu.grouped_tile import FUSED_ROWS, GroupedTile, grouped_tile, keeping_tile, widen
from heddle.core.backends.cpu.linear import (
    MAX_NORM,
    MAX_VALUE,
    PREFETCH_WORDS,
    locate,
    pair_count,
    panel_words,
    quantized_words,
    row_words,
    run_tiles,
)
from heddle.core.backends.cpu.primitives import as_floats
from heddle.core.backends.cpu.tile import PANEL, TAIL, WINOGRAD_ROWS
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

# Up to this many tiles each widen integer codes for themselves. Where idle pipes do most of that work, it is faster
# than to pass the widened panel through the L2 cache while the next one is being fetched.
FUSED_TILES = 3 if SPARE_ADDERS else 1
ONE_PASS_ROWS = min(FUSED_ROWS, GroupedTile.one_pass_rows())


@shared
def grouped_words(width: int, encoding: int, group_size: int) -> int:
    """The size of a panel. One of 16 bits has no groups, and a `group_size` of 0."""
    pairs = pair_count(width)
    header_inputs = group_size * (1 + encoding // FLOAT_CODES % 2)
    headers = -(-2 * pairs // header_inputs) if group_size else 0
    return (headers + pairs * (encoding % FLOAT_CODES) // 16 + TAIL) * PANEL


@routine
def _widened(panel: Words, width: int, encoding: int, group_size: int, scratch: Words) -> Any:
    """The panel in 16 bits, widened into the scratch if it has fewer."""
    if not group_size:
        return panel
    widen(panel, pair_count(width), scratch, group_size // 2, encoding)
    return scratch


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
    encoding: int,
    group_size: int,
    scratch: Words,
) -> None:
    """Multiply a row group by a panel, as `linear.multiply` does."""
    first, rows, index, column = locate(task, counts, outputs)
    words = grouped_words(width, encoding, group_size)
    stride = quantized_words(width)
    out_stride = row_words(outputs)
    weights = panels + index * words
    a = quantized + first * stride
    c = out + (first * out_stride + column)
    pairs = pair_count(width)
    widened = scratch + thread * panel_words(width)
    group_pairs = group_size // 2
    tiles = -(-rows // FUSED_ROWS)
    if tiles <= (FUSED_TILES if encoding < FLOAT_CODES else 1):
        # A single pass prefetches a little ahead of itself, and several share the prefetching of the next panel.
        distance = words if rows > ONE_PASS_ROWS else PREFETCH_WORDS * (2 if rows >= WINOGRAD_ROWS else 1)
        step = -(-PANEL // tiles)
        for tile in range(tiles):
            height = (rows + tile) // tiles
            ahead = weights + (distance + words * tile // tiles)
            grouped_tile(height, a, stride, weights, pairs, c, out_stride, ahead, step, group_pairs, encoding, widened)
            a = a + height * stride
            c = c + height * out_stride
        return
    # Each tile prefetches its part of the next panel. The first takes a little longer than its rows would suggest.
    step = min(PANEL, -(-PANEL * (FUSED_ROWS + 2) // rows))
    prefetch = weights + words
    keeping_tile(FUSED_ROWS, a, stride, weights, pairs, c, out_stride, prefetch, step, group_pairs, encoding, widened)
    a = a + FUSED_ROWS * stride
    c = c + FUSED_ROWS * out_stride
    fetched = words // PANEL * step
    run_tiles(rows - FUSED_ROWS, a, width, widened, c, out_stride, prefetch + fetched, words - fetched)


@Kernel
def pack(
    row: int,
    thread: int,
    codes: Bytes,
    scales: Floats,
    offsets: Floats,
    width: int,
    bits: int,
    group_size: int,
    panels: Words,
) -> None:
    """Pack one output's weights. As with int16 weights, their norm and their largest value set the row's scale."""
    row_codes = codes + row * width
    half = 1 << bits - 1
    groups = width // group_size
    squares = 1e-36
    peak = 0.0
    for group in range(groups):
        scale, offset = scales[row * groups + group], offsets[row * groups + group]
        total = square = int32(0)
        for i in range(group * group_size, (group + 1) * group_size):
            total = int32(total + row_codes[i])
            square = int32(square + int32(row_codes[i]) * row_codes[i])
        squares += max(0.0, scale * (1.0 * scale * square + 2.0 * offset * total) + 1.0 * group_size * offset * offset)
        # Adding zero times a value carries a NaN past `max`, here and below.
        peak = max(peak, abs(scale) * half + abs(offset + scale * half)) + 0 * (scale + offset)
    row_scale = max(math.sqrt(squares) / MAX_NORM, peak / MAX_VALUE) + 0 * peak
    words = grouped_words(width, bits, group_size)
    column = panels + (row // PANEL * words + row % PANEL)
    line = 0
    for group in range(groups):
        scale, offset = scales[row * groups + group], offsets[row * groups + group]
        column[line] = round(scale * half / row_scale) & 0xFFFF | round((offset + scale * half) / row_scale) << 16
        for first in range(group * group_size, (group + 1) * group_size, 32 // bits):
            word = 0
            for pair in range(16 // bits):
                even, odd = row_codes[first + 2 * pair] ^ half, row_codes[first + 2 * pair + 1] ^ half
                word |= (even | odd << 16) << pair * bits
            line += PANEL
            column[line] = word
        line += PANEL
    as_floats(column)[words - TAIL * PANEL] = row_scale


@inline
def _halves(words: Any) -> tuple[Any, Any]:
    """The two int16 of each word, as floats."""
    return to_floats(words << 16) * 2.0**-16, to_floats(words >> 16 << 16) * 2.0**-16


@inline
def _appended(stream: Any, filled: int, x: Any, bits: int) -> Any:
    """The stream, plus the code that comes nearest to `x` given the earlier bits that will lie below that code."""
    half = float32(1 << bits - 1)
    below = to_floats(stream << 16 >> filled >> bits) / float32(1 << 16 - bits)
    clamped = larger(larger(x - below, -half) * -1.0, float32(1) - half) * -1.0
    return stream + (bits_of(clamped + ROUNDER) << 32 - bits >> 32 - bits << filled)


@routine
def _quantize_group(widened: Words, pairs: int, bits: int, out: Words) -> None:
    """Quantize one group of the weights of sixteen outputs."""
    even_max, odd_max = splat(0.0), splat(0.0)
    half = float32(1 << bits - 1)
    for pair in range(pairs):
        even, odd = _halves(load(widened + pair * PANEL))
        even_max, odd_max = larger(even_max, magnitude(even)), larger(odd_max, magnitude(odd))
    margin = half / (half - float32(0.5))
    store(out, joined(bits_of(even_max * margin + ROUNDER), bits_of(odd_max * margin + ROUNDER)))
    even_scale, odd_scale = _halves(load(out))
    even_inverse, odd_inverse = half / larger(even_scale, 1.0), half / larger(odd_scale, 1.0)
    even_stream, odd_stream = splat(0), splat(0)
    filled = 0
    for pair in range(pairs):
        even, odd = _halves(load(widened + pair * PANEL))
        even_stream = _appended(even_stream, filled, even * even_inverse, bits)
        odd_stream = _appended(odd_stream, filled, odd * odd_inverse, bits)
        filled += bits
        if filled >= 16:
            store(out + (pair + 1) * bits // 16 * PANEL, joined(even_stream, odd_stream))
            even_stream, odd_stream = even_stream >> 16, odd_stream >> 16
            filled -= 16


@Kernel
def requantize(
    panel: int,
    thread: int,
    width: int,
    panels: Words,
    encoding: int,
    group_size: int,
    scratch: Words,
    all_out: Words,
    out_bits: int,
    out_group_size: int,
) -> None:
    """Copy a panel into fewer bits, in an `Unmasked` encoding."""
    source = panels + panel * grouped_words(width, encoding, group_size)
    pairs = pair_count(width)
    widened = _widened(source, width, encoding, group_size, scratch + thread * panel_words(width))
    out = all_out + panel * grouped_words(width, out_bits, out_group_size)
    for pair in range(0, pairs, out_group_size // 2):
        for column in range(0, PANEL, LANES):
            _quantize_group(widened + (pair * PANEL + column), out_group_size // 2, out_bits, out + column)
        out = out + (1 + out_group_size * out_bits // 32) * PANEL
    for i in range(0, TAIL * PANEL, LANES):
        store(out + i, load(widened + (pairs * PANEL + i)))


@Kernel
def unpack(panel: int, thread: int, width: int, panels: Words, encoding: int, group_size: int, out: Words) -> None:
    """Copy a panel into 16 bits. These are the weights that a tile would widen it to, so no product changes."""
    source = panels + panel * grouped_words(width, encoding, group_size)
    _widened(source, width, encoding, group_size, out + panel * panel_words(width))


@Kernel
def add_corrections(
    panel: int, thread: int, width: int, panels: Words, encoding: int, group_size: int, scratch: Words
) -> None:
    """Complete a panel with the Winograd corrections of its widened weights."""
    words = grouped_words(width, encoding, group_size)
    widened = _widened(panels + panel * words, width, encoding, group_size, scratch + thread * panel_words(width))
    for column in range(0, PANEL, LANES):
        corrections = splat(0)
        for i in range(column, pair_count(width) * PANEL, 4 * PANEL):
            corrections += pair_products(load(widened + i), load(widened + (i + PANEL)))
        store(panels + ((panel + 1) * words - 2 * PANEL + column), corrections)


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
    encoding: int,
    group_size: int,
    scratch: Words,
) -> None:
    """Read a token's row back out of the panels, so that tied embeddings are in memory only once."""
    token = tokens[row] - first
    out = x + row * row_words(width)
    for i in range(2 * pair_count(width)):
        out[i] = 0
    if not 0 <= token < outputs:  # another rank has it
        return
    panel = panels + token // PANEL * grouped_words(width, encoding, group_size)
    column = _widened(panel, width, encoding, group_size, scratch + thread * panel_words(width)) + token % PANEL
    scale = as_floats(column)[pair_count(width) * PANEL] * factor[0]
    for i in range(width):
        out[i] = scale * int16(column[i // 2 * PANEL] >> i % 2 * 16)
