"""Kernels that take one row at a time. Those that feed a matmul also quantize their row, while it is in the L1 cache.

Which forms of a row are needed is known only when its readers are recorded, so they note it in the kernel's `options`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine
from heddle.core.backends.cpu.linear import panel_words, quantize_row, quantized_words, row_words
from heddle.core.backends.cpu.primitives import as_floats, as_ints
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    exp2,
    lane_numbers,
    larger,
    load,
    multiply_add,
    splat,
    store,
    total,
    where,
)
from heddle.core.backends.cpu.w8a8 import half_width, quantize_bytes


class Quantization(NamedTuple):
    """How a matmul needs its rows."""

    bits: int = 0  # 0 if no matmul reads them
    offset: int = 0  # added to each int8
    column_scales: int = 0  # the address of a row of factors for each matrix of the stack, or 0 if there are none
    row_matrices: int = 0  # the address of each row's index into that stack

    def options(self, keeps_floats: bool = True) -> np.ndarray:
        return np.array([*self, keeps_floats], np.int64)


# The fields of `options`: those of `Quantization`, and then whether the floats are kept.
BITS, OFFSET, COLUMN_SCALES, ROW_MATRICES, KEEPS_FLOATS = range(5)


@inline
def _destination(row: int, thread: int, width: int, out: Floats, options: Ints, scratch: Floats) -> Any:
    """Where a row's floats go. Those that only a matmul reads go to scratch, and need not leave the L1 cache."""
    return out + row * row_words(width) if options[KEEPS_FLOATS] else scratch + thread * panel_words(width)


@routine
def _quantize(
    row: int, thread: int, floats: Floats, width: int, quantized: Words, options: Ints, scratch: Floats
) -> None:
    thread_scratch = scratch + thread * panel_words(width)
    if options[COLUMN_SCALES]:
        scales = as_floats(options[COLUMN_SCALES]) + as_ints(options[ROW_MATRICES])[row] * row_words(width)
        for i in range(0, width, LANES):
            store(thread_scratch + i, load(floats + i) * load(scales + i))
        floats = thread_scratch
    if options[BITS] == 16:
        quantize_row(floats, width, quantized + row * quantized_words(width))
    elif options[BITS] == 8:
        out = quantized + row * quantized_words(half_width(width))
        quantize_bytes(floats, width, out, thread_scratch, options[OFFSET])


@Kernel
def quantize(row: int, thread: int, width: int, x: Floats, quantized: Words, options: Ints, scratch: Floats) -> None:
    _quantize(row, thread, x + row * row_words(width), width, quantized, options, scratch)


@Kernel
def norm(
    row: int,
    thread: int,
    x: Floats,
    has_addend: int,
    addend: Floats,
    weight: Floats,
    has_bias: int,
    eps: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """An RMS norm, or with a bias a layer norm, fused with the residual add. The bias is the row after the weight."""
    start = row * row_words(width)
    squares = splat(0.0)
    sums = splat(0.0)
    for i in range(start, start + width, LANES):
        value = load(x + i)
        if has_addend:
            value += load(addend + i)
            store(x + i, value)
        squares = multiply_add(value, value, squares)
        sums = sums + value
    mean = float32(0)
    if has_bias:
        mean = total(sums) / float32(width)
        squares = splat(0.0)
        for i in range(0, width, LANES):
            value = where(lane_numbers() + i < width, load(x + start + i) - mean, 0.0)
            squares = multiply_add(value, value, squares)
    scale = float32(1) / math.sqrt(total(squares) / float32(width) + eps[0])
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, width, LANES):
        value = (load(x + start + i) - mean) * scale * load(weight + i)
        store(result + i, value + load(weight + row_words(width) + i) if has_bias else value)
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def activate(
    row: int,
    thread: int,
    x: Floats,
    gated: int,
    terms: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """A gated row of `x` is twice `width` wide. `terms` is one of the ACTIVATIONS."""
    source = x + row * row_words(width << gated)
    result = _destination(row, thread, width, out, options, scratch)
    a, b, c, d, e = terms[0], terms[1], terms[2], terms[3], terms[4]
    for i in range(0, width, LANES):
        value = slope = load(source + i)
        if b:
            square = value * value
            high = multiply_add(multiply_add(square, e, d), square, c)
            slope *= multiply_add(multiply_add(high, square, b), square, a)
        if gated:
            value *= load(source + width + i)
        store(result + i, value / (1.0 + exp2(larger(-126.0, slope * LOG2_E) * -1.0)))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def gather(
    row: int,
    thread: int,
    sources: Ints,
    x: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, row_words(width), LANES):
        store(result + i, load(x + sources[row] * row_words(width) + i))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def scale_columns(row: int, thread: int, x: Floats, width: int, scales: Floats) -> None:
    values = x + row * row_words(width)
    for i in range(0, width, LANES):
        store(values + i, load(values + i) * load(scales + i))
