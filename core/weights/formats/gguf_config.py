"""Writes a GGUF file's metadata as transformers' configs. Each key means what it means to llama.cpp."""

from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import yarn_get_mscale

from heddle.core.errors import StartError
from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf import raw_tensors
from heddle.core.weights.formats.gguf_header import read_header

Metadata = dict[str, Any]  # with no architecture's name before the keys

_MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "phi3")}
_MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_CONFIG_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SAMPLING_FIELDS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_END_TOKENS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"

# The other keys that change the arithmetic, each with the values at which it changes nothing.
_UNSERVED_KEYS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "router_logit_softcapping"), (0,)),
    **dict.fromkeys(("logit_scale", "residual_scale", "embedding_scale", "attention.output_scale"), (0, 1)),
    **dict.fromkeys(("attention.scale", "attention.temperature_scale", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.shared_kv_layers", "pooling_type"), (0,)),
    **dict.fromkeys(("expert_weights_scale", "expert_gating_func", "expert_group_count"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (True,)),
    **dict.fromkeys(("rope.scaling.alpha", "rope.scaling.yarn_log_multiplier", "rope.dimension_count_swa"), (0,)),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
}


class _UnservedKey(Exception):
    """Its argument is the key."""


def configs_of(files: list[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of a `config.json` and of a `generation_config.json`. A KeyError names what the file lacks."""
    metadata = read_header(files[0]).metadata
    architecture = metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise StartError(
            f"{files[0]} has the architecture {architecture!r}, "
            f"and from GGUF only {', '.join(_MODEL_TYPES)} are served."
        )
    metadata = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if metadata.get("expert_count") and architecture != "qwen3moe":
        raise StartError(
            f"{files[0]} is a {architecture} with experts, and from GGUF only qwen3moe is served with them."
        )
    try:
        return _model_fields(architecture, metadata, raw_tensors(files)), _generation_fields(metadata)
    except _UnservedKey as error:
        key = str(error)
        raise StartError(
            f"{files[0]} sets {key} to {metadata[key]!r:.80}, which is not served from GGUF: serve its source model."
        ) from None


def _model_fields(architecture: str, metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    for key, neutral_values in _UNSERVED_KEYS.items():
        if key in metadata and metadata[key] not in neutral_values:
            raise _UnservedKey(key)
    fields = {field: _for_all_layers(metadata, key) for key, field in _CONFIG_FIELDS.items() if metadata.get(key)}
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields |= _rope_fields(metadata, fields, tensors)
    if architecture == "gemma3":
        fields |= _gemma3_fields(metadata, fields)
    return fields | dict(
        model_type=_MODEL_TYPES[architecture],
        vocab_size=tensors["token_embd.weight"].read().shape[0],
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_down.bias" in tensors,
        norm_topk_prob=True,
        eos_token_id=None,
        bos_token_id=None,
        pad_token_id=None,
    )


def _for_all_layers(metadata: Metadata, key: str) -> Any:
    """A size may be given for each layer."""
    values = metadata[key] if isinstance(metadata[key], list) else [metadata[key]]
    if len(set(values)) > 1:
        raise _UnservedKey(key)
    return values[0]


def _generation_fields(metadata: Metadata) -> dict[str, Any]:
    # The file has float32, in which 0.6 is 0.60000002.
    fields = {field: round(metadata[key], 6) for key, field in _SAMPLING_FIELDS.items() if key in metadata}
    end_tokens = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in _END_TOKENS)
    return fields | dict(eos_token_id=[token for token in end_tokens if token is not None])


def _rope_fields(metadata: Metadata, fields: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    head_dim = fields["head_dim"]
    context = fields["max_position_embeddings"]
    original_context = metadata.get("rope.scaling.original_context_length") or context
    scaling = metadata.get("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise _UnservedKey("rope.scaling.type")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear")) or 1.0
    if scaling == "none":
        factor = 1.0
    rope = dict(
        rope_type="default",
        rope_theta=metadata.get("rope.freq_base", 1e4),
        partial_rotary_factor=metadata.get("rope.dimension_count", head_dim) / head_dim,
    )
    attn_factor = metadata.get("rope.scaling.attn_factor", 1.0)

    # Llama 3's and Phi-3's scalings are stored as a factor for each frequency, which is what LongRoPE takes.
    factors = {name: (tensor.read() * factor).tolist() for name, tensor in tensors.items() if name.startswith("rope_")}
    if factors:
        if scaling == "yarn":
            raise _UnservedKey("rope.scaling.type")
        if llama3_factors := factors.get("rope_freqs.weight"):
            original_context = context  # they hold at any length
        rope |= dict(
            rope_type="longrope",
            short_factor=llama3_factors or factors["rope_factors_short.weight"],
            long_factor=llama3_factors or factors["rope_factors_long.weight"],
            attention_factor=attn_factor,
            original_max_position_embeddings=original_context,
            factor=context / original_context,
        )
        return dict(rope_parameters=rope, original_max_position_embeddings=original_context)
    if scaling == "yarn":
        rope |= dict(
            rope_type="yarn",
            factor=factor,
            original_max_position_embeddings=original_context,
            attention_factor=yarn_get_mscale(factor) * _yarn_multiplier(metadata, factor),
        )
        return dict(rope_parameters=rope)
    if factor != 1:
        rope |= dict(rope_type="linear", factor=factor)
    return dict(rope_parameters=rope | _attn_factor(metadata))


def _attn_factor(metadata: Metadata) -> dict[str, float]:
    """llama.cpp applies it under any scaling, and under none."""
    value = metadata.get("rope.scaling.attn_factor", 1)
    return {} if value == 1 else dict(attn_factor=value)


def _yarn_multiplier(metadata: Metadata, factor: float) -> float:
    """Of YaRN's own attention factor.

    llama.cpp's converter writes one key for a config's `attn_factor`, a multiplier, and for its `attention_factor`,
    the whole factor. Only a multiplier is ever below 1, and a larger value could be either.
    """
    key = "rope.scaling.yarn_attn_factor"
    converted = metadata.get(key, 1.0)
    if "rope.scaling.attn_factor" in metadata or abs(converted - yarn_get_mscale(factor)) < 1e-4:
        return metadata.get("rope.scaling.attn_factor", 1.0)
    if not 0 < converted <= 1:
        raise _UnservedKey(key)
    return converted


def _gemma3_fields(metadata: Metadata, fields: dict[str, Any]) -> dict[str, Any]:
    # The file lacks the attention scale. Like llama.cpp, this tells the one size that differs by its layers.
    layers = fields["num_hidden_layers"]
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if layers == 62 else fields["head_dim"]
    # The pattern says for each layer whether it slides, or is the period of the layers that do not.
    pattern = metadata.get("attention.sliding_window_pattern", 6) if "sliding_window" in fields else 1
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(layers)]
    sliding_rope = dict(rope_type="default", rope_theta=metadata.get("rope.freq_base_swa", 1e4))
    return dict(
        query_pre_attn_scalar=scalar,
        layer_types=["sliding_attention" if slides else "full_attention" for slides in pattern],
        rope_parameters=dict(
            full_attention=fields["rope_parameters"], sliding_attention=sliding_rope | _attn_factor(metadata)
        ),
    )
