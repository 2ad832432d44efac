"""Rounds a head's query, key or value to integers, with one scale that depends on nothing else.

A head is first multiplied by its channels' factors, which `balance.py` explains. For an 8-bit cache it then goes
through a Hadamard transform, which spreads the outliers that are left and changes no dot product.
"""

import math
from typing import Any

from numba import float32, int32

from heddle.core.backends.cpu.compiler import Floats, Words, inline, routine
from heddle.core.backends.cpu.form import VNNI
from heddle.core.backends.cpu.linear import MAX_VALUE, pair_count, quantize_row
from heddle.core.backends.cpu.primitives import as_bytes, as_floats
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
from heddle.core.backends.cpu.w8a8 import UNSIGNED

MAX_BYTE = 127
MAX_SHORT = 8000  # of a value. The bits that it leaves in an int32 go to the softmax's weights


@inline
def max_value(layer: Any) -> int:
    """The largest of the values' integers. MLA's are its keys'."""
    if layer.bits == 8:
        return MAX_BYTE
    return MAX_VALUE if layer.value_dim < layer.dim else MAX_SHORT


@routine
def transform(head: Floats, dim: int) -> None:
    """The Hadamard transform, which is its own inverse, of blocks as large as divide the padded head."""
    width = 2 * pair_count(dim)
    block = width & -width
    factor = float32(1) / math.sqrt(float32(block))
    for i in range(0, width, LANES):
        store(head + i, hadamard(load(head + i)) * factor)
    distance = LANES
    while distance < block:
        for i in range(0, width, LANES):
            if not i & distance:
                low, high = load(head + i), load(head + (i + distance))
                store(head + i, low + high)
                store(head + (i + distance), low - high)
        distance *= 2


@inline
def balanced(layer: Any, head: Floats, dim: int, factors: Floats, out: Floats) -> None:
    """The head as it is rounded, padded with zeros. `out` may be the head itself, if that has the room."""
    for i in range(0, 2 * pair_count(dim), LANES):
        store(out + i, where(lane_numbers() + i < dim, load(head + i) * load(factors + i), 0.0))
    if layer.bits == 8:
        transform(out, dim)


@routine
def scale_of(head: Floats, dim: int, limit: int) -> float:
    """The scale at which the largest integer is `limit`. A NaN or an infinity enters it."""
    maxima = splat(1e-30)
    nan_check = splat(0.0)
    for i in range(0, 2 * pair_count(dim), LANES):
        maxima = larger(magnitude(load(head + i)), maxima)
        nan_check = multiply_add(load(head + i), 0.0, nan_check)
    return largest(maxima) / float32(limit) + total(nan_check)


@inline
def rounded(x: Any, inverse_scale: float) -> Any:
    """The integers are in the low bits of each word."""
    return bits_of(multiply_add(x, inverse_scale, ROUNDER))


@inline
def to_bytes(head: Floats, dim: int, offset: int, out: Words) -> float:
    """Write the head's bytes plus `offset`, and return their scale."""
    scale = scale_of(head, dim, MAX_BYTE)
    for i in range(0, 2 * pair_count(dim), LANES):
        store(as_bytes(out) + i, rounded(load(head + i), float32(1) / scale) + offset)
    return scale


@inline
def quantize_query(layer: Any, head: Floats, out: Words) -> float:
    """Write a balanced query as the key tile takes it, and return its scale."""
    pairs = pair_count(layer.dim)
    if not (VNNI and layer.bits == 8):
        quantize_row(head, 2 * pairs, out)
        return as_floats(out)[pairs]
    scale = to_bytes(head, layer.dim, 0, out)
    sums = splat(0.0)
    for i in range(0, 2 * pairs, LANES):
        sums += multiply_add(load(head + i), float32(1) / scale, ROUNDER) - ROUNDER
    out[pairs // 2 + 1] = int32(total(sums)) * UNSIGNED
    return scale
