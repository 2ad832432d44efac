"""Keeps the recurrent layers' inputs for draft tokens, which a state takes in only once they have been accepted."""

from collections.abc import Callable

import numpy as np
import torch

from heddle.core.backends.base import MAX_KEPT_INPUTS, Batch, Capacity
from heddle.core.backends.cuda.gpu import Gpu

NO_RING = 0  # the row that takes the inputs that are not kept


class InputRings:
    """The kernels see each span from where its state is: the kept inputs, and then the step's own rows.

    A slot holds one of the rings only while its state lags.
    """

    def __init__(self, gpu: Gpu, capacity: Capacity, count: int) -> None:
        self._gpu = gpu
        self.rows = count * MAX_KEPT_INPUTS
        self._free = list(range(NO_RING + 1, self.rows, MAX_KEPT_INPUTS))  # each ring's first row
        self._held: dict[int, int] = {}
        # For each row that the kernels see: the step's row, and the rings' row that replaces it.
        self._sources = gpu.upload(np.zeros((capacity.rows + self.rows, 2), np.int64))
        # For each of the step's rows: the kernels' row, and the rings' row that keeps it.
        self._targets = gpu.upload(np.zeros((capacity.rows, 2), np.int64))

    def allocate(self, width: int) -> torch.Tensor:
        """One layer's rings."""
        return self._gpu.empty(1 + self.rows, width, dtype=torch.float32)

    def prepare(self, batch: Batch) -> None:
        sources = np.zeros(self._sources.shape, np.int64)
        targets = np.zeros(self._targets.shape, np.int64)
        rows = iter(range(len(targets)))
        kernel_rows = iter(range(len(sources)))
        caught_up = []
        for span in batch.spans:
            begin, end, _ = batch.state_update(span)
            stop = span.start + span.length
            for position, kernel_row in zip(range(begin, stop), kernel_rows, strict=False):
                if position < span.start:
                    sources[kernel_row] = 0, self._ring_row(span.slot, position)
                    continue
                row = next(rows)
                sources[kernel_row] = row, NO_RING
                targets[row] = kernel_row, self._ring_row(span.slot, position) if position >= end else NO_RING
            if end == stop and span.slot in self._held:
                caught_up.append(span.slot)
        self._free += map(self._held.pop, caught_up)
        self._gpu.upload(sources, self._sources)
        self._gpu.upload(targets, self._targets)

    def run(self, rings: torch.Tensor, operation: Callable[..., torch.Tensor], *parts: torch.Tensor) -> torch.Tensor:
        """`operation(*parts)`, with each span's kept inputs before it. Only the step's own rows are returned."""
        inputs = torch.cat(parts, 1)
        rows, ring_rows = self._sources[: len(inputs) + self.rows].unbind(1)
        extended = torch.where((ring_rows == NO_RING)[:, None], inputs[rows], rings[ring_rows])
        kernel_rows, keeping_rows = self._targets[: len(inputs)].unbind(1)
        rings.index_copy_(0, keeping_rows, inputs)
        extended_parts = extended.split([part.shape[1] for part in parts], 1)
        return operation(*(part.contiguous() for part in extended_parts))[kernel_rows]

    def _ring_row(self, slot: int, position: int) -> int:
        if slot not in self._held:
            assert self._free, "more states lag than there are rings"
            self._held[slot] = self._free.pop()
        return self._held[slot] + position % MAX_KEPT_INPUTS
