"""The pool of pages, and the kernels that apply RoPE and write keys and values to it.

A layer's part of a page is [KV head, key and value, PAGE_SIZE, dim]. In MLA it is [PAGE_SIZE, rotary part and latent].
A pool has more than 2**31 numbers, so a page's offset is always computed in int64.
"""

import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from heddle.core import plan
from heddle.core.backends.cuda.gpu import Gpu, launch_dependents, wait_for_previous
from heddle.core.backends.cuda.recurrent import piece_words
from heddle.core.cache_layout import PageLayout, page_layout
from heddle.core.models.config import AttentionConfig, ModelConfig

PAGE_SIZE = tl.constexpr(plan.PAGE_SIZE)
WORD_BYTES = 4
LINE_WORDS = 32  # in a line of the GPU's caches


def layout_of(config: ModelConfig, rank: int, ranks: int, dtype: torch.dtype) -> PageLayout:
    """In float32 words, for keys and values of this dtype."""

    def attention_words(attention: AttentionConfig) -> int:
        return plan.PAGE_SIZE * attention.cached_values * dtype.itemsize // WORD_BYTES

    layout = page_layout(config, rank, ranks, attention_words, piece_words)
    return replace(layout, size=triton.cdiv(layout.size, LINE_WORDS) * LINE_WORDS)


class KVCache:
    def __init__(self, gpu: Gpu, layout: PageLayout) -> None:
        self.layout = layout
        self._gpu = gpu

    def allocate(self, pages: int) -> None:
        self.pool = self._gpu.empty(pages, self.layout.size, dtype=torch.float32)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        for source, destination in copies:
            self.pool[destination].copy_(self.pool[source])

    def group_of(self, layer: int) -> int:
        return self.layout.places[layer].group

    def pages_of(self, layer: int) -> tuple[torch.Tensor, int]:
        """What a kernel needs to find a layer's keys and values: their place in page 0, and the stride of pages."""
        pages = self.pool[:, self.layout.places[layer].offset :].view(self._gpu.dtype)
        return pages, pages.stride(0)


