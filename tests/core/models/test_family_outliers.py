"""Gemma 4, gpt-oss and latent attention with the uneven channels of trained weights, against transformers' bfloat16."""

import pytest
import torch
from channels import CHANNELS
from family_models import EVERY_EXPERT, FAMILY_MODELS
from transformers import AutoModelForCausalLM

from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens

TOKENS = random_tokens(80)
FAMILIES = "gemma4_small", "gemma4_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "mixtral"


def factors(width, factor):
    return torch.ones(width).index_fill(0, torch.tensor(CHANNELS) % width, factor)


def scale(weights, endings, factor):
    """Multiplies four channels of the inputs of the tensors whose names end so."""
    for name, weight in weights.items():
        if name.endswith(endings):
            inputs = weight.mT if f"{name}_bias" in weights else weight  # gpt-oss's experts are transposed
            inputs *= factors(inputs.shape[-1], factor)


def input_norms(config):
    mlp_norm = "pre_feedforward_layernorm" if "gemma" in config.model_type else "post_attention_layernorm"
    return "input_layernorm.weight", f"{mlp_norm}.weight", "pre_feedforward_layernorm_2.weight", "router.scale"


def norms(weights, config, factor):
    """Each norm against the columns of the matrices that follow, the latents' norms too."""
    scale(weights, (*input_norms(config), "q_a_layernorm.weight", "kv_a_layernorm.weight"), factor)
    attention = "q_proj", "k_proj", "v_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"
    mlp = "gate_proj", "up_proj", "mlp.gate", "router", "router.proj"
    scale(weights, (*(f".{module}.weight" for module in attention + mlp), "gate_up_proj"), 1 / factor)


def massive_activations(weights, config, factor):
    """Four channels of the residual stream dwarf the others, and all that reads it makes up for that."""
    embeddings = weights["model.embed_tokens.weight"]
    embeddings /= embeddings.std() * (config.hidden_size**0.5 if "gemma" in config.model_type else 1)
    embeddings[:, CHANNELS] = factor * embeddings.std()
    readers = (*input_norms(config), "model.norm.weight")
    for name, weight in weights.items():
        if name.endswith(readers):
            weight *= (1 + len(CHANNELS) * factor**2 / config.hidden_size) ** 0.5
    scale(weights, (*readers, "per_layer_input_gate.weight", "per_layer_model_projection.weight"), 1 / factor)


def latent_heads(weights, config, factor):
    """Queries against keys, in their rotary parts and their others, and values against the output."""
    heads, nope_dim = config.num_attention_heads, config.qk_nope_head_dim
    rotary = factors(config.qk_rope_head_dim // 2, factor).repeat_interleave(2)
    for layer in range(config.num_hidden_layers):
        queries, compressed, expanded, output = (
            weights[f"model.layers.{layer}.self_attn.{module}.weight"]
            for module in ("q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
        )
        queries /= torch.cat([factors(nope_dim, factor), rotary]).repeat(heads)[:, None]
        compressed[config.kv_lora_rank :] *= rotary[:, None]
        expanded *= torch.cat([factors(nope_dim, factor), factors(config.v_head_dim, factor)]).repeat(heads)[:, None]
        output /= factors(config.v_head_dim, factor).repeat(heads)


def down_projections(weights, config, factor):
    """What an MLP, each expert or a layer's own embedding multiplies its gate by, against the matrix that follows."""
    for name, weight in weights.items():
        if name.endswith(("up_proj.weight", "experts.gate_up_proj")):
            up = weight if weight.dim() == 2 else weight.chunk(2, 1)[1]
            up *= factors(up.shape[-2], factor)[:, None]
        elif name.endswith("embed_tokens_per_layer.weight"):
            weight *= factors(config.hidden_size_per_layer_input, factor).repeat(config.num_hidden_layers)
    scale(weights, ("per_layer_projection_norm.weight",), factor)
    scale(weights, ("down_proj.weight", "experts.down_proj", "per_layer_projection.weight"), 1 / factor)


CASES = [(family, change, 1000) for family in FAMILIES for change in (norms, massive_activations)]
CASES += [(family, down_projections, 1000) for family in ("gemma4_small", "gemma4_moe", "deepseek_v3")]
CASES += [
    ("gemma4_small", down_projections, 1 / 1000),
    ("deepseek_v3", norms, 1 / 1000),
    ("deepseek_v3", latent_heads, 1000),
    ("deepseek_v3", latent_heads, 1 / 1000),
]


@pytest.mark.parametrize(("family", "change", "factor"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_uneven_channels_cost_less_than_in_bfloat16(tmp_path, family, change, factor):
    model = FAMILY_MODELS[family](tmp_path, tie_word_embeddings=False, **EVERY_EXPERT.get(family, {}))
    change(model.state_dict(), model.config, factor)
    model.bfloat16().save_pretrained(tmp_path)
    exact, coarse = (
        expected_logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype), TOKENS)
        for dtype in (torch.float32, torch.bfloat16)
    )
    limit = mean_kl(exact, coarse)
    assert limit < 0.02  # or else the change has made a model that any rounding upsets
    assert mean_kl(exact, logits_of(open_backend(tmp_path), (0, 0, TOKENS))) < limit
