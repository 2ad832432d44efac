"""Keeps a matrix's smallest columns apart, to be multiplied in float32.

A checkpoint is free to make a channel's activations a thousand times larger, and its column of weights as much smaller.
In 8 bits, that activation would leave nothing of the others in its group. Codes cannot be rescaled as `balance.py`
rescales floats, so the channel is masked out before its row is quantized, and its products are added afterwards.
"""

from typing import NamedTuple

import numpy as np
import torch

from heddle.core.backends.cpu.blocks.activations import GROUP
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.vectors import LANES, load, multiply_add, store
from heddle.core.weights.blocks import Blocks
from heddle.core.weights.grouped import dequantized

SAMPLED_ROWS = 32  # of each part
SMALLNESS = 8  # a column is kept apart if its group's median column is this many times as large
MAX_COLUMNS = 8  # of one matrix. Each costs about as much as 30 others.


class FloatColumns(NamedTuple):
    """Of a stack of matrices."""

    masks: np.ndarray  # [matrix, input]: 0 for these columns, and otherwise 1
    starts: np.ndarray  # each matrix's first column, and then the end of the last
    inputs: np.ndarray  # each column's
    weights: np.ndarray  # [column, output]


def float_columns(matrices: list[list[Blocks]]) -> FloatColumns | None:
    """Each matrix is given as its parts. An input is a place among the values of a row's blocks."""
    matrices = [[Blocks.of(part.data, part.format) for part in parts] for parts in matrices]
    chosen = list(map(_small_columns, matrices))
    if not any(chosen):
        return None
    outputs = sum(part.shape[0] for part in matrices[0])
    masks = np.ones((len(matrices), row_words(matrices[0][0].shape[1])), np.float32)
    starts = np.cumsum([0, *map(len, chosen)])
    weights = np.zeros((starts[-1], row_words(outputs)), np.float32)
    for parts, columns, mask, start in zip(matrices, chosen, masks, starts, strict=False):
        mask[columns] = 0
        for index, column in enumerate(columns, start):
            weights[index, :outputs] = torch.cat([dequantized(part[:, column : column + 1])[:, 0] for part in parts])
    return FloatColumns(masks, starts, np.array([column for each in chosen for column in each]), weights)


def _small_columns(parts: list[Blocks]) -> list[int]:
    """The sizes of whole rows do not count, and neither do those of whole groups, which have their own scales."""
    rows = torch.cat([dequantized(part[:: max(1, part.shape[0] // SAMPLED_ROWS), :]) for part in parts]).abs_()
    sizes = (rows / rows.mean(1, keepdim=True)).nansum(0).view(-1, GROUP)
    shares = (sizes / sizes.median(1, keepdim=True).values).nan_to_num_(1).flatten()
    smallest = shares.topk(MAX_COLUMNS, largest=False)
    return smallest.indices[smallest.values < 1 / SMALLNESS].tolist() if len(rows) >= SAMPLED_ROWS else []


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
