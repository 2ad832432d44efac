"""GLM-4.7-Flash: DeepSeek V3, with a list that says which layers are dense."""

from msgspec.structs import replace

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader
from heddle.core.models.families.deepseek import deepseek_v3


def layer(read: ConfigReader, index: int) -> LayerConfig:
    is_dense = read.hf.mlp_layer_types[index] != "sparse"
    return deepseek_v3.with_mlp(read, deepseek_v3.latent_attention(read), is_dense)


FAMILY = replace(deepseek_v3.FAMILY, layer=layer)
