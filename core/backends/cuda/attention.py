"""Paged attention over a ragged batch, for prefill and decode alike.

A layer's KV cache is [page, KV head, key and value, PAGE_SIZE, dim]. A task is a few consecutive tokens of one
sequence, with all the query heads of one KV head, so that each key is read once for all of them.

The context is cut into partitions at fixed positions. Each has its own online softmax, and the results are merged in
order. One task may take all of its tokens' partitions. Or, as in split-KV decoding, each partition is a task of its
own, so that one long sequence fills the GPU, and `merge_partitions` ends the work. A warp always takes WARP_LANES lanes
through a page at a time, whether its program has one warp or four. So every way gives the same bits.
"""

import triton
import triton.language as tl

from heddle.core import plan
from heddle.core.backends.cuda.gpu import launch_dependents, wait_for_previous

PAGE_SIZE = tl.constexpr(plan.PAGE_SIZE)
WARP_LANES = 16  # a lane is one query head of one token
PARTITION = tl.constexpr(256)
# A task's fields. It attends from BEGIN to END. FIRST_PARTIAL is -1 unless it is split. Only encoders have TEXT_LENGTH.
TASK_WORDS = tl.constexpr(8)
FIRST_ROW, ROWS, POSITION, TABLE_START, BEGIN, END, FIRST_PARTIAL, TEXT_LENGTH = map(tl.constexpr, range(8))
# A merge's fields are its row, its first partial, the stride between its partials, and their number.
MERGE_WORDS = tl.constexpr(4)
# `counts` holds 0, the number of prefill tasks, the number of all tasks, and the number of merges. A task of one token
# counts as decode. These are indices into it.
PREFILL_TASKS = 0, 1
DECODE_TASKS = 1, 2
ALL_TASKS = 0, 2
MERGE_COUNT = tl.constexpr(3)
LOWEST = tl.constexpr(-1e30)  # the running maximum before any score
PARTIAL_EXTRA = tl.constexpr(4)  # floats after a partial's sums: its maximum and its denominator, padded to 16 bytes


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    qk_norm: tl.tensor,
    eps: tl.tensor,
    key_offsets: tl.tensor,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Apply RoPE to a block of one row's heads, and write the queries out and the keys and values to the KV cache.

    A row of padding has the page -1. Beyond the PAIRS that rotate, values are paired only to be copied.
    """
    launch_dependents(PDL)
    row = tl.program_id(0)
    pair = tl.arange(0, PADDED_DIM // 2)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    position = tl.load(positions + row)
    page = tl.load(pages + row).to(tl.int64)
    inside = (pair < DIM // 2) & (head < tl.where(page >= 0, HEADS + 2 * KV_HEADS, 0))
    rotates = head < HEADS + KV_HEADS
    first, second = tl.where(pair < PAIRS, pair, PAIRS + pair), tl.where(pair < PAIRS, PAIRS + pair, DIM // 2 + pair)
    if DIM == 2 * PAIRS:  # spelled out, so that the compiler sees that the loads are contiguous
        first, second = pair, PAIRS + pair
    cos = tl.load(rope + position * 2 * PAIRS + pair, pair < PAIRS, 1.0)
    sin = tl.load(rope + position * 2 * PAIRS + PAIRS + pair, pair < PAIRS, 0.0)
    wait_for_previous(PDL)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    low, high = tl.load(source + first, inside, 0.0), tl.load(source + second, inside, 0.0)
    if qk_norm is not None:
        norm_weight = qk_norm + tl.where(head < HEADS, 0, DIM)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)
        low = tl.where(rotates, low * scale[:, None] * tl.load(norm_weight + first, inside), low)
        high = tl.where(rotates, high * scale[:, None] * tl.load(norm_weight + second, inside), high)
    low, high = tl.where(rotates, low * cos - high * sin, low), tl.where(rotates, high * cos + low * sin, high)
    if key_offsets is not None:
        is_key = inside & rotates & (head >= HEADS)
        low -= tl.load(key_offsets + (head - HEADS) * DIM + first, is_key, 0.0)
        high -= tl.load(key_offsets + (head - HEADS) * DIM + second, is_key, 0.0)
    query = queries + (row * HEADS + head) * DIM
    tl.store(query + first, low, inside & (head < HEADS))
    tl.store(query + second, high, inside & (head < HEADS))
    side = tl.where(rotates, 2 * (head - HEADS), 2 * (head - HEADS - KV_HEADS) + 1)
    destination = cache + ((page * 2 * KV_HEADS + side) * PAGE_SIZE + position % PAGE_SIZE) * DIM
    tl.store(destination + first, low, inside & (head >= HEADS))
    tl.store(destination + second, high, inside & (head >= HEADS))


@triton.jit
def _merged(
    maximum: tl.tensor,
    denominator: tl.tensor,
    sums: tl.tensor,
    part_maximum: tl.tensor,
    part_denominator: tl.tensor,
    part_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge a partition into the softmax so far.

    The fused multiply-adds are spelled out, so that the compiler cannot round differently in the two kernels.
    """
    new_maximum = tl.maximum(maximum, part_maximum)
    old, new = tl.exp2(maximum - new_maximum), tl.exp2(part_maximum - new_maximum)
    return (
        new_maximum,
        tl.fma(denominator, old, part_denominator * new),
        tl.fma(sums, old[:, None], part_sums * new[:, None]),
    )


