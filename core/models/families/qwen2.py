"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return LayerConfig(read.attention(index, qkv_bias=True), read.mlp())


FAMILY = DecoderFamily(layer=layer)
