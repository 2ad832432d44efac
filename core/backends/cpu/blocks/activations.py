"""Quantizes a row of activations to int8, with a scale for each group of 32.

A group's record has its bytes and then the fields below. A correction is the word from which the tile starts a dot
product, so that the weights' codes need not have their zero point subtracted.
"""

from typing import Any, NamedTuple

from numba import float32, int32

from heddle.core.backends.cpu.compiler import Floats, Ints, Words, inline, routine
from heddle.core.backends.cpu.form import ARM_DOT_PRODUCTS, VNNI
from heddle.core.backends.cpu.primitives import as_bytes, as_floats
from heddle.core.backends.cpu.vectors import (
    LANES,
    ROUNDER,
    bits_of,
    lane_numbers,
    load,
    multiply_add,
    peak_of,
    store,
    where,
    word_total,
)

GROUP = 2 * LANES
STEPS = GROUP // 4  # the words of a group's bytes
# TOTAL is the sum of the group's values. SECOND is the correction of its second half if the halves have different
# weight scales, and otherwise that of a tile which uses Winograd's identity.
SCALE, TOTAL, CORRECTION, SECOND, RECORD_WORDS = range(STEPS, STEPS + 5)

SUMS_IN_HALVES = not (VNNI or ARM_DOT_PRODUCTS)  # x86 without VNNI sums each two bytes of a word in an int16
ROUNDER_BITS = 0x4B400000  # an integer that starts from here is the float ROUNDER plus its sum
WINOGRAD_STEPS = 3  # each of the first steps shares a product with the step that is half a group later
MAX_INT8 = 127


class RowFormat(NamedTuple):
    """What the weights' encoding needs of the records."""

    limit: int = 0  # the largest int8, or 0 for no records. Under MAX_INT8, it leaves room for Winograd's identity.
    zero_point: int = 0
    is_split: bool = False  # each half of the group has a correction


LIMIT, ZERO_POINT, IS_SPLIT = range(3)


@inline
def _correction(values: Any, zero_point: int) -> int:
    if not SUMS_IN_HALVES:
        return -zero_point * word_total(values)
    in_high_half = lane_numbers() << 30 >> 31 > 0  # the third and fourth of every four bytes
    both = -zero_point * word_total(where(in_high_half, values << 16, values))
    return both + (both & 0x8000) * 2  # gives back what a negative low half has borrowed


@inline
def _winograd_correction(low: Any, high: Any, limit: int) -> int:
    """`BlockTile` takes (low + w1 + limit)(high + w0 + limit - 128) for low w0 + high w1. This cancels the rest."""
    excess = low * (high + int32(limit - 128)) + high * int32(limit)
    return ROUNDER_BITS - word_total(where(lane_numbers() < 4 * WINOGRAD_STEPS, excess, 0))


@routine
def quantize_groups(row: Floats, width: int, out: Words, row_format: Ints) -> None:
    """A NaN or an infinity passes into its group's scale, and from there into every product."""
    limit, zero_point, is_split = row_format[LIMIT], row_format[ZERO_POINT], row_format[IS_SPLIT]
    for i in range(0, width, GROUP):
        first, second = load(row + i), load(row + (i + LANES))
        peak = peak_of(first, second) + float32(1e-30)
        scale, inverse = peak * (float32(1) / float32(limit)), float32(limit) / peak
        low = bits_of(multiply_add(first, inverse, ROUNDER)) - ROUNDER_BITS
        high = bits_of(multiply_add(second, inverse, ROUNDER)) - ROUNDER_BITS
        store(as_bytes(out), low)
        store(as_bytes(out) + LANES, high)
        as_floats(out)[SCALE] = scale
        if is_split:
            out[CORRECTION] = _correction(low, zero_point)
            out[SECOND] = _correction(high, zero_point)
        else:
            as_floats(out)[TOTAL] = scale * float32(word_total(low + high))
            out[CORRECTION] = _correction(low + high, zero_point)
            if limit < MAX_INT8:
                out[SECOND] = _winograd_correction(low, high, limit)
        out = out + RECORD_WORDS
