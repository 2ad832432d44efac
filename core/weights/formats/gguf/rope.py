"""Writes a GGUF file's RoPE as transformers' `rope_parameters`."""

import math
from typing import Any

from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.tensors import floats

Parameters = dict[str, Any]


def rope_parameters(model: GGUFModel, head_dim: int, default_scaling: str = "linear") -> Parameters:
    scaling = model.get("rope.scaling.type") or default_scaling
    if scaling not in ("none", "default", "linear", "yarn", "longrope"):
        raise model.refusal("rope.scaling.type")
    factor = model.get("rope.scaling.factor") or model.get("rope.scale_linear") or 1.0
    if scaling in ("none", "default"):
        factor = 1.0
    rope = dict(
        rope_type="default",
        rope_theta=model.get("rope.freq_base") or 1e4,
        partial_rotary_factor=model.get("rope.dimension_count", head_dim) / head_dim,
    )
    if any(name.startswith("rope_") for name in model.tensors):
        if scaling == "yarn":
            raise model.refusal("rope.scaling.type")
        return rope | _stored_factors(model, factor)
    if scaling == "yarn":
        return rope | _yarn(model, factor)
    if factor != 1:
        rope |= dict(rope_type="linear", factor=factor)
    return rope | _attn_factor(model)


def mrope_parameters(model: GGUFModel, head_dim: int) -> Parameters:
    """With the number of frequencies that turn by an image's time, rows and columns. Text is the same without them."""
    sections = model.get("rope.dimension_sections")
    return rope_parameters(model, head_dim) | (dict(mrope_section=sections[:3]) if sections else {})


def sliding_rope_parameters(model: GGUFModel) -> Parameters:
    """Gemma's sliding-window layers have a base of their own, and no scaling."""
    return dict(rope_type="default", rope_theta=model.get("rope.freq_base_swa", 1e4)) | _attn_factor(model)


def with_mscale(rope: Parameters, mscale: float, mscale_all_dim: float) -> Parameters:
    """YaRN as DeepSeek has it, whose attention factor is a ratio of two of YaRN's own."""
    if rope["rope_type"] != "yarn" or not mscale_all_dim:
        return rope
    factor = rope["factor"]
    ratio = _yarn_mscale(factor, mscale) / _yarn_mscale(factor, mscale_all_dim)
    attention_factor = rope["attention_factor"] / _yarn_mscale(factor) * ratio
    return rope | dict(mscale=mscale, mscale_all_dim=mscale_all_dim, attention_factor=attention_factor)


def original_context(model: GGUFModel) -> int:
    return int(model.get("rope.scaling.original_context_length") or model["context_length"])


def _stored_factors(model: GGUFModel, factor: float) -> Parameters:
    """Llama 3's and Phi-3's scalings are stored as a factor for each frequency, which is what LongRoPE takes."""
    context = model["context_length"]
    if "rope_freqs.weight" in model.tensors:
        names = ["rope_freqs.weight"] * 2
        original = context  # they hold at any length
    else:
        names = ["rope_factors_short.weight", "rope_factors_long.weight"]
        original = original_context(model)
    short_factor, long_factor = ((floats(model.stored(name)) * factor).tolist() for name in names)
    return dict(
        rope_type="longrope",
        short_factor=short_factor,
        long_factor=long_factor,
        attention_factor=model.get("rope.scaling.attn_factor", 1.0),
        original_max_position_embeddings=original,
        factor=context / original,
    )


def _yarn(model: GGUFModel, factor: float) -> Parameters:
    return dict(
        rope_type="yarn",
        factor=factor,
        original_max_position_embeddings=original_context(model),
        attention_factor=_yarn_mscale(factor) * _yarn_multiplier(model, factor),
        beta_fast=model.get("rope.scaling.yarn_beta_fast") or 32.0,
        beta_slow=model.get("rope.scaling.yarn_beta_slow") or 1.0,
    )


def _yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    """transformers has this too, but takes a worker seconds to import."""
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


def _attn_factor(model: GGUFModel) -> Parameters:
    """llama.cpp applies it under any scaling, and under none."""
    value = model.get("rope.scaling.attn_factor", 1)
    return {} if value == 1 else dict(attn_factor=value)


def _yarn_multiplier(model: GGUFModel, factor: float) -> float:
    """Of YaRN's own attention factor.

    llama.cpp's converter writes one key for a config's `attn_factor`, a multiplier, and for its `attention_factor`,
    the whole factor. Only a multiplier is ever below 1, and a larger value could be either.
    """
    key = "rope.scaling.yarn_attn_factor"
    converted = model.get(key, 1.0)
    if model.get("rope.scaling.attn_factor") is not None or abs(converted - _yarn_mscale(factor)) < 1e-4:
        return float(model.get("rope.scaling.attn_factor", 1.0))
    if not 0 < converted <= 1:
        raise model.refusal(key)
    return float(converted)
