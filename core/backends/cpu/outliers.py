"""Measures what integers would lose of a matrix, and keeps its outliers apart in float32.

A row's noise is the root mean square of its groups' largest weights, over its typical weight. Rounding errors grow in
proportion to it. Normally distributed weights have a noise of 3, at which 10 bits err by less than bfloat16 does.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, inline
from heddle.core.backends.cpu.linear import pair_count, row_words
from heddle.core.backends.cpu.vectors import LANES, larger, largest, load, magnitude, splat, total, where

MAX_MATRIX_NOISE = 4.5  # over all rows. Beyond this, 10 bits err as much as bfloat16's products do.
MAX_ROW_NOISE = 18  # a row with more gives up its outliers
OUTLIER = 8  # times the row's typical weight
TYPICAL, NOISE, MEASURE_WORDS = range(3)


class Outliers(NamedTuple):
    """A sparse stack of matrices, as the kernels here take it."""

    starts: np.ndarray  # each matrix's first entry, and then the end of the last
    places: np.ndarray  # [entry, output and input]
    values: np.ndarray


@inline
def _mean_below(row: Floats, width: int, shares: Floats, limit: float) -> float:
    sums = splat(0.0)
    counts = splat(0.0)
    for i in range(0, width, LANES):
        size = magnitude(load(row + i))
        share = where(size > 0.0, where(size < limit, load(shares + i), 0.0), 0.0)
        sums += size * share
        counts += share
    return total(sums) / max(total(counts), float32(1))


@Kernel
def measure(row: int, thread: int, weights: Floats, width: int, shares: Floats, measures: Floats) -> None:
    """A row's typical weight, which is its mean size without zeros and outliers, and its noise.

    A column counts in that mean by its share. One that balancing has enlarged has a small share: its activations have
    shrunk to match, and would be lost on a row that is large only there.
    """
    values = weights + row * row_words(width)
    padded_width = 2 * pair_count(width)
    squares = 0.0
    peak = float32(0)
    for i in range(0, padded_width, 2 * LANES):
        group_peak = largest(larger(magnitude(load(values + i)), magnitude(load(values + (i + LANES)))))
        squares += 1.0 * group_peak * group_peak
        peak = max(peak, group_peak)
    typical = _mean_below(values, padded_width, shares, float32(np.inf))
    while 0 < OUTLIER * typical < peak:
        peak = float32(OUTLIER) * typical
        trimmed = _mean_below(values, padded_width, shares, peak)
        if trimmed > 0.9 * typical:
            break
        typical = trimmed
    measures[row * MEASURE_WORDS + TYPICAL] = typical
    measures[row * MEASURE_WORDS + NOISE] = math.sqrt(squares * 2 * LANES / padded_width) / typical if squares else 0


@Kernel
def add_products(
    row: int,
    thread: int,
    starts: Ints,
    places: Ints,
    values: Floats,
    row_matrices: Ints,
    x: Floats,
    inputs: int,
    out: Floats,
    outputs: int,
) -> None:
    """Add the outliers' share of a row's matmul."""
    x_row = x + row * row_words(inputs)
    out_row = out + row * row_words(outputs)
    for entry in range(starts[row_matrices[row]], starts[row_matrices[row] + 1]):
        out_row[places[2 * entry]] += values[entry] * x_row[places[2 * entry + 1]]


@Kernel
def add_to_embedding(
    row: int,
    thread: int,
    starts: Ints,
    places: Ints,
    values: Floats,
    tokens: Ints,
    first: int,
    factor: Floats,
    x: Floats,
    width: int,
) -> None:
    """Put a token's outliers back into its embedding."""
    for entry in range(starts[1]):
        if places[2 * entry] == tokens[row] - first:
            x[row * row_words(width) + places[2 * entry + 1]] += values[entry] * factor[0]
