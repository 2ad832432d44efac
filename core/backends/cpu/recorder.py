"""The model's operations on a CPU. They compute nothing: each adds entries to a table, and returns a buffer."""

import weakref
from collections import defaultdict

import numpy as np
import torch

from heddle.core.backends.base import Capacity, MatrixStacks, rotary_tables
from heddle.core.backends.cpu import all_reduce, attention, grouped, kv_cache, linear, routing, rowwise, w8a8
from heddle.core.backends.cpu.batch_layout import AttentionTasks, BatchLayout
from heddle.core.backends.cpu.buffers import Buffer, Count, Routes
from heddle.core.backends.cpu.call_table import Table
from heddle.core.backends.cpu.linear import row_words, staged_words
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.packing import Packer, Panels
from heddle.core.backends.cpu.thread_pool import Team
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.config import ACTIVATIONS, Activation, ModelConfig
from heddle.core.weights.grouped import Weight

LOGIT_ROWS = 64
ONCE = np.ones(1, np.int64)

Shared = tuple[np.ndarray, int, int, int]  # the first arguments of an exchange's kernels


def shared_memory(whole: ModelConfig, capacity: Capacity, group: ProcessGroup) -> Shared | None:
    """It also serves a draft, which is no wider."""
    if group.place.shared_memory is None:
        return None
    side = max(capacity.rows * group.size * row_words(whole.hidden), LOGIT_ROWS * row_words(whole.vocab_size))
    return all_reduce.map_memory(group.place.shared_memory, group.size, side), group.rank, group.size, side


