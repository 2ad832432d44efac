"""Weights on the GPU, and how kernels read them.

Quantized weights are widened in the registers from which they are multiplied. So no code may change its lane: a run of
int32 words holds several slabs of neighbouring inputs, the first in the words' lowest bits. Each group has a word with
its range and its centre in float16, and those words lie [group, output].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.models.config import ACTIVATIONS, Activation
from heddle.core.weights.grouped import Grouped, Layout

SLAB = tl.constexpr(32)  # or a group, if that is narrower
BOOST = tl.constexpr(256.0)  # keeps small ranges clear of float16's subnormal numbers


class Matrix(NamedTuple):
    weights: (
        torch.Tensor
    )  # [outputs, inputs], a stack's end to end. If gated, each gate precedes the row that it gates.
    bias: torch.Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    stacked: int = 1
    inputs: int = 0  # if quantized
    groups: torch.Tensor | None = None
    bits: int = 16
    size: int = 0  # of a group
    order: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights) // self.stacked, self.inputs or self.weights.shape[1]

    @property
    def constants(self) -> dict[str, object]:
        terms = ACTIVATIONS[self.activation] if self.activation else None
        return dict(
            BITS=self.bits, SIZE=self.size, EVEN=self.inputs % (8 * SLAB.value) == 0, GATED=self.gated, TERMS=terms
        )


def upload(gpu: Gpu, layout: Layout, bias: torch.Tensor | None, activation: Activation | None, count: int) -> Matrix:
    gated = bool(activation) and len(layout.parts) == 2 * count

    def joined(parts: list[torch.Tensor], dtype: torch.dtype | None) -> torch.Tensor:
        whole = gpu.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype)
        if gated:
            places = [side for own in whole.chunk(count) for side in (own[0::2], own[1::2])]
        else:
            places = [*whole.split([len(part) for part in parts])]
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
        return whole

    if bias is not None:
        bias = joined([*bias.chunk(1 + gated)], torch.float32)
    if not layout.size:
        weights = joined([part for part in layout.parts if isinstance(part, torch.Tensor)], None)
        return Matrix(weights, bias, activation, gated, count)
    parts, levels = [part for part in layout.parts if isinstance(part, Grouped)], 2**layout.bits
    codes = joined([part.codes for part in parts], torch.uint8)
    inputs, slab, each = codes.shape[1], min(SLAB.value, layout.size), 32 // layout.bits
    padding, pad = -inputs % (slab * each), torch.nn.functional.pad
    codes = pad(codes, (0, padding)).unflatten(1, (-1, each, slab)).mT.flatten(1)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4 if layout.bits == 4 else codes).view(torch.int32)
    pairs = [torch.stack([p.scales * levels, p.offsets + p.scales * (levels // 2)], 2) * BOOST.value for p in parts]
    groups = pad(joined(pairs, torch.float16).flatten(1).view(torch.int32), (0, padding // layout.size)).T.contiguous()
    order = None if layout.order is None else layout.order.to(gpu.device)
    return Matrix(words, bias, activation, gated, count, inputs, groups, layout.bits, layout.size, order)


def reordered(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return x if matrix.order is None else torch.where(matrix.order < 0, 0, x[:, matrix.order])


@triton.jit
def block_of(
    values: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor, inputs: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """DEPTH values from `first` on, for a column of rows. Zeros lie beyond the matrix."""
    term = first + tl.arange(0, DEPTH)[None, :]
    return tl.load(values + row.to(tl.int64) * inputs + term, live & (term < inputs), 0)


@triton.jit
def _widened(words: tl.tensor, slab: tl.tensor, group: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Times BOOST. A code at the top of a mantissa makes a number from 1 to 2, which is faster than converting it."""
    span = group.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    centre = (group >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    number = (words >> slab * BITS << 23 - BITS & (1 << 23) - (1 << 23 - BITS) | 0x3F800000).to(
        tl.float32, bitcast=True
    )
    return tl.fma(number, span, tl.fma(span, -1.5, centre))


@triton.jit
def row_of(
    weights: tl.tensor,
    groups: tl.tensor,
    row: tl.tensor,
    term: tl.tensor,
    live: tl.tensor,
    height: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    if BITS == 16:
        values = tl.load(weights + row.to(tl.int64) * INPUTS + term, live, 0.0).to(tl.float32)
    else:
        WIDE: tl.constexpr = min(SLAB, SIZE)
        RUN: tl.constexpr = WIDE * 32 // BITS
        words = tl.load(
            weights + (row.to(tl.int64) * ((INPUTS + RUN - 1) // RUN) + term // RUN) * WIDE + term % WIDE, live, 0
        )
        values = (
            _widened(words, term % RUN // WIDE, tl.load(groups + term // SIZE * height + row, live, 0), BITS) / BOOST
        )
    return values


@triton.jit
def product(
    x: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    output: tl.tensor,
    live_output: tl.tensor,
    height: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Any column of the rows of `x`, by a column of the `height` rows of the weights."""
    if BITS == 16:
        sums = tl.zeros((row.shape[0], output.shape[0]), tl.float32)
        for term in range(0, inputs, DEPTH):
            left, right = (
                block_of(x, row, live_row, term, inputs, DEPTH),
                block_of(weights, output, live_output, term, inputs, DEPTH),
            )
            sums = tl.dot(left, right.T, sums, input_precision="ieee")
    else:  # the weights go first, since only a first operand can stay in registers
        WIDE: tl.constexpr = min(SLAB, SIZE)
        RUN: tl.constexpr = WIDE * 32 // BITS
        turned, runs = tl.zeros((output.shape[0], row.shape[0]), tl.float32), tl.cdiv(inputs, RUN)
        # Masks would cost as much as the widening, so the weights are padded to whole runs.
        output, column = tl.where(live_output, output, 0), tl.arange(0, WIDE)[None, :]
        own_words, own_x = weights + output.to(tl.int64) * runs * WIDE + column, x + row * inputs + column
        for run in range(runs):
            words = tl.load(own_words + run * WIDE)
            for slab in tl.static_range(32 // BITS):
                term = run * RUN + slab * WIDE
                if slab * WIDE % SIZE == 0:
                    group = tl.load(groups + term // SIZE * height + output)
                own = tl.load(own_x + term, live_row if EVEN else live_row & (term + column < inputs), 0.0)
                wide = _widened(words, slab, group, BITS).to(own.dtype)
                turned = tl.dot(wide, own.T, turned, input_precision="ieee")
        sums = turned.T / BOOST
    return sums
