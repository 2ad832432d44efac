"""Paged attention with an online softmax, for prefill and decode alike.

A task is one KV head of one bundle. A bundle is a query block, or several short ones whose sequences begin with the
same page. Their query heads are the rows of a tile, so a page of a shared prefix is read once for all of them.

The softmax runs over fixed partitions of absolute positions, the same in prefill as in decode. What lies past a row's
own position adds an exact zero, so a row's bits do not depend on its block or its bundle.
"""

from typing import Any

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.kv_cache import (
    BLOCK_WORDS,
    FIRST_ROW,
    LENGTH,
    POSITION,
    QUERY_BLOCK,
    TABLE_START,
    TEXT_LENGTH,
    kv_head_words,
)
from heddle.core.backends.cpu.linear import TILE_ROWS, row_words
from heddle.core.backends.cpu.primitives import as_ints, as_shorts
from heddle.core.backends.cpu.tile import PAIRED, PANEL, adding_bfloat16_tile, bfloat16_tile
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    exp2,
    lane,
    lane_numbers,
    larger,
    largest,
    load,
    splat,
    store,
    to_bfloat16,
    total,
    where,
)
from heddle.core.plan import PAGE_SIZE

PARTITION = 16 * PAGE_SIZE
SCORE_STRIDE = PARTITION + LANES
PAIR_WORDS = 1 if PAIRED else 2  # the words that two values of the tile's A take

LOWEST = -1e30  # the running maximum before any score

