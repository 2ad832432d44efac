"""LFM2, whose layers are mostly short convolutions, with a dense MLP or with experts."""

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    MODEL_NAMES,
    Architecture,
    Fields,
    attention_names,
    expert_fields,
    expert_names,
    head_dim,
    kv_heads,
    model_fields,
    sigmoid_routing_fields,
    transform,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.rope import rope_parameters
from heddle.core.weights.formats.gguf.tensors import as_convolution

# Despite its name, the embedding norm is the final one.
_MODEL_NAMES = MODEL_NAMES | dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")
_LAYER_NAMES = attention_names("self_attn") | {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **expert_names("feed_forward.experts"),
}


def _hybrid_fields(model: GGUFModel, model_type: str) -> Fields:
    if model.get("attention.sliding_window"):
        raise model.refusal("attention.sliding_window")
    fields = model_fields(model, model_type) | dict(
        layer_types=["full_attention" if count else "conv" for count in model.per_layer("attention.head_count_kv")],
        num_key_value_heads=kv_heads(model),
        head_dim=head_dim(model),
        rope_parameters=rope_parameters(model, head_dim(model)),
        norm_eps=model["attention.layer_norm_rms_epsilon"],
        conv_L_cache=model["shortconv.l_cache"],
        conv_bias=model.has("shortconv.conv.bias"),
    )
    if model.has("ffn_up.weight"):  # some files state the width from before the config's adjustment of it
        fields["intermediate_size"] = model.layer_shape("ffn_up.weight")[0]
    return fields


def _dense_fields(model: GGUFModel) -> Fields:
    return _hybrid_fields(model, "lfm2") | dict(block_auto_adjust_ff_dim=False)


def _moe_fields(model: GGUFModel) -> Fields:
    experts = expert_fields(model) | sigmoid_routing_fields(model, normalized_by_default=True)
    experts |= dict(
        num_dense_layers=model.get("leading_dense_block_count", 0), use_expert_bias=model.has("exp_probs_b.bias")
    )
    return _hybrid_fields(model, "lfm2_moe") | experts


def _restore(model: GGUFModel, tensors: Tensors) -> None:
    transform(tensors, "shortconv.conv.weight", as_convolution)


DENSE = Architecture(config_fields=_dense_fields, restore=_restore, model_names=_MODEL_NAMES, layer_names=_LAYER_NAMES)
MOE = Architecture(config_fields=_moe_fields, restore=_restore, model_names=_MODEL_NAMES, layer_names=_LAYER_NAMES)
