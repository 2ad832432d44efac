"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from heddle.core.models.config import LayerConfig, MoEConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    moe = MoEConfig(count=read.hf.num_local_experts, top_k=read.hf.num_experts_per_tok, expert=read.mlp())
    return LayerConfig(read.attention(index), moe=moe)


FAMILY = DecoderFamily(
    layer=layer,
    tensor_names={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
)
