"""Random weights, so that a model's speed can be measured without downloading it."""

import re
import zlib

import torch

from heddle.core.models.config import ModelConfig
from heddle.core.weights.source import Axis, full_shape, shard_slice

_FACTORS = "layer_scalar", "router.scale", "per_expert_scale"
_KEY_NORM = re.compile(r"model\.layers\.(\d+)\.self_attn\.k_norm\.weight")


class RandomWeights:
    """They are the same on each rank and at each start, and keep activations near 1, as trained weights do."""

    def __init__(self, device: torch.device, config: ModelConfig | None = None) -> None:
        """Without the `config`, each norm's weights are near 1, whatever the family adds to them."""
        self._device = device
        self._norm_offset = config.norm_weight_offset if config else 0.0
        self._attention_layers = config.attention_layers if config else {}

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # so that a tied model has one table

    def take(self, name: str, *axes: Axis) -> torch.Tensor:
        shape = full_shape(axes)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, std = (0.0, shape[1] ** -0.5) if len(shape) == 2 else self._mean_and_std(name)
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(mean, std, generator=generator)
        return tensor[tuple(map(shard_slice, axes))]

    def largest(self) -> float:
        return 2.0

    def finish(self) -> None:
        pass

    def _mean_and_std(self, name: str) -> tuple[float, float]:
        """Of a tensor that is no matrix."""
        if name.endswith(_FACTORS):
            return 1.0, 0.05
        if name.endswith(("gate.bias", "e_score_correction_bias")):
            return 0.0, 0.002  # more would send most tokens to the same few experts, which is faster
        if "norm" not in name.lower():
            return 0.0, 0.2
        gain = 1.0
        if found := _KEY_NORM.fullmatch(name):  # Gemma 4 leaves the scaling of its scores to this norm
            attention = self._attention_layers.get(int(found[1]))
            gain = attention.head_dim**-0.5 / attention.scale if attention else 1.0
        offset = 0.0 if ".linear_attn." in name else self._norm_offset
        return gain - offset, 0.2 * gain
