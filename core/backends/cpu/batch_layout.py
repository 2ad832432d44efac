"""Puts a batch where the recorded entries look for it."""

import bisect

import numpy as np

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.backends.cpu.buffers import Count, Routes
from heddle.core.backends.cpu.kv_cache import BLOCK, BLOCK_WORDS, LENGTH, PAGES
from heddle.core.backends.cpu.linear import TILE_ROWS

Block = tuple[int, int, int, int, int]


class AttentionTasks:
    """A step's blocks, and their bundles, as `attention.attend` reads them."""

    def __init__(self, most: int, share: int, tables: np.ndarray) -> None:
        self.count, self.bundles = np.zeros(1, np.int64), np.zeros(most + 2, np.int64)
        self.fields, self._tallest, self._tables = np.zeros(most * BLOCK_WORDS, np.int64), TILE_ROWS // share, tables

    def set(self, blocks: list[Block]) -> None:
        families: dict[int, list[Block]] = {}
        for block in blocks:
            families.setdefault(self._tables.item(block[PAGES]), []).append(block)
        words: list[int] = []
        starts = []
        for family in families.values():
            room = 0
            for block in family:
                if block[LENGTH] > room:
                    starts.append(len(words) // BLOCK_WORDS)
                    room = self._tallest
                room -= block[LENGTH]
                words += block
        self.count[0], self.fields[: len(words)] = len(blocks), words
        self.bundles[: len(starts) + 2] = len(starts), *starts, len(blocks)


class BatchLayout:
    def __init__(self, capacity: Capacity, share: int, encodes: bool) -> None:
        """`share` is the number of query heads to a key head."""
        self.tables, self._encodes = BlockTables(capacity), encodes
        self.all, self.logit_indices = Count(capacity.rows), Count(capacity.rows)
        self.tokens, self.places, self.wanted_rows = np.zeros((3, capacity.rows), np.int64)
        self.blocks, self.wanted_blocks = (AttentionTasks(capacity.rows, share, self.tables.pages) for _ in range(2))
        self.adapters: dict[Count, Routes] = {}

    def describe(self, batch: Batch) -> None:
        """Its new pages have to be in the tables."""
        blocks, wanted_blocks, row = [], [], 0
        for slot, position, length in batch.spans:
            end = position + length
            while position < end:
                size = min(end - position, BLOCK - position % BLOCK)
                blocks.append((row, size, position, slot * self.tables.pages.shape[1], end if self._encodes else 0))
                if bisect.bisect_left(batch.logit_indices, row) < bisect.bisect_left(batch.logit_indices, row + size):
                    wanted_blocks.append(blocks[-1])
                row, position = row + size, position + size
        self.blocks.set(blocks)
        self.wanted_blocks.set(wanted_blocks)
        self.tokens[: len(batch.tokens)] = batch.tokens
        self.places[: len(batch.places)] = batch.places
        for count, routes in self.adapters.items():
            choices = np.array(batch.adapters or [-1] * len(batch.tokens))
            choices = choices if count is self.all else choices[batch.logit_indices]
            routes.choices[: len(choices)] = choices
        self.wanted_rows[: len(batch.logit_indices)] = batch.logit_indices
        self.all.set(len(batch.tokens))
        self.logit_indices.set(len(batch.logit_indices))
