"""Mistral 3, whose tower is Pixtral: an image keeps its shape, and a control token ends each line of its rows."""

import math
from typing import Any

from heddle.core.vision.families.base import (
    Expansion,
    HFConfig,
    ImageLayout,
    Inputs,
    Processor,
    VisionFamily,
    require,
)


class LinesLayout(ImageLayout, frozen=True, tag=True):
    token_edge: int  # in pixels
    longest_edge: int

    @property
    def placeholder(self) -> str:
        return "[IMG]"

    def expand(self, width: int, height: int) -> Expansion:
        shrinking = max(1, width / self.longest_edge, height / self.longest_edge)
        across, down = (math.ceil(math.floor(side / shrinking) / self.token_edge) for side in (width, height))
        return Expansion("[IMG_BREAK]".join([self.placeholder * across] * down) + "[IMG_END]", across * down)


def layout(hf_config: HFConfig, processor: Processor) -> LinesLayout:
    require(hf_config, vision_feature_layer=-1)
    require(hf_config.vision_config, model_type="pixtral")
    require(processor, do_resize=True, do_center_crop=False)
    return LinesLayout(_token_edge(hf_config), processor.size["longest_edge"])


def _token_edge(hf_config: HFConfig) -> int:
    return hf_config.vision_config.patch_size * hf_config.spatial_merge_size


def encode(model: Any, inputs: Inputs) -> list[Any]:
    """`get_image_features` would keep each layer's output, and mask each pair of patches: 1.8 GB for a large image."""
    tower = model.vision_tower
    [grid] = tower.patch_conv(inputs["pixel_values"])  # [hidden, down, across]
    patches = tower.ln_pre(grid.flatten(1).T[None])
    positions = grid.new_ones(grid.shape[1:]).nonzero()  # each patch's line and column
    output = tower.transformer(patches, position_embeddings=tower.rotary_emb(patches, positions))
    return [model.multi_modal_projector(output.last_hidden_state[0], inputs["image_sizes"])]


FAMILY = VisionFamily(
    layout=layout,
    processors=("Pixtral",),
    processor_options=lambda hf_config: {"patch_size": _token_edge(hf_config)},
    encode=encode,
    patches=lambda hf_config, rows: rows * hf_config.spatial_merge_size**2,
)
