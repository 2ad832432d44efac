"""The kernels of the recurrent layers: one sequential scan for prefill and decode alike, and the gated norm.

A task of the scan is one head of one span, where a short convolution's heads are runs of its channels. A head's state
is the last inputs of its convolution, [tap][channel], and then its matrix as strips [value / 32][key][32]. Its channels
are its query, its key and its value, each padded with zeros.

A column of the matrix depends on no other, so a strip stays in the L1 cache while a block of tokens passes. One sweep
over the strip applies a token's update, reads that token's output, and reads what the next token's key finds there.
Each number goes through the same operations wherever a block or a span ends, so chunking changes no bit.
"""

import math
from typing import Any

import numpy as np
from numba import float32

from heddle.core.backends.base import MAX_KEPT_INPUTS
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, inline, routine, shared
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import as_floats, flush_denormals, prefetch, record_reader, restore_float_mode
from heddle.core.backends.cpu.rowwise import times_sigmoid
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    exp2,
    lane_numbers,
    larger,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    total,
    where,
)

GATED_DELTA, MAMBA2, SHORT_CONV = range(3)
STRIP = 2 * LANES  # columns of a matrix whose sums stay in registers
BLOCK = 64  # tokens that are convolved together, and then stay in the L2 cache for all the strips
SHORT_CONV_HEAD = 256  # channels
L2_NORM_EPS = 1e-6  # of Gated DeltaNet's queries and keys
PREFETCH_ROWS = 4  # a head's part of one input row is too short for the processor to see a stream


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


# `input_width` is that of the rows, of which `mixed_width` columns go into the convolution. A ring has a row of
# `kept_words` for each kept position: those columns, and then the `step_width` time steps and betas.
LAYER = _record(
    "rule heads key_heads key_dim value_dim taps input_width mixed_width step_width out_width "
    "first_piece heads_per_piece pieces_per_page piece_words page_words ring_offset kept_words",
    "min_step max_step norm_eps",
)
# `begin`, `end` and `snapshot` are those of `StateUpdate`. `ring` is the address of the slot's kept inputs.
SPAN = _record("first_row start stop begin end snapshot table_start ring")
# A head's weights are rows of its channels, one for each tap and then the bias, and after those these numbers.
DECAY_RATE, STEP_BIAS, SKIP = range(3)

_layer_at = record_reader(LAYER)
_span_at = record_reader(SPAN)