# A part is a query block's rows in a tile. Its fields are the first row and the end, and the range of positions in the
# partition that any of those rows sees.
LOW, HIGH, BEGIN, END, PART_WORDS = range(5)
# A visit is one pass of adjacent rows over a page. After LOW and HIGH, its fields are the page's offset in the
# partition, how much of it is used, the page, and the page whose keys are prefetched meanwhile.
OFFSET, SIZE, PAGE, PREFETCH_PAGE, VISIT_WORDS = range(2, 7)
PLAN_WORDS = 2 * TILE_ROWS * (PART_WORDS + PARTITION // PAGE_SIZE * VISIT_WORDS) // LANES * LANES + LANES


@shared
def _row_stride(dim: int) -> int:
    """A tile's row in the scratch is its query, its result so far, and its softmax state."""
    return 2 * row_words(dim) + LANES


@shared
def scratch_words(queries_per_kv: int, dim: int) -> int:
    """For each thread: a tile's parts, visits, scores and weights, then the rows of a bundle."""
    return PLAN_WORDS + 2 * TILE_ROWS * SCORE_STRIDE + QUERY_BLOCK * queries_per_kv * _row_stride(dim)


@inline
def _store_operand(row: Floats, index: int, x: Any) -> None:
    """Store a vector in the type that the bfloat16 tile takes for A."""
    if PAIRED:
        store(as_shorts(row) + index, to_bfloat16(x))
    else:
        store(row + index, x)


@routine
def _softmax(
    scores: Floats, part: Ints, context_end: int, window: int, scale: float, state: Floats, result: Floats, dim: int
) -> None:
    """One row's online softmax over one partition, which also rescales the row's result so far.

    The row sees the `window` positions before `context_end`, and its tile reads all those of its `part`. `state` is the
    highest score so far, and the sum of the weights. The weights go a tile's height below the scores.
    """
    begin, end = part[BEGIN], part[END]
    visible_begin = context_end - window
    visible_end = min(PARTITION, context_end)
    weights = scores + TILE_ROWS * SCORE_STRIDE
    padded_end = -(-visible_end // LANES) * LANES
    last = scores + (padded_end - LANES)
    for i in range(begin, min(visible_begin, end)):
        scores[i] = -np.inf
    store(last, where(lane_numbers() < visible_end - (padded_end - LANES), load(last), -np.inf))
    maxima = splat(state[0])
    for i in range(begin, padded_end, LANES):
        maxima = larger(load(scores + i), maxima)
    maximum = largest(maxima)
    sums = splat(0.0)
    for i in range(begin, padded_end, LANES):
        weight = exp2((load(scores + i) - maximum) * scale)
        _store_operand(weights, i, weight)
        sums += weight
    rescale = exp2(splat(state[0] - maximum) * scale)
    for i in range(0, dim, LANES):
        store(result + i, load(result + i) * rescale)
    state[0] = maximum
    state[1] = state[1] * lane(rescale, 0) + total(sums)
    for i in range(padded_end, end, LANES):
        _store_operand(weights, i, splat(0.0))


@inline
def _context_end(block: Ints, token: int) -> int:
    """The end of the positions that a token attends to."""
    return max(block[TEXT_LENGTH], block[POSITION] + token + 1)


@inline
def _window_start(block: Ints, window: int) -> int:
    """The start of the first page in the block's sliding window."""
    return max(0, block[POSITION] + 1 - window) // PAGE_SIZE * PAGE_SIZE


@inline
def _bundle_context(blocks: Ints, members: int, window: int) -> tuple[int, int]:
    """The range of positions that any of a bundle's tokens attends to."""
    begin, end = blocks[POSITION], 0
    for member in range(members):
        block = blocks + member * BLOCK_WORDS
        begin = min(begin, _window_start(block, window))
        end = max(end, _context_end(block, block[LENGTH] - 1))
    return begin, end


@inline
def _load_queries(
    blocks: Ints, members: int, qkv: Floats, qkv_stride: int, queries_per_kv: int, dim: int, rows: Floats
) -> int:
    """Start a row for each query head of each token, and return their number. `qkv` points at the first head."""
    count = 0
    for member in range(members):
        block = blocks + member * BLOCK_WORDS
        for token in range(block[FIRST_ROW], block[FIRST_ROW] + block[LENGTH]):
            for head in range(queries_per_kv):
                query = qkv + (token * qkv_stride + head * dim)
                row = rows + count * _row_stride(dim)
                result = row + row_words(dim)
                state = result + row_words(dim)
                for i in range(0, dim, LANES):
                    _store_operand(row, i, load(query + i))
                    store(result + i, splat(0.0))
                state[0] = LOWEST
                state[1] = 0
                count += 1
    return count


@inline
def _write_outputs(
    blocks: Ints, members: int, out: Floats, out_stride: int, queries_per_kv: int, dim: int, rows: Floats
) -> None:
    """Divide each row's result by the sum of its weights. `out` points at the first head."""
    count = 0
    for member in range(members):
        block = blocks + member * BLOCK_WORDS
        for token in range(block[FIRST_ROW], block[FIRST_ROW] + block[LENGTH]):
            for head in range(queries_per_kv):
                output = out + (token * out_stride + head * dim)
                result = rows + (count * _row_stride(dim) + row_words(dim))
                state = result + row_words(dim)
                inverse = float32(1) / state[1]
                for i in range(dim):
                    output[i] = result[i] * inverse
                count += 1


@inline
def _list_parts(
    parts: Ints, members: int, blocks: Ints, low: int, high: int, queries_per_kv: int, start: int, window: int
) -> None:
    """For the tile of rows `low` to `high`, in the partition at `start`. A bundle of several blocks is one tile."""
    first = 0
    for member in range(members):
        part = parts + member * PART_WORDS
        block = blocks + member * BLOCK_WORDS
        part[LOW] = max(low, first)
        part[HIGH] = min(high, first + block[LENGTH] * queries_per_kv)
        part[BEGIN] = max(0, _window_start(block, window) - start)
        part[END] = min(PARTITION, _context_end(block, (part[HIGH] - 1 - first) // queries_per_kv) - start)
        first = part[HIGH]


@routine
def _list_visits(
    parts: Ints, members: int, blocks: Ints, next_block: Ints, block_tables: Ints, start: int, visits: Ints
) -> int:
    """List a tile's visits in one partition, and return their number. `next_block` is the next task's first."""
    count = 0
    end = 0
    for member in range(members):
        end = max(end, parts[member * PART_WORDS + END])
    for offset in range(0, end, PAGE_SIZE):
        for member in range(members):
            part = parts + member * PART_WORDS
            block = blocks + member * BLOCK_WORDS
            if not part[BEGIN] <= offset < part[END]:
                continue
            page = block_tables[block[TABLE_START] + (start + offset) // PAGE_SIZE]
            size = min(PAGE_SIZE, part[END] - offset)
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
            if start + PARTITION <= block[POSITION]:
                later = block[TABLE_START] + min(start + PARTITION + offset, block[POSITION]) // PAGE_SIZE
            else:
                later = next_block[TABLE_START] + min(offset, next_block[POSITION]) // PAGE_SIZE
            visit[PREFETCH_PAGE] = block_tables[later]
            count += 1
    return count


@inline
def _score(visit: Ints, queries: Floats, keys: Words, page_words: int, dim: int, scores: Floats) -> None:
    """scores = Q @ K for one visit. It prefetches the page's values. `queries` and `scores` point at its first row."""
    page = keys + visit[PAGE] * page_words
    values = page + kv_head_words(dim) // 2
    height = visit[HIGH] - visit[LOW]
    out = scores + visit[OFFSET]
    bfloat16_tile(height, queries, _row_stride(dim), page, dim // 2, out, SCORE_STRIDE, values, PANEL)


@inline
def _add_values(
    visit: Ints, weights: Floats, values: Words, next_keys: Words, page_words: int, dim: int, results: Floats
) -> None:
    """results += weights @ V for one visit. It prefetches keys. `weights` and `results` point at its first row."""
    height = visit[HIGH] - visit[LOW]
    pairs = (visit[SIZE] + 1) // 2
    a = weights + visit[OFFSET] // 2 * PAIR_WORDS
    for i in range(0, dim, PANEL):
        panel = values + (visit[PAGE] * page_words + i * PAGE_SIZE // 2)
        prefetch = next_keys + (visit[PREFETCH_PAGE] * page_words + i * PAGE_SIZE // 2)
        adding_bfloat16_tile(height, a, SCORE_STRIDE, panel, pairs, results + i, _row_stride(dim), prefetch, PANEL)


@Kernel
def attend(
    task: int,
    thread: int,
    bundles: Ints,
    all_blocks: Ints,
    block_tables: Ints,
    layer_cache: Words,
    page_words: int,
    kv_heads: int,
    queries_per_kv: int,
    dim: int,
    qkv: Floats,
    scale: Floats,
    window: int,
    scratch: Floats,
    out: Floats,
) -> None:
    """`bundles` holds their number, then the index of each one's first query block, and then the end of the last."""
    kv_head, index = divmod(task, bundles[0])
    blocks = all_blocks + bundles[1 + index] * BLOCK_WORDS
    members = bundles[2 + index] - bundles[1 + index]
    next_block = all_blocks + bundles[1 + (task + 1) % bundles[0]] * BLOCK_WORDS
    keys = layer_cache + kv_head * kv_head_words(dim)
    values = keys + kv_head_words(dim) // 2

    stride = _row_stride(dim)
    thread_scratch = scratch + thread * scratch_words(queries_per_kv, dim)
    parts = as_ints(thread_scratch)
    scores = thread_scratch + PLAN_WORDS
    visits = parts + TILE_ROWS * PART_WORDS
    weights = scores + TILE_ROWS * SCORE_STRIDE
    queries = scores + 2 * TILE_ROWS * SCORE_STRIDE
    results = queries + row_words(dim)
    states = queries + 2 * row_words(dim)

    column = kv_head * queries_per_kv * dim
    qkv_stride = row_words((queries_per_kv + 2) * kv_heads * dim)
    rows = _load_queries(blocks, members, qkv + column, qkv_stride, queries_per_kv, dim, queries)
    begin, end = _bundle_context(blocks, members, window)
    tiles = -(-rows // TILE_ROWS)
    log2_scale = scale[0] * float32(LOG2_E)
    for start in range(begin // PARTITION * PARTITION, end, PARTITION):
        # The last partition prefetches the keys of the next task.
        next_keys = keys if start + PARTITION < end else layer_cache + (task + 1) // bundles[0] * kv_head_words(dim)
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            _list_parts(parts, members, blocks, low, high, queries_per_kv, start, window)
            count = _list_visits(parts, members, blocks, next_block, block_tables, start, visits)
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                visit_scores = scores + (visit[LOW] - low) * SCORE_STRIDE
                _score(visit, queries + visit[LOW] * stride, keys, page_words, dim, visit_scores)
            first = 0
            for member in range(members):
                part = parts + member * PART_WORDS
                block = blocks + member * BLOCK_WORDS
                for row in range(part[LOW], part[HIGH] if part[BEGIN] < part[END] else 0):
                    context_end = _context_end(block, (row - first) // queries_per_kv) - start
                    row_scores = scores + (row - low) * SCORE_STRIDE
                    state = states + row * stride
                    _softmax(row_scores, part, context_end, window, log2_scale, state, results + row * stride, dim)
                first = part[HIGH]
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                visit_weights = weights + (visit[LOW] - low) * SCORE_STRIDE
                _add_values(visit, visit_weights, values, next_keys, page_words, dim, results + visit[LOW] * stride)
    out_stride = row_words(queries_per_kv * kv_heads * dim)
    _write_outputs(blocks, members, out + column, out_stride, queries_per_kv, dim, queries)
