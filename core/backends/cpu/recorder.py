"""The model's `Ops` on a CPU. They compute nothing: each adds kernel calls to a table, and returns a buffer."""

import numpy as np
import torch

from heddle.core.backends.base import (
    AttentionLayer,
    Batch,
    Capacity,
    Experts,
    MatrixStacks,
    RecurrentWeights,
    RopeTables,
)
from heddle.core.backends.cpu import attention, grouped, kv_cache, linear, outliers, routing, rowwise, w8a8
from heddle.core.backends.cpu.batch_layout import BatchLayout, QueryBlocks
from heddle.core.backends.cpu.buffers import Buffer, BufferPool, Routes, RowCount
from heddle.core.backends.cpu.call_table import ONCE, CallTable, floats
from heddle.core.backends.cpu.collectives import Collectives, SharedMemory
from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.packing import PackedMatrix, Packer
from heddle.core.backends.cpu.recurrent import RecurrentOps
from heddle.core.backends.cpu.rowwise import Quantization
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.cache_layout import cache_groups
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import local_config
from heddle.core.models.config import Activation, ModelConfig, RecurrentConfig
from heddle.core.weights.grouped import Weight

NO_WINDOW = 2**40  # a sliding window that is longer than any context


class Recorder:
    def __init__(
        self,
        config: ModelConfig,
        capacity: Capacity,
        pool: ThreadPool,
        group: ProcessGroup,
        bits: int,
        shared_memory: SharedMemory | None = None,
    ) -> None:
        """`config` is the whole model's, and `bits` is the most that a weight is stored in."""
        attention_layers = local_config(config, group.rank, group.size).attention_layers.values()
        queries_per_kv = max((each.heads // each.kv_heads for each in attention_layers), default=1)
        head_dim = max((each.head_dim for each in attention_layers), default=0)
        self._page_layout = kv_cache.layout_of(config, group.rank, group.size)
        self._config = config
        self._group = group
        self._arena = Arena()
        self.table = CallTable()
        self.packer = Packer(pool, bits)
        self.buffers = BufferPool(self._arena)
        self.layout = BatchLayout(capacity, cache_groups(config), queries_per_kv, config.is_encoder)
        self._recurrent = RecurrentOps(
            capacity,
            self._page_layout,
            self.layout.block_tables.pages,
            self.buffers,
            self.packer,
            pool.threads,
            config.norm_eps,
        )
        self.max_weight_bits = 16  # a matmul whose weights have more is recorded with its own requantized copy
        self._collectives = Collectives(group, shared_memory)
        self._rope_tables = RopeTables(capacity.context, group.device)
        scratch_words = attention.scratch_words(queries_per_kv, head_dim)
        self._attention_scratch = self._arena.zeros((pool.threads, scratch_words), np.float32)
        self._sorted_by_adapter = set[tuple[CallTable, RowCount]]()

    def allocate_cache(self, pages: int) -> None:
        # Attention is no faster on huge pages, and they are slower to fault in.
        self.cache = Arena(huge_pages=False).zeros((pages, self._page_layout.size), np.uint32)
        self._recurrent.use_cache(self.cache)

    def prepare(self, batch: Batch) -> None:
        """Make ready for a replay. The batch's new pages must be in the block tables already."""
        for source, destination in batch.copies:
            self.cache[destination] = self.cache[source]
        self.layout.prepare(batch)
        self._recurrent.prepare(batch)

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> PackedMatrix:
        return self.packer.pack(parts, bias, activation, count)

    def norm_weight(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> np.ndarray:
        rows = torch.stack([weight] if bias is None else [weight, bias])
        padded = self._arena.zeros((len(rows), row_words(len(weight))), np.float32)
        padded[:, : len(weight)] = rows.float().numpy()
        return padded

    def recurrent_layer(self, config: RecurrentConfig, layer: int, weights: RecurrentWeights) -> object:
        return self._recurrent.load(config, layer, weights)

    def embed(self, table: PackedMatrix, first: int, scale: float = 1.0, by_position: bool = False) -> Buffer:
        out = self.buffers.take(self.layout.token_count, table.inputs)
        ids = self.layout.position_ids if by_position else self.layout.tokens
        arguments = ids, first, table.words, table.outputs, out.width, floats(scale), out.floats
        if table.is_w8a8:
            self.table.add(w8a8.embed, out.count.rows, 1, *arguments, self.packer.scratch(table.inputs))
        else:
            self.table.add(grouped.embed, out.count.rows, 1, *arguments, *self._format_arguments(table))
        if table.column_scales is not None:
            self.table.add(rowwise.scale_columns, out.count.rows, 1, out.floats, out.width, table.column_scales)
        if table.outliers:
            lookup = ids, first, floats(scale), out.floats, out.width
            self.table.add(outliers.add_to_embedding, out.count.rows, 1, *table.outliers, *lookup)
        return out

    def norm(self, x: Buffer, weight: np.ndarray, eps: float, add: Buffer | None = None) -> Buffer:
        addend = None if add is None else add.floats
        has_bias = len(weight) == 2
        arguments = x.for_update(), add is not None, addend, weight, has_bias, floats(eps)
        return self._by_row(rowwise.norm, x.count, x.width, *arguments)

    def add(self, x: Buffer, y: Buffer | None, scale: float = 1.0) -> Buffer:
        addend = None if y is None else y.floats
        return self._by_row(rowwise.add, x.count, x.width, x.floats, y is not None, addend, floats(scale))

    def multiply(self, x: Buffer, y: Buffer) -> Buffer:
        return self._by_row(rowwise.multiply, x.count, x.width, x.floats, y.floats, y.width)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        pieces = -(-x.width // rowwise.SOFT_CAP_COLUMNS)
        self.table.add(rowwise.soft_cap, x.count.rows, pieces, x.for_update(), x.width, floats(cap))
        return x

    def linear(self, x: Buffer, matrix: PackedMatrix, adapters: MatrixStacks | None = None) -> Buffer:
        out = self._multiply(x, matrix)
        if adapters:
            self._multiply_routed(x, self._adapter_routes(x.count, adapters), adapters, out, accumulate=True)
        if not matrix.activation:
            return out
        width = out.width // 2 if matrix.gated else out.width
        activation = rowwise.activation_arguments(matrix.activation)
        return self._by_row(rowwise.activate, x.count, width, out.floats, matrix.gated, *activation)

    def experts(self, x: Buffer, scores: Buffer, experts: Experts) -> Buffer:
        moe = experts.config
        routes = Routes(x.count, moe.top_k, moe.count)
        out = self.buffers.take(x.count, x.width)
        arguments = scores.floats, moe.count, moe.top_k, moe.normalized, routes.choices, routes.weights
        self.table.add(routing.select_experts, x.count.rows, 1, *arguments)
        self._sort(routes)
        self._multiply_routed(x, routes, experts.stacks, out, accumulate=False)
        return out

    def rotate_and_store(self, qkv: Buffer, layer: AttentionLayer) -> Buffer:
        config, _, qk_norm, key_offsets, _ = layer
        blocks = self.layout.blocks
        rope = self._rope_tables[config.rope].numpy()
        norm = qk_norm is not None, qk_norm, floats(self._config.norm_eps)
        offsets = key_offsets is not None, key_offsets
        arguments = *self._cache_arguments(blocks, layer), qkv.floats, rope, rope.shape[2], *norm, *offsets
        self.table.add(kv_cache.rotate_and_store, blocks.count, config.kv_heads, *arguments)
        return qkv

    def attend(self, queries: Buffer, layer: AttentionLayer, only_logit_rows: bool = False) -> Buffer:
        config = layer.config
        blocks = self.layout.logit_blocks if only_logit_rows else self.layout.blocks
        out = self.buffers.take(queries.count, config.heads * config.head_dim)
        window = config.window or NO_WINDOW
        cache = self._cache_arguments(blocks, layer)
        arguments = *cache, queries.floats, floats(config.scale), window, self._attention_scratch, out.floats
        self.table.add(attention.attend, blocks.bundles, config.kv_heads, blocks.bundles, *arguments)
        return self.logit_rows_of(out) if only_logit_rows else out

    def linear_attention(self, qkvz: Buffer, steps: Buffer, layer: object) -> Buffer:
        return self._recurrent.linear_attention(self.table, qkvz, steps, layer)

    def short_conv(self, bcx: Buffer, layer: object) -> Buffer:
        return self._recurrent.short_conv(self.table, bcx, layer)

    def all_reduce(self, x: Buffer) -> Buffer:
        self._collectives.all_reduce(self.table, x)
        return x

    def gather_shards(self, x: Buffer, widths: list[int]) -> Buffer:
        if self._group.size == 1:
            return x
        out = self.buffers.take(x.count, sum(widths)) if self._group.rank == 0 else x
        self._collectives.gather(self.table, x, widths, out)
        return out

    def logit_rows_of(self, x: Buffer) -> Buffer:
        return self.gather(x, self.layout.logit_indices, self.layout.logit_count)

    def spread_logit_rows(self, x: Buffer) -> Buffer:
        return self.gather(x, self.layout.logit_rows, self.layout.token_count)

    def gather(self, x: Buffer, sources: np.ndarray, count: RowCount) -> Buffer:
        """Copy the rows that `sources` names."""
        return self._by_row(rowwise.gather, count, x.width, sources, x.floats)

    def _by_row(self, kernel: Kernel, count: RowCount, width: int, *arguments: np.ndarray | int | None) -> Buffer:
        """Record a kernel of `rowwise.py` that writes new rows, and can quantize them."""
        out = self.buffers.take(count, width)
        self.table.add(kernel, count.rows, 1, *arguments, *out.as_output(), self.packer.scratch(width))
        return out

    def _multiply(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        matrix = self.packer.requantized(matrix, self.max_weight_bits)
        if matrix.order is not None:
            x = self._reordered(x, matrix.order)
        bits = 8 if matrix.is_w8a8 else 16
        addresses = self.table.word(matrix.column_scales), self.table.word(x.count.row_matrices)
        self._quantize(x, Quantization(bits, 0, *addresses))
        out = self.buffers.take(x.count, matrix.outputs)
        width = w8a8.half_width(x.width) if matrix.is_w8a8 else x.width
        panels = matrix.words.shape[1]
        arguments = x.count.rows, x.quantized, width, matrix.words, matrix.outputs, out.floats
        if matrix.group_size:
            self.table.add(grouped.multiply, x.count.groups, panels, *arguments, *self._format_arguments(matrix))
        else:
            self.table.add(linear.multiply, x.count.groups, panels, *arguments, bits)
        if matrix.outliers:
            rows = x.count.row_matrices, x.floats, x.width, out.floats, out.width
            self.table.add(outliers.add_products, x.count.rows, 1, *matrix.outliers, *rows)
        return out

    def _reordered(self, x: Buffer, order: np.ndarray) -> Buffer:
        out = self.buffers.take(x.count, len(order))
        self.table.add(linear.reorder, x.count.rows, 1, x.floats, x.width, order, out.width, out.floats)
        return out

    def _quantize(self, x: Buffer, quantization: Quantization) -> None:
        """Record a call that fills `x.quantized`, unless the kernel that writes `x` can do so."""
        if not x.request_quantized(quantization):
            arguments = x.width, x.floats, x.quantized, quantization.options(), self.packer.scratch(x.width)
            self.table.add(rowwise.quantize, x.count.rows, 1, *arguments)
            x.quantization = quantization

    def _adapter_routes(self, count: RowCount, adapters: MatrixStacks) -> Routes:
        """A row has the same LoRA adapter in every layer, so each call table sorts the rows only once."""
        if count not in self.layout.adapter_routes:
            self.layout.adapter_routes[count] = Routes(count, 1, len(adapters.first.words))
        routes = self.layout.adapter_routes[count]
        if (self.table, count) not in self._sorted_by_adapter:
            self._sorted_by_adapter.add((self.table, count))
            self._sort(routes)
        return routes

    def _sort(self, routes: Routes) -> None:
        inputs = routes.count.rows, routes.top_k, routes.choices, len(routes.tally), routes.tally
        outputs = routes.sorted_count.rows, routes.sorted_count.row_matrices, routes.sources, routes.destinations
        self.table.add(routing.sort, ONCE, 1, *inputs, *outputs)

    def _multiply_routed(self, x: Buffer, routes: Routes, stacks: MatrixStacks, out: Buffer, accumulate: bool) -> None:
        """Send each row through the matrices that it chose, and write or add the weighted results to `out`."""
        rows = self.gather(x, routes.sources, routes.sorted_count)
        results = self.linear(self.linear(rows, stacks.first), stacks.second)
        arguments = routes.top_k, routes.destinations, routes.weights, results.floats, out.width, accumulate, out.floats
        self.table.add(routing.combine, x.count.rows, 1, *arguments)

    def _format_arguments(self, matrix: PackedMatrix) -> tuple[int, int, np.ndarray]:
        """The arguments by which a kernel of `grouped.py` widens the matrix."""
        return matrix.encoding, matrix.group_size, self.packer.scratch(matrix.inputs)

    def _cache_arguments(self, blocks: QueryBlocks, layer: AttentionLayer) -> tuple[np.ndarray | int, ...]:
        """The arguments by which a kernel finds the query blocks' keys and values."""
        config = layer.config
        group, offset = self._page_layout.places[layer.layer]
        pages = self.layout.block_tables.pages[group], self.cache[0, offset:], self.cache.shape[1]
        return blocks.fields, *pages, config.kv_heads, config.heads // config.kv_heads, config.head_dim
