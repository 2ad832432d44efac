"""Keeps a quantized matrix's smallest columns apart, to be multiplied in float32.

A checkpoint is free to make a channel's activations a thousand times larger, and its column of weights as much smaller.
In 8 bits, that activation would leave nothing of the others in its group. In 16, it would cost its whole row bits, and
magnify the rounding of the widened weights. Codes cannot be rescaled as `balance.py` rescales floats, so the channel is
masked out before its row is quantized, and its products are added afterwards.
"""

from typing import NamedTuple

import numpy as np
import torch

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.vectors import LANES, load, multiply_add, store
from heddle.core.weights.grouped import Weight, dequantized

SAMPLED_ROWS = 32  # of each part
# By the activations' bits: a column is kept apart if its group's median column is this many times as large.
SMALLNESS = {8: 8, 16: 64}
MAX_COLUMNS = 8  # of one matrix. Each costs about as much as 30 others.


class FloatColumns(NamedTuple):
    """Of a stack of matrices."""

    masks: np.ndarray  # [matrix, input]: 0 for these columns, and otherwise 1
    starts: np.ndarray  # each matrix's first column, and then the end of the last
    inputs: np.ndarray  # each column's
    weights: np.ndarray  # [column, output]


def find(
    matrices: list[list[Weight]], group_size: int, activation_bits: int, column_scales: torch.Tensor | None = None
) -> FloatColumns | None:
    """Each matrix is given as its parts, with their columns as in the panels, and divided by any `column_scales`."""
    chosen = [_small_columns(parts, group_size, SMALLNESS[activation_bits]) for parts in matrices]
    if not any(chosen):
        return None
    outputs = sum(part.shape[0] for part in matrices[0])
    masks = np.ones((len(matrices), row_words(matrices[0][0].shape[1])), np.float32)
    starts = np.cumsum([0, *map(len, chosen)])
    weights = np.zeros((starts[-1], row_words(outputs)), np.float32)
    for matrix, (parts, columns) in enumerate(zip(matrices, chosen, strict=True)):
        masks[matrix, columns] = 0
        for index, column in enumerate(columns, starts[matrix]):
            values = torch.cat([dequantized(part[:, column : column + 1])[:, 0] for part in parts])
            weights[index, :outputs] = values if column_scales is None else values * column_scales[matrix, column]
    return FloatColumns(masks, starts, np.array([column for each in chosen for column in each]), weights)


def _small_columns(parts: list[Weight], group_size: int, smallness: int) -> list[int]:
    """The sizes of whole rows do not count, and neither do those of whole groups, which have their own scales."""
    rows = torch.cat([dequantized(part[:: max(1, part.shape[0] // SAMPLED_ROWS), :]) for part in parts]).abs_()
    sizes = (rows / rows.mean(1, keepdim=True)).nansum(0).view(-1, group_size)
    shares = (sizes / sizes.median(1, keepdim=True).values).nan_to_num_(1).flatten()
    smallest = shares.topk(MAX_COLUMNS, largest=False)
    return smallest.indices[smallest.values < 1 / smallness].tolist() if len(rows) >= SAMPLED_ROWS else []


@Kernel
def add_products(
    row: int,
    thread: int,
    starts: Ints,
    inputs: Ints,
    weights: Floats,
    row_matrices: Ints,
    x: Floats,
    width: int,
    out: Floats,
    outputs: int,
) -> None:
    out_row = out + row * row_words(outputs)
    for column in range(starts[row_matrices[row]], starts[row_matrices[row] + 1]):
        activation = x[row * row_words(width) + inputs[column]]
        values = weights + column * row_words(outputs)
        for i in range(0, outputs, LANES):
            store(out_row + i, multiply_add(load(values + i), activation, load(out_row + i)))
