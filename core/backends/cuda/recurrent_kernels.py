"""The kernels of the recurrent layers, all in float32. A position's arithmetic is the same wherever its span begins.

A piece of state is a value head's matrix [key, value], and then the convolution's history [position % (taps - 1),
channel]. Those channels are a query, a key and a value. Of the value heads that share a key head, only the first keeps
the query and the key. A short convolution has one piece, which is all history.
"""

import triton
import triton.language as tl

from heddle.core.backends.cuda.gpu import launch_dependents, wait_for_previous

# A task is some rows of a span: the span's first row, first position and end; the position of its snapshot, or 0; where
# its STATE and SNAPSHOT tables begin; and the task's own first position and end.
TASK_WORDS = tl.constexpr(8)
L2_NORM_EPS = tl.constexpr(1e-6)  # of Gated DeltaNet's queries and keys


@triton.jit
def _only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`, which Triton's interpreter gets wrong for a scalar condition."""
    return tl.where(condition, mask, False)


@triton.jit
def _task(tasks: tl.tensor, index: tl.tensor) -> tl.tuple:
    words = tasks + index * TASK_WORDS
    span = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    return span, (tl.load(words + 4), tl.load(words + 5)), (tl.load(words + 6), tl.load(words + 7))


@triton.jit
def _piece(pool: tl.tensor, table: tl.tensor, piece: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """The address of a piece of state. `PAGES` is the floats in a page and in a piece, and the pieces in a page."""
    page = tl.load(table + piece // PAGES[2]).to(tl.int64)
    return pool + (page * PAGES[0] + piece % PAGES[2] * PAGES[1])


@triton.jit
def _input_at(
    position: tl.tensor,
    source: tl.tuple,
    TAPS: tl.constexpr,
    ROW: tl.constexpr,
    HISTORY: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tensor:
    """The convolution's input: from the span's rows, or before those from the history, or zeros before position 0.

    With `GATE`, it is the product of two columns that are this far apart.
    """
    rows, history, start, inside = source
    row = rows + (position - start) * ROW
    in_span = position >= start
    x = tl.load(row, _only_if(in_span, inside), 0.0)
    if GATE:
        x *= tl.load(row + GATE, _only_if(in_span, inside), 0.0)
    if TAPS > 1:
        is_kept = _only_if((position >= 0) & (position < start), inside)
        x = tl.where(in_span, x, tl.load(history + position % (TAPS - 1) * HISTORY, is_kept, 0.0))
    return x


@triton.jit
def _convolved(
    position: tl.tensor,
    source: tl.tuple,
    taps: tl.tensor,
    TAPS: tl.constexpr,
    ROW: tl.constexpr,
    HISTORY: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tensor:
    """`taps` points at the channels' weights, each of which is its taps and then its bias."""
    inside = source[3]
    total = tl.load(taps + TAPS, inside, 0.0)
    for tap in tl.static_range(TAPS):
        x = _input_at(position - (TAPS - 1 - tap), source, TAPS, ROW, HISTORY, GATE)
        total = tl.fma(x, tl.load(taps + tap, inside, 0.0), total)
    return total


@triton.jit
def _save_history(
    history: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    source: tl.tuple,
    TAPS: tl.constexpr,
    ROW: tl.constexpr,
    HISTORY: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """Saves the inputs that the position `end` will need, but none from before `first`."""
    tl.debug_barrier()  # another thread may still be reading what this one overwrites
    for back in tl.static_range(1, TAPS):
        position = end - back
        x = _input_at(position, source, TAPS, ROW, HISTORY, GATE)
        tl.store(history + position % (TAPS - 1) * HISTORY, x, _only_if(position >= first, source[3]))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Takes back the rounding of 1 + small, since the heads that remember longest have the smallest results."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.log(rounded) - (rounded - 1 - small) / rounded


@triton.jit(do_not_specialize=["first_piece"])
def short_conv(
    counts: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    first_piece: tl.tensor,
    bcx: tl.tensor,
    conv: tl.tensor,
    out: tl.tensor,
    PAGES: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some channels of a task. Only a span's first task reads the history, so it writes the next."""
    launch_dependents(PDL)
    wait_for_previous(PDL)
    ROW: tl.constexpr = 3 * CHANNELS
    GATE: tl.constexpr = 2 * CHANNELS
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        span, span_tables, own = _task(tasks, index)
        first_row, start, end, snapshot = span
        history = _piece(pool, tables + span_tables[0], first_piece, PAGES) + channel
        source = bcx + first_row * ROW + channel, history, start, inside
        for position in range(own[0], own[1]):
            row = first_row + position - start
            convolved = _convolved(position, source, conv + channel * (TAPS + 1), TAPS, ROW, CHANNELS, GATE)
            c = tl.load(bcx + row * ROW + CHANNELS + channel, inside, 0.0)
            tl.store(out + row * CHANNELS + channel, c * convolved, inside)
        if own[0] == start:
            if snapshot > 0:
                saved = _piece(pool, tables + span_tables[1], first_piece, PAGES) + channel
                _save_history(saved, 0, snapshot, source, TAPS, ROW, CHANNELS, GATE)
            _save_history(history, start, end, source, TAPS, ROW, CHANNELS, GATE)


@triton.jit(do_not_specialize=["first_piece"])
def convolve_heads(
    counts: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    first_piece: tl.tensor,
    qkvz: tl.tensor,
    conv: tl.tensor,
    qkv: tl.tensor,
    steps: tl.tensor,
    step_bias: tl.tensor,
    decay_rate: tl.tensor,
    factors: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    PAGES: tl.constexpr,
    TAPS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All that `scan` needs and that can be done in parallel. A program takes one query, key or value head of a task.

    `factors` is [row, value head, 2]: the state's decay, and the weight of its update.
    """
    launch_dependents(PDL)
    wait_for_previous(PDL)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    QKV: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    ROW: tl.constexpr = QKV + HEADS * VALUE_DIM
    HISTORY: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    vector = tl.program_id(0)
    part = tl.minimum(vector // KEY_HEADS, 2)  # query, key or value
    is_value = part == 2
    head = tl.where(is_value, vector - 2 * KEY_HEADS, vector % KEY_HEADS * (HEADS // KEY_HEADS))
    column = tl.arange(0, BLOCK)
    inside = column < tl.where(is_value, VALUE_DIM, KEY_DIM)
    channel = tl.where(is_value, 2 * KEYS + head * VALUE_DIM, vector * KEY_DIM) + column
    in_piece = KEY_DIM * VALUE_DIM + part * KEY_DIM + column
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        span, span_tables, own = _task(tasks, index)
        first_row, start, end, snapshot = span
        history = _piece(pool, tables + span_tables[0], first_piece + head, PAGES) + in_piece
        source = qkvz + first_row * ROW + channel, history, start, inside
        for position in range(own[0], own[1]):
            row = first_row + position - start
            x = _convolved(position, source, conv + channel * (TAPS + 1), TAPS, ROW, HISTORY, 0)
            x *= tl.sigmoid(x)
            if is_value:
                own_steps = steps + row * (2 * HEADS if DELTA_RULE else HEADS) + head
                step = _softplus(tl.load(own_steps) + tl.load(step_bias + head))
                step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))  # keeps NaN
                own_factors = factors + 2 * (row * HEADS + head)
                tl.store(own_factors, tl.exp(step * tl.load(decay_rate + head)))
                tl.store(own_factors + 1, tl.sigmoid(tl.load(own_steps + HEADS)) if DELTA_RULE else step)
            elif DELTA_RULE:
                x *= tl.rsqrt(tl.sum(x * x) + L2_NORM_EPS) * tl.where(part == 0, KEY_DIM**-0.5, 1.0)
            tl.store(qkv + row * QKV + channel, x, inside)
        if own[0] == start:  # as in `short_conv`
            if snapshot > 0:
                saved = _piece(pool, tables + span_tables[1], first_piece + head, PAGES) + in_piece
                _save_history(saved, 0, snapshot, source, TAPS, ROW, HISTORY, 0)
            _save_history(history, start, end, source, TAPS, ROW, HISTORY, 0)


@triton.jit
def _scan_inputs(
    row: tl.tensor, sources: tl.tuple, KEYS: tl.constexpr, QKV: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    queries, in_key, values, in_value, factors = sources
    query = tl.load(queries + row * QKV, in_key, 0.0)
    key = tl.load(queries + row * QKV + KEYS, in_key, 0.0)
    value = tl.load(values + row * QKV, in_value, 0.0)
    return query, key, value, tl.load(factors + 2 * row * HEADS), tl.load(factors + 2 * row * HEADS + 1)


@triton.jit(do_not_specialize=["first_piece"])
def scan(
    counts: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    first_piece: tl.tensor,
    qkv: tl.tensor,
    factors: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    PAGES: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The recurrence, one position after another. The columns of a head's matrix do not depend on each other.

    So a program is one warp, which keeps a few columns in its registers for a whole span, and waits for no other warp.
    """
    launch_dependents(PDL)
    wait_for_previous(PDL)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    QKV: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    head = tl.program_id(0) // BLOCKS
    key_index = tl.arange(0, KEY_BLOCK)
    column = tl.program_id(0) % BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    in_key = key_index < KEY_DIM
    in_value = column < VALUE_DIM
    in_piece = key_index[:, None] * VALUE_DIM + column
    inside = in_key[:, None] & in_value
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + key_index
    sources = queries, in_key, qkv + 2 * KEYS + head * VALUE_DIM + column, in_value, factors + 2 * head
    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        span, span_tables, _ = _task(tasks, index)
        first_row, start, end, snapshot = span
        last_row = first_row + end - start - 1
        piece = _piece(pool, tables + span_tables[0], first_piece + head, PAGES)
        state = tl.load(piece + in_piece, _only_if(start > 0, inside), 0.0)
        inputs = _scan_inputs(first_row, sources, KEYS, QKV, HEADS)
        for row in range(first_row, last_row + 1):
            query, key, value, decay, weight = inputs
            inputs = _scan_inputs(tl.minimum(row + 1, last_row), sources, KEYS, QKV, HEADS)  # they arrive meanwhile
            state *= decay
            update = value - tl.sum(state * key[:, None], 0) if DELTA_RULE else value
            state = tl.fma(key[:, None], (update * weight)[None, :], state)
            result = tl.sum(state * query[:, None], 0)
            if not DELTA_RULE:
                result = tl.fma(value, tl.load(skip + head), result)
            tl.store(out + (row * HEADS + head) * VALUE_DIM + column, result, in_value)
            if start + row - first_row + 1 == snapshot:
                tl.store(_piece(pool, tables + span_tables[1], first_piece + head, PAGES) + in_piece, state, inside)
        tl.store(piece + in_piece, state, inside)


@triton.jit
def gated_norm(
    x: tl.tensor,
    qkvz: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    DELTA_RULE: tl.constexpr,
    ROW: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An RMS norm of each group of a row. Gated DeltaNet gates its result, and Mamba2 its input."""
    launch_dependents(PDL)
    row = tl.program_id(0)
    group = tl.program_id(1) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)
    inside = (group < GROUPS) & (column < WIDTH)
    channel = group * WIDTH + column
    weights = tl.load(weight + channel, inside, 0.0)
    wait_for_previous(PDL)
    values = tl.load(x + row * GROUPS * WIDTH + channel, inside, 0.0)
    gate = tl.load(qkvz + (row + 1) * ROW - GROUPS * WIDTH + channel, inside, 0.0)
    gate *= tl.sigmoid(gate)
    if DELTA_RULE:
        weights *= gate
    else:
        values *= gate
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * weights
    tl.store(out + row * GROUPS * WIDTH + channel, values, inside)
