"""The families that mix attention with recurrent layers."""

from heddle.core.models.families.base import DecoderFamily
from heddle.core.models.families.hybrid import lfm2, lfm2_moe, nemotron_h, qwen3_5, qwen3_5_moe, qwen3_next

HYBRIDS: dict[str, DecoderFamily] = {
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "lfm2": lfm2.FAMILY,
    "lfm2_moe": lfm2_moe.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
}
