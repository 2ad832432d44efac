"""The mixers that keep one state for each sequence: Gated DeltaNet, Mamba2 and the short convolution.

A family splits its checkpoint's fused tensors into the parts that are named here, since each is sharded on its own.
"""

import torch

from heddle.core.backends.base import RecurrentWeights, Rows
from heddle.core.distributed.sharding import local_mixer
from heddle.core.models.config import LinearAttentionConfig, ShortConvConfig
from heddle.core.models.layers.context import LoadContext
from heddle.core.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from heddle.core.weights.source import Axis, ShardedAxis


class LinearAttention:
    """Each rank holds some of the value heads, and the key heads that those use."""

    def __init__(self, context: LoadContext, name: str, index: int, config: LinearAttentionConfig) -> None:
        self._ops = context.ops
        self._gives_logit_rows = index == context.last_cached_layer
        value_axis, key_axis = context.head_axes(config.value_heads, config.value_dim, config.key_heads, config.key_dim)
        head_axis = ShardedAxis(config.value_heads, value_axis.shard)
        is_mamba = config.rule == "mamba2"
        axes = {"q": key_axis, "k": key_axis, "v": value_axis}
        qkvz: dict[str, Axis] = {f"{name}.{part}_proj": axis for part, axis in (axes | {"z": value_axis}).items()}
        self.qkvz_proj = ColumnParallelLinear(context, qkvz, config.bias)
        # Quantized checkpoints keep these few rows in 16 bits, so they are a matrix of their own.
        steps: dict[str, Axis] = {f"{name}.{part}_proj": head_axis for part in ("a" if is_mamba else "ab")}
        self.steps_proj = ColumnParallelLinear(context, steps, config.bias, min_bits=8)
        self.out_proj = RowParallelLinear(context, f"{name}.out_proj", value_axis, config.bias)

        def vector(tensor: str, axis: Axis) -> torch.Tensor:
            return context.weights.exact(f"{name}.{tensor}", axis).float()

        convolutions = {f"{name}.{part}_conv": axis for part, axis in axes.items()}
        conv, conv_bias = _load_convolutions(context, convolutions, config.conv_width, config.conv_bias)
        norm = vector("norm.weight", value_axis if is_mamba else config.value_dim)
        weights = RecurrentWeights(
            conv,
            conv_bias,
            decay_rate=-vector("A_log", head_axis).exp(),
            step_bias=vector("dt_bias", head_axis),
            skip=vector("D", head_axis) if is_mamba else None,
            norm=norm if is_mamba else norm.repeat(len(head_axis.shard)),
        )
        self._layer = context.ops.recurrent_layer(local_mixer(config, context.rank, context.ranks), index, weights)

    def __call__(self, x: Rows) -> Rows:
        heads = self._ops.linear_attention(self.qkvz_proj(x), self.steps_proj(x), self._layer)
        return self.out_proj(self._ops.logit_rows_of(heads) if self._gives_logit_rows else heads)


class ShortConv:
    """Each rank holds some of the channels."""

    def __init__(self, context: LoadContext, name: str, index: int, config: ShortConvConfig) -> None:
        self._ops = context.ops
        self._gives_logit_rows = index == context.last_cached_layer
        axis = context.sharded(config.channels)
        self.in_proj = ColumnParallelLinear(context, {f"{name}.{part}_proj": axis for part in "bcx"}, config.bias)
        self.out_proj = RowParallelLinear(context, f"{name}.out_proj", axis, config.bias)
        weights = RecurrentWeights(*_load_convolutions(context, {f"{name}.conv": axis}, config.conv_width, config.bias))
        self._layer = context.ops.recurrent_layer(local_mixer(config, context.rank, context.ranks), index, weights)

    def __call__(self, x: Rows) -> Rows:
        channels = self._ops.short_conv(self.in_proj(x), self._layer)
        return self.out_proj(self._ops.logit_rows_of(channels) if self._gives_logit_rows else channels)


def _load_convolutions(
    context: LoadContext, modules: dict[str, ShardedAxis], width: int, has_bias: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The taps and the bias of depthwise convolutions, side by side."""
    weights = context.weights
    taps = torch.cat([weights.exact(f"{module}.weight", axis, 1, width)[:, 0] for module, axis in modules.items()])
    if not has_bias:
        return taps.float(), None
    return taps.float(), torch.cat([weights.exact(f"{module}.bias", axis) for module, axis in modules.items()]).float()
