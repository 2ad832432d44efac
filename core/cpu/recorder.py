"""The model's operations on a CPU. They compute nothing: each adds entries to a table, and returns a buffer."""

import bisect
import weakref
from collections import Counter, defaultdict

import numpy as np
import torch

from heddle.core.architecture import ACTIVATIONS, Activation, Architecture
from heddle.core.backend import Batch, Capacity, Mixture, PageTables, rotary_tables
from heddle.core.cpu import attention, exchange, grouped, linear, packing, routing, rowwise
from heddle.core.cpu.buffers import Blocks, Buffer, Count, Routes
from heddle.core.cpu.compiler import Kernel
from heddle.core.cpu.linear import panel_words, row_words, staged_words
from heddle.core.cpu.memory import Arena
from heddle.core.cpu.packing import Panels
from heddle.core.cpu.table import Table
from heddle.core.cpu.team import Team
from heddle.core.group import Group
from heddle.core.shard import shard_of
from heddle.core.weights.grouped import Weight, laid_out

LOGIT_ROWS = 64
ONCE = np.ones(1, np.int64)


def page_words(shape: Architecture) -> int:
    """An odd number of cells, so that one head's cells in different pages do not compete for the same cache sets."""
    return (shape.cached_layers * shape.kv_heads | 1) * attention.cell_words(shape.head_dim)


