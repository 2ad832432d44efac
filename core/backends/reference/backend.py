"""The reference back end: plain PyTorch in float32. It is slow and obvious, and the other back ends must match it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from heddle.core.backends.base import Batch, Capacity, FloatNormWeight, MatrixStacks, Sampled, float_copy, rope_tables
from heddle.core.backends.reference.attention import PagedAttention
from heddle.core.backends.reference.sampler import sample
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.build import model_of
from heddle.core.models.config import Activation, ModelConfig
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.weights.grouped import Weight, dequantized
from heddle.core.weights.source import Weights

ACTIVATE: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


class Affine(NamedTuple):
    """The reference back end's `Matrix`."""

    weights: torch.Tensor  # [matrix of the stack, outputs, inputs]
    bias: torch.Tensor | None
    activation: Activation | None
    gated: bool


class ReferenceBackend:
    """Implements both `Backend` and `Ops`."""

    arithmetic = "PyTorch in float32; a seed's text may vary with the batch"
    step_tokens = 512
    logit_rows = 64
    runs_ahead = False
    draft = None
    profiles_memory = False

    @staticmethod
    def page_bytes(config: ModelConfig) -> int:
        return 4 * config.page_values

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        capacity: Capacity,
        tokenizer_size: int,
        threads: int,
        group: ProcessGroup,
    ) -> None:
        torch.set_num_threads(threads)
        self._config = shard_of(config, group.rank, group.size).local_config(config)
        self._tokenizer_size = tokenizer_size
        self._group = group
        self._device = group.device
        self._matmul_count = 0
        self._rope_tables = rope_tables(config, capacity.context, self._device)
        self._attention = PagedAttention(self._config, capacity, self._device, torch.float32)
        self._model = model_of(config, weights, self, group)

    def allocate_cache(self, pages: int) -> None:
        self._attention.allocate_cache(pages)

    def forward(self, batch: Batch) -> None:
        self._attention.prepare(batch)
        self._batch = batch
        self._adapters = torch.tensor(batch.adapters, device=self._device)
        self._hidden = self._model.hidden()

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._model.logits(self._hidden[first : first + count])
        return self._logits

    def sample(self, requests: list[SampleRequest]) -> Callable[[], Sampled]:
        rows = zip(self._logits.cpu(), requests, strict=True)
        sampled = [sample(logits, request, self._tokenizer_size) for logits, request in rows]
        return lambda: sampled

    def progress(self) -> int:
        return self._matmul_count

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> Affine:
        weights = float_copy(torch.cat([dequantized(part) for part in parts]), self._device)
        if bias is not None:
            bias = float_copy(bias, self._device)
        return Affine(weights.unflatten(0, (count, -1)), bias, activation, gated=len(parts) == 2 * count)

    def norm_weight(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> FloatNormWeight:
        return FloatNormWeight.load(weight, bias, self._device)

    def embed(self, table: Affine, first: int, scale: float = 1.0, by_position: bool = False) -> torch.Tensor:
        ids = self._batch.position_ids if by_position else self._batch.tokens
        rows = torch.tensor(ids, device=self._device) - first
        in_shard = (rows >= 0) & (rows < table.weights.shape[1])
        return torch.where(in_shard[:, None], table.weights[0, rows * in_shard], 0) * scale

    def norm(self, x: torch.Tensor, weight: FloatNormWeight, add: torch.Tensor | None = None) -> torch.Tensor:
        if add is not None:
            x += add
        if weight.bias is None:
            return functional.rms_norm(x, weight.weight.shape, weight.weight, self._config.norm_eps)
        return functional.layer_norm(x, weight.weight.shape, *weight, self._config.norm_eps)

    def linear(
        self, x: torch.Tensor, matrix: Affine, adapters: MatrixStacks | None = None, index: int = 0
    ) -> torch.Tensor:
        self._matmul_count += 1
        product = functional.linear(x, matrix.weights[index], matrix.bias)
        if adapters and len(self._adapters):
            choices = self._adapters if len(x) == len(self._adapters) else self.logit_rows_of(self._adapters)
            self._add_routed(x, choices[:, None], torch.ones_like(x[:, :1]), adapters, product)
        if not matrix.activation:
            return product
        gate, up = product.chunk(2, -1) if matrix.gated else (product, 1)
        return ACTIVATE[matrix.activation](gate) * up

    def experts(self, x: torch.Tensor, scores: torch.Tensor, experts: MatrixStacks) -> torch.Tensor:
        assert self._config.experts
        routing_weights, choices = scores.softmax(1).topk(self._config.experts.top_k)
        if self._config.experts.normalized:
            routing_weights /= routing_weights.sum(1, keepdim=True)
        return self._add_routed(x, choices, routing_weights, experts, torch.zeros_like(x))

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, qk_norm: FloatNormWeight | None, key_offsets: FloatNormWeight | None
    ) -> torch.Tensor:
        config = self._config
        cos, sin = self._rope_tables[layer][self._attention.positions, None].unbind(2)

        def rotated(x: torch.Tensor, norm_half: int) -> torch.Tensor:
            if qk_norm:
                x = self.norm(x, FloatNormWeight(qk_norm.weight.chunk(2)[norm_half], None))
            low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)

        heads = qkv.unflatten(1, (-1, config.head_dim))
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], 1)
        keys = rotated(keys, 1)
        if key_offsets:
            keys -= key_offsets.weight.view(config.kv_heads, -1)
        self._attention.store(layer, keys, values)
        return rotated(queries, 0)

    def attend(self, queries: torch.Tensor, layer: int, only_logit_rows: bool = False) -> torch.Tensor:
        window = self._config.sliding_windows.get(layer)
        output = self._attention.attend(layer, queries, self._config.scale, window).flatten(1)
        return self.logit_rows_of(output) if only_logit_rows else output

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        self._group.all_reduce(x)
        return x

    def gather_shards(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        return self._group.gather_shards(x, widths)

    def logit_rows_of(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._batch.logit_indices]

    def _add_routed(
        self,
        x: torch.Tensor,
        choices: torch.Tensor,
        routing_weights: torch.Tensor,
        stacks: MatrixStacks,
        out: torch.Tensor,
    ) -> torch.Tensor:
        """Send each row through the matrices that it chose, and add the weighted results to `out`."""
        for index in choices[choices >= 0].unique().tolist():
            rows, columns = torch.where(choices == index)
            result = self.linear(self.linear(x[rows], stacks.first, index=index), stacks.second, index=index)
            out[rows] += routing_weights[rows, columns, None] * result
        return out
