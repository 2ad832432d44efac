"""The kernels that apply the heads' norms and RoPE, and write keys and values to the KV cache.

RoPE has no table of all positions, which would take hundreds of megabytes. Each step works out its own rows' cosines
and sines, once for all layers.
"""

import math
from typing import Any

from numba import float32

from heddle.core.backends.cpu.attention import balance
from heddle.core.backends.cpu.attention.balance import KEY, QUERY, VALUE, factors_of
from heddle.core.backends.cpu.attention.kernel import scratch_words
from heddle.core.backends.cpu.attention.kv_cache import (
    ADAPTER,
    BLOCK_WORDS,
    CORRECTIONS,
    FIRST_ROW,
    KEY_SCALES,
    LENGTH,
    POSITION,
    QUERY_BLOCK,
    TABLE_START,
    VALUE_SCALES,
    head_words,
    layer_at,
    panel_set_words,
    tail_words,
)
from heddle.core.backends.cpu.attention.quantize import balanced, find_scales, max_value, quantize_heads, rounded
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, inline, routine
from heddle.core.backends.cpu.form import SPARE_ADDERS, VNNI
from heddle.core.backends.cpu.linear import pair_count, quantized_words, row_words
from heddle.core.backends.cpu.primitives import as_bytes, as_floats, as_ints, as_shorts, as_words
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import (
    LANES,
    joined,
    lane_numbers,
    load,
    pair_products,
    splat,
    store,
    total,
    where,
)
from heddle.core.backends.cpu.w8a8 import UNSIGNED
from heddle.core.plan import PAGE_SIZE


@Kernel
def rotations(
    index: int,
    thread: int,
    blocks: Ints,
    is_mrope: int,
    axes: Ints,
    positions: Ints,
    frequencies: Floats,
    pairs: int,
    factor: Floats,
    angles: Floats,
) -> None:
    """For each row of a query block, the cosines and then the sines. M-RoPE has `positions` [row, axis]."""
    block = blocks + index * BLOCK_WORDS
    for token in range(block[LENGTH]):
        row = angles + (block[FIRST_ROW] + token) * 2 * pairs
        for pair in range(pairs):
            position = positions[3 * (block[FIRST_ROW] + token) + axes[pair]] if is_mrope else block[POSITION] + token
            angle = float32(position) * frequencies[pair]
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
def _balance_block(layer: Any, block: Ints, first: Floats, stride: int, factors: Floats, heads: Floats) -> Any:
    """Returns room for the quantized heads, after the balanced ones."""
    for token in range(block[LENGTH]):
        balanced(layer, first + token * stride, layer.dim, factors, heads + token * row_words(layer.dim))
    return as_words(heads + QUERY_BLOCK * row_words(layer.dim))


