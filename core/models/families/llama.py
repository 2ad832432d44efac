"""Llama, from which the other decoders differ. Its biases are optional, and it never has a sliding window."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    bias = bool(read.hf.attention_bias)
    return LayerConfig(
        read.attention(index, qkv_bias=bias, out_bias=bias, window=None), read.mlp(bias=bool(read.hf.mlp_bias))
    )


FAMILY = DecoderFamily(layer=layer)
