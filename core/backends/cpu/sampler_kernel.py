"""Draws a token from a row of logits in a few passes over it, with no sort.

The largest logit plus Gumbel noise is the token with the largest weight / wait, where the waits are exponential. So
the tokens race. If the winner lies outside top-p or min-p, it leaves with all that weigh no more, and the rest race
again with the same waits. The first winner to lie inside is exactly the winner among those inside.
"""

import math
from typing import Annotated, Any

import numpy as np
from numba import float32, types

from heddle.core.backends.cpu.compiler import Floats, Kernel, inline, routine
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import as_words, record_reader
from heddle.core.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    any_of,
    bits_of,
    exp2,
    lane,
    lane_numbers,
    larger,
    largest,
    load,
    splat,
    store,
    to_floats,
    total,
    where,
)
from heddle.core.backends.sampling import RESULT_WIDTH, request_dtype
from heddle.core.sampling import sampler as sampling
from heddle.core.sampling.sampler import COLDEST

REQUEST = request_dtype(np.int64, np.float64)

Tokens = Annotated[Any, types.CPointer(types.int32)]

_order_at, _edit_at = record_reader(REQUEST), record_reader(sampling.EDIT)
_word_at = record_reader(np.dtype([("bits", "i4")], align=True))
_noise_bits = inline(sampling.noise_bits)


@inline
def _within(row: Floats, i: int, count: int, otherwise: float) -> Any:
    return where(lane_numbers() + i < count, load(row + i), otherwise)


@routine
def _peak(row: Floats, count: int) -> float:
    peak = splat(-np.inf)
    for i in range(0, count, LANES):
        peak = larger(_within(row, i, count, -np.inf), peak)
    return largest(peak)


@routine
def _exponentiate(row: Floats, count: int, top: float, temperature: float, out: Floats) -> float:
    mass, factor = splat(0.0), float32(LOG2_E / temperature)
    for i in range(0, count, LANES):
        weight = exp2((_within(row, i, count, -np.inf) - top) * factor)
        store(out + i, weight)
        mass += weight
    return total(mass)


@routine
def _likeliest(row: Floats, count: int, wanted: int, tokens: Tokens, values: Floats) -> None:
    for rank in range(wanted):
        values[rank] = -np.inf
    for i in range(0, count if wanted else 0, LANES):
        if any_of(load(row + i) > values[wanted - 1]):
            for token in range(i, min(i + LANES, count)):
                rank = wanted
                while rank and row[token] > values[rank - 1]:
                    rank -= 1
                    if rank + 1 < wanted:
                        tokens[rank + 1], values[rank + 1] = tokens[rank], values[rank]
                    tokens[rank], values[rank] = token, row[token]


@routine
def _keep(weights: Floats, count: int, least_bits: int) -> float:
    """Zero the weights below a bound, and return the sum of the rest. Positive floats order as their bits do."""
    mass = splat(0.0)
    for i in range(0, count, LANES):
        weight = where(load(as_words(weights) + i) >= least_bits, load(weights + i), 0.0)
        store(weights + i, weight)
        mass += weight
    return total(mass)


@routine
def _bound_of_top(weights: Floats, count: int, k: int) -> int:
    """The bits of a bound that the k largest weights reach, with any that tie with the last."""
    low, high = 0, bits_of(1.0) + 1
    while high - low > 1:
        middle, found = (low + high) // 2, splat(0)
        for i in range(0, count, LANES):
            found = where(load(as_words(weights) + i) >= middle, found + 1, found)
        above = total(to_floats(found))
        if above == k:
            return middle
        low, high = (middle, high) if above > k else (low, middle)
    return low


@routine
def _race(weights: Floats, count: int, key_low: int, key_high: int) -> int:
    """A wait is never less than the even number that it is made from, so most tokens lose without a logarithm."""
    winner, record, bar = -1, 0.0, float32(0)
    for i in range(0, count, LANES):
        bits = _noise_bits(lane_numbers() + i, key_low, key_high)
        if any_of(load(weights + i) > to_floats(bits >> 1) * bar):
            for j in range(LANES):
                speed = weights[i + j] / -math.log1p((lane(bits, j) + 0.5) / -(2.0**32))
                if speed > record:
                    winner, record, bar = i + j, speed, float32(speed * 0.999 / 2**31)
    return winner


@routine
def _rule_out(row: Floats, count: int, mask: int) -> None:
    """Most of a mask's words allow all of their tokens or none. A row is padded to whole words."""
    for first in range(0, count, 32):
        bits = _word_at(mask, first // 32).bits
        if bits == 0:
            for i in range(first, first + 32, LANES):
                store(row + i, splat(-np.inf))
        elif bits != -1:
            for j in range(32):
                if not bits >> j & 1:
                    row[first + j] = -np.inf


@routine
def _choose(row: Floats, count: int, order: Any) -> int:
    """Overwrites the row."""
    for index in range(order.edit_count):
        edit = _edit_at(order.edits, index)
        if edit.token >= count:  # a draft may have fewer tokens than its model
            continue
        biased = row[edit.token] + edit.bias
        row[edit.token] = (biased / edit.repetition if biased > 0 else biased * edit.repetition) - edit.penalty
    if order.mask:
        _rule_out(row, count, order.mask)
    top = _peak(row, count)
    if top == -np.inf:
        return -1
    if order.temperature < COLDEST:
        token = 0
        while not any_of(load(row + token) == top):
            token += LANES
        while row[token] != top:
            token += 1
        return token
    mass = _exponentiate(row, count, top, order.temperature, row)
    if 0 < order.top_k < count:
        mass = _keep(row, count, _bound_of_top(row, count, order.top_k))
    while True:
        token = _race(row, count, order.key_low, order.key_high)
        weight = row[token]
        if weight == 1 or (order.top_p == 1 and weight >= order.min_p):
            return token
        if _keep(row, count, bits_of(weight) + 1) < order.top_p * mass and weight >= order.min_p:
            return token


@Kernel
def sample(
    index: int,
    thread: int,
    orders: int,
    logits: Floats,
    vocabulary: int,
    tokenizer_size: int,
    scratch: Floats,
    all_tokens: Tokens,
    all_logprobs: Floats,
) -> None:
    order, raw = _order_at(orders, index), logits + index * row_words(vocabulary)
    row = scratch + thread * row_words(vocabulary)
    tokens, logprobs = all_tokens + index * RESULT_WIDTH, all_logprobs + index * RESULT_WIDTH
    zeros = splat(0.0)
    for i in range(0, vocabulary, LANES):
        store(row + i, load(raw + i))
        zeros += load(raw + i) * 0.0
    if total(zeros) != 0:  # a NaN or an infinity
        tokens[0] = -1
        return
    tokens[0] = order.forced if order.forced >= 0 else _choose(row, tokenizer_size, order)
    if order.logprobs >= 0 and tokens[0] >= 0:
        top = _peak(raw, vocabulary)
        spread = math.log(_exponentiate(raw, vocabulary, top, 1.0, row))
        logprobs[0] = raw[tokens[0]]
        _likeliest(raw, tokenizer_size, order.logprobs, tokens + 1, logprobs + 1)
        for rank in range(1 + order.logprobs):
            logprobs[rank] = logprobs[rank] - top - spread
