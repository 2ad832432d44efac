"""Matmuls in which each row chooses its own matrices from a stack: MoE experts, and LoRA adapters.

An assignment is one choice of one row. Each matrix gets the list of its assignments, and its programs gather their rows
from that. So no size that Python knows depends on the choices, and a CUDA graph can hold it all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from heddle.core.backends.cuda.gpu import Gpu, launch_dependents, wait_for_previous
from heddle.core.backends.cuda.linear import epilogue
from heddle.core.backends.cuda.matrix import Matrix, as_input, product
from heddle.core.backends.cuda.tiles import tile_for
from heddle.core.models.config import MoEConfig


class Routes(NamedTuple):
    choices: torch.Tensor  # each assignment's matrix, or -1 for none
    assignments: torch.Tensor  # [matrix, index]
    counts: torch.Tensor  # how many each matrix has


def select_experts(
    gpu: Gpu, scores: torch.Tensor, pages: torch.Tensor, experts: MoEConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each assignment's expert and its routing weight. Rows of padding get no expert."""
    choices, routing_weights = (
        gpu.empty(len(scores) * experts.top_k, dtype=kind) for kind in (torch.int32, torch.float32)
    )
    sizes = dict(COUNT=experts.count, BLOCK=triton.next_power_of_2(experts.count), TOP_K=experts.top_k)
    gpu.launch(
        _select_experts,
        (len(scores),),
        scores,
        pages,
        choices,
        routing_weights,
        **sizes,
        NORMALIZED=experts.normalized,
        num_warps=1,
    )
    return choices, routing_weights


def sort(gpu: Gpu, choices: torch.Tensor, matrices: int) -> Routes:
    """List each matrix's assignments."""
    assignments = gpu.empty(matrices, len(choices), dtype=torch.int32)
    counts = gpu.empty(matrices, dtype=torch.int32)
    gpu.launch(_sort, (matrices,), choices, assignments, counts, len(choices), BLOCK=1024)
    return Routes(choices, assignments, counts)


def multiply(gpu: Gpu, x: torch.Tensor, stack: Matrix, routes: Routes, dtype: torch.dtype | None) -> torch.Tensor:
    """A row for each assignment, from an `x` that has a row for each assignment or for each token."""
    x = as_input(x, stack, routes.choices)
    assignments = len(routes.choices)
    outputs, inputs = stack.shape
    out = gpu.empty(assignments, outputs >> stack.gated, dtype=dtype)
    mean_rows = triton.cdiv(assignments, stack.stacked)
    tile = tile_for(
        gpu, mean_rows, outputs * min(assignments, stack.stacked), "quantized" if stack.group_size else "gathered"
    )
    gpu.launch(
        _multiply_routed,
        (triton.cdiv(mean_rows, tile.rows), triton.cdiv(outputs, tile.outputs), stack.stacked),
        x,
        stack.weights,
        stack.groups,
        routes.assignments,
        routes.counts,
        out,
        assignments,
        out.shape[1],
        inputs,
        PER_ROW=assignments // len(x),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=min(tile.depth, max(16, triton.next_power_of_2(inputs))),
        **stack.constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def combine(
    gpu: Gpu, results: torch.Tensor, choices: torch.Tensor, routing_weights: torch.Tensor, top_k: int
) -> torch.Tensor:
    """Sum each token's results, each times its routing weight."""
    out = gpu.empty(len(results) // top_k, results.shape[1], dtype=torch.float32)
    block = 1024
    grid = len(out), triton.cdiv(out.shape[1], block)
    gpu.launch(_combine, grid, results, choices, routing_weights, out, WIDTH=out.shape[1], TOP_K=top_k, BLOCK=block)
    return out


@triton.jit
def _select_experts(
    scores: tl.tensor,
    pages: tl.tensor,
    choices: tl.tensor,
    routing_weights: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    launch_dependents(PDL)
    wait_for_previous(PDL)
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    row_scores = tl.load(scores + row * COUNT + expert, expert < COUNT, -float("inf"))
    exponentials = tl.exp(row_scores - tl.max(row_scores))
    remaining = tl.where(exponentials >= 0, exponentials, 0.0)
    ranks = tl.full((BLOCK,), -1, tl.int32)
    for rank in range(TOP_K):
        best = expert == tl.argmax(remaining, 0)
        remaining = tl.where(best, -1.0, remaining)
        ranks = tl.where(best, rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, exponentials, 0.0) if NORMALIZED else exponentials)
    tl.store(choices + row * TOP_K + ranks, tl.where(tl.load(pages + row) < 0, -1, expert), ranks >= 0)
    tl.store(routing_weights + row * TOP_K + ranks, exponentials / total, ranks >= 0)


@triton.jit(do_not_specialize=["total"])
def _sort(
    choices: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    launch_dependents(PDL)
    wait_for_previous(PDL)
    matrix = tl.program_id(0)
    count = 0
    for first in range(0, total, BLOCK):
        assignment = first + tl.arange(0, BLOCK)
        matches = tl.load(choices + assignment, assignment < total, -1) == matrix
        tl.store(assignments + matrix * total + count + tl.cumsum(matches.to(tl.int32)) - 1, assignment, matches)
        count += tl.sum(matches.to(tl.int32))
    tl.store(counts + matrix, count)


@triton.jit(do_not_specialize=["total"])
def _multiply_routed(
    x: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    TERMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    first_output = tl.program_id(1) * OUTPUTS
    matrix = tl.program_id(2)
    outputs = width * (1 + GATED)
    output = first_output + tl.arange(0, OUTPUTS)[:, None]
    count = tl.load(counts + matrix)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        assignment = tl.load(assignments + matrix * total + index, index < count, 0)
        live = index < count
        stack_row = matrix * outputs + output
        height = tl.num_programs(2) * outputs
        sums = product(
            x,
            assignment // PER_ROW,
            live,
            weights,
            groups,
            stack_row,
            output < outputs,
            height,
            inputs,
            DEPTH,
            BITS,
            GROUP_SIZE,
            EVEN,
        )
        epilogue(sums, None, None, None, out, assignment, live, first_output, width, GATED, TERMS)


@triton.jit
def _combine(
    results: tl.tensor,
    choices: tl.tensor,
    routing_weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    launch_dependents(PDL)
    wait_for_previous(PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    width = tl.where(tl.load(choices + row * TOP_K) < 0, 0, WIDTH)
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + rank) * WIDTH + column, column < width, 0.0)
        sums = tl.fma(result, tl.load(routing_weights + row * TOP_K + rank), sums)
    tl.store(out + row * WIDTH + column, sums, column < WIDTH)
