"""The model's operations on a GPU. Each launches kernels for `rows` rows, of which the last may be padding."""

import math
from collections import Counter

import torch
import triton

from heddle.core.backends.base import Capacity, MatrixStacks, rotary_tables
from heddle.core.backends.cuda import attention, linear, routing, rowwise
from heddle.core.backends.cuda.batch_layout import MAX_PARTS, BatchLayout
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.cuda.graphs import Graphs
from heddle.core.backends.cuda.matrix import Matrix, upload
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import Activation, ModelConfig
from heddle.core.plan import PAGE_SIZE
from heddle.core.weights.grouped import Weight, laid_out

NormWeight = tuple[torch.Tensor, torch.Tensor | None]
CROWD = 64  # rows, from which on decoding has attention programs of its own


class TritonOps:
    def __init__(self, shape: ModelConfig, capacity: Capacity, gpu: Gpu, group: ProcessGroup) -> None:
        """`shape` is this rank's."""
        self._shape, self._gpu, self._group = shape, gpu, group
        self._wide_dim = max(16, triton.next_power_of_2(shape.head_dim))
        self._heads = dict(HEADS=shape.heads, DIM=shape.head_dim, WIDE_DIM=self._wide_dim)
        self._wide_share = triton.next_power_of_2(shape.heads // shape.kv_heads)
        self._task_tokens = min(PAGE_SIZE, max(1, 4 * attention.WARP_LANES // self._wide_share))
        self._full = triton.cdiv(2 * gpu.processors, shape.kv_heads)  # tasks that the GPU holds at once
        self.graphs, self.step = (
            Graphs(),
            BatchLayout(gpu, capacity, self._task_tokens, self._full // 2, not shape.pooler),
        )
        self.stored = Counter[int]()
        self._rotary = rotary_tables(shape, capacity.context, gpu.device)
        self._parts = gpu.empty(MAX_PARTS, shape.heads, self._wide_dim + attention.SPARE.value, dtype=torch.float32)
        self._exchange = gpu.empty(capacity.rows if group.size > 1 else 0, shape.hidden, dtype=torch.float32)
        self.allocate_cache(1)

    def allocate_cache(self, pages: int) -> None:
        self.cache = self._gpu.empty(
            self._shape.cached_layers, pages, self._shape.kv_heads, 2, PAGE_SIZE, self._shape.head_dim
        )

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Matrix:
        matrix = upload(self._gpu, laid_out(parts), bias, activation, count)
        self.stored[matrix.bits] += count * math.prod(matrix.shape)
        return matrix

    def gain(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> NormWeight:
        weight = weight.to(self._gpu.device, torch.float32, copy=True)
        return weight, None if bias is None else bias.to(weight, copy=True)

    def begin(self, rows: int) -> None:
        self._rows, self._choices = rows, self.step.adapters[:rows]
        self._routes: routing.Routes | None = None

    def embed(self, table: Matrix, first: int, scale: float = 1.0, by_place: bool = False) -> torch.Tensor:
        (count, width), step = table.shape, self.step
        out, tokens = self._gpu.empty(self._rows, width, dtype=torch.float32), step.places if by_place else step.tokens
        arguments = tokens, step.drawn, table.weights, table.groups, out, first, count, scale, table.bits, table.size
        self._gpu.launch(rowwise.embed, (len(out),), *arguments, **_whole_row(width))
        return out

    def norm(self, x: torch.Tensor, gain: NormWeight, add: torch.Tensor | None = None) -> torch.Tensor:
        out = self._gpu.empty(*x.shape)
        self._gpu.launch(rowwise.norm, (len(x),), x, add, *gain, out, self._shape.norm_eps, **_whole_row(x.shape[1]))
        return out

    def linear(self, x: torch.Tensor, matrix: Matrix, adapters: MatrixStacks | None = None) -> torch.Tensor:
        if not adapters:
            return linear.multiply(self._gpu, x, matrix)
        self._routes = self._routes or routing.sort(self._gpu, self._choices, adapters.first.stacked)
        return linear.multiply(self._gpu, x, matrix, self._mix(x, adapters, self._routes), self._choices)

    def experts(self, x: torch.Tensor, scores: torch.Tensor, experts: MatrixStacks) -> torch.Tensor:
        gpu, how = self._gpu, self._shape.experts
        assert how
        choices, shares = routing.choose(gpu, scores, self.step.pages, how)
        results = self._mix(x, experts, routing.sort(gpu, choices, how.count))
        return routing.combine(gpu, results, choices, shares, how.chosen)

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, gains: NormWeight | None = None) -> torch.Tensor:
        shape, step, block = self._shape, self.step, 16
        queries = self._gpu.empty(len(qkv), shape.heads * shape.head_dim)
        grid = len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, block)
        rotary, norm = self._rotary[layer], (gains and gains[0], shape.norm_eps)
        arguments = qkv, rotary, step.positions, step.pages, queries, self.cache[layer], *norm, rotary.shape[2]
        self._gpu.launch(
            attention.rotate_and_store, grid, *arguments, **self._heads, KV_HEADS=shape.kv_heads, HEAD_BLOCK=block
        )
        return queries

    def attend(self, queries: torch.Tensor, layer: int, only_logit_rows: bool = False) -> torch.Tensor:
        shape, step, out, rows = self._shape, self.step, torch.empty_like(queries), len(queries)
        arguments = (
            step.tasks,
            step.tables,
            queries,
            self.cache[layer],
            self._parts,
            out,
            shape.scale * math.log2(math.e),
        )

        def launch(first: int, last: int, warps: int, most: int) -> None:
            """A graph's grid is fixed, so each program takes every so-manyth task."""
            lanes = max(warps * attention.WARP_LANES, self._wide_share)
            sizes = dict(
                KV_HEADS=shape.kv_heads,
                WIDE_SHARE=self._wide_share,
                LANES=lanes,
                WINDOW=shape.windows.get(layer, 0),
                **self._heads,
            )
            plan = dict(num_warps=lanes // attention.WARP_LANES, num_stages=5 if shape.head_dim <= 128 else 2)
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
        return self.logit_rows_of(out) if only_logit_rows else out

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self._group.size == 1:
            return x
        # A replay can only use a tensor that has been kept, and keeping each `x` would keep its memory from reuse.
        shared = self._exchange[: len(x)].copy_(x)
        self.graphs.outside(lambda: self._group.all_reduce(shared))
        return x.copy_(shared)

    def join(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.join(x, widths)

    def logit_rows_of(self, x: torch.Tensor) -> torch.Tensor:
        self._choices, self._routes = self.step.wanted_adapters[: len(x)], None
        return x.index_select(0, self.step.logit_indices[: len(x)])

    def _mix(self, x: torch.Tensor, mixture: MatrixStacks, routes: routing.Routes) -> torch.Tensor:
        middle = routing.multiply(self._gpu, x, mixture.first, routes, None)
        return routing.multiply(self._gpu, middle, mixture.second, routes, torch.float32)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return dict(WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 256)))
