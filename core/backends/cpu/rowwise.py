"""Kernels that take one row at a time. Those that feed a matmul also quantize their row, while it is in the L1 cache.

Which forms of a row are needed is known only when its readers are recorded, so they note it in the kernel's `options`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from heddle.core.backends.cpu.blocks.activations import LIMIT, RowFormat, quantize_groups
from heddle.core.backends.cpu.call_table import floats
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine
from heddle.core.backends.cpu.linear import panel_words, quantize_row, quantized_words, row_words
from heddle.core.backends.cpu.primitives import as_floats, as_ints, prefetch
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    exp2,
    lane_numbers,
    larger,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    total,
    where,
)
from heddle.core.backends.cpu.w8a8 import half_width, quantize_bytes
from heddle.core.models.config import ACTIVATIONS, Activation, ClampedSwiGLU

POLYNOMIAL, CLAMPED_SWIGLU, RELU2, SIGMOID = range(4)  # kinds of activation. The first is any of the ACTIVATIONS
SOFT_CAP_COLUMNS = 8192


class Quantization(NamedTuple):
    """How a matmul needs its rows."""

    bits: int = 0  # 0 if no matmul reads them
    offset: int = 0  # added to each int8
    column_scales: int = 0  # the address of a row of factors for each matrix of the stack, or 0 if there are none
    row_matrices: int = 0  # the address of each row's index into that stack
    row_format: RowFormat = RowFormat()  # if the int8 have a scale for each group

    def options(self, keeps_floats: bool = True) -> np.ndarray:
        return np.array([*self[:ROW_FORMAT], *self.row_format, keeps_floats], np.int64)


# The fields of `options`: those of `Quantization`, and then whether the floats are kept.
BITS, OFFSET, COLUMN_SCALES, ROW_MATRICES, ROW_FORMAT = range(5)
KEEPS_FLOATS = ROW_FORMAT + len(RowFormat._fields)


@inline
def _destination(row: int, thread: int, width: int, out: Floats, options: Ints, scratch: Floats) -> Any:
    """Where a row's floats go. Those that only a matmul reads go to scratch, and need not leave the L1 cache."""
    return out + row * row_words(width) if options[KEEPS_FLOATS] else scratch + thread * panel_words(width)


@inline
def _without_padding(value: Any, i: int, width: int) -> Any:
    """A norm sums over whole vectors, so the columns past a row's width have to be zero."""
    return where(lane_numbers() + i < width, value, 0.0)


@routine
def _quantize(
    row: int, thread: int, values: Floats, width: int, quantized: Words, options: Ints, scratch: Floats
) -> None:
    thread_scratch = scratch + thread * panel_words(width)
    if options[COLUMN_SCALES]:
        scales = as_floats(options[COLUMN_SCALES]) + as_ints(options[ROW_MATRICES])[row] * row_words(width)
        for i in range(0, width, LANES):
            store(thread_scratch + i, load(values + i) * load(scales + i))
        values = thread_scratch
    if options[BITS] == 16:
        quantize_row(values, width, quantized + row * quantized_words(width))
    elif options[ROW_FORMAT + LIMIT]:
        quantize_groups(values, width, quantized + row * quantized_words(width), options + ROW_FORMAT)
    elif options[BITS] == 8:
        out = quantized + row * quantized_words(half_width(width))
        quantize_bytes(values, width, out, thread_scratch, options[OFFSET])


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
            value = _without_padding(load(x + start + i) - mean, i, width)
            squares = multiply_add(value, value, squares)
    scale = float32(1) / math.sqrt(total(squares) / float32(width) + eps[0])
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, width, LANES):
        value = (load(x + start + i) - mean) * scale * load(weight + i)
        store(result + i, value + load(weight + row_words(width) + i) if has_bias else value)
    _quantize(row, thread, result, width, quantized, options, scratch)


@inline
def _at_most(x: Any, limit: float) -> Any:
    return where(x > limit, limit, x)


@inline
def times_sigmoid(value: Any, x: Any) -> Any:
    return value / (1.0 + exp2(larger(-126.0, x * LOG2_E) * -1.0))


def activation_arguments(activation: Activation) -> tuple[int, np.ndarray]:
    """The `kind` and the `terms` that `activate` takes."""
    if isinstance(activation, ClampedSwiGLU):
        return CLAMPED_SWIGLU, floats(activation.alpha, activation.limit, 0, 0, 0)
    kind = {"relu2": RELU2, "sigmoid": SIGMOID}.get(activation, POLYNOMIAL)
    return kind, floats(*ACTIVATIONS.get(activation, [0] * 5))


