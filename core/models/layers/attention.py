"""Self-attention over the paged KV cache. Each rank holds some of the heads."""

import math
from typing import Self

import torch

from heddle.core.backends.base import NormWeight, Rows
from heddle.core.models.config import ModelConfig
from heddle.core.models.layers.context import LoadContext
from heddle.core.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from heddle.core.models.layers.norm import load_qk_norm
from heddle.core.weights.source import Axis

# A key bias counts as steady if RoPE hardly turns it in this many positions. Far beyond them, subtracting it makes the
# rounding error 1.4 times as large on average, which is still less than that of applying RoPE in bfloat16.
STEADY_POSITIONS = 512


class Attention:
    """A layer calls `attend`, and then `o_proj` on the result."""

    def __init__(
        self,
        context: LoadContext,
        qkv_proj: ColumnParallelLinear,
        qk_norm: NormWeight | None,
        o_proj: RowParallelLinear,
        cache_layer: int,
    ) -> None:
        self._ops = context.ops
        self._qk_norm = qk_norm
        self._cache_layer = cache_layer
        self._key_offsets = None
        if qkv_proj.biases and qk_norm is None:
            _, key_bias, _ = qkv_proj.biases
            self._key_offsets = context.ops.norm_weight(_steady_part(key_bias, context.config, cache_layer))
        self.qkv_proj = qkv_proj
        self.o_proj = o_proj

    @classmethod
    def for_decoder(cls, context: LoadContext, name: str, layer: int) -> Self:
        config = context.config
        outputs = _qkv_outputs(context, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        qkv_proj = ColumnParallelLinear(context, outputs, config.qkv_bias)
        qk_norm = load_qk_norm(context, f"{name}.q_norm", f"{name}.k_norm") if config.qk_norm else None
        o_proj = RowParallelLinear(context, f"{name}.o_proj", context.query_axis, config.out_bias)
        return cls(context, qkv_proj, qk_norm, o_proj, cache_layer=layer)

    @classmethod
    def for_encoder(cls, context: LoadContext, name: str) -> Self:
        """An encoder keeps no keys or values between steps, so all its layers reuse one layer of the KV cache."""
        outputs = _qkv_outputs(context, f"{name}.self.query", f"{name}.self.key", f"{name}.self.value")
        qkv_proj = ColumnParallelLinear(context, outputs, has_bias=True)
        o_proj = RowParallelLinear(context, f"{name}.output.dense", context.query_axis, has_bias=True)
        return cls(context, qkv_proj, None, o_proj, cache_layer=0)

    def attend(self, x: Rows, only_logit_rows: bool = False) -> Rows:
        """Applies RoPE, writes every row's keys and values to the KV cache, and returns the heads' outputs."""
        queries = self._ops.rotate_and_store(self.qkv_proj(x), self._cache_layer, self._qk_norm, self._key_offsets)
        return self._ops.attend(queries, self._cache_layer, only_logit_rows=only_logit_rows)


def _qkv_outputs(context: LoadContext, query: str, key: str, value: str) -> dict[str, Axis]:
    return {query: context.query_axis, key: context.kv_axis, value: context.kv_axis}


def _steady_part(key_bias: torch.Tensor, config: ModelConfig, layer: int) -> torch.Tensor:
    """The keys' bias, in the channels that RoPE turns slowly or not at all.

    Qwen2.5 has biases in the hundreds there, beside which a 16-bit KV cache would keep little of the keys themselves.
    """
    rope = config.sliding_rope if config.sliding_rope and layer in config.sliding_windows else config.rope
    # Up to a sixth of a turn, a vector is closer to where it began than to zero.
    is_slow = torch.tensor(rope.frequencies) * STEADY_POSITIONS <= math.pi / 3
    factors = torch.ones(config.head_dim)
    factors[: 2 * len(is_slow)] = is_slow.repeat(2) * rope.attention_factor
    return (key_bias.float().cpu().view(-1, config.head_dim) * factors).flatten()
