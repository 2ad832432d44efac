"""Qwen2, Qwen2.5 and Qwen2.5-VL's text model: Llama with biases on the queries, keys and values."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return LayerConfig(read.attention(index, qkv_bias=True), read.mlp())


FAMILY = DecoderFamily(layer=layer)
VL_FAMILY = DecoderFamily(layer=layer, part_of="qwen2_5_vl")
