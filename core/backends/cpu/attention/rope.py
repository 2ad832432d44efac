"""The kernels that apply the heads' norms and RoPE, and write keys and values to the KV cache.

RoPE has no table of all positions, which would take hundreds of megabytes. Each step works out its own rows' cosines
and sines, once for all layers.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.attention.kv_cache import (
    BLOCK_WORDS,
    FIRST_ROW,
    LENGTH,
    POSITION,
    TABLE_START,
    layer_at,
    panel_set_words,
)
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import as_floats, as_ints, as_words
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import LANES, joined, lane_numbers, load, splat, store, to_bfloat16, total, where
from heddle.core.plan import PAGE_SIZE


@Kernel
def rotations(
    index: int, thread: int, blocks: Ints, frequencies: Floats, pairs: int, factor: Floats, angles: Floats
) -> None:
    """For each row of a query block, the cosines and then the sines."""
    block = blocks + index * BLOCK_WORDS
    for token in range(block[LENGTH]):
        row = angles + (block[FIRST_ROW] + token) * 2 * pairs
        for pair in range(pairs):
            angle = float32(block[POSITION] + token) * frequencies[pair]
            row[pair] = math.cos(angle) * factor[0]
            row[pairs + pair] = math.sin(angle) * factor[0]


@routine
def _rms_norm(head: Floats, dim: int, weight_address: int, eps: float) -> None:
    """The address is 0 for a norm that has no weights."""
    squares = splat(0.0)
    for i in range(0, dim, LANES):
        value = where(lane_numbers() + i < dim, load(head + i), 0.0)
        squares += value * value
    scale = float32(1) / math.sqrt(total(squares) / float32(dim) + eps)
    for i in range(dim):
        head[i] *= scale * as_floats(weight_address)[i] if weight_address else scale


@routine
def _rotate(head: Floats, pairs: int, stride: int, angles: Floats) -> None:
    for i in range(0, pairs - pairs % LANES, LANES):
        low = load(head + i)
        high = load(head + stride + i)
        cos = load(angles + i)
        sin = load(angles + pairs + i)
        store(head + i, low * cos - high * sin)
        store(head + stride + i, high * cos + low * sin)
    for i in range(pairs - pairs % LANES, pairs):
        x, y = head[i], head[stride + i]
        head[i], head[stride + i] = x * angles[i] - y * angles[pairs + i], y * angles[i] + x * angles[pairs + i]


@inline
def _page_of(layer: Any, block: Ints) -> Any:
    page = as_ints(layer.block_tables)[block[TABLE_START] + block[POSITION] // PAGE_SIZE]
    return as_words(layer.cache) + page * layer.page_words


@inline
def _store_key(keys: Words, offset: int, key: Floats, dim: int) -> None:
    for pair in range(dim // 2):
        keys[pair * PAGE_SIZE + offset] = to_bfloat16(key[2 * pair]) | to_bfloat16(key[2 * pair + 1]) << 16


@inline
def _store_value(values: Words, offset: int, value: Floats, dim: int) -> None:
    """An even position clears its neighbour's half, so nothing that the page held before is ever multiplied."""
    for i in range(0, dim, LANES):
        words = values + (i // PANEL * PAGE_SIZE // 2 * PANEL + offset // 2 * PANEL + i % PANEL)
        bits = to_bfloat16(load(value + i))
        store(words, joined(load(words), bits) if offset % 2 else bits)


@Kernel
def rotate_and_store(task: int, thread: int, address: int, blocks: Ints, angles: Floats, qkv: Floats) -> None:
    """A task is one KV head of one query block. It rotates its queries in place, and stores its keys and values."""
    layer = layer_at(address, 0)
    kv_heads, queries_per_kv, dim, pairs = layer.kv_heads, layer.queries_per_kv, layer.dim, layer.rotary_pairs
    index, kv_head = divmod(task, kv_heads)  # threads get different pages, so they do not both fault a new one in
    block = blocks + index * BLOCK_WORDS
    keys = _page_of(layer, block) + 2 * kv_head * panel_set_words(dim)
    for token in range(block[LENGTH]):
        row = qkv + (block[FIRST_ROW] + token) * row_words((queries_per_kv + 2 * layer.stores_keys) * kv_heads * dim)
        row_angles = angles + (block[FIRST_ROW] + token) * 2 * pairs
        key = row + (queries_per_kv * kv_heads + kv_head) * dim
        for member in range(queries_per_kv + layer.stores_keys):  # the query heads, and then the key
            is_key = member == queries_per_kv
            head = key if is_key else row + (kv_head * queries_per_kv + member) * dim
            if layer.qk_norm:
                _rms_norm(head, dim, layer.qk_norm + 4 * is_key * dim, layer.norm_eps)
            _rotate(head, pairs, layer.rotary_stride, row_angles)
        if not layer.stores_keys:
            continue
        if layer.key_offsets:
            offsets = as_floats(layer.key_offsets) + kv_head * dim
            for i in range(dim):
                key[i] -= offsets[i]
        value = key + kv_heads * dim
        if layer.value_norm:
            _rms_norm(value, dim, 0, layer.norm_eps)
        offset = (block[POSITION] + token) % PAGE_SIZE
        _store_key(keys, offset, key, dim)
        _store_value(keys + panel_set_words(dim), offset, value, dim)


@Kernel
def rotate_and_store_latent(
    index: int, thread: int, address: int, blocks: Ints, angles: Floats, rotary_queries: Floats, kv: Floats
) -> None:
    """The same for MLA, where a task is a query block."""
    layer = layer_at(address, 0)
    heads, dim, rank, pairs = layer.queries_per_kv, layer.dim, layer.value_dim, layer.rotary_pairs
    block = blocks + index * BLOCK_WORDS
    keys = _page_of(layer, block)
    for token in range(block[LENGTH]):
        row = block[FIRST_ROW] + token
        row_angles = angles + row * 2 * pairs
        queries = rotary_queries + row * row_words(heads * (dim - rank))
        for head in range(heads):
            _rotate(queries + head * (dim - rank), pairs, layer.rotary_stride, row_angles)
        key = kv + row * row_words(dim)
        _rms_norm(key, rank, layer.qk_norm, layer.norm_eps)
        _rotate(key + rank, pairs, layer.rotary_stride, row_angles)
        offset = (block[POSITION] + token) % PAGE_SIZE
        _store_key(keys, offset, key, dim)
        if offset % 2 == 0:  # values are multiplied in pairs of positions, as in `_store_value`
            for pair in range(rank // 2):
                keys[pair * PAGE_SIZE + offset + 1] = 0
