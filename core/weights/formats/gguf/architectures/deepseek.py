"""DeepSeek V3, whose architecture Kimi K2 and GLM-4.7-Flash share, and GLM-4 MoE, which has its experts."""

import functools

import torch

from heddle.core.errors import StartError
from heddle.core.weights.files import LazyTensor, Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    LAYER_NAMES,
    Architecture,
    Fields,
    expert_fields,
    expert_group_fields,
    heads,
    llama_fields,
    mlp_names,
    model_fields,
    sigmoid_routing_fields,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.rope import rope_parameters, with_mscale
from heddle.core.weights.grouped import dequantized

_LAYER_NAMES = LAYER_NAMES | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **mlp_names("mlp.shared_experts", "_shexp"),
}


def _moe_fields(model: GGUFModel) -> Fields:
    if not model.get("expert_count") or not model.has("ffn_gate_inp.weight"):
        sigmoid_routing_fields(model)  # with no router, its keys change nothing
        return expert_group_fields(model) | dict(first_k_dense_replace=model.layers)
    if not model.get("expert_gating_func") and not model.has("exp_probs_b.bias"):
        raise StartError(
            f"{model.file} has no expert_gating_func, so it routes by softmax, as DeepSeek V2 does. "
            "From GGUF, this architecture is served only with routing by sigmoid."
        )
    fields = expert_fields(model, "n_routed_experts") | sigmoid_routing_fields(model) | expert_group_fields(model)
    return fields | dict(
        first_k_dense_replace=model.get("leading_dense_block_count", 0),
        n_shared_experts=model.get("expert_shared_count", 0),
    )


def _deepseek_fields(model: GGUFModel) -> Fields:
    """The heads' sizes are read off the tensors, since converters give the keys for them three different meanings."""
    rope_dim = model["rope.dimension_count"]
    has_query_rank = model.has("attn_q_b.weight")
    query_rows = model.layer_shape("attn_q_b.weight" if has_query_rank else "attn_q.weight")[0]
    mscale = round(10 * model.get("rope.scaling.yarn_log_multiplier", 0), 6)  # the converter stores a tenth of it
    attention = dict(
        num_key_value_heads=heads(model),
        q_lora_rank=model["attention.q_lora_rank"] if has_query_rank else None,
        kv_lora_rank=model["attention.kv_lora_rank"],
        qk_rope_head_dim=rope_dim,
        qk_nope_head_dim=query_rows // heads(model) - rope_dim,
        v_head_dim=model.layer_shape("attn_output.weight")[1] // heads(model),
        rope_parameters=with_mscale(rope_parameters(model, rope_dim), mscale, mscale),
    )
    sizes = dict(
        intermediate_size=model.uniform("feed_forward_length"), rms_norm_eps=model["attention.layer_norm_rms_epsilon"]
    )
    return model_fields(model, "deepseek_v3") | sizes | attention | _moe_fields(model)


def _restore_deepseek(model: GGUFModel, tensors: Tensors) -> None:
    """Newer files have `kv_b_proj` in two parts, for attention in the latent space. Some have it both ways."""
    for layer in set(model.layers_with("attn_k_b.weight")) & set(model.layers_with("attn_v_b.weight")):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        join = functools.partial(_joined, keys, values, heads(model), model["attention.kv_lora_rank"])
        tensors.setdefault(f"blk.{layer}.attn_kv_b.weight", LazyTensor(keys.file, join))


def _joined(keys: LazyTensor, values: LazyTensor, head_count: int, rank: int) -> torch.Tensor:
    """The keys' part is transposed, and quantized along the other axis, so the whole cannot stay packed."""
    key_rows = dequantized(keys.read()).reshape(head_count, rank, -1).mT
    value_rows = dequantized(values.read()).reshape(head_count, -1, rank)
    return torch.cat([key_rows, value_rows], 1).flatten(0, 1)


def _glm4_moe_fields(model: GGUFModel) -> Fields:
    attention = dict(attention_bias=model.has("attn_q.bias") or model.has("attn_qkv.bias"))
    attention["use_qk_norm"] = model.has("attn_q_norm.weight")
    return llama_fields(model, "glm4_moe") | attention | _moe_fields(model)


DEEPSEEK = Architecture(config_fields=_deepseek_fields, restore=_restore_deepseek, layer_names=_LAYER_NAMES)
GLM4_MOE = Architecture(config_fields=_glm4_moe_fields, layer_names=_LAYER_NAMES)
