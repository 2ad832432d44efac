"""A paged KV cache and attention over it, in plain PyTorch."""

import numpy as np
import torch
from torch.nn import functional

from heddle.core.backends.base import Batch, BlockTables, Capacity, Span
from heddle.core.models.config import ModelConfig
from heddle.core.plan import PAGE_SIZE, pages_for


class PagedAttention:
    """Queries, keys, values and outputs are [row, head, dim]."""

    def __init__(self, config: ModelConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self._page_shape = config.cached_layers, PAGE_SIZE, 2, config.kv_heads, config.head_dim
        self._block_tables = BlockTables(capacity)
        self._device = device
        self._dtype = dtype
        self._causal = not config.pooler

    def allocate_cache(self, pages: int) -> None:
        self._cache = torch.empty(pages, *self._page_shape, device=self._device, dtype=self._dtype)

    def prepare(self, batch: Batch) -> None:
        """Work out each row's position and page, and the pages that each span attends to."""
        self._block_tables.extend(batch)
        tables = self._block_tables.pages
        positions = np.concatenate([np.arange(start, start + length) for _, start, length in batch.spans])
        slots = [span.slot for span in batch.spans for _ in range(span.length)]
        self.positions = torch.tensor(positions, device=self._device)
        self._spans = batch.spans
        self._row_pages = torch.tensor(tables[slots, positions // PAGE_SIZE], device=self._device)
        self._span_pages = [
            torch.tensor(tables[slot, : pages_for(start + length)], device=self._device)
            for slot, start, length in batch.spans
        ]

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        entries = torch.stack([keys, values], 1).to(self._dtype)
        self._cache[self._row_pages, layer, self.positions % PAGE_SIZE] = entries

    def attend(
        self, layer: int, queries: torch.Tensor, scale: float, window: int | None, softcap: float | None = None
    ) -> torch.Tensor:
        outputs = []
        queries_by_span = queries.transpose(0, 1).split([span.length for span in self._spans], 1)
        for span, pages, span_queries in zip(self._spans, self._span_pages, queries_by_span, strict=True):
            context = self._cache[pages, layer].flatten(0, 1)[: span.start + span.length]
            keys, values = context.permute(1, 2, 0, 3)
            outputs.append(_attention(span_queries, keys, values, self._visible(span, window), scale, softcap))
        return torch.cat(outputs, 1).transpose(0, 1)

    def _visible(self, span: Span, window: int | None) -> torch.Tensor:
        """The attention mask, [query, key]."""
        end = span.start + span.length
        visible = torch.ones(span.length, end, dtype=torch.bool, device=self._device)
        if not self._causal:
            return visible
        return visible.tril(span.start).triu(span.start + 1 - (window or end))


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    """Grouped-query attention within one sequence, on tensors of [head, position, dim]."""
    if not softcap:
        batch = queries[None], keys[None], values[None]
        return functional.scaled_dot_product_attention(*batch, visible, scale=scale, enable_gqa=True)[0]
    queries_per_kv = len(queries) // len(keys)
    scores = torch.tanh(queries @ keys.repeat_interleave(queries_per_kv, 0).mT * scale / softcap) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(2) @ values.repeat_interleave(queries_per_kv, 0)
