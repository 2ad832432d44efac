"""The families that see images, by the `model_type` of their `config.json`."""

from heddle.core.vision.families import idefics3
from heddle.core.vision.families.base import VisionFamily

VISION_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": idefics3.FAMILY,
    "smolvlm": idefics3.FAMILY,
}

AnyImageLayout = idefics3.TiledLayout
