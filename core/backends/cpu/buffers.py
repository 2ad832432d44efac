"""Where recorded entries find a step's rows, and how many there are."""

import numpy as np
import torch

from heddle.core.backends.cpu import linear
from heddle.core.backends.cpu.memory import padded
from heddle.core.backends.cpu.rowwise import KEEPS_FLOATS, NEEDS, STAGED_BITS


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
        self.count, self.width, self._floats, self.staged = count, width, floats, staged
        self.staged_bits = 0  # until the staged rows hold these floats
        self._needs: np.ndarray | None = None  # that the kernel which writes the rows will read

    @property
    def floats(self) -> np.ndarray:
        if self._needs is not None:
            self._needs[KEEPS_FLOATS] = True
        return self._floats

    def as_output(self) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """For a kernel that can stage its rows. It leaves only what later entries ask for."""
        self._needs = np.zeros(NEEDS, np.int64)
        return self.width, self._floats, self.staged, self._needs

    def stage_early(self, bits: int) -> bool:
        """Whether the staged rows will be there with no further entry."""
        if self._needs is not None and not self._needs[STAGED_BITS]:
            self._needs[STAGED_BITS] = self.staged_bits = bits
        return self.staged_bits == bits

    def changed(self) -> np.ndarray:
        """The floats, for an entry that writes them again."""
        floats, self._needs, self.staged_bits = self.floats, None, 0
        return floats

    def view(self) -> "Buffer":
        """For Python to use between segments. Holding the buffer itself would keep its memory from reuse."""
        return Buffer(self.count, self.width, self.floats, self.staged)

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.floats[: self.count.rows[0], : self.width])


class Routes:
    """Each row's `chosen` matrices of a stack, and the rows sorted by matrix, as `routing.py` lays them out."""

    def __init__(self, rows: Count, chosen: int, matrices: int) -> None:
        self.rows, self.chosen, self.sorted = rows, chosen, Count(rows.most * chosen, matrices)
        self.choices, self.sources, self.places = np.zeros((3, self.sorted.most), np.int64)
        self.shares, self.tally = np.ones(self.sorted.most, np.float32), np.zeros(matrices, np.int64)
