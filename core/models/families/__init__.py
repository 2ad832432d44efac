"""The families that run on our own kernels. Each states only how it differs from Llama, or from BERT."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from heddle.core.models.config import Activation, Experts, ModelConfig, Rotary

Fields = dict[str, Any]

# "dynamic" changes nothing within the model's own context.
ROTARY_KINDS = "default", "linear", "dynamic", "yarn", "llama3", "longrope"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class Unsupported(ValueError):
    """transformers may run it."""


def _qwen3(config: Any) -> Fields:
    return dict(qkv_bias=config.attention_bias, out_bias=config.attention_bias, head_norms=True)


def _qwen3_moe(config: Any) -> Fields:
    step = config.decoder_sparse_step
    layers = [at for at in range(step - 1, config.num_hidden_layers, step) if at not in config.mlp_only_layers]
    if not 0 < config.num_experts_per_tok <= config.num_experts:
        raise ValueError("num_experts_per_tok is not between 1 and num_experts")
    experts = Experts(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob, layers)
    return _qwen3(config) | dict(experts=experts, expert_inner=config.moe_intermediate_size)


def _gemma3(config: Any) -> Fields:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, option):
            raise Unsupported(f"it sets {option}")
    scales = dict(embedding_scale=config.hidden_size**0.5, attention_scale=config.query_pre_attn_scalar**-0.5)
    return _qwen3(config) | scales | dict(post_norms=True, gain_offset=1.0)


DECODERS: dict[str, Callable[[Any], Fields]] = {
    "llama": lambda c: dict(
        qkv_bias=bool(c.attention_bias), out_bias=bool(c.attention_bias), mlp_bias=bool(c.mlp_bias), windows={}
    ),
    "mistral": lambda config: {},
    "qwen2": lambda config: dict(qkv_bias=True),
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma3_text": _gemma3,
    "phi3": lambda config: {},
}
# The first row of each one's table of positions.
ENCODERS: dict[str, Callable[[Any], int]] = {
    "bert": lambda config: 0,
    "distilbert": lambda config: 0,
    "roberta": lambda config: config.pad_token_id + 1,
    "xlm-roberta": lambda config: config.pad_token_id + 1,
}


def common_fields(config: Any) -> Fields:
    """What any model with attention has."""
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    kv_heads, window = getattr(config, "num_key_value_heads", None) or heads, getattr(config, "sliding_window", None)
    if layers < 1:
        raise ValueError("it has no layers")
    if heads % kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of the kind {others.pop()!r}, and only ordinary attention is served")
    return dict(
        family=config.model_type,
        layers=layers,
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        windows={layer: window for layer, kind in enumerate(kinds) if kind == "sliding_attention" and window},
    )


def decoder(config: Any, max_context: int | None) -> ModelConfig:
    fields, rotary = common_fields(config), config.rope_parameters
    fields["context"] = context_of(config, max_context)
    kinds = ("full_attention", "sliding_attention") if "full_attention" in rotary else (None,)
    own = zip(("rotary", "window_rotary"), (_rotary(config, kind, fields) for kind in kinds), strict=False)
    fields |= dict(own, inner=config.intermediate_size, norm_eps=config.rms_norm_eps, tied=config.tie_word_embeddings)
    activation = _activation(getattr(config, "hidden_activation", None) or config.hidden_act)
    return ModelConfig(**fields | DECODERS[config.model_type](config), activation=activation)


def encoder(config: Any) -> ModelConfig:
    if getattr(config, "position_embedding_type", "absolute") != "absolute" or getattr(config, "is_decoder", False):
        raise Unsupported("its positions are relative, or it is a decoder")
    distilled = config.model_type == "distilbert"
    return ModelConfig(
        **common_fields(config),
        inner=config.hidden_dim if distilled else config.intermediate_size,
        activation=_activation(config.activation if distilled else config.hidden_act),
        norm_eps=1e-12 if distilled else config.layer_norm_eps,
        tied=True,
    )


def context_of(config: Any, max_context: int | None) -> int:
    """LongRoPE turns a whole sequence otherwise once it outgrows its first context, which no cache can follow. So that
    context is the limit, unless a longer one is asked for: then every sequence turns as a long one."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope" and (max_context or 0) <= rotary["original_max_position_embeddings"]:
        return min(config.max_position_embeddings, rotary["original_max_position_embeddings"])
    if rotary.get("rope_type") in ("linear", "yarn"):  # many configs keep the length from before their scaling
        scaled = (rotary.get("factor") or 1) * (
            rotary.get("original_max_position_embeddings") or config.max_position_embeddings
        )
        return max(config.max_position_embeddings, min(max_context or 0, int(scaled)))
    return config.max_position_embeddings


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name!r}")
    return _ACTIVATIONS[name]


def _rotary(config: Any, kind: str | None, fields: Fields) -> Rotary:
    rotary = config.rope_parameters[kind] if kind else config.rope_parameters
    if rotary["rope_type"] not in ROTARY_KINDS:
        raise ValueError(f"rope_type is {rotary['rope_type']!r}, and only {', '.join(ROTARY_KINDS)} are supported")
    turning = int(fields["head_dim"] * rotary.get("partial_rotary_factor", 1))
    if turning % 2 or fields["head_dim"] % 2 or (turning != fields["head_dim"] and config.model_type != "phi3"):
        raise Unsupported(f"it rotates {turning} of a head's {fields['head_dim']} values")
    if rotary["rope_type"] == "default":
        return Rotary((1 / rotary["rope_theta"] ** (torch.arange(0, turning, 2) / turning)).tolist())
    frequencies, gain = ROPE_INIT_FUNCTIONS[rotary["rope_type"]](config, seq_len=fields["context"], layer_type=kind)
    return Rotary(frequencies.tolist(), float(gain))
