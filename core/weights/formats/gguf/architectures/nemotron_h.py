"""Nemotron-H, in which each layer is one of Mamba2, attention, an MLP and experts.

llama.cpp's converter reorders the queries and the keys as for Llama, and Ollama's does not. There is no RoPE, so their
products are the same either way, and they stay as they are.
"""

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import (
    Architecture,
    Fields,
    attention_names,
    expert_fields,
    expert_group_fields,
    expert_names,
    head_dim,
    kv_heads,
    mlp_names,
    model_fields,
    sigmoid_routing_fields,
    transform,
)
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.tensors import as_convolution, as_log_decay, reshaped

_MODEL_NAMES = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "norm",
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
    **attention_names("mixer"),
    **mlp_names("mixer"),
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **expert_names("mixer.experts"),
    **mlp_names("mixer.shared_experts", "_shexp"),
}
# The tensor that tells each kind of layer but attention.
_LAYER_TYPES = {"ssm_in.weight": "linear_attention", "ffn_up.weight": "mlp", "ffn_gate_inp.weight": "moe"}


def _config_fields(model: GGUFModel) -> Fields:
    kinds = {layer: kind for tensor, kind in _LAYER_TYPES.items() for layer in model.layers_with(tensor)}
    mamba_heads = model["ssm.time_step_rank"]
    fields = model_fields(model, "nemotron_h") | dict(
        layers_block_type=[kinds.get(layer, "full_attention") for layer in range(model.layers)],
        layer_norm_epsilon=model["attention.layer_norm_rms_epsilon"],
        num_key_value_heads=kv_heads(model),
        head_dim=head_dim(model),
        attention_bias=model.has("attn_output.bias"),
        mamba_num_heads=mamba_heads,
        mamba_head_dim=model["ssm.inner_size"] // mamba_heads,
        ssm_state_size=model["ssm.state_size"],
        n_groups=model["ssm.group_count"],
        conv_kernel=model["ssm.conv_kernel"],
        use_conv_bias=model.has("ssm_conv1d.bias"),
        mlp_bias=model.has("ffn_up.bias"),
    )
    if dense_layers := model.layers_with("ffn_up.weight"):
        fields["intermediate_size"] = model.uniform("feed_forward_length", dense_layers)
    return fields | _moe_fields(model)


def _moe_fields(model: GGUFModel) -> Fields:
    """A dense model that transformers has saved anew gets the keys for experts, but has none."""
    fields = sigmoid_routing_fields(model) | expert_group_fields(model)
    latent_size = model.get("moe_latent_size")
    if not model.get("expert_count") or not model.has("ffn_gate_inp.weight"):
        return {}
    if model.has("ffn_latent_down.weight"):
        fields["moe_latent_size"] = latent_size or model.layer_shape("ffn_latent_down.weight")[0]
    shared_size = model.layer_shape("ffn_up_shexp.weight")[0]
    return fields | expert_fields(model, "n_routed_experts") | dict(moe_shared_expert_intermediate_size=shared_size)


def _restore(model: GGUFModel, tensors: Tensors) -> None:
    transform(tensors, "ssm_a", as_log_decay)
    transform(tensors, "ssm_conv1d.weight", as_convolution)
    transform(tensors, ("ssm_d", "ssm_norm.weight"), lambda tensor: reshaped(tensor, -1))


NEMOTRON_H = Architecture(
    config_fields=_config_fields,
    restore=_restore,
    model_names=_MODEL_NAMES,
    layer_prefix="backbone.layers",
    layer_names=_LAYER_NAMES,
)
