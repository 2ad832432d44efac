"""Paged attention, for prefill and decode alike. `tasks.py` says what a task is.

The query heads of a task's tokens are the rows of its tiles, so a page of a shared prefix is read once for all of them.
What lies outside a row's own window adds an exact zero, so a row's bits do not depend on its block or its bundle. No
page behind a block's window is read: another sequence may have it by now.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.attention import softmax
from heddle.core.backends.cpu.attention.kv_cache import (
    BLOCK_WORDS,
    FIRST_ROW,
    LENGTH,
    POSITION,
    TABLE_START,
    TEXT_LENGTH,
    layer_at,
    panel_set_words,
)
from heddle.core.backends.cpu.attention.softmax import MASS, MAX_PARTITION, PEAK, partition_size
from heddle.core.backends.cpu.attention.tasks import (
    BEGIN,
    END,
    FIRST_BLOCK,
    FIRST_HEAD,
    HEADS,
    JOB_WORDS,
    MAX_JOB_ROWS,
    MEMBERS,
    MERGE_PARTIALS,
    MERGE_PARTITIONS,
    MERGE_ROW,
    MERGE_STRIDE,
    MERGE_WORDS,
    PARTIALS,
)
from heddle.core.backends.cpu.attention.transpose import values_from_keys
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.linear import TILE_ROWS, row_words
from heddle.core.backends.cpu.primitives import as_ints, as_words
from heddle.core.backends.cpu.tile import PAIRED, PANEL, adding_bfloat16_tile, bfloat16_tile
from heddle.core.backends.cpu.vectors import LANES, load
from heddle.core.plan import PAGE_SIZE

SCORE_STRIDE = MAX_PARTITION + LANES
PAIR_WORDS = 1 if PAIRED else 2  # the words that two values of the tile's A take

# A part is a query block's rows in a tile. Its fields are the first row and the end, and the range of positions in the
# partition that any of those rows sees.
LOW, HIGH, SEEN_BEGIN, SEEN_END, PART_WORDS = range(5)
# A visit is one pass of adjacent rows over a page. After LOW and HIGH, its fields are the page's offset in the
# partition, how much of it is used, the page, and the page whose keys are prefetched meanwhile.
OFFSET, SIZE, PAGE, PREFETCH_PAGE, VISIT_WORDS = range(2, 7)
PLAN_WORDS = 2 * TILE_ROWS * (PART_WORDS + MAX_PARTITION // PAGE_SIZE * VISIT_WORDS) // LANES * LANES + LANES


@shared
def scratch_words(dim: int, value_dim: int) -> int:
    """For each thread: a tile's parts, visits, scores, weights and sums, a job's queries and sums, and MLA's values."""
    tile = PLAN_WORDS + TILE_ROWS * (2 * SCORE_STRIDE + row_words(value_dim))
    job = MAX_JOB_ROWS * (row_words(dim) + row_words(value_dim))
    return tile + job + (partition_size(dim) // PAGE_SIZE * panel_set_words(value_dim) if value_dim < dim else 0)


@inline
def _context_end(block: Ints, token: int) -> int:
    """The end of the positions that a token attends to."""
    return max(block[TEXT_LENGTH], block[POSITION] + token + 1)


@inline
def _window_start(block: Ints, window: int) -> int:
    """The start of the first page in the block's sliding window."""
    return max(0, block[POSITION] + 1 - window) // PAGE_SIZE * PAGE_SIZE


@inline
def _query_factor(layer: Any, position: int) -> float:
    if not layer.scaling_period:
        return float32(1)
    return float32(1) + layer.scaling_beta * math.log1p(float32(position // layer.scaling_period))


@routine
def _begin_rows(
    layer: Any, job: Ints, blocks: Ints, first_head: int, x: Floats, rotary: Floats, queries: Floats, sums: Floats
) -> int:
    """Load the query of each head of each token, and begin its sum. Returns their number.

    In MLA, `x` has the queries' latent parts and `rotary` the rest.
    """
    dim, value_dim = layer.dim, layer.value_dim
    all_heads = layer.kv_heads * layer.queries_per_kv
    key_heads = 2 * layer.kv_heads if layer.stores_keys and value_dim == dim else 0  # and values, beside the queries
    count = 0
    for member in range(job[MEMBERS]):
        block = blocks + member * BLOCK_WORDS
        for token in range(block[LENGTH]):
            factor = _query_factor(layer, block[POSITION] + token)
            row = x + (block[FIRST_ROW] + token) * row_words((all_heads + key_heads) * value_dim)
            rotary_row = rotary + (block[FIRST_ROW] + token) * row_words(all_heads * (dim - value_dim))
            for head in range(first_head, first_head + job[HEADS]):
                query = queries + count * row_words(dim)
                for i in range(0, value_dim, LANES):
                    softmax.store_operand(query, i, load(row + (head * value_dim + i)) * factor)
                for i in range(0, dim - value_dim, LANES):
                    part = load(rotary_row + (head * (dim - value_dim) + i))
                    softmax.store_operand(query, value_dim + i, part * factor)
                softmax.begin_sum(sums + count * row_words(value_dim), layer, head)
                count += 1
    return count


@inline
def _write_outputs(layer: Any, job: Ints, blocks: Ints, first_head: int, sums: Floats, out: Floats) -> None:
    dim = layer.value_dim
    stride = row_words(layer.kv_heads * layer.queries_per_kv * dim)
    for member in range(job[MEMBERS]):
        block = blocks + member * BLOCK_WORDS
        for token in range(block[FIRST_ROW], block[FIRST_ROW] + block[LENGTH]):
            for head in range(first_head, first_head + job[HEADS]):
                softmax.write_output(out + (token * stride + head * dim), sums, dim)
                sums = sums + row_words(dim)


@inline
def _list_parts(layer: Any, job: Ints, blocks: Ints, low: int, high: int, start: int, parts: Ints) -> None:
    """For the tile of rows `low` to `high`, in the partition at `start`. A bundle of several blocks is one tile."""
    first = 0
    for member in range(job[MEMBERS]):
        part = parts + member * PART_WORDS
        block = blocks + member * BLOCK_WORDS
        part[LOW] = max(low, first)
        part[HIGH] = min(high, first + block[LENGTH] * job[HEADS])
        part[SEEN_BEGIN] = max(0, _window_start(block, layer.window) - start)
        last_token = (part[HIGH] - 1 - first) // job[HEADS]
        part[SEEN_END] = min(partition_size(layer.dim), _context_end(block, last_token) - start)
        first = part[HIGH]


@routine
def _list_visits(
    layer: Any, job: Ints, blocks: Ints, parts: Ints, start: int, next_block: Ints, next_start: int, visits: Ints
) -> int:
    """List a tile's visits in one partition, and return their number.

    They prefetch the job's next partition, or after its last the next task's first block from `next_start` on.
    """
    block_tables = as_ints(layer.block_tables)
    following = start + partition_size(layer.dim)
    count = 0
    begin, end = following - start, 0
    for member in range(job[MEMBERS]):
        begin = min(begin, parts[member * PART_WORDS + SEEN_BEGIN])
        end = max(end, parts[member * PART_WORDS + SEEN_END])
    for offset in range(begin, end, PAGE_SIZE):
        for member in range(job[MEMBERS]):
            part = parts + member * PART_WORDS
            block = blocks + member * BLOCK_WORDS
            if not part[SEEN_BEGIN] <= offset < part[SEEN_END]:
                continue
            page = block_tables[block[TABLE_START] + (start + offset) // PAGE_SIZE]
            size = min(PAGE_SIZE, part[SEEN_END] - offset)
            last = visits + (count - 1) * VISIT_WORDS
            visit = visits + count * VISIT_WORDS
            if count and (last[PAGE], last[HIGH], last[OFFSET], last[SIZE]) == (page, part[LOW], offset, size):
                last[HIGH] = part[HIGH]
                continue
            visit[LOW] = part[LOW]
            visit[HIGH] = part[HIGH]
            visit[OFFSET] = offset
            visit[SIZE] = size
            visit[PAGE] = page
            if following < job[END] and following <= block[POSITION]:
                later = block[TABLE_START] + min(following + offset - begin, block[POSITION]) // PAGE_SIZE
            else:
                later = next_block[TABLE_START] + min(next_start + offset - begin, next_block[POSITION]) // PAGE_SIZE
            visit[PREFETCH_PAGE] = block_tables[later]
            count += 1
    return count


@routine
def _score(layer: Any, visit: Ints, queries: Floats, keys: Words, scores: Floats) -> None:
    """scores = Q @ K for one visit. `queries` and `scores` point at its first row.

    It prefetches the page's values, or in MLA later keys.
    """
    dim = layer.dim
    page = keys + visit[PAGE] * layer.page_words
    is_latent = layer.value_dim < dim
    prefetch = keys + visit[PREFETCH_PAGE] * layer.page_words if is_latent else page + panel_set_words(dim)
    height = visit[HIGH] - visit[LOW]
    out = scores + visit[OFFSET]
    bfloat16_tile(height, queries, row_words(dim), page, dim // 2, out, SCORE_STRIDE, prefetch, PANEL)


@inline
def _weigh(layer: Any, job: Ints, blocks: Ints, parts: Ints, start: int, scores: Floats, sums: Floats) -> None:
    """The softmax of a tile's rows in one partition. The weights go a tile's height below the scores."""
    dim = layer.value_dim
    first = 0
    for member in range(job[MEMBERS]):
        part = parts + member * PART_WORDS
        block = blocks + member * BLOCK_WORDS
        begin, end = part[SEEN_BEGIN], part[SEEN_END]
        for row in range(part[LOW], part[HIGH]):
            softmax.clear(sums, dim)
            if begin < end:
                context_end = _context_end(block, (row - first) // job[HEADS]) - start
                visible = context_end - layer.window, min(end, context_end)
                weights = scores + TILE_ROWS * SCORE_STRIDE
                state = softmax.state_of(sums, dim)
                state[PEAK], state[MASS] = softmax.weigh(scores, weights, begin, end, *visible, layer.scale)
            scores = scores + SCORE_STRIDE
            sums = sums + row_words(dim)
        first = part[HIGH]


@routine
def _add_values(visit: Ints, weights: Floats, values: Words, prefetch: Words, dim: int, sums: Floats) -> None:
    """sums += weights @ V for one visit. `weights` and `sums` point at its first row."""
    height = visit[HIGH] - visit[LOW]
    pairs = (visit[SIZE] + 1) // 2
    a = weights + visit[OFFSET] // 2 * PAIR_WORDS
    for i in range(0, dim, PANEL):
        at = i * PAGE_SIZE // 2
        adding_bfloat16_tile(
            height, a, SCORE_STRIDE, values + at, pairs, sums + i, row_words(dim), prefetch + at, PANEL
        )


@Kernel
def attend(
    task: int,
    thread: int,
    address: int,
    jobs: Ints,
    all_blocks: Ints,
    x: Floats,
    rotary: Floats,
    scratch: Floats,
    partials: Floats,
    out: Floats,
) -> None:
    layer = layer_at(address, 0)
    dim, value_dim, page_words = layer.dim, layer.value_dim, layer.page_words
    kv_head, index = divmod(task, jobs[0])
    job = jobs + (1 + index * JOB_WORDS)
    blocks = all_blocks + job[FIRST_BLOCK] * BLOCK_WORDS
    first_head = kv_head * layer.queries_per_kv + job[FIRST_HEAD]
    keys = as_words(layer.cache) + 2 * kv_head * panel_set_words(dim)

    next_head, next_index = divmod(task + 1, jobs[0])
    next_job = jobs + (1 + next_index * JOB_WORDS)
    next_block = all_blocks + next_job[FIRST_BLOCK] * BLOCK_WORDS
    next_start = max(next_job[BEGIN], _window_start(next_block, layer.window))
    next_task_keys = as_words(layer.cache) + 2 * next_head * panel_set_words(dim)

    stride = row_words(value_dim)
    thread_scratch = scratch + thread * scratch_words(dim, value_dim)
    parts = as_ints(thread_scratch)
    visits = parts + TILE_ROWS * PART_WORDS
    scores = thread_scratch + PLAN_WORDS
    weights = scores + TILE_ROWS * SCORE_STRIDE
    tile_sums = weights + TILE_ROWS * SCORE_STRIDE
    queries = tile_sums + TILE_ROWS * stride
    sums = queries + MAX_JOB_ROWS * row_words(dim)
    latent_values = as_words(sums + MAX_JOB_ROWS * stride)

    rows = _begin_rows(layer, job, blocks, first_head, x, rotary, queries, sums)
    tiles = -(-rows // TILE_ROWS)
    token_words = layer.kv_heads * layer.queries_per_kv * stride
    partial = partials + (job[PARTIALS] + first_head * stride)
    for start in range(job[BEGIN], job[END], partition_size(dim)):
        next_keys = keys if start + partition_size(dim) < job[END] else next_task_keys
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            _list_parts(layer, job, blocks, low, high, start, parts)
            count = _list_visits(layer, job, blocks, parts, start, next_block, next_start, visits)
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                visit_scores = scores + (visit[LOW] - low) * SCORE_STRIDE
                _score(layer, visit, queries + visit[LOW] * row_words(dim), keys, visit_scores)
            _weigh(layer, job, blocks, parts, start, scores, tile_sums)
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                page = keys + visit[PAGE] * page_words
                if value_dim < dim:
                    values = prefetch = latent_values + visit[OFFSET] // PAGE_SIZE * panel_set_words(value_dim)
                    if tile == 0:  # all tiles of a block visit the same pages
                        values_from_keys(page, value_dim, values)
                else:
                    values = page + panel_set_words(dim)
                    prefetch = next_keys + visit[PREFETCH_PAGE] * page_words
                row = visit[LOW] - low
                _add_values(visit, weights + row * SCORE_STRIDE, values, prefetch, value_dim, tile_sums + row * stride)
            for row in range(low, high):
                row_sum = tile_sums + (row - low) * stride
                if job[PARTIALS] < 0:
                    softmax.merge(sums + row * stride, row_sum, value_dim, layer.scale)
                else:
                    token, head = divmod(row, job[HEADS])
                    softmax.copy(partial + (token * token_words + head * stride), row_sum, value_dim)
        partial = partial + rows // job[HEADS] * token_words
    if job[PARTIALS] < 0:
        _write_outputs(layer, job, blocks, first_head, sums, out)


@Kernel
def merge_partitions(
    task: int, thread: int, address: int, merges: Ints, scratch: Floats, partials: Floats, out: Floats
) -> None:
    """A task is one head of a token whose partitions were shared among jobs."""
    layer = layer_at(address, 0)
    dim = layer.value_dim
    heads = layer.kv_heads * layer.queries_per_kv
    index, head = divmod(task, heads)
    merge = merges + (1 + index * MERGE_WORDS)
    row_sum = scratch + thread * scratch_words(layer.dim, dim)
    first = partials + (merge[MERGE_PARTIALS] + head * row_words(dim))
    softmax.begin_sum(row_sum, layer, head)
    for partition in range(merge[MERGE_PARTITIONS]):
        softmax.merge(row_sum, first + partition * merge[MERGE_STRIDE], dim, layer.scale)
    softmax.write_output(out + (merge[MERGE_ROW] * row_words(heads * dim) + head * dim), row_sum, dim)