class Recorder:
    def __init__(
        self,
        whole: ModelConfig,
        capacity: Capacity,
        team: Team,
        group: ProcessGroup,
        bits: int,
        shared: Shared | None = None,
    ) -> None:
        shape = shard_of(whole, group.rank, group.size).shape(whole)
        self.table, self.packer = Table(), Packer(team, bits)
        self.product_bits = 16  # a product that is recorded gets its own copy of any weights that have more
        self.step = BatchLayout(capacity, shape.heads // shape.kv_heads, bool(shape.pooler))
        self._shape, self._group, self._arena = shape, group, Arena()
        self._spare: defaultdict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._rotary = [table.numpy() for table in rotary_tables(shape, capacity.context, group.device)]
        scratch = attention.scratch_words(shape.heads // shape.kv_heads, shape.head_dim)
        self._scratch = self._arena.zeros((team.threads, scratch), np.float32)
        self._shared, self._sorted = shared, set[tuple[Table, Count]]()  # the adapters' routes that a table has sorted

    def allocate_cache(self, pages: int) -> None:
        # Attention is no faster on huge pages, and they are slower to fault in.
        self.cache = Arena(huge_pages=False).zeros((pages, kv_cache.page_words(self._shape)), np.uint32)

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Panels:
        return self.packer.pack(parts, bias, activation, count)

    def gain(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> np.ndarray:
        rows = torch.stack([weight] if bias is None else [weight, bias])
        gain = self._arena.zeros((len(rows), row_words(len(weight))), np.float32)
        gain[:, : len(weight)] = rows.float().numpy()
        return gain

    def embed(self, table: Panels, first: int, scale: float = 1.0, by_place: bool = False) -> Buffer:
        out, tokens = self.buffer(self.step.all, table.inputs), self.step.places if by_place else self.step.tokens
        arguments = tokens, first, table.words, table.outputs, out.width, _floats(scale), out.floats
        if table.bytewise:
            self.table.add(w8a8.embed, out.count.rows, 1, *arguments, self.packer.scratch(table.inputs))
        else:
            self.table.add(grouped.embed, out.count.rows, 1, *arguments, *self._format(table))
        return out

    def norm(self, x: Buffer, gain: np.ndarray, add: Buffer | None = None) -> Buffer:
        out, added = self.buffer(x.count, x.width), (0, None) if add is None else (1, add.floats)
        arguments = x.changed(), *added, gain, len(gain) - 1, _floats(self._shape.norm_eps)
        self.table.add(rowwise.norm, x.count.rows, 1, *arguments, *out.as_output(), self.packer.scratch(x.width))
        return out

    def linear(self, x: Buffer, matrix: Panels, adapters: MatrixStacks | None = None) -> Buffer:
        out = self._multiply(x, matrix)
        if adapters:
            if x.count not in self.step.adapters:
                self.step.adapters[x.count] = Routes(x.count, 1, len(adapters.first.words))
            if (self.table, x.count) not in self._sorted:
                self._sorted.add((self.table, x.count))
                self._sort(self.step.adapters[x.count])
            self._mix(x, self.step.adapters[x.count], adapters, out, adds=True)
        if not matrix.activation:
            return out
        active, terms = self.buffer(x.count, out.width >> matrix.gated), _floats(*ACTIVATIONS[matrix.activation])
        arguments = out.floats, matrix.gated, terms, *active.as_output(), self.packer.scratch(active.width)
        self.table.add(rowwise.activate, x.count.rows, 1, *arguments)
        return active

    def experts(self, x: Buffer, scores: Buffer, experts: MatrixStacks) -> Buffer:
        how = self._shape.experts
        assert how
        routes, out = Routes(x.count, how.chosen, how.count), self.buffer(x.count, x.width)
        arguments = scores.floats, how.count, how.chosen, how.normalized, routes.choices, routes.shares
        self.table.add(routing.choose, x.count.rows, 1, *arguments)
        self._mix(x, self._sort(routes), experts, out, adds=False)
        return out

    def rotate_and_store(self, qkv: Buffer, layer: int, gains: np.ndarray | None = None) -> Buffer:
        rotary, blocks = self._rotary[layer], self.step.blocks
        arguments = qkv.floats, rotary, rotary.shape[2], gains is not None, gains, _floats(self._shape.norm_eps)
        self.table.add(
            kv_cache.rotate_and_store, blocks.count, self._shape.kv_heads, *self._cells(blocks, layer), *arguments
        )
        return qkv

    def attend(self, queries: Buffer, layer: int, only_logit_rows: bool = False) -> Buffer:
        shape, blocks = self._shape, self.step.wanted_blocks if only_logit_rows else self.step.blocks
        out, window = self.buffer(queries.count, shape.heads * shape.head_dim), shape.windows.get(layer, 2**40)
        arguments = *self._cells(blocks, layer), queries.floats, _floats(shape.scale), window, self._scratch, out.floats
        self.table.add(attention.attend, blocks.bundles, shape.kv_heads, blocks.bundles, *arguments)
        return self.logit_rows_of(out) if only_logit_rows else out

    def all_reduce(self, x: Buffer) -> Buffer:
        group, stride = self._group, row_words(x.width)
        if self._shared:
            self._post(x, group.rank * stride, group.size * stride)
            self.table.add(all_reduce.add_up, x.count.rows, 1, *self._shared, x.floats, x.width, group.size)
        elif group.size > 1:
            view = x.view()
            self.table.cut(lambda: group.all_reduce(view.tensor()))
        return x

    def join(self, x: Buffer, widths: list[int]) -> Buffer:
        if (group := self._group).size == 1:
            return x
        out = x if group.rank else self.buffer(x.count, sum(widths))
        if not self._shared:
            own, whole = x.view(), out.view()
            self.table.cut(lambda: whole.tensor().copy_(group.join(own.tensor(), widths)))
            return out
        self._post(x, sum(widths[: group.rank]), row_words(sum(widths)))
        if group.rank == 0:
            self.table.add(all_reduce.add_up, x.count.rows, 1, *self._shared, out.floats, out.width, 1)
        return out

    def logit_rows_of(self, x: Buffer) -> Buffer:
        return self.gather(x, self.step.wanted_rows, self.step.logit_indices)

    def gather(self, x: Buffer, sources: np.ndarray, count: Count, staged: bool = False) -> Buffer:
        """If only a product will read them, the `staged` rows do."""
        out = self.buffer(count, x.width)
        out.staged_bits = 16 if staged and x.stage_early(16) else 0
        source, copy = (each.staged if out.staged_bits else each.floats for each in (x, out))
        self.table.add(rowwise.gather, count.rows, 1, sources, source, source.shape[1], copy)
        return out

    def _multiply(self, x: Buffer, matrix: Panels) -> Buffer:
        matrix = self.packer.narrowed(matrix, self.product_bits)
        if matrix.order is not None:
            source, x = x, self.buffer(x.count, matrix.inputs)
            self.table.add(
                linear.reorder, x.count.rows, 1, source.floats, source.width, matrix.order, x.width, x.floats
            )
        bits, width = (8, w8a8.half_width(x.width)) if matrix.bytewise else (16, x.width)
        if not x.stage_early(bits):
            arguments = x.width, x.floats, x.staged, np.array([bits, 1, 0]), self.packer.scratch(x.width)
            self.table.add(rowwise.stage, x.count.rows, 1, *arguments)
            x.staged_bits = bits
        out, panels = self.buffer(x.count, matrix.outputs), matrix.words.shape[1]
        factors = x.count.rows, x.staged, width, matrix.words, matrix.outputs, out.floats
        if matrix.size:
            self.table.add(grouped.multiply, x.count.groups, panels, *factors, *self._format(matrix))
        else:
            self.table.add(linear.multiply, x.count.groups, panels, *factors, bits)
        return out

    def _sort(self, routes: Routes) -> Routes:
        choices = routes.rows.rows, routes.chosen, routes.choices, len(routes.tally), routes.tally
        self.table.add(routing.sort, ONCE, 1, *choices, routes.sorted.rows, routes.sources, routes.places)
        return routes

    def _mix(self, x: Buffer, routes: Routes, mixture: MatrixStacks, out: Buffer, adds: bool) -> None:
        rows = self.gather(
            x, routes.sources, routes.sorted, staged=mixture.first.order is None and not mixture.first.bytewise
        )
        results = self.linear(self.linear(rows, mixture.first), mixture.second)
        arguments = routes.chosen, routes.places, routes.shares, results.floats, out.width, adds, out.floats
        self.table.add(routing.combine, x.count.rows, 1, *arguments)

    def _post(self, x: Buffer, start: int, stride: int) -> None:
        assert self._shared
        self.table.add(all_reduce.post, x.count.rows, 1, *self._shared, x.floats, x.width, start, stride)
        self.table.add(all_reduce.meet, ONCE, 1, *self._shared[:3])

    def _format(self, matrix: Panels) -> tuple[int, int, np.ndarray]:
        return matrix.bits, matrix.size, self.packer.scratch(matrix.inputs)

    def _cells(self, blocks: AttentionTasks, layer: int) -> tuple[np.ndarray | int, ...]:
        """The arguments by which a kernel finds the blocks' keys and values."""
        kv_heads, dim = self._shape.kv_heads, self._shape.head_dim
        cells, share = self.cache[0, layer * kv_heads * kv_cache.cell_words(dim) :], self._shape.heads // kv_heads
        return blocks.fields, self.step.tables.pages, cells, self.cache.shape[1], kv_heads, share, dim

    def buffer(self, count: Count, width: int) -> Buffer:
        spare = self._spare[count.most, width]
        if not spare:
            floats = self._arena.zeros((count.most, row_words(width)), np.float32)
            spare.append((floats, self._arena.zeros((count.most, staged_words(width)), np.uint32)))
        buffer = Buffer(count, width, *(memory := spare.pop()))
        weakref.finalize(buffer, spare.append, memory)
        return buffer


def _floats(*numbers: float) -> np.ndarray:
    return np.array(numbers, np.float32)
