"""Products in which each row picks its own matrices from a stack: experts, and adapters.

A turn is one choice of one row. Each matrix gets the list of its turns, and its programs gather their rows from that.
So no size that Python knows depends on the choices, and a graph can hold it all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from heddle.core.backends.cuda.gpu import Gpu, let_next_start, take_turn
from heddle.core.backends.cuda.linear import finish
from heddle.core.backends.cuda.matrix import Matrix, product, reordered
from heddle.core.backends.cuda.tiles import tile_for
from heddle.core.models.config import Experts


class Routes(NamedTuple):
    choices: torch.Tensor  # for each turn; -1 is none
    turns: torch.Tensor  # [matrix, place]
    counts: torch.Tensor


def choose(gpu: Gpu, scores: torch.Tensor, pages: torch.Tensor, experts: Experts) -> tuple[torch.Tensor, torch.Tensor]:
    """Each turn's expert and its share. Rows of padding get none."""
    choices, shares = (gpu.empty(len(scores) * experts.chosen, dtype=kind) for kind in (torch.int32, torch.float32))
    sizes = dict(COUNT=experts.count, BLOCK=triton.next_power_of_2(experts.count), CHOSEN=experts.chosen)
    gpu.launch(
        _choose, (len(scores),), scores, pages, choices, shares, **sizes, NORMALIZED=experts.normalized, num_warps=1
    )
    return choices, shares


def sort(gpu: Gpu, choices: torch.Tensor, matrices: int) -> Routes:
    turns, counts = gpu.empty(matrices, len(choices), dtype=torch.int32), gpu.empty(matrices, dtype=torch.int32)
    gpu.launch(_sort, (matrices,), choices, turns, counts, len(choices), BLOCK=1024)
    return Routes(choices, turns, counts)


def multiply(gpu: Gpu, x: torch.Tensor, stack: Matrix, routes: Routes, dtype: torch.dtype | None) -> torch.Tensor:
    """A row for each turn, from a row of `x` for each turn or for each token."""
    turns, (outputs, inputs) = len(routes.choices), stack.shape
    out, usual = gpu.empty(turns, outputs >> stack.gated, dtype=dtype), triton.cdiv(turns, stack.stacked)
    tile = tile_for(gpu, usual, outputs * min(turns, stack.stacked), "quantized" if stack.size else "gathered")
    gpu.launch(
        _routed,
        (triton.cdiv(usual, tile.rows), triton.cdiv(outputs, tile.outputs), stack.stacked),
        *(
            reordered(x, stack),
            stack.weights,
            stack.groups,
            routes.turns,
            routes.counts,
            out,
            turns,
            out.shape[1],
            inputs,
        ),
        SPREAD=turns // len(x),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=min(tile.depth, max(16, triton.next_power_of_2(inputs))),
        **stack.constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def combine(gpu: Gpu, results: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor, chosen: int) -> torch.Tensor:
    out, block = gpu.empty(len(results) // chosen, results.shape[1], dtype=torch.float32), 1024
    grid = len(out), triton.cdiv(out.shape[1], block)
    gpu.launch(_combine, grid, results, choices, shares, out, WIDTH=out.shape[1], CHOSEN=chosen, BLOCK=block)
    return out


@triton.jit
def _choose(
    scores: tl.tensor,
    pages: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    let_next_start(EARLY)
    take_turn(EARLY)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    own = tl.load(scores + row * COUNT + expert, expert < COUNT, -float("inf"))
    weights = tl.exp(own - tl.max(own))
    left, turns = tl.where(weights >= 0, weights, 0.0), tl.full((BLOCK,), -1, tl.int32)
    for turn in range(CHOSEN):
        best = expert == tl.argmax(left, 0)
        left, turns = tl.where(best, -1.0, left), tl.where(best, turn, turns)
    mass = tl.sum(tl.where(turns >= 0, weights, 0.0) if NORMALIZED else weights)
    tl.store(choices + row * CHOSEN + turns, tl.where(tl.load(pages + row) < 0, -1, expert), turns >= 0)
    tl.store(shares + row * CHOSEN + turns, weights / mass, turns >= 0)


@triton.jit(do_not_specialize=["total"])
def _sort(
    choices: tl.tensor, turns: tl.tensor, counts: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    let_next_start(EARLY)
    take_turn(EARLY)
    matrix, count = tl.program_id(0), 0
    for first in range(0, total, BLOCK):
        turn = first + tl.arange(0, BLOCK)
        own = tl.load(choices + turn, turn < total, -1) == matrix
        tl.store(turns + matrix * total + count + tl.cumsum(own.to(tl.int32)) - 1, turn, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + matrix, count)


@triton.jit(do_not_specialize=["total"])
def _routed(
    x: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    turns: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    SPREAD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    TERMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    first_output, matrix, outputs = tl.program_id(1) * OUTPUTS, tl.program_id(2), width * (1 + GATED)
    output, count = first_output + tl.arange(0, OUTPUTS)[:, None], tl.load(counts + matrix)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        place = first + tl.arange(0, ROWS)[:, None]
        turn, live, own = (
            tl.load(turns + matrix * total + place, place < count, 0),
            place < count,
            matrix * outputs + output,
        )
        height = tl.num_programs(2) * outputs
        sums = product(
            x, turn // SPREAD, live, weights, groups, own, output < outputs, height, inputs, DEPTH, BITS, SIZE, EVEN
        )
        finish(sums, None, None, None, out, turn, live, first_output, width, GATED, TERMS)


@triton.jit
def _combine(
    results: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    let_next_start(EARLY)
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums, width = tl.zeros((BLOCK,), tl.float32), tl.where(tl.load(choices + row * CHOSEN) < 0, 0, WIDTH)
    for turn in tl.static_range(CHOSEN):
        result = tl.load(results + (row * CHOSEN + turn) * WIDTH + column, column < width, 0.0)
        sums = tl.fma(result, tl.load(shares + row * CHOSEN + turn), sums)
    tl.store(out + row * WIDTH + column, sums, column < WIDTH)
