"""The model's operations on a CPU. They compute nothing: each adds entries to a table, and returns a buffer."""

import bisect
import weakref
from collections import defaultdict

import numpy as np
import torch
from msgspec import Struct

from heddle.core.architecture import Architecture
from heddle.core.backend import Batch, Capacity, PageTables, rotary_table
from heddle.core.cpu import attention, exchange, linear, rowwise
from heddle.core.cpu.compiler import Kernel
from heddle.core.cpu.linear import row_words, staged_words
from heddle.core.cpu.memory import Arena, padded
from heddle.core.cpu.table import Table
from heddle.core.cpu.team import Team
from heddle.core.cpu.tile import PANEL
from heddle.core.group import Group
from heddle.core.shard import shard_of

LOGIT_ROWS = 64
PACK_ROWS = 8 * PANEL  # that are widened to float32 at a time


class Count:
    """How many rows there are in this step, where kernels can read it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.rows = np.zeros(2, np.int64)
        self.groups = self.rows[1:]

    def set(self, rows: int) -> None:
        groups = -(-rows // linear.GROUP_ROWS)
        # An even number lets two threads each multiply the rows that it has just written.
        self.rows[:] = rows, groups if groups == 1 else padded(groups, 2)


class Buffer:
    """Rows of activations. The memory goes back to the recorder when the model lets go of this object."""

    def __init__(self, count: Count, width: int, floats: np.ndarray, staged: np.ndarray) -> None:
        self.count, self.width, self.floats, self.staged = count, width, floats, staged
        self.is_staged = False

    def view(self) -> "Buffer":
        """For Python to use between segments. Holding the buffer itself would keep its memory from reuse."""
        return Buffer(self.count, self.width, self.floats, self.staged)

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.floats[: self.count.rows[0], : self.width])


class Blocks:
    """The blocks of this step, where the attention kernels can read them."""

    def __init__(self, most: int) -> None:
        self.count, self.fields = np.zeros(1, np.int64), np.zeros((most, attention.BLOCK_WORDS), np.int64)

    def set(self, blocks: list[tuple[int, int, int, int]]) -> None:
        self.count[0] = len(blocks)
        self.fields.reshape(-1)[: len(blocks) * attention.BLOCK_WORDS] = [word for block in blocks for word in block]


class Panels(Struct, frozen=True):
    words: np.ndarray
    outputs: int
    inputs: int
    gated: bool


def page_words(shape: Architecture) -> int:
    """An odd number of cells, so that one head's cells in different pages do not compete for the same cache sets."""
    return (shape.layers * shape.kv_heads | 1) * attention.cell_words(shape.head_dim)


