"""Tiny random models of the hybrid families, with the options of their published configs.

Each function writes a model to a folder and returns transformers' model. Keyword arguments change its config.
"""

import channels
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from heddle.core.toy import TOY_CONFIG, randomized

QWEN = dict(
    num_hidden_layers=4,
    layer_types=["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=64,
    linear_value_head_dim=16,
)
QWEN3_5_ROPE = dict(
    rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[2, 1, 1]
)
QWEN_EXPERTS = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32, shared_expert_intermediate_size=64)
LFM2 = dict(num_hidden_layers=4, layer_types=["conv", "conv", "full_attention", "conv"])
NEMOTRON = dict(head_dim=32, mamba_num_heads=12, mamba_head_dim=16, n_groups=3, ssm_state_size=32, chunk_size=32)
NEMOTRON_EXPERTS = dict(
    hybrid_override_pattern="MEM*E",
    n_routed_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    moe_shared_expert_intermediate_size=64,
    routed_scaling_factor=2.5,
)
OUTPUT_PROJECTIONS = "out_proj", "o_proj", "down_proj", "w2"


def qwen3_5(folder, **fields):
    """Like the published models, it ends in attention."""
    layer_types = ["linear_attention", "linear_attention", "full_attention"]
    own = dict(num_hidden_layers=3, layer_types=layer_types, rope_parameters=QWEN3_5_ROPE, tie_word_embeddings=True)
    return _written(folder, "qwen3_5_text", QWEN | own | fields)


def qwen3_5_moe(folder, **fields):
    return _written(folder, "qwen3_5_moe_text", QWEN | QWEN_EXPERTS | dict(rope_parameters=QWEN3_5_ROPE) | fields)


def qwen3_next(folder, **fields):
    return _written(folder, "qwen3_next", QWEN | QWEN_EXPERTS | dict(mlp_only_layers=[1]) | fields)


def lfm2(folder, **fields):
    return _written(folder, "lfm2", LFM2 | dict(intermediate_size=130, block_multiple_of=32) | fields)


def lfm2_moe(folder, **fields):
    experts = dict(num_dense_layers=1, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32)
    return _written(folder, "lfm2_moe", LFM2 | experts | fields)


def nemotron_h(folder, **fields):
    return _written(folder, "nemotron_h", NEMOTRON | dict(hybrid_override_pattern="M-*-M-") | fields)


def nemotron_h_moe(folder, **fields):
    return nemotron_h(folder, **NEMOTRON_EXPERTS | fields)


def nemotron_h_latent_moe(folder, **fields):
    return nemotron_h_moe(folder, **dict(moe_latent_size=32) | fields)


HYBRIDS = {
    write.__name__: write
    for write in (qwen3_5, qwen3_5_moe, qwen3_next, lfm2, lfm2_moe, nemotron_h, nemotron_h_moe, nemotron_h_latent_moe)
}


def _written(folder, model_type, fields):
    fields = TOY_CONFIG | {"pad_token_id": None} | fields
    if pattern := fields.get("hybrid_override_pattern"):
        fields["num_hidden_layers"] = len(pattern)
    model = as_if_trained(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)))
    model.save_pretrained(folder)
    return model


def as_if_trained(model):
    """Random weights with which each tensor matters, and the heads' states last from a few tokens to a thousand."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in randomized(model).state_dict().items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, 1, len(weight))[torch.randperm(len(weight), generator=generator)])
        elif name.endswith("dt_bias"):
            weight.uniform_(-4, -1.5, generator=generator)
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            weight.normal_(0, 0.1, generator=generator)
        elif "norm" in name and name.endswith("weight"):
            is_zero_centred = "qwen" in model.config.model_type and "linear_attn" not in name
            weight.normal_(0 if is_zero_centred else 1, 0.2, generator=generator)
        elif any(module in name for module in OUTPUT_PROJECTIONS):
            weight /= 8  # or each layer would drown the residual stream, and magnify the rounding errors before it
    return model


def with_uneven_channels(model, factor):
    """Rescales channels on the way into and out of each recurrent layer, which leaves the logits as they are."""
    for layer in model.model.layers:
        norm, mixer = _norm_and_recurrent_mixer(layer)
        if mixer is None:
            continue
        factors = channels._factors(model.config.hidden_size, factor)
        offset = float("qwen" in model.config.model_type)
        norm.weight.data = (norm.weight.data + offset) * factors - offset
        for name, weight in mixer.named_parameters():
            if name.startswith("in_proj") and name.endswith("weight"):
                weight.data /= factors
        if hasattr(mixer, "norm"):
            factors = channels._factors(len(mixer.norm.weight), factor)
            mixer.norm.weight.data *= factors
        else:  # a short convolution has no norm, so its state takes the factors
            mixer.in_proj.weight.data[: len(factors)] *= factors[:, None]
        mixer.out_proj.weight.data /= factors.repeat(mixer.out_proj.in_features // len(factors))


def with_massive_activations(model, factor):
    """Four channels of the residual stream dwarf the others, and each norm's gain makes up for that."""
    width = model.config.hidden_size
    embeddings = model.get_input_embeddings().weight.data
    embeddings /= embeddings.std()
    embeddings[:, channels.CHANNELS] = factor
    factors = (1 + len(channels.CHANNELS) * factor**2 / width) ** 0.5 / channels._factors(width, factor)
    offset = float("qwen" in model.config.model_type)
    for name, weight in model.named_parameters():
        if "norm" in name and weight.shape == (width,):
            weight.data = (weight.data + offset) * factors - offset


def _norm_and_recurrent_mixer(layer):
    for norm, mixer in ("input_layernorm", "linear_attn"), ("operator_norm", "conv"), ("norm", "mixer"):
        if hasattr(getattr(layer, mixer, None), "out_proj"):
            return getattr(layer, norm), getattr(layer, mixer)
    return None, None
