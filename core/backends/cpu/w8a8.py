"""Kernels for W8A8: matmul of 8-bit weights and 8-bit activations, which has four terms for each word.

One scale for a whole row keeps the sum in an int32, but a row's few outliers would leave the other values no bits. So
each 64 values of both factors first go through a Hadamard transform, which spreads the outliers and changes no dot
product.

The bytes lie where a row or a panel of half the width has its int16. Weights are stored plus 128, and an activation
row's correction is what that adds to its sums.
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

HADAMARD_BLOCK = 4 * LANES  # values in one Hadamard transform
UNSIGNED = 128  # added to each weight, since VNNI multiplies unsigned bytes by signed ones


@shared
def half_width(width: int) -> int:
    """The width of an int16 row that is as large as this row of bytes."""
    return -(-width // HADAMARD_BLOCK) * HADAMARD_BLOCK // 2


@inline
def _transform_vector(row: Floats, i: int, width: int) -> Any:
    return hadamard(where(lane_numbers() + i < width, load(row + i), 0.0)) * 0.125 if i < width else splat(0.0)


@routine
def _transform(row: Floats, width: int, out: Floats) -> None:
    """The Hadamard transform, which is its own inverse. `out` has room for whole blocks."""
    for i in range(0, width, HADAMARD_BLOCK):
        a, b = _transform_vector(row, i, width), _transform_vector(row, i + LANES, width)
        c, d = _transform_vector(row, i + 2 * LANES, width), _transform_vector(row, i + 3 * LANES, width)
        store(out + i, (a + b) + (c + d))
        store(out + (i + LANES), (a - b) + (c - d))
        store(out + (i + 2 * LANES), (a + b) - (c + d))
        store(out + (i + 3 * LANES), (a - b) - (c - d))


@routine
def quantize_bytes(row: Floats, width: int, out: Words, transformed: Floats, offset: int) -> None:
    """Quantize a row to int8. `transformed` is scratch, and may be the row. A NaN or an infinity enters the scale."""
    half = half_width(width)
    _transform(row, width, transformed)
    maxima = splat(1e-30)
    nan_check = splat(0.0)
    sums = splat(0.0)
    for i in range(0, 2 * half, LANES):
        value = load(transformed + i)
        maxima = larger(magnitude(value), maxima)
        nan_check = multiply_add(value, 0.0, nan_check)
    scale = largest(maxima) / float32(127) + total(nan_check)
    for i in range(0, 2 * half, LANES):
        rounded = multiply_add(load(transformed + i), float32(1) / scale, ROUNDER)
        store(as_bytes(out) + i, bits_of(rounded) + offset)
        sums += rounded - ROUNDER
    as_floats(out)[pair_count(half)] = scale
    out[pair_count(half) + 1] = int32(total(sums)) * UNSIGNED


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
    """Read a token's row back out of the panels, as `grouped.embed` does."""
    token = tokens[row] - first
    half = half_width(width)
    transformed = scratch + thread * panel_words(width)
    in_shard = 0 <= token < outputs
    if in_shard:
        column = panels + (token // PANEL * panel_words(half) + token % PANEL)
        scale = as_floats(column)[pair_count(half) * PANEL] * factor[0]
        for i in range(2 * half):
            transformed[i] = scale * (int32(as_bytes(column)[i // 4 * 4 * PANEL + i % 4]) - UNSIGNED)
        _transform(transformed, 2 * half, transformed)
    for i in range(2 * pair_count(width)):
        x[row * row_words(width) + i] = transformed[i] if in_shard and i < width else 0
