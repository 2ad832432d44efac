"""Kernels that take one row at a time. Those that feed a matrix product also stage their row, while it is at hand.

What becomes of a row is known only when its users are recorded, so they note it in `needs`, which the kernel reads.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline
from heddle.core.backends.cpu.linear import panel_words, row_words, stage_row, staged_words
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
from heddle.core.backends.cpu.w8a8 import half_width, stage_bytes

STAGED_BITS, KEEPS_FLOATS, OFFSET, NEEDS = range(4)


@inline
def _place(row: int, thread: int, width: int, out: Floats, needs: Ints, scratch: Floats) -> Any:
    """Floats that only a product reads need not leave the first-level cache."""
    return out + row * row_words(width) if needs[KEEPS_FLOATS] else scratch + thread * panel_words(width)


@inline
def _stage(row: int, thread: int, floats: Floats, width: int, staged: Words, needs: Ints, scratch: Floats) -> None:
    if needs[STAGED_BITS] == 16:
        stage_row(floats, width, staged + row * staged_words(width))
    elif needs[STAGED_BITS] == 8:
        out = staged + row * staged_words(half_width(width))
        stage_bytes(floats, width, out, scratch + thread * panel_words(width), needs[OFFSET])


@Kernel
def stage(row: int, thread: int, width: int, x: Floats, staged: Words, needs: Ints, scratch: Floats) -> None:
    _stage(row, thread, x + row * row_words(width), width, staged, needs, scratch)


@Kernel
def norm(
    row: int,
    thread: int,
    x: Floats,
    adds: int,
    add: Floats,
    gain: Floats,
    centred: int,
    eps: Floats,
    width: int,
    out: Floats,
    staged: Words,
    needs: Ints,
    scratch: Floats,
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
    result = _place(row, thread, width, out, needs, scratch)
    for i in range(0, width, LANES):
        value = (load(x + start + i) - mean) * scale * load(gain + i)
        store(result + i, value + load(gain + row_words(width) + i) if centred else value)
    _stage(row, thread, result, width, staged, needs, scratch)


@Kernel
def activate(
    row: int,
    thread: int,
    x: Floats,
    gated: int,
    terms: Floats,
    width: int,
    out: Floats,
    staged: Words,
    needs: Ints,
    scratch: Floats,
) -> None:
    """A gated row of `x` is twice `width` wide. `terms` is one of the ACTIVATIONS."""
    source, result = x + row * row_words(width << gated), _place(row, thread, width, out, needs, scratch)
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
    _stage(row, thread, result, width, staged, needs, scratch)


@Kernel
def gather(row: int, thread: int, sources: Ints, x: Words, stride: int, out: Words) -> None:
    for i in range(0, stride, LANES):
        store(out + row * stride + i, load(x + sources[row] * stride + i))
