"""The buffers in which recorded kernel calls find a step's activations, row counts and routes."""

import weakref
from collections import defaultdict

import numpy as np
import torch

from heddle.core.backends.cpu.linear import GROUP_ROWS, GROUP_WORDS, quantized_words, row_words
from heddle.core.backends.cpu.memory import Arena, padded
from heddle.core.backends.cpu.rowwise import BITS, KEEPS_FLOATS, Quantization


class RowCount:
    """How many rows this step has, and how they are cut into row groups, laid out as `linear.locate` reads them."""

    def __init__(self, max_rows: int, matrices: int = 1) -> None:
        self.max_rows = max_rows
        max_groups = max_rows // GROUP_ROWS + 1 + matrices
        self.rows = np.zeros(2 + GROUP_WORDS * max_groups, np.int64)  # the number of rows, and then `groups`
        self.groups = self.rows[1:]  # the number of row groups, and then each one's fields
        self.row_matrices = np.zeros(max_rows, np.int64)  # each row's matrix, where it is multiplied by a stack

    def set(self, rows: int) -> None:
        groups = -(-rows // GROUP_ROWS)
        if groups > 1:  # an even number lets each of two threads multiply the rows that it has just written
            groups = padded(groups, 2)
        fields = [word for at in range(groups) for word in (rows * at // groups, rows * (at + 1) // groups, 0)]
        self.rows[: 2 + len(fields)] = rows, groups, *fields


class Buffer:
    """Rows of activations, with room for them both as floats and quantized for a matmul.

    Some kernels can write either form or both. Which are needed is known only when the rows' readers are recorded, so
    the readers note it in the writer's options, which the kernel reads at each replay.
    """

    def __init__(self, count: RowCount, width: int, floats: np.ndarray, quantized: np.ndarray) -> None:
        self.count = count
        self.width = width
        self.quantized = quantized
        self.quantization = Quantization()  # of what `quantized` holds
        self._floats = floats
        self._writer_options: np.ndarray | None = None

    @property
    def floats(self) -> np.ndarray:
        """The rows as floats. Asking for them tells their writer to keep them."""
        self.keep_floats()
        return self._floats

    def keep_floats(self) -> None:
        if self._writer_options is not None:
            self._writer_options[KEEPS_FLOATS] = True

    def as_output(self) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """The output arguments of a kernel that can quantize its rows, and writes only what later calls ask for."""
        self._writer_options = Quantization().options(keeps_floats=False)
        return self.width, self._floats, self.quantized, self._writer_options

    def request_quantized(self, quantization: Quantization) -> bool:
        """Ask the rows' writer to quantize them too. Returns whether they will be there with no further call."""
        if self._writer_options is not None and not self._writer_options[BITS]:
            self._writer_options[:] = quantization.options(self._writer_options[KEEPS_FLOATS])
            self.quantization = quantization
        return self.quantization == quantization

    def for_update(self) -> np.ndarray:
        """The floats, for a call that changes them in place and so outdates the quantized rows."""
        floats = self.floats
        self._writer_options = None
        self.quantization = Quantization()
        return floats

    def view(self) -> "Buffer":
        """An alias for Python to use between segments. Holding the buffer itself would keep its memory from reuse."""
        return Buffer(self.count, self.width, self.floats, self.quantized)

    def tensor(self, rows: int | None = None) -> torch.Tensor:
        """A view of the first `rows`, or of all that the step has."""
        return torch.from_numpy(self.floats[: self.count.rows[0] if rows is None else rows, : self.width])


class BufferPool:
    """Hands out buffers while a model is recorded, and reuses a buffer's memory once the model has let go of it."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._free: defaultdict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def take(self, count: RowCount, width: int) -> Buffer:
        free = self._free[count.max_rows, width]
        if not free:
            floats = self._arena.zeros((count.max_rows, row_words(width)), np.float32)
            quantized = self._arena.zeros((count.max_rows, quantized_words(width)), np.uint32)
            free.append((floats, quantized))
        memory = free.pop()
        buffer = Buffer(count, width, *memory)
        weakref.finalize(buffer, free.append, memory)
        return buffer


class Routes:
    """Each row's `top_k` choices from a stack of matrices, and the rows sorted by matrix, as `routing.py` uses them."""

    def __init__(self, count: RowCount, top_k: int, matrices: int) -> None:
        self.count = count
        self.top_k = top_k
        max_choices = count.max_rows * top_k
        self.sorted_count = RowCount(max_choices, matrices)
        self.choices = np.zeros(max_choices, np.int64)  # the matrix of each choice, or -1
        self.weights = np.ones(max_choices, np.float32)  # the routing weight of each choice
        self.destinations = np.zeros(max_choices, np.int64)  # the sorted row of each choice
        self.sources = np.zeros(max_choices, np.int64)  # the original row of each sorted row
        self.tally = np.zeros(matrices, np.int64)  # scratch for the counting sort
