"""The layout of the paged KV cache, and the kernel that applies RoPE and writes to it.

Keys and values are stored as bfloat16 panels, so that attention runs on the matmul tile with no repacking. For each
layer and KV head, a page holds the keys as one panel [dim / 2][32 positions], and then the values as panels [dim /
32][16 pairs of positions][32]. A query block is up to 16 consecutive tokens of a sequence.
"""

import math

from msgspec.structs import replace
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine, shared
from heddle.core.backends.cpu.linear import pair_count, row_words
from heddle.core.backends.cpu.recurrent import piece_words
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import LANES, joined, lane_numbers, load, splat, store, to_bfloat16, total, where
from heddle.core.cache_layout import PageLayout, page_layout
from heddle.core.models.config import ModelConfig
from heddle.core.plan import PAGE_SIZE

# A query block never crosses a multiple of this, so it lies in one page and no two blocks share a word.
QUERY_BLOCK = 16

# A query block's fields: its first row in the batch, its length, its first position, where its slot's block table
# starts, and for an encoder the length of its text.
FIRST_ROW, LENGTH, POSITION, TABLE_START, TEXT_LENGTH, BLOCK_WORDS = range(6)


@shared
def kv_head_words(dim: int) -> int:
    """The size of one KV head's keys and values in a page."""
    return 2 * pair_count(dim) * PAGE_SIZE


def layout_of(config: ModelConfig, rank: int, ranks: int) -> PageLayout:
    """A page has room for an odd number of heads, so that a head's pages do not compete for the same CPU cache sets."""
    layout = page_layout(config, rank, ranks, lambda each: each.kv_heads * kv_head_words(each.head_dim), piece_words)
    head_words = min((kv_head_words(each.head_dim) for each in config.attention_layers.values()), default=1)
    return layout if layout.size % (2 * head_words) else replace(layout, size=layout.size + head_words)


@routine
def _rms_norm(head: Floats, dim: int, weight: Floats, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, dim, LANES):
        value = where(lane_numbers() + i < dim, load(head + i), 0.0)
        squares += value * value
    scale = float32(1) / math.sqrt(total(squares) / float32(dim) + eps)
    for i in range(dim):
        head[i] *= scale * weight[i]


@inline
def _rotate(head: Floats, half: int, angles: Floats) -> None:
    for i in range(0, half - half % LANES, LANES):
        low = load(head + i)
        high = load(head + half + i)
        cos = load(angles + i)
        sin = load(angles + half + i)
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
    block_tables: Ints,
    layer_cache: Words,
    page_words: int,
    kv_heads: int,
    queries_per_kv: int,
    dim: int,
    qkv: Floats,
    rope: Floats,
    rotary_pairs: int,
    has_qk_norm: int,
    qk_norm: Floats,
    eps: Floats,
    has_key_offsets: int,
    key_offsets: Floats,
) -> None:
    """A task is one KV head of one query block. It rotates its queries in place, and stores its keys and values."""
    index, kv_head = divmod(task, kv_heads)  # threads get different pages, so they do not both fault a new one in
    block = blocks + index * BLOCK_WORDS
    keys = layer_cache + (
        block_tables[block[TABLE_START] + block[POSITION] // PAGE_SIZE] * page_words + kv_head * kv_head_words(dim)
    )
    values = keys + kv_head_words(dim) // 2
    for token in range(block[LENGTH]):
        row = qkv + (block[FIRST_ROW] + token) * row_words((queries_per_kv + 2) * kv_heads * dim)
        position = block[POSITION] + token
        key, value = (
            row + (queries_per_kv * kv_heads + kv_head) * dim,
            row + ((queries_per_kv + 1) * kv_heads + kv_head) * dim,
        )
        for member in range(queries_per_kv + 1):  # the query heads, and then the key
            vector = key if member == queries_per_kv else row + (kv_head * queries_per_kv + member) * dim
            if has_qk_norm:
                _rms_norm(vector, dim, qk_norm + member // queries_per_kv * dim, eps[0])
            _rotate(vector, rotary_pairs, rope + position * 2 * rotary_pairs)
        if has_key_offsets:
            for i in range(dim):
                key[i] -= key_offsets[kv_head * dim + i]
        offset = position % PAGE_SIZE
        for pair in range(dim // 2):
            keys[pair * PAGE_SIZE + offset] = to_bfloat16(key[2 * pair]) | to_bfloat16(key[2 * pair + 1]) << 16
        for i in range(0, dim, LANES):
            words = values + (i // PANEL * PAGE_SIZE // 2 * PANEL + offset // 2 * PANEL + i % PANEL)
            bits = to_bfloat16(load(value + i))
            # An even position clears its neighbour's half, so nothing that the page held before is ever multiplied.
            store(words, joined(load(words), bits) if offset % 2 else bits)
