"""The model's `Ops` on a GPU. Each launches kernels for a padded number of rows."""

import math
from collections import Counter

import torch
import triton

from heddle.core.backends.base import Capacity, FloatNormWeight, MatrixStacks, rope_tables
from heddle.core.backends.cuda import attention, linear, routing, rowwise
from heddle.core.backends.cuda.attention import ALL_TASKS, DECODE_TASKS, PREFILL_TASKS
from heddle.core.backends.cuda.batch_layout import MAX_PARTIALS, BatchLayout
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.cuda.graphs import Graphs
from heddle.core.backends.cuda.matrix import Matrix, upload
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import Activation, ModelConfig
from heddle.core.plan import PAGE_SIZE
from heddle.core.weights.grouped import Weight, laid_out

DECODE_LAUNCH_ROWS = 64  # from this many rows on, the decode tasks of attention get a launch of their own


class TritonOps:
    def __init__(self, config: ModelConfig, capacity: Capacity, gpu: Gpu, group: ProcessGroup) -> None:
        """`config` describes this rank's shard."""
        self._config = config
        self._gpu = gpu
        self._group = group
        self._padded_dim = max(16, triton.next_power_of_2(config.head_dim))
        self._head_constants = dict(HEADS=config.heads, DIM=config.head_dim, PADDED_DIM=self._padded_dim)
        self._padded_queries_per_kv = triton.next_power_of_2(config.heads // config.kv_heads)
        self._task_tokens = min(PAGE_SIZE, max(1, 4 * attention.WARP_LANES // self._padded_queries_per_kv))
        self._resident_tasks = triton.cdiv(2 * gpu.sm_count, config.kv_heads)  # as many as the GPU holds at once
        self.graphs = Graphs()
        self.layout = BatchLayout(gpu, capacity, self._task_tokens, self._resident_tasks // 2, causal=not config.pooler)
        self.stored = Counter[int]()  # how many weights are stored in each number of bits
        self._rope_tables = rope_tables(config, capacity.context, gpu.device)
        partial_width = self._padded_dim + attention.PARTIAL_EXTRA.value
        self._partials = gpu.empty(MAX_PARTIALS, config.heads, partial_width, dtype=torch.float32)
        self._all_reduce_buffer = gpu.empty(capacity.rows if group.size > 1 else 0, config.hidden, dtype=torch.float32)
        self.allocate_cache(1)

    def allocate_cache(self, pages: int) -> None:
        self.cache = self._gpu.empty(
            self._config.cached_layers, pages, self._config.kv_heads, 2, PAGE_SIZE, self._config.head_dim
        )

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Matrix:
        matrix = upload(self._gpu, laid_out(parts, count), bias, activation, count)
        self.stored[matrix.bits] += count * math.prod(matrix.shape)
        return matrix

    def norm_weight(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> FloatNormWeight:
        return FloatNormWeight.load(weight, bias, self._gpu.device)

    def begin(self, rows: int) -> None:
        """Start a pass through the model with this many rows."""
        self._rows = rows
        self._adapters = self.layout.adapters[:rows]
        self._adapter_routes: routing.Routes | None = None

    def embed(self, table: Matrix, first: int, scale: float = 1.0, by_position: bool = False) -> torch.Tensor:
        count, width = table.shape
        layout = self.layout
        out = self._gpu.empty(self._rows, width, dtype=torch.float32)
        tokens = layout.position_ids if by_position else layout.tokens
        inputs = tokens, layout.sampled, table.weights, table.groups
        arguments = *inputs, out, first, count, scale, table.bits, table.group_size
        self._gpu.launch(rowwise.embed, (len(out),), *arguments, **_whole_row(width))
        return out if table.column_scales is None else out.mul_(table.column_scales)

    def norm(self, x: torch.Tensor, weight: FloatNormWeight, add: torch.Tensor | None = None) -> torch.Tensor:
        out = self._gpu.empty(*x.shape)
        self._gpu.launch(rowwise.norm, (len(x),), x, add, *weight, out, self._config.norm_eps, **_whole_row(x.shape[1]))
        return out

    def linear(self, x: torch.Tensor, matrix: Matrix, adapters: MatrixStacks | None = None) -> torch.Tensor:
        if not adapters:
            return linear.multiply(self._gpu, x, matrix)
        if self._adapter_routes is None:  # a row has the same LoRA adapter in every layer, so one sort serves them all
            self._adapter_routes = routing.sort(self._gpu, self._adapters, adapters.first.stacked)
        lora_deltas = self._multiply_routed(x, adapters, self._adapter_routes)
        return linear.multiply(self._gpu, x, matrix, lora_deltas, self._adapters)

    def experts(self, x: torch.Tensor, scores: torch.Tensor, experts: MatrixStacks) -> torch.Tensor:
        gpu = self._gpu
        moe = self._config.experts
        assert moe
        choices, weights = routing.select_experts(gpu, scores, self.layout.pages, moe)
        results = self._multiply_routed(x, experts, routing.sort(gpu, choices, moe.count))
        return routing.combine(gpu, results, choices, weights, moe.top_k)

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, qk_norm: FloatNormWeight | None, key_offsets: FloatNormWeight | None
    ) -> torch.Tensor:
        config = self._config
        layout = self.layout
        block = 16
        queries = self._gpu.empty(len(qkv), config.heads * config.head_dim)
        grid = len(qkv), triton.cdiv(config.heads + 2 * config.kv_heads, block)
        rope = self._rope_tables[layer]
        norm = qk_norm.weight if qk_norm else None, config.norm_eps
        offsets = key_offsets.weight if key_offsets else None
        arguments = qkv, rope, layout.positions, layout.pages, queries, self.cache[layer], *norm, offsets, rope.shape[2]
        self._gpu.launch(
            attention.rotate_and_store,
            grid,
            *arguments,
            **self._head_constants,
            KV_HEADS=config.kv_heads,
            HEAD_BLOCK=block,
        )
        return queries

    def attend(self, queries: torch.Tensor, layer: int, only_logit_rows: bool = False) -> torch.Tensor:
        out = torch.empty_like(queries)
        rows = len(queries)
        if rows < DECODE_LAUNCH_ROWS:
            self._launch_attention(queries, layer, out, ALL_TASKS, warps=4, expected_tasks=rows)
        else:  # programs of one warp are slower, but many more of them fit into the GPU at once
            prefill_tasks = rows // self._task_tokens
            self._launch_attention(queries, layer, out, PREFILL_TASKS, warps=4, expected_tasks=prefill_tasks)
            self._launch_attention(queries, layer, out, DECODE_TASKS, warps=1, expected_tasks=2 * rows)
        block = 4
        grid = triton.cdiv(self._config.heads, block), min(rows, 2 * self._gpu.sm_count)
        arguments = self.layout.counts, self.layout.merges, self._partials, out
        self._gpu.launch(attention.merge_partitions, grid, *arguments, **self._head_constants, HEAD_BLOCK=block)
        return self.logit_rows_of(out) if only_logit_rows else out

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self._group.size == 1:
            return x
        # A replay can only use a tensor that has been kept, and keeping each `x` would keep its memory from reuse.
        staging = self._all_reduce_buffer[: len(x)].copy_(x)
        self.graphs.outside(lambda: self._group.all_reduce(staging))
        return x.copy_(staging)

    def gather_shards(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.gather_shards(x, widths)

    def logit_rows_of(self, x: torch.Tensor) -> torch.Tensor:
        self._adapters = self.layout.logit_adapters[: len(x)]
        self._adapter_routes = None
        return x.index_select(0, self.layout.logit_indices[: len(x)])

    def _launch_attention(
        self,
        queries: torch.Tensor,
        layer: int,
        out: torch.Tensor,
        task_range: tuple[int, int],
        warps: int,
        expected_tasks: int,
    ) -> None:
        """A graph's grid is fixed, so each program strides over however many tasks the step has."""
        config = self._config
        layout = self.layout
        lanes = max(warps * attention.WARP_LANES, self._padded_queries_per_kv)
        max_programs = 8 * self._resident_tasks * 4 // warps
        self._gpu.launch(
            attention.attend,
            (config.kv_heads, min(max(expected_tasks, self._resident_tasks), max_programs)),
            layout.counts,
            *task_range,
            layout.tasks,
            layout.block_tables,
            queries,
            self.cache[layer],
            self._partials,
            out,
            config.scale * math.log2(math.e),
            KV_HEADS=config.kv_heads,
            PADDED_QUERIES_PER_KV=self._padded_queries_per_kv,
            LANES=lanes,
            WINDOW=config.sliding_windows.get(layer, 0),
            **self._head_constants,
            num_warps=lanes // attention.WARP_LANES,
            num_stages=5 if config.head_dim <= 128 else 2,
        )

    def _multiply_routed(self, x: torch.Tensor, stacks: MatrixStacks, routes: routing.Routes) -> torch.Tensor:
        """Send rows through the two matrices that they chose. The result has a row for each choice."""
        middle = routing.multiply(self._gpu, x, stacks.first, routes, None)
        return routing.multiply(self._gpu, middle, stacks.second, routes, torch.float32)


def _whole_row(width: int) -> dict[str, int]:
    """The launch constants of a kernel whose programs each take one whole row."""
    block = triton.next_power_of_2(width)
    return dict(WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 256)))
