"""What the hybrid families share in reading their configs and their fused tensors."""

from itertools import accumulate, pairwise
from typing import Any

from heddle.core.models.config import AttentionConfig, LinearAttentionConfig, ModelConfig
from heddle.core.models.families.base import ConfigReader, HFConfig


def require(hf_config: HFConfig, **allowed: tuple[Any, ...]) -> None:
    """Refuses any other value of these options. The transformers back end is no way out, since it keeps no states."""
    for option, values in allowed.items():
        value = getattr(hf_config, option, None)
        if value is not None and value not in values:
            raise ValueError(f"it sets {option} to {value!r}, which is not served in this family")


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
