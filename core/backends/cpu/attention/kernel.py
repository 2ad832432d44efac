"""Paged attention, for prefill and decode alike. `tasks.py` says what a task is.

The query heads of a task's tokens are the rows of its tiles, so a page of a shared prefix is read once for all of them.
What lies outside a row's own window adds an exact zero, so a row's bits do not depend on its block or its bundle. No
page behind a block's window is read: another sequence may have it by now.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.attention import softmax
from heddle.core.backends.cpu.attention.balance import OUTPUT, QUERY, factors_of
from heddle.core.backends.cpu.attention.kv_cache import (
    ADAPTER,
    BLOCK_WORDS,
    FIRST_ROW,
    LENGTH,
    POSITION,
    VALUE_SCALES,
    layer_at,
    panel_set_words,
)
from heddle.core.backends.cpu.attention.quantize import balanced, quantize_queries
from heddle.core.backends.cpu.attention.softmax import PEAK, SCORE_STRIDE, WEIGHT_SCALE, partition_size
from heddle.core.backends.cpu.attention.tasks import (
    BEGIN,
    END,
    FIRST_BLOCK,
    FIRST_HEAD,
    HEADS,
    JOB_WORDS,
    MAX_JOB_ROWS,
    MEMBERS,
    MERGE_ADAPTER,
    MERGE_PARTIALS,
    MERGE_PARTITIONS,
    MERGE_ROW,
    MERGE_STRIDE,
    MERGE_WORDS,
    PARTIALS,
)
from heddle.core.backends.cpu.attention.tiles import CORRECTION, PLAIN, WINOGRAD, WINOGRAD_TILES, call_at
from heddle.core.backends.cpu.attention.transpose import values_from_keys
from heddle.core.backends.cpu.attention.visits import (
    HIGH,
    KEYS,
    LOW,
    OFFSET,
    PART_HIGH,
    PART_LOW,
    PART_WORDS,
    PLAN_WORDS,
    SEEN_BEGIN,
    SEEN_END,
    SKIPPED,
    VALUES,
    VISIT_WORDS,
    context_end,
    keys_at,
    list_parts,
    list_visits,
    plan_prefetches,
    window_start,
)
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.form import SPARE_ADDERS
from heddle.core.backends.cpu.linear import TILE_ROWS, pair_count, quantized_words, row_words, winograd_correction
from heddle.core.backends.cpu.primitives import (
    address_of,
    as_floats,
    as_ints,
    as_words,
    flush_denormals,
    restore_float_mode,
)
from heddle.core.backends.cpu.vectors import LANES, load, store, to_floats, where
from heddle.core.plan import PAGE_SIZE


@shared
def scratch_words(dim: int, value_dim: int) -> int:
    """For each thread: a tile's parts, visits, scores and sums, a job's queries and sums, and MLA's values.

    The scores have one more row for the values' scales, and the tile's sums one for the values' corrections.
    """
    tile = PLAN_WORDS + (TILE_ROWS + 1) * (SCORE_STRIDE + row_words(value_dim))
    job = MAX_JOB_ROWS * (1 + quantized_words(dim) + row_words(value_dim) + row_words(dim))
    return tile + job + (partition_size(dim) // PAGE_SIZE * panel_set_words(value_dim, 16) if value_dim < dim else 0)


@inline
def _query_factor(layer: Any, position: int) -> float:
    if not layer.scaling_period:
        return float32(1)
    return float32(1) + layer.scaling_beta * math.log1p(float32(position // layer.scaling_period))


@routine
def _begin_rows(
    layer: Any,
    job: Ints,
    blocks: Ints,
    kv_head: int,
    x: Floats,
    rotary: Floats,
    queries: Floats,
    sums: Floats,
) -> int:
    """Load and balance the query of each head of each token, and begin its sum. Returns their number.

    In MLA, `x` has the queries' latent parts and `rotary` the rest.
    """
    dim, value_dim = layer.dim, layer.value_dim
    all_heads = layer.kv_heads * layer.queries_per_kv
    first_head = kv_head * layer.queries_per_kv + job[FIRST_HEAD]
    key_heads = 2 * layer.kv_heads if layer.stores_keys and value_dim == dim else 0  # and values, beside the queries
    count = 0
    for member in range(job[MEMBERS]):
        block = blocks + member * BLOCK_WORDS
        factors = factors_of(layer, block[ADAPTER], kv_head, QUERY)
        for token in range(block[LENGTH]):
            factor = _query_factor(layer, block[POSITION] + token)
            row = x + (block[FIRST_ROW] + token) * row_words((all_heads + key_heads) * value_dim)
            rotary_row = rotary + (block[FIRST_ROW] + token) * row_words(all_heads * (dim - value_dim))
            for head in range(first_head, first_head + job[HEADS]):
                query, out = row + head * value_dim, queries + count * row_words(dim)
                if value_dim < dim:
                    for i in range(0, value_dim, LANES):
                        store(out + i, load(query + i))
                    for i in range(0, dim - value_dim, LANES):
                        store(out + (value_dim + i), load(rotary_row + (head * (dim - value_dim) + i)))
                    query = out
                balanced(layer, query, dim, factors, out)
                for i in range(2 * pair_count(dim) if layer.scaling_period else 0):
                    out[i] *= factor
                softmax.begin_sum(sums + count * row_words(value_dim), layer, head)
                count += 1
    return count


@inline
def _write_outputs(layer: Any, job: Ints, blocks: Ints, kv_head: int, sums: Floats, out: Floats) -> None:
    dim = layer.value_dim
    first_head = kv_head * layer.queries_per_kv + job[FIRST_HEAD]
    stride = row_words(layer.kv_heads * layer.queries_per_kv * dim)
    for member in range(job[MEMBERS]):
        block = blocks + member * BLOCK_WORDS
        factors = factors_of(layer, block[ADAPTER], kv_head, OUTPUT)
        for token in range(block[FIRST_ROW], block[FIRST_ROW] + block[LENGTH]):
            for head in range(first_head, first_head + job[HEADS]):
                softmax.write_output(layer, out + (token * stride + head * dim), sums, factors)
                sums = sums + row_words(dim)


@routine
def _weigh(
    layer: Any,
    job: Ints,
    blocks: Ints,
    kv_head: int,
    parts: Ints,
    start: int,
    query_scales: Floats,
    scores: Floats,
    sums: Floats,
) -> None:
    """The softmax of a tile's rows in one partition. Weights take the place of the scores, and the sums are cleared."""
    dim, stride = layer.value_dim, row_words(layer.value_dim)
    value_scales = scores + TILE_ROWS * SCORE_STRIDE
    to_scales = panel_set_words(layer.dim, layer.bits) + VALUE_SCALES
    for member in range(job[MEMBERS]):
        part = parts + member * PART_WORDS
        block = blocks + member * BLOCK_WORDS
        begin, end = part[SEEN_BEGIN], -(-part[SEEN_END] // PAGE_SIZE) * PAGE_SIZE
        for row in range(part[PART_LOW], part[PART_HIGH]):
            softmax.clear(sums + row * stride, dim)
        if begin >= part[SEEN_END]:
            continue
        for offset in range(begin, end, PAGE_SIZE):
            page_scales = as_floats(keys_at(layer, block, kv_head, start + offset)) + to_scales
            for i in range(0, PAGE_SIZE, LANES):
                each = load(page_scales + i)  # a hidden position's may be NaN
                store(value_scales + (offset + i), where(each * 0.0 == 0.0, each, 0.0))
        token, head = divmod(part[SKIPPED], job[HEADS])
        for row in range(part[PART_LOW], part[PART_HIGH]):
            visible = block[POSITION] + token + 1 - layer.window - start, min(end, context_end(block, token) - start)
            state = softmax.state_of(sums + row * stride, dim)
            state[PEAK] = softmax.mask(scores + row * SCORE_STRIDE, begin, end, *visible)
            token, head = (token, head + 1) if head + 1 < job[HEADS] else (token + 1, 0)
        for row in range(part[PART_LOW], part[PART_HIGH]):  # apart, so that the rows' waits overlap
            state = softmax.state_of(sums + row * stride, dim)
            softmax.weigh(layer, scores + row * SCORE_STRIDE, query_scales[row], value_scales, begin, end, state)
        for row in range(part[PART_LOW], part[PART_HIGH]):
            scale = softmax.state_of(sums + row * stride, dim)[WEIGHT_SCALE]
            softmax.round_weights(scores + row * SCORE_STRIDE, begin, end, scale)


@inline
def _add_by_winograd(layer: Any, visits: Ints, count: int, tile: int, weights: Floats, sums: Words, ahead: int) -> None:
    """For full pages that all of a job's tiles visit. The first tile works out the values' corrections."""
    dim, stride = layer.value_dim, row_words(layer.value_dim)
    corrections = sums + TILE_ROWS * stride
    if tile == 0:
        softmax.clear(as_floats(corrections), dim)
        call_at(layer.add_values, visits, count, dim, weights, corrections, 0, CORRECTION)
    for row in range(visits[HIGH]):
        row_weights = as_words(weights) + (row * SCORE_STRIDE + visits[OFFSET] // 2)
        of_row = winograd_correction(row_weights, count * PAGE_SIZE // 2)
        for i in range(0, stride - LANES, LANES):
            store(sums + (row * stride + i), -of_row - load(corrections + i))
    call_at(layer.add_values, visits, count, dim, weights, sums, ahead, WINOGRAD)


@inline
def _add_plainly(layer: Any, visits: Ints, count: int, weights: Floats, sums: Words, ahead: int) -> None:
    """Each run of visits that have the same rows keeps its sums in registers from page to page."""
    dim = layer.value_dim
    run, length = visits, 0
    for number in range(1, count + 1):
        length += 1
        visit = visits + number * VISIT_WORDS
        if number == count or (visit[LOW], visit[HIGH]) != (run[LOW], run[HIGH]):
            run_weights, run_sums = weights + run[LOW] * SCORE_STRIDE, sums + run[LOW] * row_words(dim)
            call_at(layer.add_values, run, length, dim, run_weights, run_sums, ahead, PLAIN)
            run, length = visit, 0


@inline
def _add_latent_in_turns(
    layer: Any, visits: Ints, count: int, weights: Floats, sums: Words, ahead: int, room: Words
) -> None:
    """For MLA's single tiles, each of which uses a page's values once."""
    for number in range(count):
        visit = visits + number * VISIT_WORDS
        visit[VALUES] = address_of(room)
        values_from_keys(as_words(visit[KEYS]), layer.value_dim, room)
        _add_plainly(layer, visit, 1, weights, sums, ahead)


@inline
def _keep_latent_values(layer: Any, visits: Ints, count: int, tile: int, room: Words) -> None:
    """All tiles of a block visit the same pages, so only the first one makes their values."""
    for number in range(count):
        visit = visits + number * VISIT_WORDS
        values = room + number * panel_set_words(layer.value_dim, 16)
        visit[VALUES] = address_of(values)
        if tile == 0:
            values_from_keys(as_words(visit[KEYS]), layer.value_dim, values)


@inline
def _to_floats(row_sum: Floats, dim: int) -> None:
    scale = softmax.state_of(row_sum, dim)[WEIGHT_SCALE]
    for i in range(0, row_words(dim) - LANES, LANES):
        store(row_sum + i, to_floats(load(as_words(row_sum) + i)) * scale)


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
    float_mode = flush_denormals()
    layer = layer_at(address, 0)
    dim, value_dim = layer.dim, layer.value_dim
    kv_head, index = divmod(task, jobs[0])
    job = jobs + (1 + index * JOB_WORDS)
    blocks = all_blocks + job[FIRST_BLOCK] * BLOCK_WORDS

    next_head, next_index = divmod(task + 1, jobs[0])
    next_job = jobs + (1 + next_index * JOB_WORDS)
    next_block = all_blocks + next_job[FIRST_BLOCK] * BLOCK_WORDS
    next_start = max(next_job[BEGIN], window_start(next_block, layer.window))

    stride = row_words(value_dim)
    thread_scratch = scratch + thread * scratch_words(dim, value_dim)
    parts = as_ints(thread_scratch)
    visits = parts + TILE_ROWS * PART_WORDS
    scores = thread_scratch + PLAN_WORDS
    tile_sums = scores + (TILE_ROWS + 1) * SCORE_STRIDE
    integer_sums = as_words(tile_sums)
    query_scales = tile_sums + (TILE_ROWS + 1) * stride
    queries = as_words(query_scales + MAX_JOB_ROWS)
    sums = as_floats(queries + MAX_JOB_ROWS * quantized_words(dim))
    float_queries = sums + MAX_JOB_ROWS * stride
    latent_values = as_words(float_queries + MAX_JOB_ROWS * row_words(dim))

    rows = _begin_rows(layer, job, blocks, kv_head, x, rotary, float_queries, sums)
    tiles = -(-rows // TILE_ROWS)
    way = WINOGRAD if SPARE_ADDERS and tiles >= WINOGRAD_TILES else PLAIN
    quantize_queries(layer, float_queries, rows, way == WINOGRAD, queries, query_scales)
    token_words = layer.kv_heads * layer.queries_per_kv * stride
    partial = partials + (job[PARTIALS] + (kv_head * layer.queries_per_kv + job[FIRST_HEAD]) * stride)
    for start in range(job[BEGIN], job[END], partition_size(dim)):
        following = start + partition_size(dim)
        later = (blocks, kv_head, following) if following < job[END] else (next_block, next_head, next_start)
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            list_parts(layer, job, blocks, low, high, start, parts)
            count = list_visits(layer, job, blocks, kv_head, parts, start, visits)
            ahead = plan_prefetches(layer, visits, count, tile, tiles, *later)
            call_at(layer.score, visits, count, dim, queries + low * quantized_words(dim), scores, ahead, way)
            _weigh(layer, job, blocks, kv_head, parts, start, query_scales + low, scores, tile_sums)
            if value_dim < dim and tiles == 1:
                _add_latent_in_turns(layer, visits, count, scores, integer_sums, ahead, latent_values)
            elif count:
                if value_dim < dim:
                    _keep_latent_values(layer, visits, count, tile, latent_values)
                full = (context_end(blocks, 0) - start - visits[OFFSET]) // PAGE_SIZE
                full = min(full, count) if way == WINOGRAD else 0
                if full:
                    _add_by_winograd(layer, visits, full, tile, scores, integer_sums, ahead)
                _add_plainly(layer, visits + full * VISIT_WORDS, count - full, scores, integer_sums, ahead)
            for row in range(low, high):
                row_sum = tile_sums + (row - low) * stride
                _to_floats(row_sum, value_dim)
                if job[PARTIALS] < 0:
                    softmax.merge(sums + row * stride, row_sum, value_dim, layer.scale)
                else:
                    token, head = divmod(row, job[HEADS])
                    softmax.copy(partial + (token * token_words + head * stride), row_sum, value_dim)
        partial = partial + rows // job[HEADS] * token_words
    if job[PARTIALS] < 0:
        _write_outputs(layer, job, blocks, kv_head, sums, out)
    restore_float_mode(float_mode)


@Kernel
def merge_partitions(
    task: int, thread: int, address: int, merges: Ints, scratch: Floats, partials: Floats, out: Floats
) -> None:
    """A task is one head of a token whose partitions were shared among jobs."""
    float_mode = flush_denormals()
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
    factors = factors_of(layer, merge[MERGE_ADAPTER], head // layer.queries_per_kv, OUTPUT)
    softmax.write_output(layer, out + (merge[MERGE_ROW] * row_words(heads * dim) + head * dim), row_sum, factors)
    restore_float_mode(float_mode)
