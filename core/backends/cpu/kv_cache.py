"""The paged cache, and the kernel that writes it. Keys and values are bfloat16 panels for the usual tile.

A page holds, for each layer and key head, a cell: the keys as one panel [dim / 2][32 positions], then the values as
panels [dim / 32][16 pairs of positions][32]. A block is up to 16 neighbouring tokens of a sequence.
"""

import math

from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.linear import pair_count, row_words
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import LANES, joined, lane_numbers, load, splat, store, to_bfloat16, total, where
from heddle.core.models.config import ModelConfig
from heddle.core.plan import PAGE_SIZE

BLOCK = 16  # a block never crosses a multiple of this, so it lies in one page and no two blocks share a word

# A block's fields: its first row in the batch, its length, its first position, its slot's place in the page tables, and
# for an encoder the length of its text.
FIRST, LENGTH, POSITION, PAGES, WHOLE, BLOCK_WORDS = range(6)


@shared
def cell_words(dim: int) -> int:
    return 2 * pair_count(dim) * PAGE_SIZE


def page_words(shape: ModelConfig) -> int:
    """An odd number of cells, so that one head's cells in different pages do not compete for the same cache sets."""
    return (shape.cached_layers * shape.kv_heads | 1) * cell_words(shape.head_dim)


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
    keys = layer + (page_tables[block[PAGES] + block[POSITION] // PAGE_SIZE] * page_words + head * cell_words(dim))
    values = keys + cell_words(dim) // 2
    for token in range(block[LENGTH]):
        row, position = qkv + (block[FIRST] + token) * row_words((share + 2) * kv_heads * dim), block[POSITION] + token
        key, value = row + (share * kv_heads + head) * dim, row + ((share + 1) * kv_heads + head) * dim
        for member in range(share + 1):
            own = key if member == share else row + (head * share + member) * dim
            if normed:
                _norm(own, dim, gains + member // share * dim, eps[0])
            _rotate(own, pairs, rotary + position * 2 * pairs)
        place = position % PAGE_SIZE
        for pair in range(dim // 2):
            keys[pair * PAGE_SIZE + place] = to_bfloat16(key[2 * pair]) | to_bfloat16(key[2 * pair + 1]) << 16
        for i in range(0, dim, LANES):
            words = values + (i // PANEL * PAGE_SIZE // 2 * PANEL + place // 2 * PANEL + i % PANEL)
            bits = to_bfloat16(load(value + i))
            # An even position clears its neighbour's half, so nothing that the page held before is ever multiplied.
            store(words, joined(load(words), bits) if place % 2 else bits)
