"""Ministral 3 and Devstral 2: Mistral with queries that grow beyond the original context."""

from heddle.core.models.config import LayerConfig, QueryScaling
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    rope = read.hf.rope_parameters
    scaling = None
    if beta := rope.get("llama_4_scaling_beta"):
        if not (period := rope.get("original_max_position_embeddings")):
            raise ValueError("its RoPE sets llama_4_scaling_beta, but no original_max_position_embeddings")
        scaling = QueryScaling(float(beta), period)
    return LayerConfig(read.attention(index, query_scaling=scaling), read.mlp())


FAMILY = DecoderFamily(layer=layer, rope_keys=("llama_4_scaling_beta", "max_position_embeddings"))
