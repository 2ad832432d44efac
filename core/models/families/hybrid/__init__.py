"""The families that mix attention with recurrent layers."""

from heddle.core.models.families.base import DecoderFamily

HYBRIDS: dict[str, DecoderFamily] = {}