class Recorder:
    def __init__(self, whole: Architecture, capacity: Capacity, team: Team, group: Group) -> None:
        shape = shard_of(whole, group.rank, group.size).shape(whole)
        self.table, self.stored = Table(), Counter[int]()
        self._tables = PageTables(capacity)
        # Attention is no faster on huge pages, and they are slower to fault in.
        self.cache = Arena(huge_pages=False).zeros((capacity.pages, page_words(shape)), np.uint32)
        self._shape, self._team, self._group = shape, team, group
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._all, self._wanted = Count(capacity.rows), Count(capacity.rows)
        self._tokens, self._places, self._wanted_rows = np.zeros((3, capacity.rows), np.int64)
        self._adapters: dict[Count, Routes] = {}
        self._widened: dict[int, np.ndarray] = {}  # each thread's panel, by its width
        self._blocks, self._wanted_blocks = Blocks(capacity.rows), Blocks(capacity.rows)
        self._rotary = [table.numpy() for table in rotary_tables(shape, capacity.context, group.device)]
        scratch = attention.scratch_words(shape.heads // shape.kv_heads, shape.head_dim)
        self._scratch = self._arena.zeros((team.threads, scratch), np.float32)
        self._shared: tuple[np.ndarray, int, int, int] | None = None  # the first arguments of an exchange's kernels
        if group.place.shared_memory is not None:
            side = max(capacity.rows * group.size * row_words(whole.hidden), LOGIT_ROWS * row_words(whole.vocabulary))
            self._shared = (
                exchange.map_memory(group.place.shared_memory, group.size, side),
                group.rank,
                group.size,
                side,
            )

    def describe(self, batch: Batch) -> None:
        """Put a batch where the recorded entries look for it."""
        self._tables.extend(batch)
        blocks, wanted_blocks, row = [], [], 0
        for slot, position, length in batch.spans:
            end = position + length
            while position < end:
                size = min(end - position, attention.BLOCK - position % attention.BLOCK)
                blocks.append(
                    (row, size, position, slot * self._tables.pages.shape[1], end if self._shape.encoding else 0)
                )
                if bisect.bisect_left(batch.wanted, row) < bisect.bisect_left(batch.wanted, row + size):
                    wanted_blocks.append(blocks[-1])
                row, position = row + size, position + size
        self._blocks.set(blocks)
        self._wanted_blocks.set(wanted_blocks)
        self._tokens[: len(batch.tokens)] = batch.tokens
        self._places[: len(batch.places)] = batch.places
        for count, routes in self._adapters.items():
            choices = np.array(batch.adapters or [-1] * len(batch.tokens))
            choices = choices if count is self._all else choices[batch.wanted]
            routes.choices[: len(choices)] = choices
        self._wanted_rows[: len(batch.wanted)] = batch.wanted
        self._all.set(len(batch.tokens))
        self._wanted.set(len(batch.wanted))

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Panels:
        matrix = packing.pack(laid_out(parts), bias, activation, count, self._arena, self._team)
        self.stored[matrix.bits] += count * matrix.outputs * matrix.inputs
        return matrix

    def gain(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> np.ndarray:
        rows = torch.stack([weight] if bias is None else [weight, bias])
        gain = self._arena.zeros((len(rows), row_words(len(weight))), np.float32)
        gain[:, : len(weight)] = rows.float().numpy()
        return gain

    def embed(self, table: Panels, first: int, scale: float = 1.0, by_place: bool = False) -> Buffer:
        out, tokens = self.buffer(self._all, table.inputs), self._places if by_place else self._tokens
        arguments = tokens, first, table.words, table.outputs, out.width, _floats(scale), out.floats
        self.table.add(
            grouped.embed if table.size else linear.embed, out.count.rows, 1, *arguments, table.bits, table.size
        )
        return out

    def norm(self, x: Buffer, gain: np.ndarray, add: Buffer | None = None) -> Buffer:
        out, added = self.buffer(x.count, x.width), (0, None) if add is None else (1, add.floats)
        arguments = (
            x.floats,
            *added,
            x.width,
            gain,
            len(gain) - 1,
            _floats(self._shape.norm_eps),
            out.floats,
            out.staged,
        )
        self.table.add(rowwise.norm, x.count.rows, 1, *arguments)
        x.is_staged, out.is_staged = False, True
        return out

    def linear(self, x: Buffer, matrix: Panels, adapters: Mixture | None = None) -> Buffer:
        out = self._multiply(x, matrix)
        if adapters:
            if x.count not in self._adapters:
                self._adapters[x.count] = self._sort(Routes(x.count, 1, len(adapters.first.words)))
            self._mix(x, self._adapters[x.count], adapters, out, adds=True)
        if not matrix.activation:
            return out
        active, terms = self.buffer(x.count, out.width >> matrix.gated), _floats(*ACTIVATIONS[matrix.activation])
        arguments = out.floats, active.width, matrix.gated, terms, active.floats, active.staged
        self.table.add(rowwise.activate, x.count.rows, 1, *arguments)
        active.is_staged = True
        return active

    def experts(self, x: Buffer, scores: Buffer, experts: Mixture) -> Buffer:
        how = self._shape.experts
        assert how
        routes, out = Routes(x.count, how.chosen, how.count), self.buffer(x.count, x.width)
        arguments = scores.floats, how.count, how.chosen, how.normalized, routes.choices, routes.shares
        self.table.add(routing.choose, x.count.rows, 1, *arguments)
        self._mix(x, self._sort(routes), experts, out, adds=False)
        return out

    def rotate_and_store(self, qkv: Buffer, layer: int, gains: np.ndarray | None = None) -> Buffer:
        rotary = self._rotary[layer]
        arguments = qkv.floats, rotary, rotary.shape[2], gains is not None, gains, _floats(self._shape.norm_eps)
        self._add_for_heads(attention.rotate_and_store, self._blocks, layer, *arguments)
        return qkv

    def attend(self, queries: Buffer, layer: int, only_wanted: bool = False) -> Buffer:
        shape = self._shape
        out, window = self.buffer(queries.count, shape.heads * shape.head_dim), shape.windows.get(layer, 2**40)
        arguments = queries.floats, _floats(shape.scale), window, self._scratch, out.floats
        self._add_for_heads(attention.attend, self._wanted_blocks if only_wanted else self._blocks, layer, *arguments)
        return self.wanted(out) if only_wanted else out

    def reduce(self, x: Buffer) -> Buffer:
        group, stride = self._group, row_words(x.width)
        if self._shared:
            self._post(x, group.rank * stride, group.size * stride)
            self.table.add(exchange.add_up, x.count.rows, 1, *self._shared, x.floats, x.width, group.size)
        elif group.size > 1:
            view = x.view()
            self.table.cut(lambda: group.add_up(view.tensor()))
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
            self.table.add(exchange.add_up, x.count.rows, 1, *self._shared, out.floats, out.width, 1)
        return out

    def wanted(self, x: Buffer) -> Buffer:
        return self.gather(x, self._wanted_rows, self._wanted)

    def gather(self, x: Buffer, sources: np.ndarray, count: Count, staged: bool = False) -> Buffer:
        """If only a product will read them, the `staged` rows do."""
        out = self.buffer(count, x.width)
        out.is_staged = staged and x.is_staged
        source, copy = (each.staged if out.is_staged else each.floats for each in (x, out))
        self.table.add(rowwise.gather, count.rows, 1, sources, source, source.shape[1], copy)
        return out

    def _multiply(self, x: Buffer, matrix: Panels) -> Buffer:
        if matrix.order is not None:
            source, x = x, self.buffer(x.count, matrix.inputs)
            self.table.add(
                linear.reorder, x.count.rows, 1, source.floats, source.width, matrix.order, x.width, x.floats
            )
        if not x.is_staged:
            self.table.add(linear.stage, x.count.rows, 1, x.floats, x.width, x.staged)
            x.is_staged = True
        out, panels = self.buffer(x.count, matrix.outputs), matrix.words.shape[1]
        arguments = x.count.rows, x.staged, x.width, matrix.words, matrix.outputs, out.floats
        if matrix.size:
            if x.width not in self._widened:
                self._widened[x.width] = self._arena.zeros((self._team.threads, panel_words(x.width)), np.uint32)
            self.table.add(
                grouped.multiply, x.count.groups, panels, *arguments, matrix.bits, matrix.size, self._widened[x.width]
            )
        else:
            self.table.add(linear.multiply, x.count.groups, panels, *arguments)
        return out

    def _sort(self, routes: Routes) -> Routes:
        choices = routes.rows.rows, routes.chosen, routes.choices, len(routes.tally), routes.tally
        self.table.add(routing.sort, ONCE, 1, *choices, routes.sorted.rows, routes.sources, routes.places)
        return routes

    def _mix(self, x: Buffer, routes: Routes, mixture: Mixture, out: Buffer, adds: bool) -> None:
        rows = self.gather(x, routes.sources, routes.sorted, staged=mixture.first.order is None)
        results = self.linear(self.linear(rows, mixture.first), mixture.second)
        arguments = routes.chosen, routes.places, routes.shares, results.floats, out.width, adds, out.floats
        self.table.add(routing.combine, x.count.rows, 1, *arguments)

    def _post(self, x: Buffer, start: int, stride: int) -> None:
        assert self._shared
        self.table.add(exchange.post, x.count.rows, 1, *self._shared, x.floats, x.width, start, stride)
        self.table.add(exchange.meet, ONCE, 1, *self._shared[:3])

    def _add_for_heads(self, kernel: Kernel, blocks: Blocks, layer: int, *own: np.ndarray | int | None) -> None:
        kv_heads, dim = self._shape.kv_heads, self._shape.head_dim
        cells = self.cache[0, layer * kv_heads * attention.cell_words(dim) :]
        batch = blocks.count, blocks.fields, self._tables.pages
        sizes = self.cache.shape[1], kv_heads, self._shape.heads // kv_heads, dim
        self.table.add(kernel, blocks.count, kv_heads, *batch, cells, *sizes, *own)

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
