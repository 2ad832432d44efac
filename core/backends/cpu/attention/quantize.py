"""Rounds a head's query, key or value to integers, with one scale that depends on nothing else.

A head is first multiplied by its channels' factors, which `balance.py` explains. For an 8-bit cache it then goes
through a Hadamard transform, which spreads the outliers that are left and changes no dot product.

Heads go through each step together, as rows of floats. A small head's step is a chain of waits, and those then overlap.
"""

import math
from typing import Any

from numba import float32, int32

from heddle.core.backends.cpu.compiler import Floats, Words, inline, routine
from heddle.core.backends.cpu.form import VNNI
from heddle.core.backends.cpu.linear import (
    MAX_NORM,
    MAX_VALUE,
    pair_count,
    quantized_words,
    row_words,
    winograd_correction,
)
from heddle.core.backends.cpu.primitives import as_bytes, as_shorts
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
def find_scales(heads: Floats, count: int, dim: int, limit: int, max_norm: float, scales: Floats) -> None:
    """At a head's scale, no integer passes `limit`, nor their norm `max_norm`. A NaN or an infinity enters it."""
    per_limit, per_norm = float32(1) / float32(limit), float32(1) / float32(max_norm)
    for row in range(count):
        maxima = splat(1e-30)
        squares = splat(0.0)
        for i in range(0, 2 * pair_count(dim), LANES):
            x = load(heads + (row * row_words(dim) + i))
            maxima = larger(magnitude(x), maxima)
            squares = multiply_add(x, x, squares)
        by_limit, by_norm = largest(maxima) * per_limit, math.sqrt(total(squares)) * per_norm
        scales[row] = by_limit if by_limit > by_norm else by_norm


@inline
def rounded(x: Any, inverse_scale: float) -> Any:
    """The integers are in the low bits of each word."""
    return bits_of(multiply_add(x, inverse_scale, ROUNDER))


@routine
def quantize_heads(heads: Floats, count: int, dim: int, bits: int, offset: int, out: Words, scales: Floats) -> None:
    """To quantized rows, between which no dot product can overflow. Bytes are written plus `offset`."""
    find_scales(heads, count, dim, MAX_BYTE if bits == 8 else MAX_VALUE, float32(MAX_NORM), scales)
    for row in range(count):
        inverse = float32(1) / scales[row]
        integers = out + row * quantized_words(dim)
        for i in range(0, 2 * pair_count(dim), LANES):
            words = rounded(load(heads + (row * row_words(dim) + i)), inverse)
            if bits == 8:
                store(as_bytes(integers) + i, words + offset)
            else:
                store(as_shorts(integers) + i, words)


@inline
def quantize_queries(layer: Any, heads: Floats, count: int, for_winograd: bool, out: Words, scales: Floats) -> None:
    """As the key tile takes them, with the correction that it needs."""
    dim, pairs = layer.dim, pair_count(layer.dim)
    bits = layer.bits if VNNI else 16
    quantize_heads(heads, count, dim, bits, 0, out, scales)
    for row in range(count):
        integers = out + row * quantized_words(dim)
        if bits == 8:
            inverse = float32(1) / scales[row]
            sums = splat(0.0)
            for i in range(0, 2 * pairs, LANES):
                sums += multiply_add(load(heads + (row * row_words(dim) + i)), inverse, ROUNDER) - ROUNDER
            integers[pairs // 2 + 1] = int32(total(sums)) * UNSIGNED
        elif for_winograd:
            integers[pairs + 1] = winograd_correction(integers, pairs)
