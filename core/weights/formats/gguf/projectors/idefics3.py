"""Idefics3 and SmolVLM."""

from heddle.core.weights.formats.gguf.architectures.base import Fields
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.projectors.base import (
    Mmproj,
    Projector,
    normalization_fields,
    siglip_fields,
    siglip_names,
)

_TILES_ACROSS = 4  # for early files, which do not say


def _config_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    return dict(vision_config=siglip_fields(mmproj), scale_factor=mmproj["projector.scale_factor"])


def _processor_fields(mmproj: Mmproj) -> Fields:
    tile_edge = mmproj["image_size"]
    return normalization_fields(mmproj) | dict(
        image_processor_type="Idefics3ImageProcessor",
        size=dict(longest_edge=mmproj.get("preproc_image_size") or _TILES_ACROSS * tile_edge),
        max_image_size=dict(longest_edge=tile_edge),
    )


IDEFICS3 = Projector(
    model_types={"llama": "idefics3"},
    image_token="<image>",
    config_fields=_config_fields,
    processor_fields=_processor_fields,
    names=siglip_names("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"},
)
