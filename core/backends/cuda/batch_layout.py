"""A batch, laid out on the GPU where the recorded kernels look for it. One copy a step carries it there."""

import numpy as np
import torch

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.backends.cuda.attention import FOLD_WORDS, STRETCH, TASK_WORDS
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.plan import PAGE_SIZE

MAX_PARTS = 4096  # sums of one stretch for one token. A step with more leaves some of its tasks whole.


class BatchLayout:
    def __init__(self, gpu: Gpu, capacity: Capacity, task_tokens: int, enough_tasks: int, causal: bool) -> None:
        """A task of one token is narrow. With `enough_tasks`, the GPU is full without splitting a prompt's."""
        self._gpu, self._task_tokens, self._enough_tasks, self._causal = gpu, task_tokens, enough_tasks, causal
        self._tables = BlockTables(capacity)
        self.tables = gpu.upload(self._tables.pages.astype(np.int32).ravel())
        rows = -(-capacity.rows // 4) * 4  # kernels are compiled for addresses that are multiples of 16
        sizes = [4, *[rows] * 7, rows * FOLD_WORDS.value, (rows + MAX_PARTS) * TASK_WORDS.value]
        self._host = np.zeros(sum(sizes), np.int32)
        self._fields, self._device = np.split(self._host, np.cumsum(sizes[:-1])), gpu.upload(self._host)
        self.counts, self.tokens, self.positions, self.pages, self.logit_indices, *rest = self._device.split(sizes)
        self.places, self.adapters, self.wanted_adapters, self.folds, self.tasks = rest
        self.drawn = torch.zeros_like(self.tokens)  # for each wanted row of the last step

    def describe(self, batch: Batch) -> None:
        self._extend_tables(batch)
        counts, tokens, positions, pages, wanted, places, adapters, wanted_adapters, folds, tasks = self._fields
        slots, starts, lengths = np.array(batch.spans, np.int64).reshape(-1, 3).T
        span, offset = _numbered(lengths)
        slot, position, rows = slots[span], starts[span] + offset, len(span)
        tokens[:rows], positions[:rows], pages[:rows] = (
            batch.tokens,
            position,
            self._tables.pages[slot, position // PAGE_SIZE],
        )
        tokens[rows:], pages[rows:] = 0, -1
        wanted[: len(batch.logit_indices)], wanted[len(batch.logit_indices) :] = batch.logit_indices, 0
        places[: len(batch.places)], adapters[:], wanted_adapters[:] = batch.places, -1, -1
        if batch.adapters:
            adapters[:rows] = batch.adapters
            wanted_adapters[: len(batch.logit_indices)] = adapters[batch.logit_indices]
        firsts = np.flatnonzero((offset == 0) | (position % self._task_tokens == 0))
        tables = slot[firsts] * self._tables.pages.shape[1]
        whole = lengths[span[firsts]] * (not self._causal)
        own_tasks, own_folds = self._share_out(firsts, np.diff(firsts, append=rows), position[firsts], tables, whole)
        counts[1:] = np.count_nonzero(own_tasks[:, 1] > 1), len(own_tasks), len(own_folds)
        tasks[: own_tasks.size], folds[: own_folds.size] = own_tasks.ravel(), own_folds.ravel()
        used = len(self._host) - len(tasks) + own_tasks.size
        self._gpu.upload(self._host[:used], self._device[:used])

    def _extend_tables(self, batch: Batch) -> None:
        self._tables.extend(batch)
        width = self._tables.pages.shape[1]
        places = [slot * width + first + index for slot, first, pages in batch.pages for index in range(len(pages))]
        if places:
            where, pages = self._gpu.upload(np.array([places, self._tables.pages.ravel()[places]], np.int32))
            self.tables[where] = pages

    def _share_out(
        self, row: np.ndarray, rows: np.ndarray, position: np.ndarray, table: np.ndarray, whole: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Attention's tasks and folds, for groups of tokens."""
        end = np.maximum(position + rows, whole)
        stretches = -(-end // STRETCH.value)
        worth_it = (stretches > 1) & ((rows == 1) | (len(row) < self._enough_tasks))
        needs, longest_first = worth_it * rows * stretches, np.argsort(-end)
        taken = np.empty_like(needs)
        taken[longest_first] = needs[longest_first].cumsum()
        split, first_part = worth_it & (taken <= MAX_PARTS), taken - needs

        group, stretch = _numbered(np.where(split, stretches, 1))
        begin = stretch * STRETCH.value
        stop = np.where(split[group], np.minimum(begin + STRETCH.value, end[group]), end[group])
        part = np.where(split[group], first_part[group] + stretch * rows[group], -1)
        tasks = np.stack([row[group], rows[group], position[group], table[group], begin, stop, part, whole[group]], 1)
        tasks = tasks[np.lexsort([begin - stop, rows[group] == 1])]  # of each kind, the short ones last, to fill gaps

        group, token = _numbered(split * rows)
        folds = np.stack([row[group] + token, first_part[group] + token, rows[group], stretches[group]], 1)
        return tasks, folds


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, end to end: each member's group, and its place in it."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]
