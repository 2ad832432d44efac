"""The text models of Qwen3-VL and its MoE: Qwen3's, with no sliding window. M-RoPE and DeepStack come with images."""

from msgspec.structs import replace

from heddle.core.models.config import AttentionConfig, LayerConfig
from heddle.core.models.families import qwen3, qwen3_moe
from heddle.core.models.families.base import ConfigReader, DecoderFamily


def layer(read: ConfigReader, index: int) -> LayerConfig:
    return _without_window(qwen3.layer(read, index))


def moe_layer(read: ConfigReader, index: int) -> LayerConfig:
    return _without_window(qwen3_moe.sparse_layer(read, index, normalized=True))


def _without_window(layer: LayerConfig) -> LayerConfig:
    """transformers passes over a `sliding_window` that is left from the config of a text model."""
    assert isinstance(layer.mixer, AttentionConfig)
    return replace(layer, mixer=replace(layer.mixer, window=None))


FAMILY = DecoderFamily(layer=layer, part_of="qwen3_vl")
MOE_FAMILY = DecoderFamily(layer=moe_layer, transposed_experts=None, part_of="qwen3_vl_moe")
