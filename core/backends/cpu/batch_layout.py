"""Writes a batch into the arrays that the recorded kernel calls read."""

from bisect import bisect_left

import numpy as np

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.backends.cpu.attention.kv_cache import BLOCK_WORDS, QUERY_BLOCK
from heddle.core.backends.cpu.attention.tasks import Tasks, TaskShape
from heddle.core.backends.cpu.buffers import Routes, RowCount
from heddle.core.plan import CacheGroups


class BatchLayout:
    def __init__(self, capacity: Capacity, groups: CacheGroups, threads: int, is_encoder: bool) -> None:
        self._threads = threads
        self._is_encoder = is_encoder
        self.block_tables = BlockTables(capacity, groups)
        self.token_count = RowCount(capacity.rows)
        self.logit_count = RowCount(capacity.rows)
        self.tokens, self.position_ids, self.logit_indices = np.zeros((3, capacity.rows), np.int64)
        self.logit_rows = np.zeros(capacity.rows, np.int64)  # for each row, its index among the logit rows, or -1
        self.block_count = np.zeros(1, np.int64)
        self.blocks = np.zeros(capacity.rows * BLOCK_WORDS, np.int64)  # the query blocks
        self._tasks: dict[tuple[TaskShape, bool], Tasks] = {}
        self._adapter_routes: dict[RowCount, Routes] = {}  # for all rows, and for the logit rows

    def tasks(self, shape: TaskShape, group: int, only_logit_rows: bool) -> Tasks:
        """Attention's tasks, which each step from now on fills in. Groups with the same window share pages alike."""
        if (shape, only_logit_rows) not in self._tasks:
            tables = self.block_tables.pages[group]
            self._tasks[shape, only_logit_rows] = Tasks(shape, tables, self.token_count.max_rows, self._threads)
        return self._tasks[shape, only_logit_rows]

    def adapter_routes(self, count: RowCount, adapters: int) -> Routes:
        """The rows' LoRA adapters, which each step from now on fills in."""
        if count not in self._adapter_routes:
            self._adapter_routes[count] = Routes(count, 1, adapters)
        return self._adapter_routes[count]

    def prepare(self, batch: Batch) -> None:
        """The batch's new pages must be in the block tables already."""
        self.tokens[: len(batch.tokens)] = batch.tokens
        self.position_ids[: len(batch.position_ids)] = batch.position_ids
        self.logit_indices[: len(batch.logit_indices)] = batch.logit_indices
        self.logit_rows[: len(batch.tokens)] = -1
        self.logit_rows[batch.logit_indices] = range(len(batch.logit_indices))
        self.token_count.set(len(batch.tokens))
        self.logit_count.set(len(batch.logit_indices))
        self._set_query_blocks(batch)
        self._set_adapters(batch)

    def _set_query_blocks(self, batch: Batch) -> None:
        logit_indices = batch.logit_indices
        blocks = []
        logit_blocks = []  # of each block that has logit rows, the part from the first of them to the last
        row = 0
        for slot, position, length in batch.spans:
            end = position + length
            table_start = slot * self.block_tables.pages.shape[2]
            text_length = end if self._is_encoder else 0
            common = table_start, text_length, batch.adapters[row] if batch.adapters and length else -1
            while position < end:
                size = min(end - position, QUERY_BLOCK - position % QUERY_BLOCK)
                blocks.append((row, size, position, *common))
                if wanted := logit_indices[bisect_left(logit_indices, row) : bisect_left(logit_indices, row + size)]:
                    first, last = wanted[0], wanted[-1]
                    logit_blocks.append((first, last + 1 - first, position + first - row, *common))
                row += size
                position += size
        self.block_count[0] = len(blocks)
        self.blocks[: len(blocks) * BLOCK_WORDS] = [word for block in blocks for word in block]
        for (_, only_logit_rows), tasks in self._tasks.items():
            tasks.set(logit_blocks if only_logit_rows else blocks)

    def _set_adapters(self, batch: Batch) -> None:
        for count, routes in self._adapter_routes.items():
            choices = np.array(batch.adapters or [-1] * len(batch.tokens))
            if count is not self.token_count:
                choices = choices[batch.logit_indices]
            routes.choices[: len(choices)] = choices
