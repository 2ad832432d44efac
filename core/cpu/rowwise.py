"""Kernels that take one row at a time. Those that feed a matrix product also stage their row, while it is at hand."""

import math

from numba import float32

from heddle.core.cpu.compiler import Floats, Ints, Kernel, Words
from heddle.core.cpu.linear import row_words, stage_row, staged_words
from heddle.core.cpu.vectors import (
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


@Kernel
def norm(
    row: int,
    thread: int,
    x: Floats,
    adds: int,
    add: Floats,
    width: int,
    gain: Floats,
    centred: int,
    eps: Floats,
    out: Floats,
    staged: Words,
) -> None:
    """A layer norm is `centred`, and its bias lies a row below its gain."""
    start, squares, sums = row * row_words(width), splat(0.0), splat(0.0)
    for i in range(start, start + width, LANES):
        value = load(x + i)
        if adds:
            value += load(add + i)
            store(x + i, value)
        squares, sums = multiply_add(value, value, squares), sums + value
    mean = float32(0)
    if centred:
        mean, squares = total(sums) / float32(width), splat(0.0)
        for i in range(0, width, LANES):
            value = where(lane_numbers() + i < width, load(x + start + i) - mean, 0.0)
            squares = multiply_add(value, value, squares)
    scale = float32(1) / math.sqrt(total(squares) / float32(width) + eps[0])
    for i in range(0, width, LANES):
        value = (load(x + start + i) - mean) * scale * load(gain + i)
        store(out + start + i, value + load(gain + row_words(width) + i) if centred else value)
    stage_row(out + start, width, staged + row * staged_words(width))


@Kernel
def activate(
    row: int, thread: int, x: Floats, width: int, gated: int, terms: Floats, out: Floats, staged: Words
) -> None:
    """A gated row of `x` is twice `width` wide. `terms` is one of the ACTIVATIONS."""
    source, result = x + row * row_words(width << gated), out + row * row_words(width)
    a, b, c, d, e = terms[0], terms[1], terms[2], terms[3], terms[4]
    for i in range(0, width, LANES):
        value = slope = load(source + i)
        if b:
            square = value * value
            slope *= multiply_add(
                multiply_add(multiply_add(multiply_add(square, e, d), square, c), square, b), square, a
            )
        if gated:
            value *= load(source + width + i)
        store(result + i, value / (1.0 + exp2(larger(-126.0, slope * LOG2_E) * -1.0)))
    stage_row(result, width, staged + row * staged_words(width))


@Kernel
def gather(row: int, thread: int, sources: Ints, x: Words, stride: int, out: Words) -> None:
    for i in range(0, stride, LANES):
        store(out + row * stride + i, load(x + sources[row] * stride + i))
