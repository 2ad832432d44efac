"""Gemma 4: an image keeps its shape, and is scaled up or down to fill a budget of tokens."""

import math
from typing import Any

from msgspec.structs import replace

from heddle.core.vision.families.base import (
    Expansion,
    HFConfig,
    ImageLayout,
    Inputs,
    Processor,
    TwoWayLayers,
    VisionFamily,
    require,
)


class BudgetLayout(ImageLayout, frozen=True, tag=True):
    token_edge: int  # in pixels
    max_rows: int

    @property
    def placeholder(self) -> str:
        return "<|image|>"

    @property
    def longest_span(self) -> int:
        return self.max_rows

    def expand(self, width: int, height: int) -> Expansion:
        scale = math.sqrt(self.max_rows * self.token_edge**2 / (width * height))
        rows = math.prod(math.floor(scale * side / self.token_edge) for side in (width, height))
        if not rows:  # a strip gets one line of them
            rows = min(max(width, height) // min(width, height), self.max_rows)
        return Expansion(f"<|image>{self.placeholder * rows}<image|>", rows)


def layout(hf_config: HFConfig, processor: Processor) -> BudgetLayout:
    tower = hf_config.vision_config
    require(processor, do_resize=True, patch_size=tower.patch_size, pooling_kernel_size=tower.pooling_kernel_size)
    return BudgetLayout(tower.patch_size * tower.pooling_kernel_size, processor.max_soft_tokens)


def unified_layout(hf_config: HFConfig, processor: Processor) -> BudgetLayout:
    require(processor, do_resize=True)
    return BudgetLayout(processor.patch_size, processor.max_soft_tokens)


def unified_options(hf_config: HFConfig) -> dict[str, Any]:
    """Its own processor, which needs torchvision, merges small patches. Gemma 4's cuts the large ones directly."""
    return {"patch_size": hf_config.vision_config.model_patch_size, "pooling_kernel_size": 1}


def tiles(inputs: Inputs) -> list[Inputs]:
    """Without the patches that pad the image to the budget, attention needs no mask."""
    is_real = inputs["image_position_ids"][0, :, 0] >= 0
    return [{name: inputs[name][:, is_real] for name in ("pixel_values", "image_position_ids")}]


def two_way_layers(hf_config: HFConfig) -> TwoWayLayers:
    return "sliding" if hf_config.text_config.use_bidirectional_attention == "vision" else "none"


FAMILY = VisionFamily(
    layout=layout,
    processors=("Gemma4",),
    tiles=tiles,
    patches=lambda hf_config, rows: rows * hf_config.vision_config.pooling_kernel_size**2,
    embedded_token=lambda hf_config: hf_config.text_config.pad_token_id or 0,
    two_way_layers=two_way_layers,
)
UNIFIED_FAMILY = replace(
    FAMILY,
    layout=unified_layout,
    processors=("Gemma4", "Gemma4Unified"),
    processor_options=unified_options,
    patches=lambda hf_config, rows: 0,  # it has no layers
)
