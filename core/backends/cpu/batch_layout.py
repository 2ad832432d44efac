"""Writes a batch into the arrays that the recorded kernel calls read."""

from bisect import bisect_left

import numpy as np

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.backends.cpu.buffers import Routes, RowCount
from heddle.core.backends.cpu.kv_cache import BLOCK_WORDS, LENGTH, QUERY_BLOCK, TABLE_START
from heddle.core.backends.cpu.linear import TILE_ROWS
from heddle.core.plan import CacheGroups

QueryBlock = tuple[int, int, int, int, int]  # the fields that `kv_cache.py` lists


class QueryBlocks:
    """A step's query blocks and their bundles, as `attention.attend` reads them."""

    def __init__(self, max_blocks: int, queries_per_kv: int, block_tables: np.ndarray) -> None:
        self.count = np.zeros(1, np.int64)
        self.fields = np.zeros(max_blocks * BLOCK_WORDS, np.int64)
        self.bundles = np.zeros(max_blocks + 2, np.int64)
        self._bundle_tokens = TILE_ROWS // queries_per_kv
        self._block_tables = block_tables

    def set(self, blocks: list[QueryBlock]) -> None:
        """Blocks whose sequences begin with the same page are bundled, as many as fit into one tile."""
        by_first_page: dict[int, list[QueryBlock]] = {}
        for block in blocks:
            by_first_page.setdefault(self._block_tables.item(block[TABLE_START]), []).append(block)
        words: list[int] = []
        starts = []
        for sharing in by_first_page.values():
            room = 0
            for block in sharing:
                if block[LENGTH] > room:
                    starts.append(len(words) // BLOCK_WORDS)
                    room = self._bundle_tokens
                room -= block[LENGTH]
                words += block
        self.count[0] = len(blocks)
        self.fields[: len(words)] = words
        self.bundles[: len(starts) + 2] = len(starts), *starts, len(blocks)


class BatchLayout:
    def __init__(self, capacity: Capacity, groups: CacheGroups, queries_per_kv: int, is_encoder: bool) -> None:
        self._is_encoder = is_encoder
        self.block_tables = BlockTables(capacity, groups)
        self.token_count = RowCount(capacity.rows)
        self.logit_count = RowCount(capacity.rows)
        self.tokens, self.position_ids, self.logit_indices = np.zeros((3, capacity.rows), np.int64)
        self.logit_rows = np.zeros(capacity.rows, np.int64)  # for each row, its index among the logit rows, or -1
        self.blocks = QueryBlocks(capacity.rows, queries_per_kv, self.block_tables.pages)
        self.logit_blocks = QueryBlocks(capacity.rows, queries_per_kv, self.block_tables.pages)
        self.adapter_routes: dict[RowCount, Routes] = {}  # for all rows, and for the logit rows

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
        blocks = []
        logit_blocks = []  # those that hold a logit row
        row = 0
        for slot, position, length in batch.spans:
            end = position + length
            table_start = slot * self.block_tables.pages.shape[2]
            text_length = end if self._is_encoder else 0
            while position < end:
                size = min(end - position, QUERY_BLOCK - position % QUERY_BLOCK)
                blocks.append((row, size, position, table_start, text_length))
                if bisect_left(batch.logit_indices, row) < bisect_left(batch.logit_indices, row + size):
                    logit_blocks.append(blocks[-1])
                row += size
                position += size
        self.blocks.set(blocks)
        self.logit_blocks.set(logit_blocks)

    def _set_adapters(self, batch: Batch) -> None:
        for count, routes in self.adapter_routes.items():
            choices = np.array(batch.adapters or [-1] * len(batch.tokens))
            if count is not self.token_count:
                choices = choices[batch.logit_indices]
            routes.choices[: len(choices)] = choices
