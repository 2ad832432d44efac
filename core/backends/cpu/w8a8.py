"""Kernels for products of 8-bit weights and 8-bit activations, which have four terms for each word.

One scale for a whole row keeps the sum in an int32, but a row's few large values would leave the others no bits. So
each 64 values of both factors first go through a Hadamard transform, which spreads those and changes no dot product.

Bytes lie where a row or a panel of half the width has its int16. Weights are stored plus 128, and an activation row's
crossing is what that adds to its sums.
"""

from typing import Any

from numba import float32, int32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.linear import pair_count, panel_words, row_words
from heddle.core.backends.cpu.primitives import as_bytes, as_floats
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import (
    LANES,
    ROUNDER,
    bits_of,
    hadamard,
    lane_numbers,
    larger,
    largest,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    total,
    where,
)

BLOCK, UNSIGNED = 4 * LANES, 128


@shared
def half_width(width: int) -> int:
    return -(-width // BLOCK) * BLOCK // 2


@inline
def _transformed(row: Floats, i: int, width: int) -> Any:
    return hadamard(where(lane_numbers() + i < width, load(row + i), 0.0)) * 0.125 if i < width else splat(0.0)


@routine
def _transform(row: Floats, width: int, out: Floats) -> None:
    """It is its own inverse. `out` has room for whole blocks."""
    for i in range(0, width, BLOCK):
        a, b = _transformed(row, i, width), _transformed(row, i + LANES, width)
        c, d = _transformed(row, i + 2 * LANES, width), _transformed(row, i + 3 * LANES, width)
        store(out + i, (a + b) + (c + d))
        store(out + (i + LANES), (a - b) + (c - d))
        store(out + (i + 2 * LANES), (a + b) - (c + d))
        store(out + (i + 3 * LANES), (a - b) - (c - d))


@routine
def stage_bytes(row: Floats, width: int, out: Words, mixed: Floats, offset: int) -> None:
    """`mixed` is scratch, and may be the row. A NaN or an infinity passes into the scale."""
    half = half_width(width)
    _transform(row, width, mixed)
    peak, zeros, sums = splat(1e-30), splat(0.0), splat(0.0)
    for i in range(0, 2 * half, LANES):
        value = load(mixed + i)
        peak, zeros = larger(magnitude(value), peak), multiply_add(value, 0.0, zeros)
    scale = largest(peak) / float32(127) + total(zeros)
    for i in range(0, 2 * half, LANES):
        rounded = multiply_add(load(mixed + i), float32(1) / scale, ROUNDER)
        store(as_bytes(out) + i, bits_of(rounded) + offset)
        sums += rounded - ROUNDER
    as_floats(out)[pair_count(half)], out[pair_count(half) + 1] = scale, int32(total(sums)) * UNSIGNED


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
    scratch: Floats,
) -> None:
    token, half, mixed = tokens[row] - first, half_width(width), scratch + thread * panel_words(width)
    own = 0 <= token < outputs  # or else another rank has it
    if own:
        column = panels + (token // PANEL * panel_words(half) + token % PANEL)
        scale = as_floats(column)[pair_count(half) * PANEL] * factor[0]
        for i in range(2 * half):
            mixed[i] = scale * (int32(as_bytes(column)[i // 4 * 4 * PANEL + i % 4]) - UNSIGNED)
        _transform(mixed, 2 * half, mixed)
    for i in range(2 * pair_count(width)):
        x[row * row_words(width) + i] = mixed[i] if own and i < width else 0
