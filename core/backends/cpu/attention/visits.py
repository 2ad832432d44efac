"""Plans one tile's work in one partition: which of its rows read which pages, and what they prefetch meanwhile."""

from typing import Any

from heddle.core.backends.cpu.attention.kv_cache import (
    BLOCK_WORDS,
    CORRECTIONS,
    LENGTH,
    POSITION,
    TABLE_START,
    TWO_WAY_END,
    head_words,
    panel_set_words,
    tail_words,
)
from heddle.core.backends.cpu.attention.softmax import MAX_PARTITION, partition_size
from heddle.core.backends.cpu.attention.tasks import HEADS, MEMBERS
from heddle.core.backends.cpu.compiler import Ints, Words, inline, routine
from heddle.core.backends.cpu.linear import TILE_ROWS
from heddle.core.backends.cpu.primitives import as_ints, as_words, prefetch
from heddle.core.backends.cpu.vectors import LANES
from heddle.core.plan import PAGE_SIZE

# A part is a query block's rows in a tile. Its fields are the first row and the end, counted in the tile; the index of
# that first row among the block's; and the range of positions in the partition that any of the rows sees.
PART_LOW, PART_HIGH, SKIPPED, SEEN_BEGIN, SEEN_END, PART_WORDS = range(6)
# A visit is one pass of adjacent rows over a page. Its fields: the first row and the end, counted in the tile; the
# page's offset in the partition, and how much of it is used; the addresses of its keys and of its values; and the
# addresses that are prefetched while each of those is read.
LOW, HIGH, OFFSET, SIZE, KEYS, VALUES, KEYS_PREFETCH, VALUES_PREFETCH, VISIT_WORDS = range(9)
PREFETCH_WORDS = 4096  # how far a single tile prefetches ahead
PLAN_WORDS = 2 * TILE_ROWS * (PART_WORDS + MAX_PARTITION // PAGE_SIZE * VISIT_WORDS) // LANES * LANES + LANES


@inline
def context_end(block: Ints, token: int) -> int:
    """The end of the positions that a token attends to."""
    return max(block[TWO_WAY_END], block[POSITION] + token + 1)


@inline
def window_start(block: Ints, window: int) -> int:
    """The start of the first page in the block's sliding window."""
    return max(0, block[POSITION] + 1 - window) // PAGE_SIZE * PAGE_SIZE


@inline
def list_parts(layer: Any, job: Ints, blocks: Ints, low: int, high: int, start: int, parts: Ints) -> None:
    """For the tile of rows `low` to `high`, in the partition at `start`. A bundle of several blocks is one tile."""
    first = 0
    for member in range(job[MEMBERS]):
        part = parts + member * PART_WORDS
        block = blocks + member * BLOCK_WORDS
        end = min(high, first + block[LENGTH] * job[HEADS])
        part[PART_LOW] = max(low, first) - low
        part[PART_HIGH] = end - low
        part[SKIPPED] = max(low, first) - first
        part[SEEN_BEGIN] = max(0, window_start(block, layer.window) - start)
        part[SEEN_END] = min(partition_size(layer.dim), context_end(block, (end - 1 - first) // job[HEADS]) - start)
        first = end


@inline
def keys_at(layer: Any, block: Ints, kv_head: int, position: int) -> int:
    page = as_ints(layer.block_tables)[block[TABLE_START] + position // PAGE_SIZE]
    return layer.cache + 4 * (page * layer.page_words + kv_head * head_words(layer.dim, layer.bits))


@routine
def list_visits(layer: Any, job: Ints, blocks: Ints, kv_head: int, parts: Ints, start: int, visits: Ints) -> int:
    """List a tile's visits in one partition, and return their number."""
    to_values = 4 * (panel_set_words(layer.dim, layer.bits) + tail_words(layer.bits))
    count = 0
    begin, end = partition_size(layer.dim), 0
    for member in range(job[MEMBERS]):
        begin = min(begin, parts[member * PART_WORDS + SEEN_BEGIN])
        end = max(end, parts[member * PART_WORDS + SEEN_END])
    for offset in range(begin, end, PAGE_SIZE):
        for member in range(job[MEMBERS]):
            part = parts + member * PART_WORDS
            if not part[SEEN_BEGIN] <= offset < part[SEEN_END]:
                continue
            keys = keys_at(layer, blocks + member * BLOCK_WORDS, kv_head, start + offset)
            size = min(PAGE_SIZE, part[SEEN_END] - offset)
            last = visits + (count - 1) * VISIT_WORDS
            visit = visits + count * VISIT_WORDS
            if count and (last[KEYS], last[HIGH], last[OFFSET], last[SIZE]) == (keys, part[PART_LOW], offset, size):
                last[HIGH] = part[PART_HIGH]
                continue
            visit[LOW] = part[PART_LOW]
            visit[HIGH] = part[PART_HIGH]
            visit[OFFSET] = offset
            visit[SIZE] = size
            visit[KEYS] = keys
            visit[VALUES] = keys + to_values
            count += 1
    return count


@inline
def prefetch_scales(tail: Words) -> None:
    for i in range(0, CORRECTIONS, LANES):
        prefetch(tail + i)


@routine
def plan_prefetches(
    layer: Any, visits: Ints, count: int, tile: int, tiles: int, block: Ints, kv_head: int, start: int
) -> int:
    """Returns how many words each pass over a page prefetches. The block's pages from `start` on are read next.

    Several tiles share the prefetching of those. A single tile is bound by memory, and stays a little ahead of itself:
    through its keys, its values, and then the next keys.
    """
    has_values = layer.value_dim == layer.dim
    if tiles > 1 or not has_values:
        words = -(-head_words(layer.dim, layer.bits, has_values) // (2 * tiles))
        for number in range(count):
            visit = visits + number * VISIT_WORDS
            later = keys_at(layer, block, kv_head, min(start + number * PAGE_SIZE, block[POSITION]))
            visit[KEYS_PREFETCH] = later + 8 * words * tile
            visit[VALUES_PREFETCH] = visit[KEYS_PREFETCH] + 4 * words
        return words
    words = panel_set_words(layer.dim, layer.bits)
    distance = min(count, -(-PREFETCH_WORDS // words))
    for number in range(count - distance):
        visit, other = visits + number * VISIT_WORDS, visits + (number + distance) * VISIT_WORDS
        visit[KEYS_PREFETCH], visit[VALUES_PREFETCH] = other[KEYS], other[VALUES]
    for number in range(distance):
        visit, other = visits + (count - distance + number) * VISIT_WORDS, visits + number * VISIT_WORDS
        later = keys_at(layer, block, kv_head, min(start + number * PAGE_SIZE, block[POSITION]))
        visit[KEYS_PREFETCH], visit[VALUES_PREFETCH] = other[VALUES], later
        prefetch_scales(as_words(later) + words)
    return words
