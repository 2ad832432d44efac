"""The reference back end: plain PyTorch in float32. It is slow and obvious, and the other back ends must match it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from heddle.core.backends.base import Batch, Capacity, MatrixStacks, Sampled, rotary_tables
from heddle.core.backends.reference.attention import PagedAttention
from heddle.core.backends.reference.sampler import sample
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.build import model_of
from heddle.core.models.config import Activation, ModelConfig
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.weights.grouped import Weight, widened
from heddle.core.weights.source import Weights

ACTIVATE: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


class Affine(NamedTuple):
    weights: torch.Tensor  # [matrix of the stack, outputs, inputs]
    bias: torch.Tensor | None
    activation: Activation | None
    gated: bool


class NormWeight(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


class ReferenceBackend:
    arithmetic = "PyTorch in float32; a seed's text may vary with the batch"
    step_tokens, logit_rows, runs_ahead, draft = 512, 64, False, None
    profiles_memory = False

    @staticmethod
    def page_bytes(shape: ModelConfig) -> int:
        return 4 * shape.page_values

    def __init__(
        self,
        shape: ModelConfig,
        weights: Weights,
        capacity: Capacity,
        tokenizer_size: int,
        threads: int,
        group: ProcessGroup,
    ) -> None:
        torch.set_num_threads(threads)
        self._shape = own = shard_of(shape, group.rank, group.size).shape(shape)
        self._tokenizer_size, self._group, self._device, self._products = tokenizer_size, group, group.device, 0
        self._rotary = rotary_tables(shape, capacity.context, self._device)
        self._paged = PagedAttention(own, capacity, self._device, torch.float32)
        self._model = model_of(shape, weights, self, group)

    def allocate_cache(self, pages: int) -> None:
        self._paged.allocate_cache(pages)

    def forward(self, batch: Batch) -> None:
        self._paged.describe(batch)
        self._batch, self._adapters = batch, torch.tensor(batch.adapters, device=self._device)
        self._hidden = self._model.hidden()

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._model.logits(self._hidden[first : first + count])
        return self._logits

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        drawn = [sample(row, draw, self._tokenizer_size) for row, draw in zip(self._logits.cpu(), draws, strict=True)]
        return lambda: drawn

    def progress(self) -> int:
        return self._products

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Affine:
        weights, bias = self.gain(torch.cat([widened(part) for part in parts]), bias)
        return Affine(weights.unflatten(0, (count, -1)), bias, activation, len(parts) == 2 * count)

    def gain(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> NormWeight:
        weight = weight.to(self._device, torch.float32, copy=True)
        return NormWeight(weight, None if bias is None else bias.to(weight, copy=True))

    def embed(self, table: Affine, first: int, scale: float = 1.0, by_place: bool = False) -> torch.Tensor:
        rows = torch.tensor(self._batch.places if by_place else self._batch.tokens, device=self._device) - first
        held = (rows >= 0) & (rows < table.weights.shape[1])
        return torch.where(held[:, None], table.weights[0, rows * held], 0) * scale

    def norm(self, x: torch.Tensor, gain: NormWeight, add: torch.Tensor | None = None) -> torch.Tensor:
        if add is not None:
            x += add
        if gain.bias is None:
            return functional.rms_norm(x, gain.weight.shape, gain.weight, self._shape.norm_eps)
        return functional.layer_norm(x, gain.weight.shape, *gain, self._shape.norm_eps)

    def linear(
        self, x: torch.Tensor, matrix: Affine, adapters: MatrixStacks | None = None, index: int = 0
    ) -> torch.Tensor:
        self._products += 1
        product = functional.linear(x, matrix.weights[index], matrix.bias)
        if adapters and len(self._adapters):
            choices = self._adapters if len(x) == len(self._adapters) else self.logit_rows_of(self._adapters)
            self._mix(x, choices[:, None], torch.ones_like(x[:, :1]), adapters, product)
        if not matrix.activation:
            return product
        gate, up = product.chunk(2, -1) if matrix.gated else (product, 1)
        return ACTIVATE[matrix.activation](gate) * up

    def experts(self, x: torch.Tensor, scores: torch.Tensor, experts: MatrixStacks) -> torch.Tensor:
        assert self._shape.experts
        shares, choices = scores.softmax(1).topk(self._shape.experts.chosen)
        if self._shape.experts.normalized:
            shares /= shares.sum(1, keepdim=True)
        return self._mix(x, choices, shares, experts, torch.zeros_like(x))

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, gains: NormWeight | None = None) -> torch.Tensor:
        shape = self._shape
        cos, sin = self._rotary[layer][self._paged.positions, None].unbind(2)

        def rotated(x: torch.Tensor, which: int) -> torch.Tensor:
            x = self.norm(x, NormWeight(gains.weight.chunk(2)[which], None)) if gains else x
            low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)

        heads = qkv.unflatten(1, (-1, shape.head_dim))
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        self._paged.store(layer, rotated(keys, 1), values)
        return rotated(queries, 0)

    def attend(self, queries: torch.Tensor, layer: int, only_logit_rows: bool = False) -> torch.Tensor:
        mixed = self._paged.attend(layer, queries, self._shape.scale, self._shape.windows.get(layer)).flatten(1)
        return self.logit_rows_of(mixed) if only_logit_rows else mixed

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self._group.all_reduce(x)
        return x

    def join(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.join(x, widths)

    def logit_rows_of(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._batch.logit_indices]

    def _mix(
        self, x: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor, mixture: MatrixStacks, out: torch.Tensor
    ) -> torch.Tensor:
        for index in choices[choices >= 0].unique().tolist():
            rows, turns = torch.where(choices == index)
            result = self.linear(self.linear(x[rows], mixture.first, index=index), mixture.second, index=index)
            out[rows] += shares[rows, turns, None] * result
        return out