@Kernel
def activate(
    row: int,
    thread: int,
    x: Floats,
    gated: int,
    kind: int,
    terms: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """A gated row of `x` is twice `width` wide."""
    source = x + row * row_words(width << gated)
    next_source = source + row_words(width << gated)  # this thread's next task, which other cores have partly written
    result = _destination(row, thread, width, out, options, scratch)
    a, b, c, d, e = terms[0], terms[1], terms[2], terms[3], terms[4]
    for i in range(0, width, LANES):
        prefetch(next_source + i)
        prefetch(next_source + (width * gated + i))
        gate = slope = load(source + i)
        factor = load(source + width + i) if gated else splat(1.0)
        if kind == POLYNOMIAL:
            if b:
                square = gate * gate
                high = multiply_add(multiply_add(square, e, d), square, c)
                slope *= multiply_add(multiply_add(high, square, b), square, a)
            value = times_sigmoid(gate * factor, slope)
        elif kind == CLAMPED_SWIGLU:
            gate = _at_most(gate, b)
            value = times_sigmoid(gate * (larger(-b, _at_most(factor, b)) + 1.0), gate * a)
        elif kind == RELU2:
            value = larger(0.0, gate) * gate * factor
        else:
            value = times_sigmoid(factor, gate)
        store(result + i, _without_padding(value, i, width))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def add(
    row: int,
    thread: int,
    x: Floats,
    has_addend: int,
    addend: Floats,
    scale: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    start = row * row_words(width)
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, width, LANES):
        value = load(x + (start + i))
        if has_addend:
            value += load(addend + (start + i))
        store(result + i, _without_padding(value * scale[0], i, width))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def take_rows(
    index: int, thread: int, rows: Ints, source: Floats, stride: int, adds: int, width: int, x: Floats
) -> None:
    """Replaces the row of `x` that `rows` names, or adds to it. The source's rows are `stride` apart."""
    out = x + rows[index] * row_words(width)
    for i in range(width):
        out[i] = source[index * stride + i] + (out[i] if adds else float32(0))


@Kernel
def multiply(
    row: int,
    thread: int,
    x: Floats,
    y: Floats,
    y_width: int,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """`y` is as wide as `x`, or has one column."""
    values = x + row * row_words(width)
    factors = y + row * row_words(y_width)
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, width, LANES):
        factor = splat(factors[0]) if y_width == 1 else load(factors + i)
        store(result + i, _without_padding(load(values + i) * factor, i, width))
    _quantize(row, thread, result, width, quantized, options, scratch)


@inline
def _tanh(x: Any) -> Any:
    """Near 0 the exponential's form would cancel, so there it is the Taylor series."""
    square = x * x
    series = multiply_add(multiply_add(square, 62 / 2835, -17 / 315), square, 2 / 15)
    series = multiply_add(multiply_add(series, square, -1 / 3) * square, x, x)
    decay = exp2(magnitude(x) * (-2 * LOG2_E))
    size = (1.0 - decay) / (1.0 + decay)
    return where(square < 1 / 16, series, where(x < 0.0, size * -1.0, size))


@Kernel
def soft_cap(task: int, thread: int, x: Floats, width: int, cap: Floats) -> None:
    """A task is SOFT_CAP_COLUMNS of a row, so that all threads work on one row of logits."""
    row, piece = divmod(task, -(-width // SOFT_CAP_COLUMNS))
    values = x + row * row_words(width)
    inverse = float32(1) / cap[0]
    for i in range(piece * SOFT_CAP_COLUMNS, min(width, (piece + 1) * SOFT_CAP_COLUMNS), LANES):
        store(values + i, _tanh(load(values + i) * inverse) * cap[0])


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
    """A source of -1 gives a row of zeros."""
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, row_words(width), LANES):
        store(result + i, load(x + sources[row] * row_words(width) + i) if sources[row] >= 0 else splat(0.0))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def concatenate(
    row: int,
    thread: int,
    x: Floats,
    x_width: int,
    y: Floats,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    result = _destination(row, thread, width, out, options, scratch)
    y_width = width - x_width
    for i in range(0, x_width, LANES):
        store(result + i, load(x + row * row_words(x_width) + i))
    for i in range(0, y_width, LANES):
        store(result + (x_width + i), load(y + row * row_words(y_width) + i))
    for i in range(width, row_words(width)):
        result[i] = 0
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def split(
    task: int,
    thread: int,
    destinations: Ints,
    x: Floats,
    x_width: int,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """Make a row of each head of `x`. Tasks and `destinations` are [row, head], so `x` is read front to back."""
    source, index = divmod(task, x_width // width)
    head = x + (source * row_words(x_width) + index * width)
    row = destinations[task]
    result = _destination(row, thread, width, out, options, scratch)
    for i in range(0, width, LANES):
        store(result + i, _without_padding(load(head + i), i, width))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def join(
    row: int,
    thread: int,
    sources: Ints,
    x: Floats,
    x_width: int,
    width: int,
    out: Floats,
    quantized: Words,
    options: Ints,
    scratch: Floats,
) -> None:
    """Put rows of `x` side by side, as heads. `sources` is [row, head]. Each head overwrites the last one's padding."""
    heads = width // x_width
    result = _destination(row, thread, width, out, options, scratch)
    for head in range(heads):
        source = x + sources[row * heads + head] * row_words(x_width)
        for i in range(0, x_width, LANES):
            store(result + (head * x_width + i), _without_padding(load(source + i), i, x_width))
    _quantize(row, thread, result, width, quantized, options, scratch)


@Kernel
def scale_columns(row: int, thread: int, x: Floats, width: int, scales: Floats) -> None:
    values = x + row * row_words(width)
    for i in range(0, width, LANES):
        store(values + i, load(values + i) * load(scales + i))
