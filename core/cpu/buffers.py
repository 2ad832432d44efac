"""Where recorded entries find a step's rows, and how many there are."""

import numpy as np
import torch

from heddle.core.cpu import attention, linear
from heddle.core.cpu.memory import padded


class Count:
    """How many rows there are in this step, and their groups, laid out as `linear.multiply` reads them."""

    def __init__(self, most: int, matrices: int = 1) -> None:
        self.most = most
        self.rows = np.zeros(2 + linear.GROUP_WORDS * (most // linear.GROUP_ROWS + 1 + matrices), np.int64)
        self.groups = self.rows[1:]

    def set(self, rows: int) -> None:
        groups = -(-rows // linear.GROUP_ROWS)
        # An even number lets two threads each multiply the rows that it has just written.
        groups = groups if groups == 1 else padded(groups, 2)
        fields = [word for at in range(groups) for word in (rows * at // groups, rows * (at + 1) // groups, 0)]
        self.rows[: 2 + len(fields)] = rows, groups, *fields


class Buffer:
    """Rows of activations. The memory goes back to the recorder when the model lets go of this object."""

    def __init__(self, count: Count, width: int, floats: np.ndarray, staged: np.ndarray) -> None:
        self.count, self.width, self.floats, self.staged = count, width, floats, staged
        self.is_staged = False

    def view(self) -> "Buffer":
        """For Python to use between segments. Holding the buffer itself would keep its memory from reuse."""
        return Buffer(self.count, self.width, self.floats, self.staged)

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.floats[: self.count.rows[0], : self.width])


class Blocks:
    """The blocks of this step, where the attention kernels can read them."""

    def __init__(self, most: int) -> None:
        self.count, self.fields = np.zeros(1, np.int64), np.zeros((most, attention.BLOCK_WORDS), np.int64)

    def set(self, blocks: list[tuple[int, int, int, int, int]]) -> None:
        self.count[0] = len(blocks)
        self.fields.reshape(-1)[: len(blocks) * attention.BLOCK_WORDS] = [word for block in blocks for word in block]


class Routes:
    """Each row's `chosen` matrices of a stack, and the rows sorted by matrix, as `routing.py` lays them out."""

    def __init__(self, rows: Count, chosen: int, matrices: int) -> None:
        self.rows, self.chosen, self.sorted = rows, chosen, Count(rows.most * chosen, matrices)
        self.choices, self.sources, self.places = np.zeros((3, self.sorted.most), np.int64)
        self.shares, self.tally = np.ones(self.sorted.most, np.float32), np.zeros(matrices, np.int64)
