"""Matmuls in which each row chooses its own matrices from a stack: MoE experts, LoRA adapters and MLA's heads.

An assignment is one choice of one row. Each matrix gets the list of its assignments, and its programs gather their rows
from that. So no size that Python knows depends on the choices, and a CUDA graph can hold it all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from heddle.core.backends.base import Experts
from heddle.core.backends.cuda.epilogue import constants_of, epilogue
from heddle.core.backends.cuda.gpu import Gpu, launch_dependents, wait_for_previous
from heddle.core.backends.cuda.matrix import Matrix, as_input, product
from heddle.core.backends.cuda.tiles import tile_for

LAST_RESORT = tl.constexpr(-1e30)  # the merit of an expert that is chosen only if no other is left


class Routes(NamedTuple):
    choices: torch.Tensor  # each assignment's matrix, or -1 for none
    assignments: torch.Tensor  # [matrix, index]
    counts: torch.Tensor  # how many each matrix has


def select_experts(
    gpu: Gpu, router_logits: torch.Tensor, pages: torch.Tensor, experts: Experts
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each assignment's expert and its routing weight. Rows of padding get no expert."""
    moe = experts.config
    choices = gpu.empty(len(router_logits) * moe.top_k, dtype=torch.int32)
    routing_weights = gpu.empty(len(choices), dtype=torch.float32)
    gpu.launch(
        _select_experts,
        (len(router_logits),),
        router_logits,
        experts.selection_bias.weight if experts.selection_bias else None,
        experts.expert_scales.weight if experts.expert_scales else None,
        pages,
        choices,
        routing_weights,
        float(moe.sum_eps),
        float(moe.scale),
        GROUPS=moe.groups,
        PADDED_GROUPS=triton.next_power_of_2(moe.groups),
        MEMBERS=moe.count // moe.groups,
        PADDED_MEMBERS=triton.next_power_of_2(moe.count // moe.groups),
        TOP_GROUPS=moe.top_groups,
        TOP_K=moe.top_k,
        SIGMOID=moe.scoring == "sigmoid",
        NORMALIZED=moe.normalized,
        num_warps=1,
    )
    return choices, routing_weights


def by_head(gpu: Gpu, rows: int, heads: int) -> Routes:
    """The routes of [row, head], where each head has a matrix of its own."""
    assignments = torch.arange(rows * heads, dtype=torch.int32, device=gpu.device)
    counts = torch.full((heads,), rows, dtype=torch.int32, device=gpu.device)
    return Routes(assignments % heads, assignments.view(rows, heads).T.contiguous(), counts)


def sort(gpu: Gpu, choices: torch.Tensor, matrices: int) -> Routes:
    """List each matrix's assignments."""
    assignments = gpu.empty(matrices, len(choices), dtype=torch.int32)
    counts = gpu.empty(matrices, dtype=torch.int32)
    gpu.launch(_sort, (matrices,), choices, assignments, counts, len(choices), BLOCK=1024)
    return Routes(choices, assignments, counts)


def multiply(
    gpu: Gpu,
    x: torch.Tensor,
    stack: Matrix,
    routes: Routes,
    dtype: torch.dtype | None,
    lora_deltas: torch.Tensor | None = None,
    adapters: torch.Tensor | None = None,
) -> torch.Tensor:
    """A row for each assignment, from an `x` that has a row for each assignment or for each token.

    `lora_deltas` are added to the assignments whose entry in `adapters` is not -1.
    """
    x = as_input(x, stack, routes.choices).to(gpu.dtype)
    assignments = len(routes.choices)
    outputs, inputs = stack.shape
    out = gpu.empty(assignments, outputs >> stack.gated, dtype=dtype)
    mean_rows = triton.cdiv(assignments, stack.stacked)
    tile = tile_for(
        gpu, mean_rows, outputs * min(assignments, stack.stacked), "quantized" if stack.group_size else "gathered"
    )
    is_sparse = 4 * assignments <= stack.stacked  # programs for each matrix would mostly find no work
    gpu.launch(
        _multiply_routed,
        (
            triton.cdiv(mean_rows, tile.rows),
            triton.cdiv(outputs, tile.outputs),
            assignments if is_sparse else stack.stacked,
        ),
        x,
        stack.weights,
        stack.groups,
        stack.bias,
        lora_deltas,
        adapters,
        routes.choices if is_sparse else None,
        routes.assignments,
        routes.counts,
        out,
        routes.assignments.shape[1],
        out.shape[1],
        inputs,
        STACKED=stack.stacked,
        PER_ROW=assignments // len(x),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=min(tile.depth, max(16, triton.next_power_of_2(inputs))),
        **constants_of(stack),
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
def _in_top_groups(merits: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """For merits of [group, member]: whether each group is among those whose best two have the highest sum."""
    member = tl.arange(0, merits.shape[1])[None, :]
    best, best_member = tl.max(merits, 1, return_indices=True)
    scores = best + tl.max(tl.where(member == best_member[:, None], -float("inf"), merits), 1)
    group = tl.arange(0, merits.shape[0])
    is_tied = (scores[None, :] == scores[:, None]) & (group[None, :] < group[:, None])
    beaten_by = tl.sum(((scores[None, :] > scores[:, None]) | is_tied).to(tl.int32), 1)
    return beaten_by < TOP_GROUPS


@triton.jit
def _select_experts(
    router_logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    pages: tl.tensor,
    choices: tl.tensor,
    routing_weights: tl.tensor,
    sum_eps: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Even a row of NaN gets TOP_K different experts that exist, since later kernels make addresses of them."""
    launch_dependents(PDL)
    wait_for_previous(PDL)
    row = tl.program_id(0)
    index = tl.arange(0, PADDED_GROUPS * PADDED_MEMBERS)
    expert = index // PADDED_MEMBERS * MEMBERS + index % PADDED_MEMBERS
    exists = (index // PADDED_MEMBERS < GROUPS) & (index % PADDED_MEMBERS < MEMBERS)
    logits = tl.load(router_logits + row * GROUPS * MEMBERS + expert, exists, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = scores
    if selection_bias is not None:
        merits += tl.load(selection_bias + expert, exists, 0.0)
    merits = tl.where(exists, tl.where(merits > LAST_RESORT, merits, LAST_RESORT), -float("inf"))
    if TOP_GROUPS < GROUPS:
        by_group = tl.reshape(merits, (PADDED_GROUPS, PADDED_MEMBERS))
        by_group = tl.where(_in_top_groups(by_group, TOP_GROUPS)[:, None], by_group, tl.minimum(by_group, LAST_RESORT))
        merits = tl.reshape(by_group, index.shape)
    ranks = tl.full(index.shape, -1, tl.int32)
    for rank in range(TOP_K):
        best = index == tl.argmax(merits, 0)
        merits = tl.where(best, -float("inf"), merits)
        ranks = tl.where(best, rank, ranks)
    is_chosen = ranks >= 0
    if NORMALIZED:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + sum_eps
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, is_chosen, 0.0)
    tl.store(choices + row * TOP_K + ranks, tl.where(tl.load(pages + row) < 0, -1, expert), is_chosen)
    tl.store(routing_weights + row * TOP_K + ranks, scores * scale, is_chosen)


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
    bias: tl.tensor,
    lora_deltas: tl.tensor,
    adapters: tl.tensor,
    choices: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    STACKED: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CODEBOOK: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TERMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's last axis is the matrix. Given `choices` it is the assignment, and a matrix's first does its work."""
    wait_for_previous(PDL)
    if choices is None:
        matrix = tl.program_id(2)
        count = tl.load(counts + matrix)
    else:
        matrix = tl.load(choices + tl.program_id(2))
        count = tl.load(counts + matrix, matrix >= 0, 0)
        is_first = tl.load(assignments + matrix * total, matrix >= 0, -1) == tl.program_id(2)
        count = tl.where(is_first, count, 0)
    first_output = tl.program_id(1) * OUTPUTS
    outputs = width * (1 + GATED)
    output = first_output + tl.arange(0, OUTPUTS)[:, None]
    if bias is not None:
        bias += matrix * outputs
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        assignment = tl.load(assignments + matrix * total + index, index < count, 0)
        live = index < count
        stack_row = matrix * outputs + output
        height = STACKED * outputs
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
            CODEBOOK,
            EVEN,
        )
        epilogue(
            sums, bias, lora_deltas, adapters, out, assignment, live, first_output, width, GATED, ACTIVATION, TERMS
        )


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
