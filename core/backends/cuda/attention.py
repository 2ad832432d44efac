"""Attention over a ragged batch and a paged cache.

A layer's cache is [page, key head, key and value, PAGE, dim]. A task is a few neighbouring tokens of one sequence, with
all the query heads of one key head, so that each key is read once for all of them.

The context is cut into stretches at fixed positions. Each is summed from nothing, and the sums are folded in order. One
task may take all of its tokens' stretches, or each stretch may be a task of its own, so that one long sequence fills
the GPU; `fold` then ends the work. A warp always takes WARP_LANES lanes through a page at a time, whether its program
has one warp or four. So every way gives the same bits.
"""

import triton
import triton.language as tl

from heddle.core import plan
from heddle.core.backends.cuda.gpu import let_next_start, take_turn

PAGE_SIZE = tl.constexpr(plan.PAGE_SIZE)
WARP_LANES = 16  # a lane is one query head of one token
STRETCH = tl.constexpr(256)
TASK_WORDS = tl.constexpr(
    8
)  # first row, rows, position, page table, begin, end, first part or -1, an encoder's text's length
FOLD_WORDS = tl.constexpr(4)  # row, first part, step between its parts, how many
FOLDS = tl.constexpr(3)  # the counts are 0, the wide tasks, all tasks, and the folds
LOWEST = tl.constexpr(-1e30)  # the peak of no scores
SPARE = tl.constexpr(4)  # floats after each part's sums: its peak and its mass, padded to 16 bytes


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDE_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row of padding has the page -1. Beyond the PAIRS that turn, values are paired only to be copied."""
    let_next_start(EARLY)
    row, pair = tl.program_id(0), tl.arange(0, WIDE_DIM // 2)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    position, page = tl.load(positions + row), tl.load(pages + row).to(tl.int64)
    inside = (pair < DIM // 2) & (head < tl.where(page >= 0, HEADS + 2 * KV_HEADS, 0))
    turns = head < HEADS + KV_HEADS
    first, second = tl.where(pair < PAIRS, pair, PAIRS + pair), tl.where(pair < PAIRS, PAIRS + pair, DIM // 2 + pair)
    if DIM == 2 * PAIRS:  # so that the compiler sees neighbours
        first, second = pair, PAIRS + pair
    cos = tl.load(rotary + position * 2 * PAIRS + pair, pair < PAIRS, 1.0)
    sin = tl.load(rotary + position * 2 * PAIRS + PAIRS + pair, pair < PAIRS, 0.0)
    take_turn(EARLY)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    low, high = tl.load(source + first, inside, 0.0), tl.load(source + second, inside, 0.0)
    if gains is not None:
        gain, scale = gains + tl.where(head < HEADS, 0, DIM), tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)
        low = tl.where(turns, low * scale[:, None] * tl.load(gain + first, inside), low)
        high = tl.where(turns, high * scale[:, None] * tl.load(gain + second, inside), high)
    low, high = tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)
    query = queries + (row * HEADS + head) * DIM
    tl.store(query + first, low, inside & (head < HEADS))
    tl.store(query + second, high, inside & (head < HEADS))
    side = tl.where(turns, 2 * (head - HEADS), 2 * (head - HEADS - KV_HEADS) + 1)
    cell = cache + ((page * 2 * KV_HEADS + side) * PAGE_SIZE + position % PAGE_SIZE) * DIM
    tl.store(cell + first, low, inside & (head >= HEADS))
    tl.store(cell + second, high, inside & (head >= HEADS))


@triton.jit
def _folded(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, own_peak: tl.tensor, own_mass: tl.tensor, own_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fused multiply-adds are spelled out, so that the compiler cannot round differently in the two kernels."""
    top = tl.maximum(peak, own_peak)
    old, new = tl.exp2(peak - top), tl.exp2(own_peak - top)
    return top, tl.fma(mass, old, own_mass * new), tl.fma(sums, old[:, None], own_sums * new[:, None])


