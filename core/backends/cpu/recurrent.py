"""Lays out the recurrent layers' weights and spans for `recurrent_kernel.py`, and records their kernel calls."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from heddle.core.backends.base import MAX_KEPT_INPUTS, Batch, Capacity, RecurrentWeights
from heddle.core.backends.cpu import recurrent_kernel as kernels
from heddle.core.backends.cpu.buffers import Buffer, BufferPool
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.packing import Packer
from heddle.core.backends.cpu.vectors import LANES
from heddle.core.cache_layout import PageLayout
from heddle.core.models.config import LinearAttentionConfig, RecurrentConfig, ShortConvConfig
from heddle.core.plan import SNAPSHOT, STATE


class _Heads(NamedTuple):
    """A layer as the scan sees it. A short convolution's heads have no keys, and so no matrix."""

    number: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def of(cls, config: RecurrentConfig) -> "_Heads":
        if isinstance(config, ShortConvConfig):
            return cls(-(-config.channels // kernels.SHORT_CONV_HEAD), 0, kernels.SHORT_CONV_HEAD, config.conv_width)
        return cls(config.value_heads, config.key_dim, config.value_dim, config.conv_width)

    @property
    def state_words(self) -> int:
        return kernels.state_words(self.key_dim, self.value_dim, self.taps)


class PackedRecurrence(NamedTuple):
    """The CPU back end's `RecurrentLayer`."""

    fields: np.ndarray  # one `recurrent_kernel.LAYER`
    weights: np.ndarray  # [head, word]
    norm: np.ndarray | None


def piece_words(config: RecurrentConfig) -> int:
    heads = _Heads.of(config)
    return heads.number // config.state_pieces * heads.state_words


class _Rings:
    """The rings of kept inputs. A slot has one only while its state lags, so they take memory only for such slots."""

    def __init__(self, words: int) -> None:
        self._words = words
        self._arena = Arena(huge_pages=False)
        self._free: list[np.ndarray] = []
        self._held: dict[int, np.ndarray] = {}

    def address(self, slot: int) -> int:
        if slot not in self._held:
            self._held[slot] = self._free.pop() if self._free else self._arena.zeros((self._words,), np.float32)
        return self._held[slot].ctypes.data

    def release(self, slot: int) -> None:
        if slot in self._held:
            self._free.append(self._held.pop(slot))


class RecurrentOps:
    def __init__(
        self,
        capacity: Capacity,
        layout: PageLayout,
        block_tables: np.ndarray,
        buffers: BufferPool,
        packer: Packer,
        threads: int,
        norm_eps: float,
    ) -> None:
        self._layout = layout
        self._block_tables = block_tables
        self._buffers = buffers
        self._threads = threads
        self._norm_eps = norm_eps
        self._arena = Arena()
        self._span_count = np.zeros(1, np.int64)
        self._spans = np.zeros(capacity.slots, kernels.SPAN)
        self._kept_count = np.zeros(1, np.int64)
        self._kept = np.zeros((capacity.rows, 3), np.int64)  # as `keep_inputs` reads it
        self._rings: _Rings | None = None  # set by the first recurrent layer, if the model has any

    def use_cache(self, cache: np.ndarray) -> None:
        self._cache = cache

    def prepare(self, batch: Batch) -> None:
        if not self._rings:
            return
        spans = []
        kept = []
        caught_up = []
        first_row = 0
        for span in batch.spans:
            begin, end, snapshot = batch.state_update(span)
            stop = span.start + span.length
            ring = self._rings.address(span.slot) if begin < span.start or end < stop else 0
            table_start = span.slot * self._block_tables.shape[2]
            spans.append((first_row, span.start, stop, begin, end, snapshot, table_start, ring))
            kept += [(first_row + at - span.start, at, ring) for at in range(max(end, span.start), stop)]
            if end == stop:
                caught_up.append(span.slot)
            first_row += span.length
        for slot in caught_up:  # only now, since this step still reads their rings
            self._rings.release(slot)
        self._span_count[0] = len(spans)
        self._spans[: len(spans)] = spans
        self._kept_count[0] = len(kept)
        if kept:
            self._kept[: len(kept)] = kept

    def load(self, config: RecurrentConfig, layer: int, weights: RecurrentWeights) -> PackedRecurrence:
        fields = self._layer_fields(config, layer)
        norm = None if weights.norm is None else self._stored(functional.pad(weights.norm, (0, LANES)))
        return PackedRecurrence(fields, self._stored(_head_weights(config, weights)), norm)

    def linear_attention(self, table: CallTable, qkvz: Buffer, steps: Buffer, layer: PackedRecurrence) -> Buffer:
        out = self._scan(table, qkvz, steps, layer)
        table.add(kernels.gated_norm, out.count.rows, 1, layer.fields, qkvz.floats, layer.norm, out.floats)
        return out

    def short_conv(self, table: CallTable, bcx: Buffer, layer: PackedRecurrence) -> Buffer:
        return self._scan(table, bcx, None, layer)

    def _scan(self, table: CallTable, inputs: Buffer, steps: Buffer | None, layer: PackedRecurrence) -> Buffer:
        if not self._rings:
            self._allocate(layer.fields)
        out = self._buffers.take(inputs.count, int(layer.fields["out_width"]))
        rows = inputs.floats, steps.floats if steps else None
        spans = self._span_count, self._spans
        states = self._block_tables[STATE], self._block_tables[SNAPSHOT], self._cache, self._zeros
        arguments = layer.fields, *spans, *states, layer.weights, *rows, self._scratch, out.floats
        table.add(kernels.scan, self._span_count, len(layer.weights), *arguments)
        # After the scan, which may still need what these rows replace in their rings.
        table.add(kernels.keep_inputs, self._kept_count, 1, layer.fields, self._kept, *rows)
        return out

    def _allocate(self, fields: np.ndarray) -> None:
        """All of a model's recurrent layers have one config, so they share these."""
        sizes = [int(fields[name]) for name in ("key_dim", "value_dim", "taps")]
        self._rings = _Rings(len(self._layout.first_pieces) * MAX_KEPT_INPUTS * int(fields["kept_words"]))
        self._zeros = self._arena.zeros((kernels.state_words(*sizes),), np.float32)
        self._scratch = self._arena.zeros((self._threads, kernels.scratch_words(*sizes)), np.float32)

    def _layer_fields(self, config: RecurrentConfig, layer: int) -> np.ndarray:
        heads = _Heads.of(config)
        layout = self._layout
        fields = np.zeros((), kernels.LAYER)
        fields["heads"], fields["key_dim"], fields["value_dim"], fields["taps"] = heads
        if isinstance(config, LinearAttentionConfig):
            is_delta = config.rule == "gated_delta"
            fields["rule"] = kernels.GATED_DELTA if is_delta else kernels.MAMBA2
            fields["key_heads"] = config.key_heads
            fields["out_width"] = config.value_heads * config.value_dim
            fields["mixed_width"] = 2 * config.key_heads * config.key_dim + fields["out_width"]
            fields["input_width"] = fields["mixed_width"] + fields["out_width"]
            fields["step_width"] = config.value_heads * (2 if is_delta else 1)
            fields["min_step"], fields["max_step"] = config.step_limits
            fields["norm_eps"] = self._norm_eps
        else:
            fields["rule"] = kernels.SHORT_CONV
            fields["out_width"] = config.channels
            fields["mixed_width"] = fields["input_width"] = 3 * config.channels
        fields["first_piece"] = layout.first_pieces[layer]
        fields["heads_per_piece"] = heads.number // config.state_pieces
        fields["pieces_per_page"] = layout.pieces_per_page
        fields["piece_words"] = layout.piece_size
        fields["page_words"] = layout.size
        fields["kept_words"] = row_words(int(fields["mixed_width"] + fields["step_width"]))
        fields["ring_offset"] = list(layout.first_pieces).index(layer) * MAX_KEPT_INPUTS * fields["kept_words"]
        return fields

    def _stored(self, tensor: torch.Tensor) -> np.ndarray:
        array = self._arena.zeros(tuple(tensor.shape), np.float32)
        array[:] = tensor.numpy()
        return array


def _head_weights(config: RecurrentConfig, weights: RecurrentWeights) -> torch.Tensor:
    """[head, word]. Each value head has its own copy of the taps of its query and its key."""
    heads = _Heads.of(config)
    bias = torch.zeros(len(weights.conv)) if weights.conv_bias is None else weights.conv_bias
    rows = torch.cat([weights.conv.T, bias[None]])  # [tap, channel]
    if isinstance(config, LinearAttentionConfig):
        key_width = config.key_heads * config.key_dim
        *queries_and_keys, values = rows.tensor_split([key_width, 2 * key_width], 1)
        parts = [_by_head(part, config.key_heads, kernels.key_words(config.key_dim)) for part in queries_and_keys]
        parts = [part.repeat_interleave(heads.number // config.key_heads, 0) for part in parts]
        taps = torch.cat([*parts, _by_head(values, heads.number, kernels.value_words(config.value_dim))], 2)
    else:
        rows = functional.pad(rows, (0, heads.number * heads.value_dim - config.channels))
        taps = _by_head(rows, heads.number, heads.value_dim)
    numbers = torch.zeros(heads.number, LANES)
    places = {kernels.DECAY_RATE: weights.decay_rate, kernels.STEP_BIAS: weights.step_bias, kernels.SKIP: weights.skip}
    for place, vector in places.items():
        if vector is not None:
            numbers[:, place] = vector
    return torch.cat([taps.flatten(1), numbers], 1)


def _by_head(rows: torch.Tensor, heads: int, words: int) -> torch.Tensor:
    """[tap, channel] as [head, tap, word], padded with zeros."""
    split = rows.unflatten(1, (heads, -1)).transpose(0, 1)
    return functional.pad(split, (0, words - split.shape[2]))
