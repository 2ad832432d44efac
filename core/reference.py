"""The reference back end: plain PyTorch in float32. It is slow and obvious, and the other back ends must match it."""

import numpy as np
import torch
from torch.nn import functional

from heddle.core.architecture import Architecture
from heddle.core.backend import Batch, Capacity, Reducer, rotary_table
from heddle.core.checkpoint import Checkpoint
from heddle.core.llama import Llama
from heddle.core.plan import PAGE, Score, pages_for
from heddle.core.sampling import COLDEST, Draw, noise_bits

Affine = tuple[torch.Tensor, torch.Tensor | None]


class ReferenceBackend:
    arithmetic = "PyTorch in float32; a seed's text may vary with the batch"

    @staticmethod
    def page_bytes(shape: Architecture) -> int:
        return shape.layers * 2 * PAGE * shape.kv_heads * shape.head_dim * 4

    def __init__(
        self,
        shape: Architecture,
        checkpoint: Checkpoint,
        capacity: Capacity,
        drawable: int,
        threads: int,
        reducer: Reducer | None = None,
    ) -> None:
        torch.set_num_threads(threads)
        self._shape, self._drawable, self._reducer = shape, drawable, reducer
        self._rotary = rotary_table(shape, capacity.context)
        self._cache = torch.empty(capacity.pages, shape.layers, PAGE, 2, shape.kv_heads, shape.head_dim)
        self._products = 0
        self.page_tables = np.zeros((capacity.slots, pages_for(capacity.context)), np.int64)
        self._model = Llama(shape, checkpoint, self)

    def forward(self, batch: Batch) -> None:
        self._batch = batch
        self._positions = torch.cat([torch.arange(start, start + length) for _, start, length in batch.spans])
        slots = torch.tensor([span.slot for span in batch.spans for _ in range(span.length)])
        self._pages = torch.from_numpy(self.page_tables)[slots, self._positions // PAGE]
        self._hidden = self._model.hidden()

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._model.logits(self._hidden[first : first + count])
        return self._logits

    def sample(self, draws: list[Draw]) -> list[tuple[int, Score | None]]:
        return [sample(row, draw, self._drawable) for row, draw in zip(self._logits, draws, strict=True)]

    def progress(self) -> int:
        return self._products

    def matrix(self, parts: list[torch.Tensor], bias: torch.Tensor | None = None) -> Affine:
        return torch.cat(parts).float(), None if bias is None else bias.float()

    def gain(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(torch.float32, copy=True)

    def embed(self, table: Affine) -> torch.Tensor:
        return table[0][self._batch.tokens]

    def norm(self, x: torch.Tensor, gain: torch.Tensor, eps: float, add: torch.Tensor | None = None) -> torch.Tensor:
        if add is not None:
            x += add
        return functional.rms_norm(x, gain.shape, gain, eps)

    def linear(self, x: torch.Tensor, matrix: Affine) -> torch.Tensor:
        self._products += 1
        return functional.linear(x, *matrix)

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
            pages = torch.from_numpy(self.page_tables[slot, : pages_for(end)])
            keys, values = self._cache[pages, layer].flatten(0, 1)[:end].permute(1, 2, 0, 3)  # [head, position, dim]
            visible = torch.arange(end) <= torch.arange(start, end)[:, None]
            heads = functional.scaled_dot_product_attention(
                own.transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
            )
            mixed.append(heads.transpose(0, 1).flatten(1))
        return self.wanted(torch.cat(mixed)) if only_wanted else torch.cat(mixed)

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    def reduce(self, x: torch.Tensor) -> torch.Tensor:
        if self._reducer:
            self._reducer(x)
        return x

    def wanted(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._batch.wanted]


def sample(logits: torch.Tensor, draw: Draw, drawable: int) -> tuple[int, Score | None]:
    """Draw one of the first `drawable` tokens from a row of logits."""
    if not logits.isfinite().all():
        return -1, None
    token = draw.forced if draw.forced >= 0 else _choose(logits.numpy().copy(), draw, drawable)
    if draw.sampling.logprobs is None:
        return token, None
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs[:drawable].topk(min(draw.sampling.logprobs, drawable))
    return token, Score(logprobs[token].item(), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def _choose(logits: np.ndarray, draw: Draw, drawable: int) -> int:
    sampling, edits = draw.sampling, draw.edits
    biased = logits[edits["token"]] + edits["bias"]
    repeated = np.where(biased > 0, biased / edits["repetition"], biased * edits["repetition"])
    logits[edits["token"]] = repeated - edits["penalty"]
    logits = logits[:drawable]
    if logits.max() == -np.inf:
        return -1
    if sampling.temperature < COLDEST:
        return int(logits.argmax())
    scaled = (logits.astype(np.float64) - logits.max()) / sampling.temperature
    best = np.sort(scaled)[::-1][: sampling.top_k or None]
    shares = np.exp(best) / np.exp(best).sum()
    best = best[: np.searchsorted(shares.cumsum(), sampling.top_p) + 1]
    kept = (scaled >= best[-1]) & (np.exp(scaled) >= sampling.min_p)
    even = (noise_bits(np.arange(len(logits), dtype=np.uint32), *draw.key) + 0.5) / 2**32
    return int(np.where(kept, scaled - np.log(-np.log1p(-even)), -np.inf).argmax())