@routine
def _store_keys(
    layer: Any, block: Ints, keys: Words, first: Floats, stride: int, factors: Floats, heads: Floats
) -> None:
    dim, pairs = layer.dim, pair_count(layer.dim)
    offset = block[POSITION] % PAGE_SIZE
    tail = keys + panel_set_words(dim, layer.bits)
    quantized = _balance_block(layer, block, first, stride, factors, heads)
    scales = as_floats(tail) + (KEY_SCALES + offset)
    quantize_heads(heads, block[LENGTH], dim, layer.bits, UNSIGNED if VNNI else 0, quantized, scales)
    for token in range(block[LENGTH]):
        integers = quantized + token * quantized_words(dim)
        if layer.bits == 16 or VNNI:
            for line in range(pairs * layer.bits // 16):
                keys[line * PAGE_SIZE + offset + token] = integers[line]
        else:
            for line in range(pairs):
                as_shorts(keys)[line * PAGE_SIZE + offset + token] = as_shorts(integers)[line]
    if SPARE_ADDERS and layer.bits == 16:  # for the whole half of the page, which is one vector wide
        half = offset - offset % LANES
        corrections = splat(0)
        for at in range(half, pairs * PAGE_SIZE, 4 * PAGE_SIZE):
            corrections += pair_products(load(keys + at), load(keys + (at + PAGE_SIZE)))
        store(tail + (CORRECTIONS + half), corrections)


@routine
def _store_values(
    layer: Any, block: Ints, keys: Words, first: Floats, stride: int, factors: Floats, heads: Floats
) -> None:
    """After the keys, whose scales take on any NaN: the softmax ignores one in a value's scale, which may be stale."""
    dim, width = layer.dim, 2 * pair_count(layer.dim)
    tail = keys + panel_set_words(dim, layer.bits)
    values = tail + tail_words(layer.bits)
    scales = as_floats(tail) + (VALUE_SCALES + block[POSITION] % PAGE_SIZE)
    quantized = _balance_block(layer, block, first, stride, factors, heads)
    if layer.bits == 16:
        find_scales(heads, block[LENGTH], dim, max_value(layer), float32(math.inf), scales)
    else:
        quantize_heads(heads, block[LENGTH], dim, 8, 0, quantized, scales)
    for token in range(block[LENGTH]):
        offset = (block[POSITION] + token) % PAGE_SIZE
        as_floats(tail)[KEY_SCALES + offset] += scales[token] * float32(0)
        if layer.bits == 16:
            inverse = float32(1) / scales[token]
            for i in range(0, width, LANES):
                words = values + (i // PANEL * PAGE_SIZE // 2 * PANEL + offset // 2 * PANEL + i % PANEL)
                bits = rounded(load(heads + (token * row_words(dim) + i)), inverse)
                store(words, joined(load(words), bits) if offset % 2 else bits)
        else:
            integers = as_bytes(quantized + token * quantized_words(dim))
            for panel in range(0, width, PANEL):
                line = as_bytes(values) + (panel * PAGE_SIZE + offset // 2 * 2 * PANEL + offset % 2)
                for i in range(PANEL):
                    line[2 * i] = integers[panel + i]


@Kernel
def rotate_and_store(
    task: int, thread: int, address: int, blocks: Ints, angles: Floats, scratch: Floats, qkv: Floats
) -> None:
    """A task is one KV head of one query block. It rotates its queries in place, and stores its keys and values."""
    layer = layer_at(address, 0)
    kv_heads, queries_per_kv, dim, pairs = layer.kv_heads, layer.queries_per_kv, layer.dim, layer.rotary_pairs
    index, kv_head = divmod(task, kv_heads)  # threads get different pages, so they do not both fault a new one in
    block = blocks + index * BLOCK_WORDS
    stride = row_words((queries_per_kv + 2 * layer.stores_keys) * kv_heads * dim)
    first_query = qkv + (block[FIRST_ROW] * stride + kv_head * queries_per_kv * dim)
    first_key = qkv + (block[FIRST_ROW] * stride + (queries_per_kv * kv_heads + kv_head) * dim)
    for token in range(block[LENGTH]):
        row_angles = angles + (block[FIRST_ROW] + token) * 2 * pairs
        key = first_key + token * stride
        for member in range(queries_per_kv + layer.stores_keys):  # the query heads, and then the key
            is_key = member == queries_per_kv
            head = key if is_key else first_query + (token * stride + member * dim)
            if layer.qk_norm:
                _rms_norm(head, dim, layer.qk_norm + 4 * is_key * dim, layer.norm_eps)
            _rotate(head, pairs, layer.rotary_stride, row_angles)
        if layer.stores_keys and layer.key_offsets:
            offsets = as_floats(layer.key_offsets) + kv_head * dim
            for i in range(dim):
                key[i] -= offsets[i]
        if layer.stores_keys and layer.value_norm:
            _rms_norm(key + kv_heads * dim, dim, 0, layer.norm_eps)
    if not layer.stores_keys:
        return
    query_factors = factors_of(layer, block[ADAPTER], kv_head, QUERY)
    key_factors = factors_of(layer, block[ADAPTER], kv_head, KEY)
    value_factors = factors_of(layer, block[ADAPTER], kv_head, VALUE)
    if as_ints(layer.is_probing)[0]:
        balance.clear_squares(layer, query_factors)
        for token in range(block[LENGTH]):
            for member in range(queries_per_kv):
                balance.add_squares(first_query + (token * stride + member * dim), dim, query_factors)
            balance.add_squares(first_key + token * stride, dim, key_factors)
            balance.add_squares(first_key + (token * stride + kv_heads * dim), dim, value_factors)
        balance.squares_to_factors(layer, query_factors)
    keys = _page_of(layer, block) + kv_head * head_words(dim, layer.bits)
    thread_scratch = scratch + thread * scratch_words(dim, dim)
    _store_keys(layer, block, keys, first_key, stride, key_factors, thread_scratch)
    _store_values(layer, block, keys, first_key + kv_heads * dim, stride, value_factors, thread_scratch)


@Kernel
def rotate_and_store_latent(
    index: int,
    thread: int,
    address: int,
    blocks: Ints,
    angles: Floats,
    scratch: Floats,
    rotary_queries: Floats,
    latent_queries: Floats,
    kv: Floats,
) -> None:
    """The same for MLA, where a task is a query block."""
    layer = layer_at(address, 0)
    heads, dim, rank, pairs = layer.queries_per_kv, layer.dim, layer.value_dim, layer.rotary_pairs
    block = blocks + index * BLOCK_WORDS
    query_factors, key_factors = factors_of(layer, block[ADAPTER], 0, QUERY), factors_of(layer, block[ADAPTER], 0, KEY)
    is_probing = as_ints(layer.is_probing)[0]
    if is_probing:
        balance.clear_squares(layer, query_factors)
    for row in range(block[FIRST_ROW], block[FIRST_ROW] + block[LENGTH]):
        row_angles = angles + row * 2 * pairs
        for head in range(heads):
            rotary = rotary_queries + (row * row_words(heads * (dim - rank)) + head * (dim - rank))
            _rotate(rotary, pairs, layer.rotary_stride, row_angles)
            if is_probing:
                balance.add_squares(latent_queries + (row * row_words(heads * rank) + head * rank), rank, query_factors)
                balance.add_squares(rotary, dim - rank, query_factors + rank)
        key = kv + row * row_words(dim)
        _rms_norm(key, rank, layer.qk_norm, layer.norm_eps)
        _rotate(key + rank, pairs, layer.rotary_stride, row_angles)
        if is_probing:
            balance.add_squares(key, dim, key_factors)
    if is_probing:
        balance.squares_to_factors(layer, query_factors)
    keys = _page_of(layer, block)
    tail = keys + panel_set_words(dim, layer.bits)
    thread_scratch = scratch + thread * scratch_words(dim, rank)
    _store_keys(layer, block, keys, kv + block[FIRST_ROW] * row_words(dim), row_words(dim), key_factors, thread_scratch)
    for offset in range(block[POSITION] % PAGE_SIZE, block[POSITION] % PAGE_SIZE + block[LENGTH]):
        tail[VALUE_SCALES + offset] = tail[KEY_SCALES + offset]
