"""The reference back end: plain PyTorch in float32. It is slow and obvious, and the other back ends must match it."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from heddle.core.architecture import Architecture
from heddle.core.backend import Batch, Capacity, Drawn, PageTables, rotary_table
from heddle.core.checkpoint import Weights
from heddle.core.group import Group
from heddle.core.llama import Llama
from heddle.core.plan import PAGE, pages_for
from heddle.core.reference_sampler import sample
from heddle.core.sampling import Draw
from heddle.core.shard import shard_of

Affine = tuple[torch.Tensor, torch.Tensor | None, bool]  # weights, bias, and whether it is gated


class ReferenceBackend:
    arithmetic = "PyTorch in float32; a seed's text may vary with the batch"
    step_tokens, logit_rows, runs_ahead = 512, 64, False

    @staticmethod
    def page_bytes(shape: Architecture) -> int:
        return shape.layers * 2 * PAGE * shape.kv_heads * shape.head_dim * 4

    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        capacity: Capacity,
        drawable: int,
        threads: int,
        group: Group,
    ) -> None:
        torch.set_num_threads(threads)
        self._shape = own = shard_of(shape, group.rank, group.size).shape(shape)
        self._drawable, self._group, self._device = drawable, group, group.device
        self._rotary = rotary_table(shape, capacity.context).to(self._device)
        self._cache = torch.empty(capacity.pages, own.layers, PAGE, 2, own.kv_heads, own.head_dim, device=self._device)
        self._tables, self._products = PageTables(capacity), 0
        self._model = Llama(shape, weights, self, group.rank, group.size)

    def forward(self, batch: Batch) -> None:
        self._tables.extend(batch)
        self._batch = batch
        positions = np.concatenate([np.arange(start, start + length) for _, start, length in batch.spans])
        slots = [span.slot for span in batch.spans for _ in range(span.length)]
        self._positions = torch.tensor(positions, device=self._device)
        self._pages = torch.tensor(self._tables.pages[slots, positions // PAGE], device=self._device)
        self._hidden = self._model.hidden()

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._model.logits(self._hidden[first : first + count])
        return self._logits

    def sample(self, draws: list[Draw]) -> Callable[[], Drawn]:
        drawn = [sample(row, draw, self._drawable) for row, draw in zip(self._logits.cpu(), draws, strict=True)]
        return lambda: drawn

    def progress(self) -> int:
        return self._products

    def matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False) -> Affine:
        return self.gain(torch.cat(parts)), None if bias is None else self.gain(bias), gated

    def gain(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self._device, torch.float32, copy=True)

    def embed(self, table: Affine, first: int) -> torch.Tensor:
        rows = torch.tensor(self._batch.tokens, device=self._device) - first
        held = (rows >= 0) & (rows < len(table[0]))
        return torch.where(held[:, None], table[0][rows * held], 0)

    def norm(self, x: torch.Tensor, gain: torch.Tensor, eps: float, add: torch.Tensor | None = None) -> torch.Tensor:
        if add is not None:
            x += add
        return functional.rms_norm(x, gain.shape, gain, eps)

    def linear(self, x: torch.Tensor, matrix: Affine) -> torch.Tensor:
        self._products += 1
        weights, bias, gated = matrix
        product = functional.linear(x, weights, bias)
        if gated:
            gate, up = product.chunk(2, -1)
            return functional.silu(gate) * up
        return product

    def rotate_and_store(self, qkv: torch.Tensor, layer: int) -> torch.Tensor:
        shape = self._shape
        cos, sin = self._rotary[self._positions, None].unbind(2)

        def rotated(x: torch.Tensor) -> torch.Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        heads = qkv.unflatten(1, (-1, shape.head_dim))
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        self._cache[self._pages, layer, self._positions % PAGE] = torch.stack([rotated(keys), values], 1)
        return rotated(queries)

    def attend(self, queries: torch.Tensor, layer: int, scale: float, only_wanted: bool = False) -> torch.Tensor:
        spans, mixed = self._batch.spans, []
        for (slot, start, length), own in zip(spans, queries.split([span.length for span in spans]), strict=True):
            end = start + length
            pages = torch.tensor(self._tables.pages[slot, : pages_for(end)], device=self._device)
            keys, values = self._cache[pages, layer].flatten(0, 1)[:end].permute(1, 2, 0, 3)  # [head, position, dim]
            visible = torch.ones(length, end, dtype=torch.bool, device=self._device).tril(start)
            heads = functional.scaled_dot_product_attention(
                own.transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
            )
            mixed.append(heads.transpose(0, 1).flatten(1))
        return self.wanted(torch.cat(mixed)) if only_wanted else torch.cat(mixed)

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        self._group.add_up(x)
        return x

    def join(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.join(x, widths)

    def wanted(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._batch.wanted]
