"""Attention over the paged cache. Keys and values are bfloat16 panels for the same tile as everything else.

A page holds, for each layer and key head, a cell: the keys as one panel [dim / 2][32 positions], then the values as
panels [dim / 32][16 pairs of positions][32]. A task is one key head of one block: up to 16 neighbouring tokens of a
sequence, whose query heads share each pass over the cell.

Softmax runs over fixed stretches of absolute positions, the same for a prompt as for a decoded token. What lies past a
row's own position adds an exact zero, so a row's bits do not depend on its block.
"""

import math
from typing import Any

import numpy as np
from numba import float32

from heddle.core.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.cpu.linear import TILE_ROWS, pair_count, row_words
from heddle.core.cpu.primitives import as_shorts
from heddle.core.cpu.tile import PAIRED, PANEL, adding_bfloat16_tile, bfloat16_tile
from heddle.core.cpu.vectors import (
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
from heddle.core.plan import PAGE

BLOCK = 16  # a block never crosses a multiple of this, so it lies in one page and no two blocks share a word
STRETCH = 16 * PAGE
SCORES = STRETCH + LANES  # the stride of a row of scores
PAIR_WORDS = 1 if PAIRED else 2  # that two values of the tile's A take

LOWEST = -1e30  # the peak of no scores

# A block's fields: its first row in the batch, its length, its first position, its slot's place in the page tables, and
# for an encoder the length of its text.
FIRST, LENGTH, POSITION, PAGES, WHOLE, BLOCK_WORDS = range(6)


@shared
def cell_words(dim: int) -> int:
    return 2 * pair_count(dim) * PAGE


@shared
def scratch_words(share: int, dim: int) -> int:
    """For each thread: a tile's scores and weights; then for each row its query, its result and its softmax."""
    return 2 * TILE_ROWS * SCORES + BLOCK * share * (2 * row_words(dim) + LANES)


@inline
def _store_operand(row: Floats, index: int, x: Any) -> None:
    if PAIRED:
        store(as_shorts(row) + index, to_bfloat16(x))
    else:
        store(row + index, x)


@routine
def _norm(head: Floats, dim: int, gain: Floats, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, dim, LANES):
        value = where(lane_numbers() + i < dim, load(head + i), 0.0)
        squares += value * value
    scale = float32(1) / math.sqrt(total(squares) / float32(dim) + eps)
    for i in range(dim):
        head[i] *= scale * gain[i]


@inline
def _rotate(head: Floats, half: int, angles: Floats) -> None:
    for i in range(0, half - half % LANES, LANES):
        low, high, cos, sin = load(head + i), load(head + half + i), load(angles + i), load(angles + half + i)
        store(head + i, low * cos - high * sin)
        store(head + half + i, high * cos + low * sin)
    for i in range(half - half % LANES, half):
        x, y = head[i], head[half + i]
        head[i], head[half + i] = x * angles[i] - y * angles[half + i], y * angles[i] + x * angles[half + i]


@Kernel
def rotate_and_store(
    task: int,
    thread: int,
    block_count: Ints,
    blocks: Ints,
    page_tables: Ints,
    layer: Words,
    page_words: int,
    kv_heads: int,
    share: int,
    dim: int,
    qkv: Floats,
    rotary: Floats,
    pairs: int,
    normed: int,
    gains: Floats,
    eps: Floats,
) -> None:
    index, head = divmod(task, kv_heads)  # threads get different pages, so they do not both fault a new one in
    block = blocks + index * BLOCK_WORDS
    keys = layer + (page_tables[block[PAGES] + block[POSITION] // PAGE] * page_words + head * cell_words(dim))
    values = keys + cell_words(dim) // 2
    for token in range(block[LENGTH]):
        row, position = qkv + (block[FIRST] + token) * row_words((share + 2) * kv_heads * dim), block[POSITION] + token
        key, value = row + (share * kv_heads + head) * dim, row + ((share + 1) * kv_heads + head) * dim
        for member in range(share + 1):
            own = key if member == share else row + (head * share + member) * dim
            if normed:
                _norm(own, dim, gains + member // share * dim, eps[0])
            _rotate(own, pairs, rotary + position * 2 * pairs)
        place = position % PAGE
        for pair in range(dim // 2):
            keys[pair * PAGE + place] = to_bfloat16(key[2 * pair]) | to_bfloat16(key[2 * pair + 1]) << 16
        for i in range(0, dim, LANES):
            words = values + (i // PANEL * PAGE // 2 * PANEL + place // 2 * PANEL + i % PANEL)
            bits = to_bfloat16(load(value + i))
            # An even position clears its neighbour's half, so nothing that the page held before is ever multiplied.
            store(words, (load(words) << 16 >> 16) + (bits << 16) if place % 2 else bits)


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


@Kernel
def attend(
    task: int,
    thread: int,
    block_count: Ints,
    blocks: Ints,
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
    head, index = divmod(task, block_count[0])
    block = blocks + index * BLOCK_WORDS
    pages, keys = page_tables + block[PAGES], layer + head * cell_words(dim)
    values, end = keys + cell_words(dim) // 2, max(block[WHOLE], block[POSITION] + block[LENGTH])
    rows, stride = block[LENGTH] * share, 2 * row_words(dim) + LANES
    scores = scratch + thread * scratch_words(share, dim)
    weights, queries = scores + TILE_ROWS * SCORES, scores + 2 * TILE_ROWS * SCORES
    results, states = queries + row_words(dim), queries + 2 * row_words(dim)

    for row in range(rows):
        query = qkv + (block[FIRST] + row // share) * row_words((share + 2) * kv_heads * dim)
        for i in range(0, dim, LANES):
            _store_operand(queries + row * stride, i, load(query + ((head * share + row % share) * dim + i)))
            store(results + row * stride + i, splat(0.0))
        states[row * stride], states[row * stride + 1] = LOWEST, 0

    tiles, factor = -(-rows // TILE_ROWS), scale[0] * float32(LOG2_E)
    oldest = max(0, block[POSITION] + 1 - window) // PAGE * PAGE
    for start in range(oldest // STRETCH * STRETCH, end, STRETCH):
        begin = max(0, oldest - start)
        # Scoring fetches the values, and mixing them fetches the next keys: at the last, those of the next task.
        next_task, next_start = (task, start + STRETCH) if start + STRETCH < end else (task + 1, 0)
        next_block = blocks + next_task % block_count[0] * BLOCK_WORDS
        next_keys = layer + next_task // block_count[0] * cell_words(dim)
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            used = min(STRETCH, max(block[WHOLE], block[POSITION] + (high - 1) // share + 1) - start)
            for at in range(begin, used, PAGE):
                page = pages[(start + at) // PAGE] * page_words
                a, c = queries + low * stride, scores + at
                bfloat16_tile(high - low, a, stride, keys + page, dim // 2, c, SCORES, values + page, PANEL)
            for row in range(low, high):
                reach = max(block[WHOLE], block[POSITION] + row // share + 1) - start
                own, state, result = scores + (row - low) * SCORES, states + row * stride, results + row * stride
                _weigh(own, begin, reach - window, min(STRETCH, reach), used, factor, state, result, dim)
            for at in range(begin, used, PAGE):
                page = pages[(start + at) // PAGE] * page_words
                later = page_tables[next_block[PAGES] + min(next_start + at, next_block[POSITION]) // PAGE] * page_words
                pairs = (min(PAGE, used - at) + 1) // 2
                for i in range(0, dim, PANEL):
                    a, c, panel = weights + at // 2 * PAIR_WORDS, results + (low * stride + i), i * PAGE // 2
                    w, ahead = values + page + panel, next_keys + later + panel
                    adding_bfloat16_tile(high - low, a, SCORES, w, pairs, c, stride, ahead, PANEL)

    for row in range(rows):
        mixed = out + ((block[FIRST] + row // share) * row_words(share * kv_heads * dim))
        inverse = float32(1) / states[row * stride + 1]
        for i in range(dim):
            mixed[(head * share + row % share) * dim + i] = results[row * stride + i] * inverse
