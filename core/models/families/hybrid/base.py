"""What the hybrid families share in reading their configs and their fused tensors."""

from itertools import accumulate, pairwise
from typing import Any

from heddle.core.models.config import AttentionConfig, LinearAttentionConfig, ModelConfig
from heddle.core.models.families.base import ConfigReader, HFConfig


def check_positive(hf_config: HFConfig, *sizes: str) -> None:
    for size in sizes:
        if getattr(hf_config, size) < 1:
            raise ValueError(f"{size} is {getattr(hf_config, size)}, and not at least 1")


def full_attention(read: ConfigReader, index: int, **fields: Any) -> AttentionConfig:
    """No hybrid has a sliding window in transformers."""
    if (layer_type := read.layer_type(index)) != "full_attention":
        raise ValueError(f"it has layers of the kind {layer_type!r}, which is not served in this family")
    return read.attention(index, **fields)


def linear_attention_of(config: ModelConfig) -> LinearAttentionConfig | None:
    return next((each for each in config.recurrent_layers.values() if isinstance(each, LinearAttentionConfig)), None)


def consecutive(**widths: int) -> dict[str, slice]:
    """The rows of parts that follow each other. The last takes all that are left, so a wrong shape shows in it."""
    starts = [0, *accumulate(widths.values())][:-1]
    return {part: slice(*ends) for part, ends in zip(widths, pairwise([*starts, None]), strict=True)}