@triton.jit(do_not_specialize=["first", "last"])
def attend(
    counts: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDE_DIM: tl.constexpr,
    WIDE_SHARE: tl.constexpr,
    LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Takes the tasks from `counts[first]` to `counts[last]`. A task's tokens share a page. `scale` is in base 2."""
    let_next_start(EARLY)
    kv_head, lane, column = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, WIDE_DIM)[None, :]
    token, member = lane // WIDE_SHARE, lane % WIDE_SHARE
    head = kv_head * (HEADS // KV_HEADS) + member
    for index in range(tl.load(counts + first) + tl.program_id(1), tl.load(counts + last), tl.num_programs(1)):
        task = tasks + index * TASK_WORDS
        row, rows, position, table = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
        begin, end, first_part = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6)
        reach, oldest = tl.maximum(position + token + 1, tl.load(task + 7))[:, None], 0
        if WINDOW:
            oldest = tl.maximum(position + 1 - WINDOW, 0) // PAGE_SIZE * PAGE_SIZE
        take_turn(EARLY)
        live = (token < rows) & (member < HEADS // KV_HEADS)
        inside, place = live[:, None] & (column < DIM), ((row + token) * HEADS + head)[:, None] * DIM + column
        query = tl.load(queries + place, inside, 0.0)
        peak, mass = tl.full((LANES,), LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
        sums = tl.zeros((LANES, WIDE_DIM), tl.float32)
        for stretch in range(begin, end, STRETCH):
            own_peak, own_mass = tl.full((LANES,), LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
            own_sums = tl.zeros((LANES, WIDE_DIM), tl.float32)
            for block in range(tl.maximum(stretch, oldest), tl.minimum(stretch + STRETCH, end), PAGE_SIZE):
                at, page = block + tl.arange(0, PAGE_SIZE), tl.load(tables + table + block // PAGE_SIZE).to(tl.int64)
                cells = (
                    cache
                    + (page * KV_HEADS + kv_head) * 2 * PAGE_SIZE * DIM
                    + tl.arange(0, PAGE_SIZE)[:, None] * DIM
                    + column
                )
                written = (at < end)[:, None] & (column < DIM)  # the rest of a page may hold anything
                keys, values = tl.load(cells, written, 0.0), tl.load(cells + PAGE_SIZE * DIM, written, 0.0)
                scores = tl.dot(query, keys.T, input_precision="ieee") * scale
                seen = (at[None, :] < reach) & (at[None, :] >= reach - WINDOW) if WINDOW else at[None, :] < reach
                scores = tl.where(seen, scores, -float("inf"))
                top = tl.maximum(own_peak, tl.max(scores, 1))
                fade, shares = tl.exp2(own_peak - top), tl.exp2(scores - top[:, None])
                own_peak, own_mass = top, tl.fma(own_mass, fade, tl.sum(shares, 1))
                own_sums = tl.dot(shares.to(values.dtype), values, own_sums * fade[:, None], input_precision="ieee")
            peak, mass, sums = _folded(peak, mass, sums, own_peak, own_mass, own_sums)
        if first_part < 0:
            tl.store(out + place, sums * (1 / mass)[:, None], inside)
        else:
            part = parts + ((first_part + token) * HEADS + head) * (WIDE_DIM + SPARE)
            tl.store(part[:, None] + column, sums, live[:, None])
            tl.store(part + WIDE_DIM, peak, live)
            tl.store(part + WIDE_DIM + 1, mass, live)
    take_turn(EARLY)  # even with no task, since the next kernel waits for this one alone


@triton.jit
def fold(
    counts: tl.tensor,
    folds: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDE_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    let_next_start(EARLY)
    head, column = tl.program_id(0) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, WIDE_DIM)[None, :]
    count = tl.load(counts + FOLDS)
    take_turn(EARLY)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        order = folds + index * FOLD_WORDS
        row, first, step, stretches = tl.load(order), tl.load(order + 1), tl.load(order + 2), tl.load(order + 3)
        peak, mass = tl.full((HEAD_BLOCK,), LOWEST, tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
        sums = tl.zeros((HEAD_BLOCK, WIDE_DIM), tl.float32)
        for stretch in tl.range(stretches, num_stages=8):
            part = parts + ((first + stretch * step) * HEADS + tl.minimum(head, HEADS - 1)) * (WIDE_DIM + SPARE)
            own_peak, own_mass = tl.load(part + WIDE_DIM), tl.load(part + WIDE_DIM + 1)
            peak, mass, sums = _folded(peak, mass, sums, own_peak, own_mass, tl.load(part[:, None] + column))
        place = (row * HEADS + head)[:, None] * DIM + column
        tl.store(out + place, sums * (1 / mass)[:, None], (head < HEADS)[:, None] & (column < DIM))
