"""The model's operations on a GPU. Each launches kernels for `rows` rows, of which the last may be padding."""

import math

import torch
import triton

from heddle.core.architecture import Architecture
from heddle.core.backend import Capacity, rotary_table
from heddle.core.cuda import attention, linear, rowwise
from heddle.core.cuda.gpu import Gpu
from heddle.core.cuda.graphs import Graphs
from heddle.core.cuda.linear import Matrix
from heddle.core.cuda.step import MAX_PARTS, Step
from heddle.core.group import Group
from heddle.core.plan import PAGE

STAGES = {1: 3, 4: 5}
CROWD = 64


class TritonOps:
    def __init__(self, shape: Architecture, capacity: Capacity, gpu: Gpu, group: Group) -> None:
        """`shape` is this rank's."""
        self._shape, self._gpu, self._group = shape, gpu, group
        self._wide_dim = max(16, triton.next_power_of_2(shape.head_dim))
        self._heads = dict(HEADS=shape.heads, DIM=shape.head_dim, WIDE_DIM=self._wide_dim)
        self._wide_share = triton.next_power_of_2(shape.heads // shape.kv_heads)
        self._task_tokens = min(PAGE, max(1, 4 * attention.WARP_LANES // self._wide_share))
        self._full = triton.cdiv(2 * gpu.processors, shape.kv_heads)  # tasks that the GPU holds at once
        self.rows, self.graphs, self.step = 0, Graphs(), Step(gpu, capacity, self._task_tokens, self._full // 2)
        self._rotary = rotary_table(shape, capacity.context).to(gpu.device)
        self._parts = gpu.empty(MAX_PARTS, shape.heads, self._wide_dim + attention.SPARE.value, dtype=torch.float32)
        self._exchange = gpu.empty(capacity.rows if group.size > 1 else 0, shape.hidden, dtype=torch.float32)
        self.allocate_cache(1)

    def allocate_cache(self, pages: int) -> None:
        self.cache = self._gpu.empty(self._shape.layers, pages, self._shape.kv_heads, 2, PAGE, self._shape.head_dim)

    def matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        weights = self._gpu.empty(sum(map(len, parts)), parts[0].shape[1])
        places = (weights[0::2], weights[1::2]) if gated else weights.split([len(part) for part in parts])
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
        if bias is not None:
            bias = self.gain(bias.view(2, -1).T.flatten() if gated else bias)
        return Matrix(weights, bias, gated)

    def gain(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self._gpu.device, torch.float32, copy=True)

    def embed(self, table: Matrix, first: int) -> torch.Tensor:
        count, width = table.weights.shape
        out = self._gpu.empty(self.rows, width, dtype=torch.float32)
        arguments = self.step.tokens, self.step.drawn, table.weights, out, first, count
        self._gpu.launch(rowwise.embed, (self.rows,), *arguments, **_whole_row(width))
        return out

    def norm(self, x: torch.Tensor, gain: torch.Tensor, eps: float, add: torch.Tensor | None = None) -> torch.Tensor:
        out = self._gpu.empty(*x.shape)
        self._gpu.launch(rowwise.norm, (len(x),), x, add, gain, out, eps, **_whole_row(len(gain)))
        return out

    def linear(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return linear.multiply(self._gpu, x, matrix)

    def rotate_and_store(self, qkv: torch.Tensor, layer: int) -> torch.Tensor:
        shape, step, block = self._shape, self.step, 16
        queries = self._gpu.empty(len(qkv), shape.heads * shape.head_dim)
        grid = len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, block)
        arguments = qkv, self._rotary, step.positions, step.pages, queries, self.cache[layer]
        self._gpu.launch(
            attention.rotate_and_store, grid, *arguments, **self._heads, KV_HEADS=shape.kv_heads, HEAD_BLOCK=block
        )
        return queries

    def attend(self, queries: torch.Tensor, layer: int, scale: float, only_wanted: bool = False) -> torch.Tensor:
        shape, step, out, rows = self._shape, self.step, torch.empty_like(queries), len(queries)
        arguments = step.tasks, step.tables, queries, self.cache[layer], self._parts, out, scale * math.log2(math.e)

        def launch(first: int, last: int, warps: int, most: int) -> None:
            """A graph's grid is fixed, so each program takes every so-manyth task."""
            lanes = max(warps * attention.WARP_LANES, self._wide_share)
            sizes = dict(KV_HEADS=shape.kv_heads, WIDE_SHARE=self._wide_share, LANES=lanes, **self._heads)
            plan = dict(
                num_warps=lanes // attention.WARP_LANES, num_stages=STAGES[warps] if shape.head_dim <= 128 else 2
            )
            grid = shape.kv_heads, min(max(most, self._full), 8 * self._full * 4 // warps)
            self._gpu.launch(attention.attend, grid, step.counts, first, last, *arguments, **sizes, **plan)

        if rows < CROWD:
            launch(0, 2, 4, rows)
        else:  # programs of one warp are slower, but many more of them fit into the GPU at once
            launch(0, 1, 4, rows // self._task_tokens)
            launch(1, 2, 1, 2 * rows)
        block = 4
        grid = triton.cdiv(shape.heads, block), min(rows, 2 * self._gpu.processors)
        self._gpu.launch(
            attention.fold, grid, step.counts, step.folds, self._parts, out, **self._heads, HEAD_BLOCK=block
        )
        return self.wanted(out) if only_wanted else out

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self._group.size == 1:
            return x
        # A replay can only use a tensor that has been kept, and keeping each `x` would keep its memory from reuse.
        shared = self._exchange[: len(x)].copy_(x)
        self.graphs.outside(lambda: self._group.add_up(shared))
        return x.copy_(shared)

    def join(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.join(x, widths)

    def wanted(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self.step.wanted[: len(x)])


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return dict(WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 256)))