@triton.jit(do_not_specialize=["first", "last"])
def attend(
    counts: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tasks: tl.tensor,
    block_tables: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_QUERIES_PER_KV: tl.constexpr,
    LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Run the tasks from `counts[first]` to `counts[last]`. A task's tokens share a page. `scale` is in base 2."""
    launch_dependents(PDL)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, LANES)
    column = tl.arange(0, PADDED_DIM)[None, :]
    token = lane // PADDED_QUERIES_PER_KV
    member = lane % PADDED_QUERIES_PER_KV
    head = kv_head * (HEADS // KV_HEADS) + member
    for index in range(tl.load(counts + first) + tl.program_id(1), tl.load(counts + last), tl.num_programs(1)):
        task = tasks + index * TASK_WORDS
        row = tl.load(task + FIRST_ROW)
        rows = tl.load(task + ROWS)
        position = tl.load(task + POSITION)
        table_start = tl.load(task + TABLE_START)
        begin = tl.load(task + BEGIN)
        end = tl.load(task + END)
        first_partial = tl.load(task + FIRST_PARTIAL)
        context_end = tl.maximum(position + token + 1, tl.load(task + TEXT_LENGTH))[:, None]
        window_start = 0
        if WINDOW:
            window_start = tl.maximum(position + 1 - WINDOW, 0) // PAGE_SIZE * PAGE_SIZE
        wait_for_previous(PDL)
        live = (token < rows) & (member < HEADS // KV_HEADS)
        inside = live[:, None] & (column < DIM)
        offsets = ((row + token) * HEADS + head)[:, None] * DIM + column
        query = tl.load(queries + offsets, inside, 0.0)
        maximum = tl.full((LANES,), LOWEST, tl.float32)
        denominator = tl.zeros((LANES,), tl.float32)
        sums = tl.zeros((LANES, PADDED_DIM), tl.float32)
        for partition in range(begin, end, PARTITION):
            part_maximum = tl.full((LANES,), LOWEST, tl.float32)
            part_denominator = tl.zeros((LANES,), tl.float32)
            part_sums = tl.zeros((LANES, PADDED_DIM), tl.float32)
            for block in range(tl.maximum(partition, window_start), tl.minimum(partition + PARTITION, end), PAGE_SIZE):
                key_position = block + tl.arange(0, PAGE_SIZE)
                page = tl.load(block_tables + table_start + block // PAGE_SIZE).to(tl.int64)
                kv_head_start = cache + (page * KV_HEADS + kv_head) * 2 * PAGE_SIZE * DIM
                key_pointers = kv_head_start + tl.arange(0, PAGE_SIZE)[:, None] * DIM + column
                written = (key_position < end)[:, None] & (column < DIM)  # the rest of a page may hold anything
                keys, values = (
                    tl.load(key_pointers, written, 0.0),
                    tl.load(key_pointers + PAGE_SIZE * DIM, written, 0.0),
                )
                scores = tl.dot(query, keys.T, input_precision="ieee") * scale
                visible = (
                    (key_position[None, :] < context_end) & (key_position[None, :] >= context_end - WINDOW)
                    if WINDOW
                    else key_position[None, :] < context_end
                )
                scores = tl.where(visible, scores, -float("inf"))
                new_maximum = tl.maximum(part_maximum, tl.max(scores, 1))
                rescale = tl.exp2(part_maximum - new_maximum)
                weights = tl.exp2(scores - new_maximum[:, None])
                part_maximum = new_maximum
                part_denominator = tl.fma(part_denominator, rescale, tl.sum(weights, 1))
                part_sums = tl.dot(
                    weights.to(values.dtype), values, part_sums * rescale[:, None], input_precision="ieee"
                )
            maximum, denominator, sums = _merged(maximum, denominator, sums, part_maximum, part_denominator, part_sums)
        if first_partial < 0:
            tl.store(out + offsets, sums * (1 / denominator)[:, None], inside)
        else:
            partial = partials + ((first_partial + token) * HEADS + head) * (PADDED_DIM + PARTIAL_EXTRA)
            tl.store(partial[:, None] + column, sums, live[:, None])
            tl.store(partial + PADDED_DIM, maximum, live)
            tl.store(partial + PADDED_DIM + 1, denominator, live)
    wait_for_previous(PDL)  # even with no task, since the next kernel waits for this one alone


@triton.jit
def merge_partitions(
    counts: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the partials of each token whose task was split, and write its output."""
    launch_dependents(PDL)
    head = tl.program_id(0) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    column = tl.arange(0, PADDED_DIM)[None, :]
    count = tl.load(counts + MERGE_COUNT)
    wait_for_previous(PDL)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        merge = merges + index * MERGE_WORDS
        row = tl.load(merge)
        first = tl.load(merge + 1)
        stride = tl.load(merge + 2)
        partitions = tl.load(merge + 3)
        maximum = tl.full((HEAD_BLOCK,), LOWEST, tl.float32)
        denominator = tl.zeros((HEAD_BLOCK,), tl.float32)
        sums = tl.zeros((HEAD_BLOCK, PADDED_DIM), tl.float32)
        for partition in tl.range(partitions, num_stages=8):
            partial = partials + ((first + partition * stride) * HEADS + tl.minimum(head, HEADS - 1)) * (
                PADDED_DIM + PARTIAL_EXTRA
            )
            part_maximum = tl.load(partial + PADDED_DIM)
            part_denominator = tl.load(partial + PADDED_DIM + 1)
            maximum, denominator, sums = _merged(
                maximum, denominator, sums, part_maximum, part_denominator, tl.load(partial[:, None] + column)
            )
        offsets = (row * HEADS + head)[:, None] * DIM + column
        tl.store(out + offsets, sums * (1 / denominator)[:, None], (head < HEADS)[:, None] & (column < DIM))
