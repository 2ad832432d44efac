"""The softmax of attention, taken over fixed partitions of absolute positions.

Each partition gives a sum that depends on no other, and the sums are merged in rising order. So a row gets the same
bits in prefill and decode, and whether one thread takes all its partitions or many threads share them.

A sum is a row of floats: the weighted values, and in its last cache line the highest score and the weights' mass.
"""

from typing import Any

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, inline, routine, shared
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import as_floats, as_shorts
from heddle.core.backends.cpu.tile import PAIRED
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    exp2,
    lane,
    lane_numbers,
    larger,
    largest,
    load,
    multiply_add,
    splat,
    store,
    to_bfloat16,
    total,
    where,
)
from heddle.core.plan import PAGE_SIZE

MAX_PARTITION = 16 * PAGE_SIZE
LOWEST = -1e30  # the peak before any score
PEAK, MASS = range(2)


@shared
def partition_size(dim: int) -> int:
    """Shorter for large heads, whose keys and values have to stay in the L2 cache from one tile to the next."""
    return MAX_PARTITION if dim <= 128 else MAX_PARTITION // 2


@inline
def state_of(row: Floats, dim: int) -> Any:
    return row + (row_words(dim) - LANES)


@inline
def store_operand(row: Floats, index: int, x: Any) -> None:
    """Store a vector in the type that the bfloat16 tile takes for A."""
    if PAIRED:
        store(as_shorts(row) + index, to_bfloat16(x))
    else:
        store(row + index, x)


@routine
def weigh(
    scores: Floats, weights: Floats, begin: int, end: int, visible_begin: int, visible_end: int, scale: float
) -> tuple[float, float]:
    """Write the weights that a row's tile reads, from `begin` to `end`, and return their peak and mass."""
    padded_end = -(-visible_end // LANES) * LANES
    last = scores + (padded_end - LANES)
    for i in range(begin, min(visible_begin, end)):
        scores[i] = -np.inf
    store(last, where(lane_numbers() < visible_end - (padded_end - LANES), load(last), -np.inf))
    peaks = splat(LOWEST)
    for i in range(begin, padded_end, LANES):
        peaks = larger(load(scores + i), peaks)
    peak = largest(peaks)
    log2_scale = scale * float32(LOG2_E)
    masses = splat(0.0)
    for i in range(begin, padded_end, LANES):
        weight = exp2((load(scores + i) - peak) * log2_scale)
        store_operand(weights, i, weight)
        masses += weight
    for i in range(padded_end, end, LANES):
        store_operand(weights, i, splat(0.0))
    return peak, total(masses)


@inline
def clear(row: Floats, dim: int) -> None:
    for i in range(0, row_words(dim), LANES):
        store(row + i, splat(0.0))


@inline
def copy(out: Floats, row: Floats, dim: int) -> None:
    for i in range(0, row_words(dim), LANES):
        store(out + i, load(row + i))


@inline
def begin_sum(row: Floats, layer: Any, head: int) -> None:
    """A sink is a first score, which has no value."""
    state = state_of(row, layer.value_dim)
    state[MASS] = 0
    if layer.sinks:
        clear(row, layer.value_dim)
        state[PEAK] = as_floats(layer.sinks)[head] / layer.scale
        state[MASS] = 1


@routine
def merge(row: Floats, addend: Floats, dim: int, scale: float) -> None:
    """Add a partition's sum to that of the earlier ones. One that has no mass changes no bit."""
    state, added = state_of(row, dim), state_of(addend, dim)
    if added[MASS] == 0:
        return
    if state[MASS] == 0:
        copy(row, addend, dim)
        return
    peak = max(state[PEAK], added[PEAK])
    peaks = where(lane_numbers() == 0, splat(state[PEAK]), added[PEAK])
    factors = exp2((peaks - peak) * (scale * float32(LOG2_E)))
    old, new = lane(factors, 0), lane(factors, 1)
    for i in range(0, dim, LANES):
        store(row + i, multiply_add(load(addend + i), new, load(row + i) * old))
    state[PEAK] = peak
    state[MASS] = state[MASS] * old + added[MASS] * new


@inline
def write_output(out: Floats, row: Floats, dim: int) -> None:
    """The columns after it are another head's."""
    inverse = float32(1) / state_of(row, dim)[MASS]
    for i in range(0, dim - dim % LANES, LANES):
        store(out + i, load(row + i) * inverse)
    for i in range(dim - dim % LANES, dim):
        out[i] = row[i] * inverse
