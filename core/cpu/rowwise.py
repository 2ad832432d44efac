"""Kernels that take one row at a time. Those that feed a matrix product also stage their row, while it is at hand."""

import math

from numba import float32

from heddle.core.cpu.compiler import Floats, Ints, Kernel, Words
from heddle.core.cpu.linear import row_words, stage_row, staged_words
from heddle.core.cpu.vectors import LANES, LOG2_E, exp2, larger, load, multiply_add, splat, store, total


@Kernel
def norm(
    row: int,
    thread: int,
    x: Floats,
    adds: int,
    add: Floats,
    width: int,
    gain: Floats,
    eps: Floats,
    out: Floats,
    staged: Words,
) -> None:
    start, squares = row * row_words(width), splat(0.0)
    for i in range(start, start + width, LANES):
        value = load(x + i)
        if adds:
            value += load(add + i)
            store(x + i, value)
        squares = multiply_add(value, value, squares)
    scale = float32(1) / math.sqrt(total(squares) / float32(width) + eps[0])
    for i in range(0, width, LANES):
        store(out + start + i, load(x + start + i) * scale * load(gain + i))
    stage_row(out + start, width, staged + row * staged_words(width))


@Kernel
def gate(row: int, thread: int, x: Floats, width: int, out: Floats, staged: Words) -> None:
    """A row of `x` is twice `width` wide."""
    gates, result = x + row * row_words(2 * width), out + row * row_words(width)
    for i in range(0, width, LANES):
        value = load(gates + i)
        store(result + i, value * load(gates + width + i) / (1.0 + exp2(larger(-126.0, value * LOG2_E) * -1.0)))
    stage_row(result, width, staged + row * staged_words(width))


@Kernel
def gather(row: int, thread: int, sources: Ints, x: Floats, width: int, out: Floats) -> None:
    stride = row_words(width)
    for i in range(0, stride, LANES):
        store(out + row * stride + i, load(x + sources[row] * stride + i))
