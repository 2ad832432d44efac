"""Weights made from nothing, so that a model's shape can be measured without its download."""

import zlib

import torch

from heddle.core.weights.source import Axis, extent_of


class RandomWeights:
    """They are the same on each rank and at each start, and keep activations near 1, as trained weights do."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # so that a tied model has one table

    def take(self, name: str, *axes: Axis) -> torch.Tensor:
        shape, part = extent_of(axes)
        source = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return tensor.normal_(float("norm" in name.lower()), spread, generator=source)[part]

    def finish(self) -> None:
        pass
