"""The text models of Gemma 3 and Gemma 4."""

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    LAYER_NAMES,
    MODEL_NAMES,
    Architecture,
    Fields,
    expert_fields,
    expert_names,
    kv_heads,
    llama_fields,
    model_fields,
    transform,
    window_layer_types,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.rope import sliding_rope_parameters
from heddle.core.weights.formats.gguf.tensors import floats, less_one

_GEMMA3_LAYER_NAMES = LAYER_NAMES | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_MODEL_NAMES = MODEL_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA4_LAYER_NAMES = _GEMMA3_LAYER_NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **expert_names("experts"),
}


def _gemma3_fields(model: GGUFModel) -> Fields:
    fields = llama_fields(model, "gemma3_text")
    # The file lacks the attention scale. Like llama.cpp, this tells the one size that differs by its layers.
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if model.layers == 62 else fields["head_dim"]
    return fields | dict(
        query_pre_attn_scalar=scalar,
        sliding_window=model.get("attention.sliding_window") or None,
        layer_types=window_layer_types(model, 6),
        rope_parameters=dict(
            full_attention=fields["rope_parameters"], sliding_attention=sliding_rope_parameters(model)
        ),
    )


def _restore_gemma3(model: GGUFModel, tensors: Tensors) -> None:
    transform(tensors, "norm.weight", less_one)


def _gemma4_fields(model: GGUFModel) -> Fields:
    fields = model_fields(model, "gemma4_text")
    per_layer_size = model.get("embedding_length_per_layer_input", 0)
    fields |= dict(
        rms_norm_eps=model["attention.layer_norm_rms_epsilon"],
        final_logit_softcapping=model.get("final_logit_softcapping", 30.0) or None,
        hidden_size_per_layer_input=per_layer_size,
    )
    if per_layer_size:
        fields["vocab_size_per_layer_input"] = model.shape("per_layer_token_embd.weight")[0]
    return fields | _gemma4_attention_fields(model) | _gemma4_mlp_fields(model)


def _gemma4_attention_fields(model: GGUFModel) -> Fields:
    layer_types = window_layer_types(model, 6)
    if layer_types[-1] != "full_attention":  # transformers would silently make it so
        raise model.refusal("attention.sliding_window_pattern")
    full = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    sliding = [layer for layer in range(model.layers) if layer not in full]
    has_values = full[0] in model.layers_with("attn_v.weight") + model.layers_with("attn_qkv.weight")
    if has_values and sliding and kv_heads(model, full) != kv_heads(model, sliding):
        raise model.refusal("attention.head_count_kv")
    head_dim = model["attention.key_length_swa"]
    if model.get("rope.dimension_count_swa", head_dim) != head_dim:
        raise model.refusal("rope.dimension_count_swa")
    return dict(
        layer_types=layer_types,
        sliding_window=model["attention.sliding_window"],
        head_dim=head_dim,
        global_head_dim=model["attention.key_length"],
        num_key_value_heads=kv_heads(model, sliding or full),
        num_global_key_value_heads=kv_heads(model, full),
        attention_k_eq_v=not has_values,
        num_kv_shared_layers=model.get("attention.shared_kv_layers", 0),
        rope_parameters=dict(
            full_attention=_proportional_rope(model), sliding_attention=sliding_rope_parameters(model)
        ),
    )


def _proportional_rope(model: GGUFModel) -> Fields:
    """Each frequency has a divisor: 1 for the pairs that turn, which come first, and 1e30 for the others."""
    neutral_values = {"scaling.factor": 1, "scaling.attn_factor": 1, "dimension_count": model["attention.key_length"]}
    for key, neutral in neutral_values.items():
        if (model.get(f"rope.{key}") or neutral) != neutral:
            raise model.refusal(f"rope.{key}")
    divisors = floats(model.stored("rope_freqs.weight"))
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < 1e20).any():
        raise model.refusal("rope_freqs.weight", divisors.tolist())
    theta = model["rope.freq_base"]
    return dict(rope_type="proportional", rope_theta=theta, partial_rotary_factor=turning / len(divisors))


def _gemma4_mlp_fields(model: GGUFModel) -> Fields:
    """The layers that share another's keys and values may have an MLP of twice the width."""
    widths = model.per_layer("feed_forward_length")
    shared = model.get("attention.shared_kv_layers", 0)
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != [widths[0]] * (model.layers - shared) + [2 * widths[0]] * shared:
        raise model.refusal("feed_forward_length")
    fields = dict(intermediate_size=widths[0], use_double_wide_mlp=is_doubled)
    if not model.get("expert_count"):
        return fields
    experts = expert_fields(model)
    experts["top_k_experts"] = experts.pop("num_experts_per_tok")
    return fields | experts | dict(enable_moe_block=True)


GEMMA3 = Architecture(config_fields=_gemma3_fields, restore=_restore_gemma3, layer_names=_GEMMA3_LAYER_NAMES)
GEMMA4 = Architecture(config_fields=_gemma4_fields, model_names=_GEMMA4_MODEL_NAMES, layer_names=_GEMMA4_LAYER_NAMES)
