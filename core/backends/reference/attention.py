"""Attention over the paged KV cache, in plain PyTorch."""

import torch
from torch.nn import functional

from heddle.core.backends import images
from heddle.core.backends.base import Span
from heddle.core.backends.reference.cache import PagedCache
from heddle.core.models.config import AttentionConfig
from heddle.core.plan import PAGE_SIZE, pages_for


class PagedAttention:
    """Queries, keys, values and outputs are [row, head, dim]."""

    def __init__(self, cache: PagedCache, causal: bool = True) -> None:
        self._cache = cache
        self._causal = causal

    def store(self, layer: int, *entries: torch.Tensor) -> None:
        """Write the rows' keys and values, or in MLA only their keys, which hold the values too."""
        cache = self._cache
        rows = torch.stack(entries, 1).flatten(1)
        tables, pages = cache.keys_and_values(layer, rows.shape[1])
        row_pages = tables[cache.slots, cache.page_indices].to(pages.device)
        pages[row_pages, cache.positions % PAGE_SIZE] = rows.to(pages.dtype)

    def attend(
        self, layer: int, config: AttentionConfig, queries: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        sides = 1 if config.latent else 2
        tables, pages = self._cache.keys_and_values(layer, sides * config.kv_heads * config.head_dim)
        spans = self._cache.batch.spans
        lengths = [span.length for span in spans]
        queries_by_span = queries.transpose(0, 1).split(lengths, 1)
        two_way_ends = torch.from_numpy(images.two_way_ends(self._cache.batch) * config.two_way_images).split(lengths)
        outputs = []
        for span, span_queries, ends in zip(spans, queries_by_span, two_way_ends, strict=True):
            end = span.start + span.length
            first = max(0, span.start + 1 - (config.window or end)) // PAGE_SIZE * PAGE_SIZE
            own_pages = tables[span.slot, first // PAGE_SIZE : pages_for(end)].to(pages.device)
            context = pages[own_pages].flatten(0, 1)[: end - first].unflatten(1, (sides, config.kv_heads, -1))
            keys = context[:, 0].transpose(0, 1)
            values = context[:, -1, :, -config.value_dim :].transpose(0, 1)
            visible = self._visible(span, config.window, ends.to(pages.device))[:, first:]
            outputs.append(_attention(span_queries, keys, values, visible, config.scale, sinks, config.soft_cap))
        return torch.cat(outputs, 1).transpose(0, 1)

    def _visible(self, span: Span, window: int | None, two_way_ends: torch.Tensor) -> torch.Tensor:
        """The attention mask, [query, key]."""
        end = span.start + span.length
        device = two_way_ends.device
        visible = torch.ones(span.length, end, dtype=torch.bool, device=device)
        if not self._causal:
            return visible
        visible = visible.tril(span.start) | (torch.arange(end, device=device) < two_way_ends[:, None])
        return visible.triu(span.start + 1 - (window or end))


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None,
    softcap: float | None,
) -> torch.Tensor:
    """Grouped-query attention within one sequence, on tensors of [head, position, dim]."""
    if not softcap and sinks is None:
        batch = queries[None], keys[None], values[None]
        return functional.scaled_dot_product_attention(*batch, visible, scale=scale, enable_gqa=True)[0]
    queries_per_kv = len(queries) // len(keys)
    scores = queries @ keys.repeat_interleave(queries_per_kv, 0).mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(visible), 1)], 2)
    weights = scores.softmax(2)[..., : keys.shape[1]].to(values.dtype)  # a 16-bit model may keep its sinks in float32
    return weights @ values.repeat_interleave(queries_per_kv, 0)
