"""Qwen3: Llama with QK norm, an RMS norm of each query head and key head before RoPE."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    bias = bool(read.hf.attention_bias)
    return LayerConfig(read.attention(index, qkv_bias=bias, out_bias=bias, qk_norm=True), read.mlp())


FAMILY = DecoderFamily(layer=layer)
