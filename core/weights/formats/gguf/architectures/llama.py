"""Llama and its near kin: Mistral, Mixtral, Ministral 3, Phi-3, Qwen2, Qwen3, Qwen3-MoE and the text of Qwen-VL."""

import functools

from heddle.core.weights import transforms
from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    LAYER_NAMES,
    Architecture,
    Fields,
    deinterleave_rope,
    expert_fields,
    expert_names,
    llama_fields,
    mrope_fields,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.rope import original_context, with_mscale

_MIXTRAL_NAMES = {"ffn_gate_inp": "block_sparse_moe.gate", **expert_names("block_sparse_moe.experts")}


def _llama_fields(model: GGUFModel) -> Fields:
    """Mistral's files are called llama too, and so are Mixtral's."""
    if not model.get("expert_count"):
        return llama_fields(model, "llama") | dict(mlp_bias=model.has("ffn_down.bias"))
    experts = dict(num_local_experts=model["expert_count"], num_experts_per_tok=model["expert_used_count"])
    return llama_fields(model, "mixtral") | experts


def _restore_llama(model: GGUFModel, tensors: Tensors) -> None:
    deinterleave_rope(model, tensors)
    # In early files each of Mixtral's experts has tensors of its own.
    renamed = transforms.renamed(tensors, {r"(ffn_(?:gate|up|down))(\.\d+\.weight)$": r"\1_exps\2"})
    tensors.clear()
    tensors |= renamed


def _mistral3_fields(model: GGUFModel) -> Fields:
    fields = llama_fields(model, "ministral3")
    rope = with_mscale(fields["rope_parameters"], 1.0, model.get("rope.scaling.yarn_log_multiplier", 0))
    if beta := model.get("attention.temperature_scale"):
        rope |= dict(llama_4_scaling_beta=beta, original_max_position_embeddings=original_context(model))
        return fields | dict(rope_parameters=rope)
    return fields | dict(model_type="mistral", rope_parameters=rope, sliding_window=None)


def _phi3_fields(model: GGUFModel) -> Fields:
    fields: Fields = llama_fields(model, "phi3") | dict(sliding_window=model.get("attention.sliding_window") or None)
    if original := fields["rope_parameters"].get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = original  # transformers prefers this one, and has a default
    return fields


def _qwen3_moe_fields(model: GGUFModel) -> Fields:
    return llama_fields(model, "qwen3_moe") | expert_fields(model) | dict(norm_topk_prob=True)


def _qwen3_vl_moe_fields(model: GGUFModel) -> Fields:
    return mrope_fields(model, "qwen3_vl_moe_text") | expert_fields(model)


LLAMA = Architecture(config_fields=_llama_fields, restore=_restore_llama, layer_names=LAYER_NAMES | _MIXTRAL_NAMES)
MISTRAL3 = Architecture(config_fields=_mistral3_fields, restore=deinterleave_rope)
PHI3 = Architecture(config_fields=_phi3_fields, layer_names=LAYER_NAMES | {"ffn_up": "mlp.gate_up_proj"})
QWEN2 = Architecture(config_fields=functools.partial(llama_fields, model_type="qwen2"))
QWEN3 = Architecture(config_fields=functools.partial(llama_fields, model_type="qwen3"))
QWEN3_MOE = Architecture(config_fields=_qwen3_moe_fields)
QWEN2_VL = Architecture(config_fields=functools.partial(mrope_fields, model_type="qwen2_5_vl_text"))
QWEN3_VL = Architecture(config_fields=functools.partial(mrope_fields, model_type="qwen3_vl_text"))
QWEN3_VL_MOE = Architecture(config_fields=_qwen3_vl_moe_fields)
