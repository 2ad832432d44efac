"""Mistral: Llama with no biases, and a sliding window if the config has one."""

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return LayerConfig(read.attention(index), read.mlp())


FAMILY = DecoderFamily(layer=layer, fixed_options={"llama_4_scaling": ()})