@triton.jit
def _paired_columns(pair: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Puts all of a head's values into pairs. Those that RoPE does not turn are paired only to be copied."""
    tl.static_assert(2 * STRIDE <= DIM)
    if DIM == 2 * STRIDE:  # spelled out, so that the compiler sees that the loads are contiguous
        first, second = pair, STRIDE + pair
    else:
        first = tl.where(pair < STRIDE, pair, STRIDE + pair)
        second = tl.where(pair < STRIDE, STRIDE + pair, DIM // 2 + pair)
    return first, second


@triton.jit
def _cos_and_sin(
    rope: tl.tensor, axes: tl.tensor, positions: tl.tensor, row: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In M-RoPE, `positions` is [row, axis] and `axes` has each pair's. Otherwise `axes` is None."""
    if axes is None:
        position = tl.load(positions + row)
    else:
        position = tl.load(positions + row * 3 + tl.load(axes + pair, pair < PAIRS, 0))
    angles = rope + position * 2 * PAIRS + pair
    return tl.load(angles, pair < PAIRS, 1.0), tl.load(angles + PAIRS, pair < PAIRS, 0.0)


@triton.jit
def _scaled(queries: tl.tensor, position: tl.tensor, QUERY_SCALING: tl.constexpr) -> tl.tensor:
    """QUERY_SCALING is None, or its beta and its period."""
    if QUERY_SCALING is not None:
        queries *= 1 + QUERY_SCALING[0] * tl.log((1 + position // QUERY_SCALING[1]).to(tl.float32))
    return queries


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    axes: tl.tensor,
    rotary_positions: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    qk_norm: tl.tensor,
    eps: tl.tensor,
    key_offsets: tl.tensor,
    PAIRS: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERY_SCALING: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Apply RoPE to a block of one row's heads, and write the queries out and the keys and values to the KV cache.

    A row of padding has the page -1. KV_HEADS is 0 for a layer that reads another's keys and values.
    """
    launch_dependents(PDL)
    row = tl.program_id(0)
    pair = tl.arange(0, PADDED_DIM // 2)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    position = tl.load(positions + row)
    page = tl.load(pages + row).to(tl.int64)
    inside = (pair < DIM // 2) & (head < tl.where(page >= 0, HEADS + 2 * KV_HEADS, 0))
    rotates = head < HEADS + KV_HEADS
    first, second = _paired_columns(pair, STRIDE, DIM)
    cos, sin = _cos_and_sin(rope, axes, rotary_positions, row, pair, PAIRS)
    wait_for_previous(PDL)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    low, high = tl.load(source + first, inside, 0.0), tl.load(source + second, inside, 0.0)
    if qk_norm is not None or VALUE_NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        if qk_norm is not None:
            norm_weight = qk_norm + tl.where(head < HEADS, 0, DIM)
            low = tl.where(rotates, low * scale * tl.load(norm_weight + first, inside), low)
            high = tl.where(rotates, high * scale * tl.load(norm_weight + second, inside), high)
        if VALUE_NORM:
            low, high = tl.where(rotates, low, low * scale), tl.where(rotates, high, high * scale)
    low, high = tl.where(rotates, low * cos - high * sin, low), tl.where(rotates, high * cos + low * sin, high)
    if key_offsets is not None:
        is_key = inside & rotates & (head >= HEADS)
        low -= tl.load(key_offsets + (head - HEADS) * DIM + first, is_key, 0.0)
        high -= tl.load(key_offsets + (head - HEADS) * DIM + second, is_key, 0.0)
    query = queries + (row * HEADS + head) * DIM
    tl.store(query + first, _scaled(low, position, QUERY_SCALING), inside & (head < HEADS))
    tl.store(query + second, _scaled(high, position, QUERY_SCALING), inside & (head < HEADS))
    side = tl.where(rotates, 2 * (head - HEADS), 2 * (head - HEADS - KV_HEADS) + 1)
    destination = cache + page * page_stride + (side * PAGE_SIZE + position % PAGE_SIZE) * DIM
    tl.store(destination + first, low, inside & (head >= HEADS))
    tl.store(destination + second, high, inside & (head >= HEADS))


@triton.jit
def rotate_and_store_latent(
    rotary_queries: tl.tensor,
    latent_queries: tl.tensor,
    kv: tl.tensor,
    rope: tl.tensor,
    axes: tl.tensor,
    rotary_positions: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    latent_norm: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERY_SCALING: tl.constexpr,
    HEADS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    PADDED_ROTARY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Join the two parts of a block of one row's queries, the first after RoPE. Block 0 also stores the row's key.

    DIM is the latent's width.
    """
    launch_dependents(PDL)
    row = tl.program_id(0)
    pair = tl.arange(0, PADDED_ROTARY_DIM // 2)[None, :]
    column = tl.arange(0, PADDED_DIM)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    position = tl.load(positions + row)
    page = tl.load(pages + row).to(tl.int64)
    first, second = _paired_columns(pair, STRIDE, ROTARY_DIM)
    cos, sin = _cos_and_sin(rope, axes, rotary_positions, row, pair, PAIRS)
    in_rotary = pair < ROTARY_DIM // 2
    in_latent = column < DIM
    wait_for_previous(PDL)

    live = head < tl.where(page >= 0, HEADS, 0)
    source = rotary_queries + (row * HEADS + head) * ROTARY_DIM
    low, high = tl.load(source + first, live & in_rotary, 0.0), tl.load(source + second, live & in_rotary, 0.0)
    latent_query = tl.load(latent_queries + (row * HEADS + head) * DIM + column, live & in_latent, 0.0)
    query = queries + (row * HEADS + head) * (ROTARY_DIM + DIM)
    tl.store(query + first, _scaled(low * cos - high * sin, position, QUERY_SCALING), live & in_rotary)
    tl.store(query + second, _scaled(high * cos + low * sin, position, QUERY_SCALING), live & in_rotary)
    tl.store(query + ROTARY_DIM + column, _scaled(latent_query, position, QUERY_SCALING), live & in_latent)

    if (tl.program_id(1) == 0) & (page >= 0):
        own = kv + row * (DIM + ROTARY_DIM)
        latent = tl.load(own + column, in_latent, 0.0)
        latent *= tl.rsqrt(tl.sum(latent * latent) / DIM + eps) * tl.load(latent_norm + column, in_latent, 0.0)
        key_low, key_high = tl.load(own + DIM + first, in_rotary, 0.0), tl.load(own + DIM + second, in_rotary, 0.0)
        key = cache + page * page_stride + position % PAGE_SIZE * (ROTARY_DIM + DIM)
        tl.store(key + first, key_low * cos - key_high * sin, in_rotary)
        tl.store(key + second, key_high * cos + key_low * sin, in_rotary)
        tl.store(key + ROTARY_DIM + column, latent, in_latent)
