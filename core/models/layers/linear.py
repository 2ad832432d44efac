"""Takes in one rank's matrices. A block's first is cut by outputs and its last by inputs, so one sum ends the block."""

from typing import NamedTuple

import torch

from heddle.core.backends.base import Matrix, MatrixStacks, Ops
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.config import Activation, ModelConfig
from heddle.core.weights.source import Axis, Cut, Weights


class Linear(NamedTuple):
    matrix: Matrix
    adapters: MatrixStacks | None


class ParallelLayers:
    def __init__(self, shape: ModelConfig, weights: Weights, ops: Ops, rank: int, ranks: int) -> None:
        self._weights, self._ops, self._rank, self._hidden = weights, ops, rank, shape.hidden
        shard = shard_of(shape, rank, ranks)
        self.queries = Cut(shape.heads, shard.heads, shape.head_dim)
        self.keys = Cut(shape.kv_heads, shard.kv_heads, shape.head_dim)
        self.inner, self.expert_inner = Cut(shape.inner, shard.inner), Cut(shape.expert_inner, shard.expert_inner)
        self.tokens = Cut(shape.vocab_size, shard.vocab_size)

    def first(self, outputs: dict[str, Axis], biased: bool, activation: Activation | None = None) -> Linear:
        biases = [self._weights.exact(f"{module}.bias", axis) for module, axis in outputs.items() if biased]
        return self._linear(outputs, self._hidden, torch.cat(biases) if biased else None, activation)

    def last(self, module: str, inputs: Cut, biased: bool) -> Linear:
        bias = self._weights.exact(f"{module}.bias", self._hidden) if biased else None
        return self._linear({module: self._hidden}, inputs, None if self._rank else bias, None)

    def _linear(
        self, outputs: dict[str, Axis], inputs: Axis, bias: torch.Tensor | None, activation: Activation | None
    ) -> Linear:
        ops, parts = self._ops, [self._weights.matrix(module, axis, inputs) for module, axis in outputs.items()]
        matrix = ops.matrix(parts, bias, activation)
        if not (changes := self._weights.changes(outputs, inputs)):
            return Linear(matrix, None)
        return Linear(matrix, MatrixStacks(*(ops.matrix(stack, count=len(stack)) for stack in changes)))
