"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in some or all layers."""

from heddle.core.models.config import LayerConfig, MoEConfig
from heddle.core.models.families import qwen3
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return sparse_layer(read, index, read.hf.norm_topk_prob)


def sparse_layer(read: ConfigReader, index: int, normalized: bool) -> LayerConfig:
    hf = read.hf
    dense = qwen3.layer(read, index)
    if (index + 1) % hf.decoder_sparse_step or index in hf.mlp_only_layers:
        return dense
    expert = read.mlp(hf.moe_intermediate_size)
    moe = MoEConfig(count=hf.num_experts, top_k=hf.num_experts_per_tok, expert=expert, normalized=normalized)
    return LayerConfig(dense.mixer, moe=moe)


FAMILY = DecoderFamily(layer=layer)
