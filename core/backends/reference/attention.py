"""A paged cache and attention over it, in plain PyTorch."""

import numpy as np
import torch
from torch.nn import functional

from heddle.core.backends.base import Batch, BlockTables, Capacity
from heddle.core.models.config import ModelConfig
from heddle.core.plan import PAGE_SIZE, pages_for


class PagedAttention:
    def __init__(self, shape: ModelConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self._page_shape = shape.cached_layers, PAGE_SIZE, 2, shape.kv_heads, shape.head_dim
        self._dtype = dtype
        self._tables, self._device, self._causal = BlockTables(capacity), device, not shape.pooler

    def allocate_cache(self, pages: int) -> None:
        self._cache = torch.empty(pages, *self._page_shape, device=self._device, dtype=self._dtype)

    def describe(self, batch: Batch) -> None:
        self._tables.extend(batch)
        self._spans, table = batch.spans, self._tables.pages
        positions = np.concatenate([np.arange(start, start + length) for _, start, length in batch.spans])
        slots = [span.slot for span in batch.spans for _ in range(span.length)]
        self.positions = torch.tensor(positions, device=self._device)
        self._pages = torch.tensor(table[slots, positions // PAGE_SIZE], device=self._device)
        self._own_pages = [
            torch.tensor(table[slot, : pages_for(start + length)], device=self._device)
            for slot, start, length in batch.spans
        ]

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Here as below, [row, head, dim]."""
        self._cache[self._pages, layer, self.positions % PAGE_SIZE] = torch.stack([keys, values], 1).to(
            self._cache.dtype
        )

    def attend(
        self, layer: int, queries: torch.Tensor, scale: float, window: int | None, cap: float | None = None
    ) -> torch.Tensor:
        """A `cap` bounds the scores softly."""
        mixed, each = [], queries.transpose(0, 1).split([span.length for span in self._spans], 1)
        for (_, start, length), pages, own in zip(self._spans, self._own_pages, each, strict=True):
            end = start + length
            keys, values = self._cache[pages, layer].flatten(0, 1)[:end].permute(1, 2, 0, 3)  # [head, position, dim]
            visible = torch.ones(length, end, dtype=torch.bool, device=self._device)
            visible = visible.tril(start).triu(start + 1 - (window or end)) if self._causal else visible
            if cap:
                share = len(own) // len(keys)
                scores = torch.tanh(own @ keys.repeat_interleave(share, 0).mT * scale / cap) * cap
                mixed.append(scores.masked_fill(~visible, -torch.inf).softmax(2) @ values.repeat_interleave(share, 0))
            else:
                batch = own[None], keys[None], values[None]
                mixed.append(functional.scaled_dot_product_attention(*batch, visible, scale=scale, enable_gqa=True)[0])
        return torch.cat(mixed, 1).transpose(0, 1)
