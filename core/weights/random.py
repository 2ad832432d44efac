"""Random weights, so that a model's speed can be measured without downloading it."""

import zlib

import torch

from heddle.core.weights.source import Axis, full_shape, shard_slice


class RandomWeights:
    """They are the same on each rank and at each start, and keep activations near 1, as trained weights do."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # so that a tied model has one table

    def take(self, name: str, *axes: Axis) -> torch.Tensor:
        shape = full_shape(axes)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if "norm" in name.lower() else 0.0
        std = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(mean, std, generator=generator)
        return tensor[tuple(map(shard_slice, axes))]

    def largest(self) -> float:
        return 2.0

    def finish(self) -> None:
        pass