class Recorder:
    def __init__(self, whole: Architecture, capacity: Capacity, team: Team, group: Group) -> None:
        shape = shard_of(whole, group.rank, group.size).shape(whole)
        self.table = Table()
        self._tables = PageTables(capacity)
        # Attention is no faster on huge pages, and they are slower to fault in.
        self.cache = Arena(huge_pages=False).zeros((capacity.pages, page_words(shape)), np.uint32)
        self._shape, self._team, self._group = shape, team, group
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._all, self._wanted = Count(capacity.rows), Count(capacity.rows)
        self._tokens, self._wanted_rows = np.zeros((2, capacity.rows), np.int64)
        self._blocks, self._wanted_blocks = Blocks(capacity.rows), Blocks(capacity.rows)
        self._rotary = rotary_table(shape, capacity.context).numpy()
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
                blocks.append((row, size, position, slot * self._tables.pages.shape[1]))
                if bisect.bisect_left(batch.wanted, row) < bisect.bisect_left(batch.wanted, row + size):
                    wanted_blocks.append(blocks[-1])
                row, position = row + size, position + size
        self._blocks.set(blocks)
        self._wanted_blocks.set(wanted_blocks)
        self._tokens[: len(batch.tokens)] = batch.tokens
        self._wanted_rows[: len(batch.wanted)] = batch.wanted
        self._all.set(len(batch.tokens))
        self._wanted.set(len(batch.wanted))

    def matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Panels:
        outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        words = self._arena.zeros((padded(outputs, PANEL) // PANEL, linear.panel_words(inputs)), np.uint32)
        floats = np.empty((PACK_ROWS, row_words(inputs)), np.float32)
        staged = np.empty((PACK_ROWS, staged_words(inputs)), np.uint32)
        for first in range(0, outputs, PACK_ROWS):
            start, panels = -first, words[first // PANEL :][: PACK_ROWS // PANEL]
            for part in parts:
                piece = part[max(-start, 0) : max(PACK_ROWS - start, 0)]
                torch.from_numpy(floats[max(start, 0) :][: len(piece), :inputs]).copy_(piece)
                start += len(part)
            floats[start:] = 0
            table, count = Table(), np.array([len(panels)], np.int64)
            table.add(linear.stage, count, PANEL, floats, inputs, staged)
            table.add(linear.pack, count, 1, staged, inputs, panels)
            table.replay(self._team.run)
        if bias is not None:
            words.view(np.float32)[:, -PANEL:].flat[:outputs] = bias.float().numpy()
        return Panels(words, outputs, inputs, gated)

    def gain(self, weight: torch.Tensor) -> np.ndarray:
        gain = self._arena.zeros((row_words(len(weight)),), np.float32)
        gain[: len(weight)] = weight.float().numpy()
        return gain

    def embed(self, table: Panels, first: int) -> Buffer:
        out = self.buffer(self._all, table.inputs)
        self.table.add(
            linear.embed, out.count.rows, 1, self._tokens, first, table.words, table.outputs, out.width, out.floats
        )
        return out

    def norm(self, x: Buffer, gain: np.ndarray, eps: float, add: Buffer | None = None) -> Buffer:
        out, added = self.buffer(x.count, x.width), (0, None) if add is None else (1, add.floats)
        arguments = x.floats, *added, x.width, gain, np.array([eps], np.float32), out.floats, out.staged
        self.table.add(rowwise.norm, x.count.rows, 1, *arguments)
        x.is_staged, out.is_staged = False, True
        return out

    def linear(self, x: Buffer, matrix: Panels) -> Buffer:
        if not x.is_staged:
            self.table.add(linear.stage, x.count.rows, 1, x.floats, x.width, x.staged)
            x.is_staged = True
        out = self.buffer(x.count, matrix.outputs)
        arguments = x.count.rows, x.staged, x.width, matrix.words, matrix.outputs, out.floats
        self.table.add(linear.multiply, x.count.groups, len(matrix.words), *arguments)
        return self._gate(out) if matrix.gated else out

    def rotate_and_store(self, qkv: Buffer, layer: int) -> Buffer:
        self._add_for_heads(attention.rotate_and_store, self._blocks, layer, qkv.floats, self._rotary)
        return qkv

    def attend(self, queries: Buffer, layer: int, scale: float, only_wanted: bool = False) -> Buffer:
        out = self.buffer(queries.count, self._shape.heads * self._shape.head_dim)
        arguments = queries.floats, np.array([scale], np.float32), self._scratch, out.floats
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

    def gather(self, x: Buffer, sources: np.ndarray, count: Count) -> Buffer:
        out = self.buffer(count, x.width)
        self.table.add(rowwise.gather, count.rows, 1, sources, x.floats, x.width, out.floats)
        return out

    def _gate(self, x: Buffer) -> Buffer:
        out = self.buffer(x.count, x.width // 2)
        self.table.add(rowwise.gate, x.count.rows, 1, x.floats, out.width, out.floats, out.staged)
        out.is_staged = True
        return out

    def _post(self, x: Buffer, start: int, stride: int) -> None:
        assert self._shared
        self.table.add(exchange.post, x.count.rows, 1, *self._shared, x.floats, x.width, start, stride)
        self.table.add(exchange.meet, np.ones(1, np.int64), 1, *self._shared[:3])

    def _add_for_heads(self, kernel: Kernel, blocks: Blocks, layer: int, *own: np.ndarray) -> None:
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
