"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in some or all layers."""

from heddle.core.models.config import MoEConfig
from heddle.core.models.families import qwen3
from heddle.core.models.families.base import DecoderFamily, Fields, HFConfig


def config_fields(hf_config: HFConfig) -> Fields:
    step = hf_config.decoder_sparse_step
    candidates = range(step - 1, hf_config.num_hidden_layers, step)
    moe_layers = [layer for layer in candidates if layer not in hf_config.mlp_only_layers]
    if not 0 < hf_config.num_experts_per_tok <= hf_config.num_experts:
        raise ValueError("num_experts_per_tok is not between 1 and num_experts")
    experts = MoEConfig(hf_config.num_experts, hf_config.num_experts_per_tok, hf_config.norm_topk_prob, moe_layers)
    return qwen3.config_fields(hf_config) | dict(experts=experts, moe_intermediate_size=hf_config.moe_intermediate_size)


FAMILY = DecoderFamily(config_fields=config_fields, gguf_architecture="qwen3moe")
