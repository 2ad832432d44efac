"""Writes a batch into the GPU buffer that the captured kernels read, with one copy for each step."""

from typing import NamedTuple

import numpy as np
import torch

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.backends.cuda.attention import MERGE_WORDS, PARTITION, TASK_WORDS
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.plan import PAGE_SIZE

# A partial is one token's attention over one partition. A step that would need more leaves some of its tasks unsplit.
MAX_PARTIALS = 4096


class _HostFields(NamedTuple):
    """The buffer's fields, in order. The tasks are last, so that their unused end need not be copied."""

    counts: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    pages: np.ndarray  # -1 for a row of padding
    logit_indices: np.ndarray
    position_ids: np.ndarray
    adapters: np.ndarray
    logit_adapters: np.ndarray
    merges: np.ndarray
    tasks: np.ndarray


class BatchLayout:
    def __init__(self, gpu: Gpu, capacity: Capacity, task_tokens: int, enough_tasks: int, causal: bool) -> None:
        """An attention task has up to `task_tokens`. With `enough_tasks`, the GPU is full without splitting prefill."""
        self._gpu = gpu
        self._task_tokens = task_tokens
        self._enough_tasks = enough_tasks
        self._causal = causal
        self._tables = BlockTables(capacity)
        self.block_tables = gpu.upload(self._tables.pages.astype(np.int32).ravel())
        rows = -(-capacity.rows // 4) * 4  # kernels are compiled for addresses that are multiples of 16
        sizes = [4, *[rows] * 7, rows * MERGE_WORDS.value, (rows + MAX_PARTIALS) * TASK_WORDS.value]
        self._host = np.zeros(sum(sizes), np.int32)
        self._fields = _HostFields(*np.split(self._host, np.cumsum(sizes[:-1])))
        self._device = gpu.upload(self._host)
        self.counts, self.tokens, self.positions, self.pages, self.logit_indices, *rest = self._device.split(sizes)
        self.position_ids, self.adapters, self.logit_adapters, self.merges, self.tasks = rest
        self.sampled = torch.zeros_like(self.tokens)  # the token of each logit row of the last step

    def prepare(self, batch: Batch) -> None:
        self._extend_tables(batch)
        slots, starts, lengths = np.array(batch.spans, np.int64).reshape(-1, 3).T
        span, offset = _numbered(lengths)
        slot = slots[span]
        position = starts[span] + offset
        self._write_rows(batch, slot, position)

        # A task's tokens begin with their span, or at a multiple of `task_tokens`.
        firsts = np.flatnonzero((offset == 0) | (position % self._task_tokens == 0))
        token_counts = np.diff(firsts, append=len(span))
        table_starts = slot[firsts] * self._tables.pages.shape[1]
        text_lengths = np.zeros_like(firsts) if self._causal else lengths[span[firsts]]
        tasks, merges = self._plan_attention(firsts, token_counts, position[firsts], table_starts, text_lengths)
        fields = self._fields
        fields.counts[1:] = np.count_nonzero(tasks[:, 1] > 1), len(tasks), len(merges)
        fields.tasks[: tasks.size] = tasks.ravel()
        fields.merges[: merges.size] = merges.ravel()

        used = len(self._host) - len(fields.tasks) + tasks.size
        self._gpu.upload(self._host[:used], self._device[:used])

    def _write_rows(self, batch: Batch, slot: np.ndarray, position: np.ndarray) -> None:
        """Fill in the fields that have an entry for each row, and mark the rows beyond as padding."""
        fields = self._fields
        rows = len(position)
        logit_rows = len(batch.logit_indices)
        fields.tokens[:rows] = batch.tokens
        fields.tokens[rows:] = 0
        fields.positions[:rows] = position
        fields.pages[:rows] = self._tables.pages[slot, position // PAGE_SIZE]
        fields.pages[rows:] = -1
        fields.logit_indices[:logit_rows] = batch.logit_indices
        fields.logit_indices[logit_rows:] = 0
        fields.position_ids[: len(batch.position_ids)] = batch.position_ids
        fields.adapters[:] = -1
        fields.logit_adapters[:] = -1
        if batch.adapters:
            fields.adapters[:rows] = batch.adapters
            fields.logit_adapters[:logit_rows] = fields.adapters[batch.logit_indices]

    def _extend_tables(self, batch: Batch) -> None:
        self._tables.extend(batch)
        width = self._tables.pages.shape[1]
        indices = [slot * width + first + index for slot, first, pages in batch.pages for index in range(len(pages))]
        if indices:
            where, pages = self._gpu.upload(np.array([indices, self._tables.pages.ravel()[indices]], np.int32))
            self.block_tables[where] = pages

    def _plan_attention(
        self, row: np.ndarray, rows: np.ndarray, position: np.ndarray, table_start: np.ndarray, text_length: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Attention's tasks and merges, as `attention.py` lays them out. Each argument has an entry for each group.

        A group of tokens is one task, or is split into a task for each partition of its context.
        """
        end = np.maximum(position + rows, text_length)
        partitions = -(-end // PARTITION.value)
        worth_splitting = (partitions > 1) & ((rows == 1) | (len(row) < self._enough_tasks))
        partials = worth_splitting * rows * partitions
        longest_first = np.argsort(-end)  # the longest contexts get the partials first
        taken = np.empty_like(partials)
        taken[longest_first] = partials[longest_first].cumsum()
        split = worth_splitting & (taken <= MAX_PARTIALS)
        first_partial = taken - partials

        group, partition = _numbered(np.where(split, partitions, 1))
        begin = partition * PARTITION.value
        stop = np.where(split[group], np.minimum(begin + PARTITION.value, end[group]), end[group])
        partial = np.where(split[group], first_partial[group] + partition * rows[group], -1)
        tasks = np.stack(
            [row[group], rows[group], position[group], table_start[group], begin, stop, partial, text_length[group]], 1
        )
        # Prefill goes before decode, and of each the short tasks go last, to fill gaps.
        tasks = tasks[np.lexsort([begin - stop, rows[group] == 1])]

        group, token = _numbered(split * rows)
        merges = np.stack([row[group] + token, first_partial[group] + token, rows[group], partitions[group]], 1)
        return tasks, merges


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, end to end: each member's group, and its index in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
