"""Reads a config's RoPE parameters: the frequencies, and the context length that RoPE scaling allows."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from heddle.core.models.config import RopeConfig
from heddle.core.models.families.base import DecoderFamily, HFConfig, Unsupported

# "dynamic" changes nothing within the model's own context.
ROPE_TYPES = "default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"

# The keys that transformers reads, and those that change nothing for text.
_COMMON_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
    *("finetuned", "mrope_section", "mrope_interleaved"),
}
# These come from YaRN's own code and from vLLM, and transformers passes over them. At these values that does no harm.
_YARN_KEYS = {"attn_factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True}
_LONGROPE_KEYS = "short_mscale", "long_mscale"


def context_length(hf_config: HFConfig, max_context: int | None) -> int:
    """The model's limit, given the context that the user asked for.

    LongRoPE changes the frequencies of a whole sequence once it outgrows the original context, which would make its KV
    cache stale. So the original context is the limit, unless a longer one is asked for: then every sequence gets the
    long frequencies.
    """
    parameters = getattr(hf_config, "rope_parameters", None) or {}
    rope_type = parameters.get("rope_type")
    stated = hf_config.max_position_embeddings
    requested = max_context or 0
    if rope_type == "longrope" and requested <= parameters["original_max_position_embeddings"]:
        return min(stated, parameters["original_max_position_embeddings"])
    if rope_type in ("linear", "yarn"):  # many configs state the length from before their scaling
        original = parameters.get("original_max_position_embeddings") or stated
        scaled = int((parameters.get("factor") or 1) * original)
        return max(stated, min(requested, scaled))
    return stated


def read_rope(hf_config: HFConfig, family: DecoderFamily, context: int, layer_type: str, head_dim: int) -> RopeConfig:
    """Each type of layer may have its own."""
    by_type = layer_type in hf_config.rope_parameters
    parameters = hf_config.rope_parameters[layer_type] if by_type else hf_config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type not in ROPE_TYPES:
        raise ValueError(f"rope_type is {rope_type!r}, and only {', '.join(ROPE_TYPES)} are supported")
    # Proportional RoPE pairs the values of a whole head, and gives the last pairs a frequency of 0.
    rotary_dim = head_dim if rope_type == "proportional" else int(head_dim * parameters.get("partial_rotary_factor", 1))
    if rotary_dim % 2 or head_dim % 2 or (rotary_dim != head_dim and not family.partial_rope):
        raise Unsupported(f"it rotates {rotary_dim} of a head's {head_dim} values")
    for key, value in parameters.items():
        if value is not None and key not in (*_COMMON_KEYS, *_YARN_KEYS, *_LONGROPE_KEYS, *family.rope_keys):
            raise Unsupported(f"its RoPE sets {key}")
    exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
    frequencies = unscaled = 1 / parameters["rope_theta"] ** exponents
    scale = 1.0
    if rope_type != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](
            hf_config, seq_len=context, layer_type=layer_type if by_type else None
        )
    if 2 * len(frequencies) != rotary_dim:
        raise ValueError(f"its RoPE is for {2 * len(frequencies)} values, and its heads rotate {rotary_dim}")
    stated = {key: value for key, value in parameters.items() if value is not None}
    if rope_type == "yarn" and stated.get("extrapolation_factor", 1) != 1:
        frequencies = torch.lerp(unscaled / stated["factor"], frequencies, stated["extrapolation_factor"])
    turning = frequencies[frequencies > 0] if rope_type == "proportional" else frequencies
    attention_factor = _attention_factor(stated, float(scale), context)
    return RopeConfig(tuple(turning.tolist()), attention_factor, gap=len(frequencies) - len(turning))


def _attention_factor(parameters: dict[str, Any], computed: float, context: int) -> float:
    """`computed` is transformers' value, which is final if the config states it."""
    if "attention_factor" in parameters:
        return computed
    if parameters["rope_type"] == "longrope":
        is_long = context > parameters["original_max_position_embeddings"]
        computed = parameters.get("long_mscale" if is_long else "short_mscale", computed)
    elif not parameters.get("apply_yarn_scaling", True):
        computed = 1.0
    return float(computed * parameters.get("attn_factor", 1))


def check_for_transformers(hf_config: HFConfig) -> None:
    """Refuses the keys that the transformers back end would pass over."""
    parameters = getattr(hf_config, "rope_parameters", None) or {}
    for each in parameters, *(value for value in parameters.values() if isinstance(value, dict)):
        for key, neutral in _YARN_KEYS.items():
            if each.get(key) not in (None, neutral):
                raise ValueError(f"its RoPE sets {key}, which only Heddle's own kernels apply")
