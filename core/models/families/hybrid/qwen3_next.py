"""Qwen3-Next: Qwen3.5-MoE, but some layers may be dense, and Gated DeltaNet's inputs are fused by key head."""

from msgspec.structs import replace

from heddle.core.models.config import LayerConfig, ModelConfig
from heddle.core.models.families.base import ConfigReader
from heddle.core.models.families.hybrid import qwen3_5, qwen3_5_moe
from heddle.core.models.families.hybrid.base import linear_attention_of
from heddle.core.weights.files import Tensors
from heddle.core.weights.transforms import split_module


def layer(read: ConfigReader, index: int) -> LayerConfig:
    hf = read.hf
    if not hf.num_experts or (index + 1) % hf.decoder_sparse_step or index in hf.mlp_only_layers:
        return qwen3_5.layer(read, index)
    return qwen3_5_moe.sparse_layer(read, index, normalized=hf.norm_topk_prob)


def split_tensors(tensors: Tensors, config: ModelConfig) -> None:
    if linear := linear_attention_of(config):
        value_heads = linear.value_heads // linear.key_heads  # of one key head
        values = value_heads * linear.value_dim
        qkvz = dict(q_proj=linear.key_dim, k_proj=linear.key_dim, v_proj=values, z_proj=values)
        steps = dict(b_proj=value_heads, a_proj=value_heads)
        split_module(tensors, "in_proj_qkvz", qwen3_5.by_head(linear.key_heads, qkvz))
        split_module(tensors, "in_proj_ba", qwen3_5.by_head(linear.key_heads, steps))
    qwen3_5.split_tensors(tensors, config)


FAMILY = replace(qwen3_5.FAMILY, layer=layer, split_tensors=split_tensors)
