"""The softmax of attention, taken over fixed partitions of absolute positions.

Each partition gives a sum that depends on no other, and the sums are merged in rising order. So a row gets the same
bits in prefill and decode, and whether one thread takes all its partitions or many threads share them.

A sum is a row of floats: the weighted values, and in its last cache line the highest score and the weights' mass.
"""

from typing import Any

import numpy as np
from numba import float32

from heddle.core.backends.cpu.attention.quantize import max_value, rounded, transform
from heddle.core.backends.cpu.compiler import Floats, inline, routine, shared
from heddle.core.backends.cpu.form import FEATURES, FORM
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import I16, I32, as_floats, as_shorts, call, primitive
from heddle.core.backends.cpu.vectors import (
    FLOATS,
    LANES,
    LOG2_E,
    ROUNDER,
    bits_of,
    exp2,
    from_bits,
    lane,
    lane_numbers,
    larger,
    largest,
    load,
    multiply_add,
    splat,
    store,
    total,
    where,
)
from heddle.core.plan import PAGE_SIZE

MAX_PARTITION = 16 * PAGE_SIZE
SCORE_STRIDE = MAX_PARTITION + LANES
LOWEST = -1e30  # the peak before any score
PEAK, MASS, WEIGHT_SCALE = range(3)


@shared
def partition_size(dim: int) -> int:
    """Shorter for large heads, whose keys and values have to stay in the L2 cache from one tile to the next."""
    return MAX_PARTITION if dim <= 128 else MAX_PARTITION // 2


@inline
def state_of(row: Floats, dim: int) -> Any:
    return row + (row_words(dim) - LANES)


@primitive(lambda x: FLOATS(FLOATS))
def _fraction(builder: Any, x: Any) -> Any:
    """x - floor(x) on AVX-512, and 0 for an infinity."""
    floor, current_rounding = I32(9), I32(4)
    return call(builder, "llvm.x86.avx512.mask.reduce.ps.512", x.type, x, floor, x, I16(-1), current_rounding)


@primitive(lambda x, exponent: FLOATS(FLOATS, FLOATS))
def _scaled(builder: Any, x: Any, exponent: Any) -> Any:
    """x * 2**floor(exponent) on AVX-512."""
    return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", x.type, x, exponent, x, I16(-1), I32(4))


@inline
def _exp2_by_scaling(x: Any) -> Any:
    rest = _fraction(x)
    power = multiply_add(multiply_add(rest, 0.07706704, 0.22764499), rest, 0.69511679)
    return _scaled(multiply_add(power, rest, 1.0), x)


@inline
def _exp2_by_bits(x: Any) -> Any:
    x = larger(-127.0, x)
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    power = multiply_add(multiply_add(rest, 0.05500893, 0.24221096), rest, 0.69328293)
    return multiply_add(power, rest, 1.0) * from_bits(bits_of(shifted) << 23)


# Within 1e-4, which is less than the weights' rounding. Both are exactly 0 at minus infinity.
_coarse_exp2 = _exp2_by_scaling if FORM.lanes == 16 and "+avx512dq" in FEATURES.split(",") else _exp2_by_bits


@inline
def mask(scores: Floats, begin: int, end: int, visible_begin: int, visible_end: int) -> float:
    """Hide what a row may not see of the pages from `begin` to `end`, and return its highest score."""
    for i in range(begin, min(visible_begin, end)):
        scores[i] = -np.inf
    for i in range(visible_end - visible_end % LANES, end, LANES):
        store(scores + i, where(lane_numbers() + i < visible_end, load(scores + i), -np.inf))
    peaks = other_peaks = splat(LOWEST)
    for i in range(begin, end, PAGE_SIZE):
        peaks = larger(load(scores + i), peaks)
        other_peaks = larger(load(scores + (i + LANES)), other_peaks)
    return largest(larger(peaks, other_peaks))


@inline
def weigh(
    layer: Any, scores: Floats, query_scale: float, value_scales: Floats, begin: int, end: int, state: Floats
) -> None:
    """Replace a row's masked scores by its weights times the values' scales.

    `state` has the highest score. It gets the peak, the mass, and the scale at which the weights keep most bits and no
    sum can overflow.
    """
    peak = state[PEAK]
    log2_scale = query_scale * layer.scale * float32(LOG2_E)
    masses = sums = maxima = splat(0.0)
    for i in range(begin, end, LANES):
        weight = _coarse_exp2((load(scores + i) - peak) * log2_scale)
        masses += weight
        weight = weight * load(value_scales + i)
        store(scores + i, weight)
        sums += weight
        maxima = larger(weight, maxima)
    state[PEAK] = peak * query_scale
    state[MASS] = total(masses)
    max_weight = 2**15 - 1 - max_value(layer)  # Winograd's identity adds the two
    max_sum = 2**31 // max_value(layer) - MAX_PARTITION  # each weight may be rounded up
    state[WEIGHT_SCALE] = max(largest(maxima) / float32(max_weight), total(sums) / float32(max_sum), float32(1e-36))


@inline
def round_weights(weights: Floats, begin: int, end: int, scale: float) -> None:
    """To int16, in place."""
    inverse = float32(1) / scale
    for i in range(begin, end, LANES):
        store(as_shorts(weights) + i, rounded(load(weights + i), inverse))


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
    for i in range(0, row_words(dim) - LANES, LANES):
        store(row + i, multiply_add(load(addend + i), new, load(row + i) * old))
    state[PEAK] = peak
    state[MASS] = state[MASS] * old + added[MASS] * new


@inline
def write_output(layer: Any, out: Floats, row: Floats, factors: Floats) -> None:
    """Undoes what `balanced` did to the values. The columns after the output are another head's."""
    dim = layer.value_dim
    if layer.bits == 8:
        transform(row, dim)
    inverse = float32(1) / state_of(row, dim)[MASS]
    for i in range(0, dim - dim % LANES, LANES):
        store(out + i, load(row + i) * inverse * load(factors + i))
    for i in range(dim - dim % LANES, dim):
        out[i] = row[i] * inverse * factors[i]
