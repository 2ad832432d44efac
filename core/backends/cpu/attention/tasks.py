"""Divides a step's attention into tasks, so that many threads can work on one token of one KV head.

A bundle is a query block, or several short ones whose sequences share pages. A job is some of a bundle's partitions for
some of the query heads of a KV head, and a task is a job for one KV head. No division changes a bit of the result.
"""

from typing import NamedTuple

import numpy as np

from heddle.core.backends.cpu.attention.kv_cache import (
    ADAPTER,
    BLOCK_WORDS,
    FIRST_ROW,
    LENGTH,
    POSITION,
    QUERY_BLOCK,
    TABLE_START,
    QueryBlock,
)
from heddle.core.backends.cpu.attention.softmax import partition_size
from heddle.core.backends.cpu.linear import TILE_ROWS, row_words
from heddle.core.plan import PAGE_SIZE

MAX_JOB_ROWS = 256  # a row is one query head of one token
TASKS_PER_THREAD = 4  # with as many, a thread that is done first waits for little
# Room for the sums of partitions that are merged afterwards. It takes memory only as it is written.
PARTIAL_WORDS = 2**24

# A job's fields: its first block and their number, its first head and their number, and its positions. Where other jobs
# have the other partitions, PARTIALS is where its first one's sums go: [partition, token, head]. Otherwise it is -1.
FIRST_BLOCK, MEMBERS, FIRST_HEAD, HEADS, BEGIN, END, PARTIALS, JOB_WORDS = range(8)
# A merge is for one token. Its fields: its row and its adapter, where its first sums are, the step to its next ones,
# and their number.
MERGE_ROW, MERGE_ADAPTER, MERGE_PARTIALS, MERGE_STRIDE, MERGE_PARTITIONS, MERGE_WORDS = range(6)


class TaskShape(NamedTuple):
    """Layers that agree in these have the same tasks."""

    kv_heads: int
    queries_per_kv: int
    dim: int
    value_dim: int
    window: int
    two_way_images: bool = False


class _Bundle(NamedTuple):
    first_block: int
    blocks: list[QueryBlock]
    tokens: int
    begin: int  # the start of the first partition that it attends to
    end: int


class Tasks:
    """The arrays that the kernels read. `jobs` and `merges` each begin with their number."""

    def __init__(self, shape: TaskShape, block_tables: np.ndarray, max_rows: int, threads: int) -> None:
        self._shape = shape
        self._block_tables = block_tables
        self._partition = partition_size(shape.dim)
        self._wanted_jobs = -(-TASKS_PER_THREAD * threads // shape.kv_heads) if threads > 1 else 1
        max_jobs = 2 * (max_rows + self._wanted_jobs) * self._min_head_slices(QUERY_BLOCK)
        self.blocks = np.zeros(max_rows * BLOCK_WORDS, np.int64)
        self.jobs = np.zeros(1 + max_jobs * JOB_WORDS, np.int64)
        self.merges = np.zeros(1 + max_rows * MERGE_WORDS, np.int64)

    def set(self, blocks: list[QueryBlock]) -> None:
        bundles = self._bundled(blocks)
        costs = [bundle.tokens * (bundle.end - bundle.begin) for bundle in bundles]
        total_cost = sum(costs)
        jobs: list[int] = []
        merges: list[int] = []
        used = 0  # of the PARTIAL_WORDS
        for bundle, cost in zip(bundles, costs, strict=True):
            used += self._divide(bundle, -(-cost * self._wanted_jobs // total_cost), used, jobs, merges)
        fields = [word for bundle in bundles for block in bundle.blocks for word in block]
        self.blocks[: len(fields)] = fields
        self.jobs[: 1 + len(jobs)] = len(jobs) // JOB_WORDS, *jobs
        self.merges[: 1 + len(merges)] = len(merges) // MERGE_WORDS, *merges

    def _bundled(self, blocks: list[QueryBlock]) -> list[_Bundle]:
        """Blocks whose windows begin with the same page are bundled, as many as fit into one tile."""
        by_first_page: dict[int, list[tuple[QueryBlock, int]]] = {}
        for block in blocks:
            begin = max(0, block[POSITION] + 1 - self._shape.window)
            page = self._block_tables.item(block[TABLE_START] + begin // PAGE_SIZE)
            by_first_page.setdefault(page, []).append((block, begin - begin % self._partition))
        max_tokens = TILE_ROWS // self._shape.queries_per_kv
        bundles: list[_Bundle] = []
        count = 0
        for sharing in by_first_page.values():
            for index, (block, begin) in enumerate(sharing):
                _, length, position, _, two_way_end, _ = block
                end = max(two_way_end, position + length)
                if index and bundles[-1].tokens + length <= max_tokens:
                    first, others, tokens, _, others_end = bundles[-1]
                    bundles[-1] = _Bundle(first, [*others, block], tokens + length, begin, max(end, others_end))
                else:
                    bundles.append(_Bundle(count, [block], length, begin, end))
                count += 1
        return bundles

    def _divide(self, bundle: _Bundle, pieces: int, partials: int, jobs: list[int], merges: list[int]) -> int:
        """Add about `pieces` jobs for the bundle, and return how many words their sums take from `partials` on.

        It is divided by positions first, since jobs that have different heads each read the same pages.
        """
        first_block, blocks, tokens, begin, end = bundle
        heads = self._shape.queries_per_kv
        slices = self._min_head_slices(tokens)
        if pieces == slices == 1:
            jobs += first_block, len(blocks), 0, heads, begin, end, -1
            return 0
        partitions = -(-(end - begin) // self._partition)
        token_words = self._shape.kv_heads * heads * row_words(self._shape.value_dim)
        stride = tokens * token_words
        runs = min(-(-pieces // slices), partitions) if partials + partitions * stride <= PARTIAL_WORDS else 1
        slices = max(slices, min(pieces // runs, -(-heads * tokens // TILE_ROWS), heads))
        for run in range(runs):
            first, last = partitions * run // runs, partitions * (run + 1) // runs
            positions = begin + first * self._partition, min(end, begin + last * self._partition)
            place = partials + first * stride if runs > 1 else -1
            for index in range(slices):
                low, high = heads * index // slices, heads * (index + 1) // slices
                jobs += first_block, len(blocks), low, high - low, *positions, place
        if runs == 1:
            return 0
        rows = ((block[FIRST_ROW] + token, block[ADAPTER]) for block in blocks for token in range(block[LENGTH]))
        for token, row in enumerate(rows):
            merges += *row, partials + token * token_words, stride, partitions
        return partitions * stride

    def _min_head_slices(self, tokens: int) -> int:
        return -(-self._shape.queries_per_kv // (MAX_JOB_ROWS // tokens))
