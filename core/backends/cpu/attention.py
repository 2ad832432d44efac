"""Attention over the paged cache.

A task is one key head of one bundle: a block, or several short ones that begin with the same page. Their query heads
are the rows of a tile, and share each pass over a page that they have in common.

Softmax runs over fixed stretches of absolute positions, the same for a prompt as for a decoded token. What lies past a
row's own position adds an exact zero, so a row's bits do not depend on its block or its bundle.
"""

from typing import Any

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.kv_cache import BLOCK, BLOCK_WORDS, FIRST, LENGTH, PAGES, POSITION, WHOLE, cell_words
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

STRETCH = 16 * PAGE_SIZE
SCORES = STRETCH + LANES  # the stride of a row of scores
PAIR_WORDS = 1 if PAIRED else 2  # that two values of the tile's A take

LOWEST = -1e30  # the peak of no scores

# A part is a block's rows in a tile: the first, the end, and from where to where in the stretch any of them looks.
LOW, HIGH, BEGIN, USED, PART_WORDS = range(5)
# A visit is neighbouring rows and a page: the first row and the end, where the page lies in the stretch, how much of it
# is used, the page, and one whose keys are needed later.
AT, SIZE, HERE, LATER, VISIT_WORDS = range(2, 7)
NOTES = 2 * TILE_ROWS * (PART_WORDS + STRETCH // PAGE_SIZE * VISIT_WORDS) // LANES * LANES + LANES


@shared
def scratch_words(share: int, dim: int) -> int:
    """For each thread: a tile's notes, scores and weights; then for each row its query, its result and its softmax."""
    return NOTES + 2 * TILE_ROWS * SCORES + BLOCK * share * (2 * row_words(dim) + LANES)


@inline
def _store_operand(row: Floats, index: int, x: Any) -> None:
    if PAIRED:
        store(as_shorts(row) + index, to_bfloat16(x))
    else:
        store(row + index, x)


@routine
def _weigh(
    scores: Floats, begin: int, past: int, seen: int, used: int, scale: float, state: Floats, result: Floats, dim: int
) -> None:
    """One row's softmax over one stretch, of which it sees from `past` to `seen`, and its tile from `begin` to `used`.

    `state` is the highest score so far, and the sum of the weights. The weights go a tile's height below the scores.
    """
    weights, whole = scores + TILE_ROWS * SCORES, -(-seen // LANES) * LANES
    last = scores + (whole - LANES)
    for i in range(begin, min(past, used)):
        scores[i] = -np.inf
    store(last, where(lane_numbers() < seen - (whole - LANES), load(last), -np.inf))
    peak = splat(state[0])
    for i in range(begin, whole, LANES):
        peak = larger(load(scores + i), peak)
    top, mass = largest(peak), splat(0.0)
    for i in range(begin, whole, LANES):
        weight = exp2((load(scores + i) - top) * scale)
        _store_operand(weights, i, weight)
        mass += weight
    fade = exp2(splat(state[0] - top) * scale)
    for i in range(0, dim, LANES):
        store(result + i, load(result + i) * fade)
    state[0], state[1] = top, state[1] * lane(fade, 0) + total(mass)
    for i in range(whole, used, LANES):
        _store_operand(weights, i, splat(0.0))


@inline
def _reach(block: Ints, token: int) -> int:
    return max(block[WHOLE], block[POSITION] + token + 1)


@inline
def _oldest(block: Ints, window: int) -> int:
    return max(0, block[POSITION] + 1 - window) // PAGE_SIZE * PAGE_SIZE


@routine
def _list_visits(parts: Ints, members: int, blocks: Ints, after: Ints, tables: Ints, start: int, visits: Ints) -> int:
    """Of one tile and stretch, page by page. `after` is the first block of the next task."""
    count, end = 0, 0
    for member in range(members):
        end = max(end, parts[member * PART_WORDS + USED])
    for at in range(0, end, PAGE_SIZE):
        for member in range(members):
            part, block = parts + member * PART_WORDS, blocks + member * BLOCK_WORDS
            if not part[BEGIN] <= at < part[USED]:
                continue
            page, size = tables[block[PAGES] + (start + at) // PAGE_SIZE], min(PAGE_SIZE, part[USED] - at)
            last, visit = visits + (count - 1) * VISIT_WORDS, visits + count * VISIT_WORDS
            if count and (last[HERE], last[HIGH], last[AT], last[SIZE]) == (page, part[LOW], at, size):
                last[HIGH] = part[HIGH]
                continue
            visit[LOW], visit[HIGH], visit[AT], visit[SIZE], visit[HERE] = part[LOW], part[HIGH], at, size, page
            if start + STRETCH <= block[POSITION]:
                visit[LATER] = tables[block[PAGES] + min(start + STRETCH + at, block[POSITION]) // PAGE_SIZE]
            else:
                visit[LATER] = tables[after[PAGES] + min(at, after[POSITION]) // PAGE_SIZE]
            count += 1
    return count


@Kernel
def attend(
    task: int,
    thread: int,
    bundles: Ints,
    all_blocks: Ints,
    page_tables: Ints,
    layer: Words,
    page_words: int,
    kv_heads: int,
    share: int,
    dim: int,
    qkv: Floats,
    scale: Floats,
    window: int,
    scratch: Floats,
    out: Floats,
) -> None:
    """`bundles` holds their number, and then where each begins among the blocks, and where the last ends."""
    head, index = divmod(task, bundles[0])
    blocks, members = all_blocks + bundles[1 + index] * BLOCK_WORDS, bundles[2 + index] - bundles[1 + index]
    after = all_blocks + bundles[1 + (task + 1) % bundles[0]] * BLOCK_WORDS
    keys, stride = layer + head * cell_words(dim), 2 * row_words(dim) + LANES
    values = keys + cell_words(dim) // 2
    notes = scratch + thread * scratch_words(share, dim)
    parts, scores = as_ints(notes), notes + NOTES
    visits, weights, queries = (
        parts + TILE_ROWS * PART_WORDS,
        scores + TILE_ROWS * SCORES,
        scores + 2 * TILE_ROWS * SCORES,
    )
    results, states = queries + row_words(dim), queries + 2 * row_words(dim)

    rows, oldest, end = 0, blocks[POSITION], 0
    for member in range(members):
        block = blocks + member * BLOCK_WORDS
        oldest, end = min(oldest, _oldest(block, window)), max(end, _reach(block, block[LENGTH] - 1))
        for token in range(block[FIRST], block[FIRST] + block[LENGTH]):
            for column in range(head * share * dim, (head + 1) * share * dim, dim):
                query = qkv + (token * row_words((share + 2) * kv_heads * dim) + column)
                for i in range(0, dim, LANES):
                    _store_operand(queries + rows * stride, i, load(query + i))
                    store(results + rows * stride + i, splat(0.0))
                states[rows * stride], states[rows * stride + 1] = LOWEST, 0
                rows += 1

    tiles, factor = -(-rows // TILE_ROWS), scale[0] * float32(LOG2_E)
    for start in range(oldest // STRETCH * STRETCH, end, STRETCH):
        # Scoring fetches the values, and mixing them fetches the next keys: at the last, those of the next task.
        next_keys = keys if start + STRETCH < end else layer + (task + 1) // bundles[0] * cell_words(dim)
        for tile in range(tiles):
            low, high, first = rows * tile // tiles, rows * (tile + 1) // tiles, 0
            for member in range(members):  # several make only one tile
                part, block = parts + member * PART_WORDS, blocks + member * BLOCK_WORDS
                part[LOW], part[HIGH] = max(low, first), min(high, first + block[LENGTH] * share)
                part[BEGIN] = max(0, _oldest(block, window) - start)
                part[USED] = min(STRETCH, _reach(block, (part[HIGH] - 1 - first) // share) - start)
                first = part[HIGH]
            count = _list_visits(parts, members, blocks, after, page_tables, start, visits)
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                height, page = visit[HIGH] - visit[LOW], visit[HERE] * page_words
                a, c = queries + visit[LOW] * stride, scores + ((visit[LOW] - low) * SCORES + visit[AT])
                bfloat16_tile(height, a, stride, keys + page, dim // 2, c, SCORES, values + page, PANEL)
            first = 0
            for member in range(members):
                part, block = parts + member * PART_WORDS, blocks + member * BLOCK_WORDS
                for row in range(part[LOW], part[HIGH] if part[BEGIN] < part[USED] else 0):
                    reach, state = _reach(block, (row - first) // share) - start, states + row * stride
                    past, seen, own = reach - window, min(STRETCH, reach), scores + (row - low) * SCORES
                    _weigh(own, part[BEGIN], past, seen, part[USED], factor, state, results + row * stride, dim)
                first = part[HIGH]
            for number in range(count):
                visit = visits + number * VISIT_WORDS
                height, pairs = visit[HIGH] - visit[LOW], (visit[SIZE] + 1) // 2
                a = weights + ((visit[LOW] - low) * SCORES + visit[AT] // 2 * PAIR_WORDS)
                for i in range(0, dim, PANEL):
                    w, c = values + (visit[HERE] * page_words + i * PAGE_SIZE // 2), results + (visit[LOW] * stride + i)
                    ahead = next_keys + (visit[LATER] * page_words + i * PAGE_SIZE // 2)
                    adding_bfloat16_tile(height, a, SCORES, w, pairs, c, stride, ahead, PANEL)

    rows = 0
    for member in range(members):
        block = blocks + member * BLOCK_WORDS
        for token in range(block[FIRST], block[FIRST] + block[LENGTH]):
            for column in range(head * share * dim, (head + 1) * share * dim, dim):
                mixed, result = out + (token * row_words(share * kv_heads * dim) + column), results + rows * stride
                inverse = float32(1) / states[rows * stride + 1]
                for i in range(dim):
                    mixed[i] = result[i] * inverse
                rows += 1