@shared
def key_words(key_dim: int) -> int:
    return -(-key_dim // LANES) * LANES


@shared
def value_words(value_dim: int) -> int:
    return -(-value_dim // STRIP) * STRIP


@shared
def channel_words(key_dim: int, value_dim: int) -> int:
    return 2 * key_words(key_dim) + value_words(value_dim)


@shared
def state_words(key_dim: int, value_dim: int, taps: int) -> int:
    """The size of one head's state."""
    return (taps - 1) * channel_words(key_dim, value_dim) + key_dim * value_words(value_dim)


@shared
def weight_words(key_dim: int, value_dim: int, taps: int) -> int:
    return (taps + 1) * channel_words(key_dim, value_dim) + LANES


@shared
def scratch_words(key_dim: int, value_dim: int, taps: int) -> int:
    """A thread's room: a state that has gone past the span's `end`, a block's decays and gains, and its window."""
    return state_words(key_dim, value_dim, taps) + 2 * BLOCK + (taps - 1 + BLOCK) * channel_words(key_dim, value_dim)


@inline
def _copy(source: Floats, count: int, target: Floats) -> None:
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    for i in range(whole, count):
        target[i] = source[i]


@inline
def _load_padded(values: Floats, i: int, count: int) -> Any:
    return where(lane_numbers() + i < count, load(values + i), 0.0)


@inline
def _copy_padded(source: Floats, count: int, target: Floats, padded_count: int, ahead: int) -> None:
    """It prefetches what lies `ahead` of the source."""
    for i in range(0, padded_count, LANES):
        prefetch(source + (i + ahead))
        store(target + i, _load_padded(source, i, count))


@inline
def _softplus(x: Any) -> Any:
    """max(x, 0) + log(1 + y) for y = exp(-|x|), where that logarithm is the series of 2 atanh(y / (2 + y))."""
    y = exp2(magnitude(x) * -LOG2_E)
    z = y / (y + 2.0)
    series = splat(2 / 15)
    for power in range(13, 0, -2):
        series = multiply_add(series, z * z, 2 / power)
    return multiply_add(series, z, larger(0.0, x))


@inline
def _kept_row(layer: Any, ring: int, position: int) -> Any:
    return as_floats(ring) + (layer.ring_offset + position % MAX_KEPT_INPUTS * layer.kept_words)


@inline
def _inputs_at(layer: Any, span: Any, position: int, inputs: Floats, steps: Floats) -> tuple[Any, Any]:
    """A position's row and its time steps, from this step or from an earlier one."""
    if position < span.start:
        kept = _kept_row(layer, span.ring, position)
        return kept, kept + layer.mixed_width
    row = span.first_row + position - span.start
    return inputs + row * row_words(layer.input_width), steps + row * row_words(layer.step_width)


@routine
def _convolve(layer: Any, weights: Floats, count: int, window: Floats, source: Floats, target: Floats) -> None:
    """The window has the new inputs after room for the history. Each output replaces the oldest input that it used."""
    channels = channel_words(layer.key_dim, layer.value_dim)
    taps = layer.taps
    has_silu = layer.rule != SHORT_CONV
    _copy(source, (taps - 1) * channels, window)
    _copy(window + count * channels, (taps - 1) * channels, target)
    for token in range(count):
        row = window + token * channels
        for i in range(0, channels, LANES):
            value = load(weights + (taps * channels + i))
            for tap in range(taps):
                value = multiply_add(load(row + (tap * channels + i)), load(weights + (tap * channels + i)), value)
            store(row + i, value)
        if has_silu:
            for i in range(0, channels, LANES):
                store(row + i, times_sigmoid(load(row + i), load(row + i)))


@inline
def _l2_normalize(vector: Floats, words: int, length: float) -> None:
    squares = splat(0.0)
    for i in range(0, words, LANES):
        squares = multiply_add(load(vector + i), load(vector + i), squares)
    scale = length / math.sqrt(total(squares) + float32(L2_NORM_EPS))
    for i in range(0, words, LANES):
        store(vector + i, load(vector + i) * scale)


@inline
def _set_decays_and_gains(layer: Any, numbers: Floats, count: int, decays: Floats, gains: Floats) -> None:
    """They come in as the raw time steps and betas. A gain multiplies what its token adds to the matrix."""
    for i in range(0, count, LANES):
        step = larger(layer.min_step, _softplus(load(decays + i) + numbers[STEP_BIAS]))
        step = where(step > layer.max_step, layer.max_step, step)
        store(decays + i, exp2(step * numbers[DECAY_RATE] * LOG2_E))
        store(gains + i, times_sigmoid(1.0, load(gains + i)) if layer.rule == GATED_DELTA else step)


@inline
def _recall(strip: Floats, key: Floats, key_dim: int) -> tuple[Any, Any]:
    """key @ strip, summed as `_sweep` sums it."""
    low = high = splat(0.0)
    for i in range(key_dim):
        low = multiply_add(load(strip + i * STRIP), key[i], low)
        high = multiply_add(load(strip + (i * STRIP + LANES)), key[i], high)
    return low, high


@inline
def _sweep(
    source: Floats,
    target: Floats,
    key_dim: int,
    decay: float,
    update: tuple[Any, Any],
    query: Floats,
    key: Floats,
    next_key: Floats,
    upcoming: Floats,
    prefetches: bool,
) -> tuple[Any, Any, Any, Any]:
    """target = decay * source + outer(key, update). Returns the halves of query @ target and of next_key @ target.

    Where a caller drops the second product, LLVM does not compute it.
    """
    out_low = out_high = recalled_low = recalled_high = splat(0.0)
    for i in range(key_dim):
        at = i * STRIP
        if prefetches:
            prefetch(upcoming + at)
            prefetch(upcoming + (at + LANES))
        low = multiply_add(update[0], key[i], load(source + at) * decay)
        high = multiply_add(update[1], key[i], load(source + (at + LANES)) * decay)
        out_low = multiply_add(low, query[i], out_low)
        out_high = multiply_add(high, query[i], out_high)
        recalled_low = multiply_add(low, next_key[i], recalled_low)
        recalled_high = multiply_add(high, next_key[i], recalled_high)
        store(target + at, low)
        store(target + (at + LANES), high)
    return out_low, out_high, recalled_low, recalled_high


@routine
def _scan_delta_strip(
    layer: Any, count: int, window: Floats, column: int, decays: Floats, source: Floats, strip: Floats, upcoming: Floats
) -> None:
    """The delta rule: a token adds the difference between its value and what its key recalls. Outputs replace values.

    The last token prefetches the `upcoming` strip, which in decode keeps memory busy.
    """
    key_dim = layer.key_dim
    channels = channel_words(key_dim, layer.value_dim)
    recalled_low, recalled_high = _recall(source, window + key_words(key_dim), key_dim)
    for token in range(count):
        query = window + token * channels
        key = query + key_words(key_dim)
        value = key + (key_words(key_dim) + column)
        decay = decays[token]
        gain = decays[BLOCK + token]
        update = (load(value) - recalled_low * decay) * gain, (load(value + LANES) - recalled_high * decay) * gain
        if token + 1 < count:
            sums = _sweep(source, strip, key_dim, decay, update, query, key, key + channels, upcoming, False)
            low, high, recalled_low, recalled_high = sums
        else:
            low, high, _, _ = _sweep(source, strip, key_dim, decay, update, query, key, key, upcoming, True)
        store(value, low)
        store(value + LANES, high)
        source = strip


@routine
def _scan_mamba_strip(
    layer: Any,
    count: int,
    window: Floats,
    column: int,
    decays: Floats,
    source: Floats,
    strip: Floats,
    upcoming: Floats,
    skip: float,
) -> None:
    """The same for Mamba2, where a token adds its value whatever the matrix holds."""
    key_dim = layer.key_dim
    for token in range(count):
        query = window + token * channel_words(key_dim, layer.value_dim)
        key = query + key_words(key_dim)
        value = key + (key_words(key_dim) + column)
        update = load(value) * decays[BLOCK + token], load(value + LANES) * decays[BLOCK + token]
        is_last = token + 1 == count
        low, high, _, _ = _sweep(source, strip, key_dim, decays[token], update, query, key, key, upcoming, is_last)
        store(value, multiply_add(load(value), skip, low))
        store(value + LANES, multiply_add(load(value + LANES), skip, high))
        source = strip


@routine
def _linear_attention_block(
    layer: Any,
    span: Any,
    head: int,
    first: int,
    count: int,
    inputs: Floats,
    steps: Floats,
    weights: Floats,
    source: Floats,
    target: Floats,
    next_state: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """Take the state from `source` through `count` positions from `first` on, and leave it in `target`."""
    key_dim, value_dim = layer.key_dim, layer.value_dim
    keys, values, channels = key_words(key_dim), value_words(value_dim), channel_words(key_dim, value_dim)
    key_width = layer.key_heads * key_dim
    key_column = head // (layer.heads // layer.key_heads) * key_dim
    history = (layer.taps - 1) * channels
    decays, gains, window = scratch, scratch + BLOCK, scratch + 2 * BLOCK
    ahead = PREFETCH_ROWS * row_words(layer.input_width) if count > PREFETCH_ROWS else 0
    for token in range(count):
        row, row_steps = _inputs_at(layer, span, first + token, inputs, steps)
        query = window + (history + token * channels)
        _copy_padded(row + key_column, key_dim, query, keys, ahead)
        _copy_padded(row + (key_width + key_column), key_dim, query + keys, keys, ahead)
        _copy_padded(row + (2 * key_width + head * value_dim), value_dim, query + 2 * keys, values, ahead)
        decays[token] = row_steps[head]
        if layer.rule == GATED_DELTA:
            gains[token] = row_steps[layer.heads + head]
    _convolve(layer, weights, count, window, source, target)
    numbers = weights + (layer.taps + 1) * channels
    _set_decays_and_gains(layer, numbers, count, decays, gains)
    if layer.rule == GATED_DELTA:
        query_length = float32(1) / math.sqrt(float32(key_dim))
        for token in range(count):
            _l2_normalize(window + token * channels, keys, query_length)
            _l2_normalize(window + (token * channels + keys), keys, float32(1))
    for column in range(0, values, STRIP):
        at = history + column * key_dim
        upcoming = source + (at + STRIP * key_dim) if column + STRIP < values else next_state
        if layer.rule == GATED_DELTA:
            _scan_delta_strip(layer, count, window, column, decays, source + at, target + at, upcoming)
        else:
            _scan_mamba_strip(layer, count, window, column, decays, source + at, target + at, upcoming, numbers[SKIP])
    for token in range(max(0, span.start - first), count):
        out_row = out + (span.first_row + first + token - span.start) * row_words(layer.out_width)
        _copy(window + (token * channels + 2 * keys), value_dim, out_row + head * value_dim)


@routine
def _short_conv_block(
    layer: Any,
    span: Any,
    head: int,
    first: int,
    count: int,
    inputs: Floats,
    weights: Floats,
    source: Floats,
    target: Floats,
    window: Floats,
    out: Floats,
) -> None:
    width = layer.out_width
    column = head * SHORT_CONV_HEAD
    used = min(SHORT_CONV_HEAD, width - column)
    for token in range(count):
        b = _inputs_at(layer, span, first + token, inputs, inputs)[0] + column
        products = window + (layer.taps - 1 + token) * SHORT_CONV_HEAD
        for i in range(0, SHORT_CONV_HEAD, LANES):
            product = _load_padded(b, i, used) * _load_padded(b + 2 * width, i, used) if i < used else splat(0.0)
            store(products + i, product)
    _convolve(layer, weights, count, window, source, target)
    for token in range(max(0, span.start - first), count):
        row = span.first_row + first + token - span.start
        c = inputs + (row * row_words(layer.input_width) + width + column)
        for i in range(0, used, LANES):
            convolved = load(window + (token * SHORT_CONV_HEAD + i))
            store(out + (row * row_words(width) + column + i), _load_padded(c, i, used) * convolved)


@inline
def _state_at(layer: Any, span: Any, head: int, tables: Ints, cache: Floats) -> Any:
    piece, part = divmod(head, layer.heads_per_piece)
    index, place = divmod(layer.first_piece + piece, layer.pieces_per_page)
    offset = place * layer.piece_words + part * state_words(layer.key_dim, layer.value_dim, layer.taps)
    return cache + (tables[span.table_start + index] * layer.page_words + offset)


@Kernel
def scan(
    task: int,
    thread: int,
    layer_address: int,
    span_count: Ints,
    spans: int,
    state_tables: Ints,
    snapshot_tables: Ints,
    cache: Floats,
    zeros: Floats,
    weights: Floats,
    inputs: Floats,
    steps: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """Blocks are cut at the span's `end` and `snapshot`. Past `end`, the state moves on in scratch."""
    float_mode = flush_denormals()  # a decaying state reaches them, and they take some processors 100 times as long
    layer = _layer_at(layer_address, 0)
    head, index = divmod(task, span_count[0])  # so that each thread gets a part of a long span
    span = _span_at(spans, index)
    words = state_words(layer.key_dim, layer.value_dim, layer.taps)
    head_weights = weights + head * weight_words(layer.key_dim, layer.value_dim, layer.taps)
    draft_state = scratch + thread * scratch_words(layer.key_dim, layer.value_dim, layer.taps)
    work = draft_state + words
    state = _state_at(layer, span, head, state_tables, cache)
    next_head, next_index = divmod(min(task + 1, layer.heads * span_count[0] - 1), span_count[0])
    next_state = _state_at(layer, _span_at(spans, next_index), next_head, state_tables, cache)
    source = state if span.begin else zeros
    first = span.begin
    while first < span.stop:
        limit = span.snapshot if first < span.snapshot else span.end if first < span.end else span.stop
        count = min(BLOCK, limit - first)
        target = state if first < span.end else draft_state
        if layer.rule == SHORT_CONV:
            _short_conv_block(layer, span, head, first, count, inputs, head_weights, source, target, work, out)
        else:
            _linear_attention_block(
                layer, span, head, first, count, inputs, steps, head_weights, source, target, next_state, work, out
            )
        source = target
        first += count
        if first == span.snapshot:
            _copy(state, words, _state_at(layer, span, head, snapshot_tables, cache))
    restore_float_mode(float_mode)


@Kernel
def keep_inputs(task: int, thread: int, layer_address: int, kept: Ints, inputs: Floats, steps: Floats) -> None:
    """A task is one row. `kept` has each one's index in the batch, its position and its ring."""
    layer = _layer_at(layer_address, 0)
    row, position, ring = kept[3 * task], kept[3 * task + 1], kept[3 * task + 2]
    target = _kept_row(layer, ring, position)
    _copy(inputs + row * row_words(layer.input_width), layer.mixed_width, target)
    _copy(steps + row * row_words(layer.step_width), layer.step_width, target + layer.mixed_width)


@Kernel
def gated_norm(row: int, thread: int, layer_address: int, qkvz: Floats, weight: Floats, out: Floats) -> None:
    """In place. Gated DeltaNet norms each head and then gates it. Mamba2 gates first, and norms each group of heads."""
    layer = _layer_at(layer_address, 0)
    width = layer.out_width
    values = out + row * row_words(width)
    gates = qkvz + (row * row_words(layer.input_width) + layer.mixed_width)
    gates_first = layer.rule == MAMBA2
    if gates_first:
        _gate(values, gates, width)
    group = width // layer.key_heads if gates_first else layer.value_dim
    for first in range(0, width, group):
        squares = splat(0.0)
        for i in range(0, group, LANES):
            value = _load_padded(values + first, i, group)
            squares = multiply_add(value, value, squares)
        scale = float32(1) / math.sqrt(total(squares) / float32(group) + layer.norm_eps)
        for i in range(first, first + group, LANES):
            value = load(values + i)
            store(values + i, where(lane_numbers() + i < first + group, value * scale * load(weight + i), value))
    if not gates_first:
        _gate(values, gates, width)


@inline
def _gate(values: Floats, gates: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        gate = _load_padded(gates, i, width)
        store(values + i, times_sigmoid(_load_padded(values, i, width) * gate, gate))
