"""Reads what a model needs to see images: its tower's config, and its image processor's."""

from pathlib import Path

from msgspec.structs import replace

from heddle.core.models.config import AttentionConfig, LayerConfig, ModelConfig, VisionConfig
from heddle.core.models.hf_config import errors_about, read_hf_config
from heddle.core.vision.families import VISION_FAMILIES
from heddle.core.vision.families.base import HFConfig, VisionFamily

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def with_vision(config: ModelConfig, folder: Path) -> ModelConfig:
    """The config is unchanged unless the folder describes a tower of a known family, and an image processor."""
    hf_config = read_hf_config(folder)
    family = VISION_FAMILIES.get(hf_config.model_type)
    has_processor = any((folder / name).exists() for name in _PROCESSOR_FILES)
    if not family or not has_processor or not hf_config.vision_config or config.transformers or config.pooler:
        return config
    from heddle.core.vision import loading  # it takes a second to import

    with errors_about(folder / "config.json"):
        vision = VisionConfig(
            layout=family.layout(hf_config, loading.load_processor(folder)),
            image_token=hf_config.image_token_id,
            embedded_token=family.embedded_token(hf_config),
            deepstack_layers=family.deepstack_layers(hf_config),
            parameters=loading.count_parameters(hf_config),
        )
        if vision.deepstack_layers >= len(config.layers):
            raise ValueError("its deepstack_visual_indexes are as many as its layers")
        return replace(config, vision=vision, layers=[_seeing(layer, family, hf_config) for layer in config.layers])


def _seeing(layer: LayerConfig, family: VisionFamily, hf_config: HFConfig) -> LayerConfig:
    """The layer, with the positions and the attention that images have in it."""
    if not isinstance(mixer := layer.mixer, AttentionConfig):
        return layer
    two_way = family.two_way_layers(hf_config) in ("all", "sliding" if mixer.window else None)
    rope = replace(mixer.rope, axes=family.rope_axes(hf_config, len(mixer.rope.frequencies)))
    return replace(layer, mixer=replace(mixer, rope=rope, two_way_images=two_way))
