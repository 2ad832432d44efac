"""Tiny random models of the attention families, with the options of the published configs.

`FAMILY_MODELS[name](folder, **fields)` writes one and returns transformers' model. The fields replace its config's.
"""

import copy
import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from heddle.core.toy import TOY_CONFIG, randomized

WINDOW = 20
YARN = dict(rope_type="yarn", original_max_position_embeddings=32, factor=64.0, beta_fast=32.0, beta_slow=1.0)
GEMMA4 = dict(
    num_hidden_layers=3,
    layer_types=["sliding_attention", "sliding_attention", "full_attention"],
    sliding_window=WINDOW,
    head_dim=16,
    global_head_dim=32,
    final_logit_softcapping=30.0,
    use_bidirectional_attention="vision",
)
GEMMA4_LARGE = GEMMA4 | dict(attention_k_eq_v=True, num_global_key_value_heads=1)
GEMMA4_SMALL = GEMMA4 | dict(
    num_hidden_layers=6,
    layer_types=["sliding_attention", "full_attention", "sliding_attention"] + GEMMA4["layer_types"],
    num_key_value_heads=1,
    num_kv_shared_layers=3,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=32,
    vocab_size_per_layer_input=TOY_CONFIG["vocab_size"],
)
GEMMA4_DENSE = GEMMA4_LARGE | dict(hidden_size_per_layer_input=0)
GEMMA4_MOE = GEMMA4_DENSE | dict(enable_moe_block=True, num_experts=6, top_k_experts=3, moe_intermediate_size=32)
GPT_OSS = dict(
    sliding_window=WINDOW,
    head_dim=32,
    intermediate_size=64,
    num_local_experts=6,
    num_experts_per_tok=2,
    swiglu_limit=1.5,  # so that random weights reach it
    rope_parameters=YARN | dict(rope_theta=150000.0, truncate=False),
)
ROUTING = dict(n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, routed_scaling_factor=2.5)
LATENT = dict(
    num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=24, v_head_dim=32
)
DEEPSEEK = dict(
    **ROUTING,
    **LATENT,
    num_hidden_layers=3,
    first_k_dense_replace=1,
    n_group=4,
    topk_group=2,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    moe_layer_freq=1,
    rope_parameters=YARN | dict(rope_theta=1e4, mscale=1.0, mscale_all_dim=1.0),
)
GLM4_MOE = dict(**ROUTING, head_dim=32, attention_bias=True, use_qk_norm=True, partial_rotary_factor=0.5)
MINISTRAL3 = dict(
    head_dim=32, rope_parameters=YARN | dict(rope_theta=1e6, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
)
CONFIGS = {
    "gemma4_small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4_dense": ("gemma4_text", GEMMA4_DENSE),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "glm4_moe": ("glm4_moe", GLM4_MOE),
    "glm4_moe_lite": ("glm4_moe_lite", ROUTING | LATENT),
    "ministral3": ("ministral3", MINISTRAL3),
    "mixtral": ("mixtral", dict(num_local_experts=4, num_experts_per_tok=2)),
}
# With these fields each token takes every expert, so that an error is not the luck of which routes rounding flips.
EVERY_EXPERT = {
    "gemma4_moe": dict(num_experts=3),
    "gpt_oss": dict(num_local_experts=2),
    "deepseek_v3": dict(n_routed_experts=3, n_group=1, topk_group=1),
    "glm4_moe": dict(n_routed_experts=3),
    "glm4_moe_lite": dict(n_routed_experts=3),
    "mixtral": dict(num_local_experts=2),
}
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, head_dim=16)


def family_config(name, **fields):
    model_type, options = CONFIGS[name]
    return AutoConfig.for_model(model_type, **copy.deepcopy(TOY_CONFIG | {"pad_token_id": None} | options | fields))


def with_random_weights(model):
    """Buffers and factors, which begin as zeros or ones, are random too."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in randomized(model).state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1, generator=generator)
        elif name.endswith("sinks"):
            tensor.normal_(1, 2, generator=generator)
        elif name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:
            tensor *= len(tensor) ** -0.5  # as when it is trained, since Gemma 4 does not scale its scores
    return model


def write_family(name, folder, **fields):
    model = with_random_weights(AutoModelForCausalLM.from_config(family_config(name, **fields)))
    model.save_pretrained(folder)
    return model


def write_with_towers(folder, model_type, name, **fields):
    """A multimodal model around the text model of that name. The fields are those of the outer config."""
    text_config = family_config(name, pad_token_id=0).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text_config, **dict(vision_config=dict(TOWER)) | fields)
    model = with_random_weights(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    return model


FAMILY_MODELS = {name: functools.partial(write_family, name) for name in CONFIGS}
