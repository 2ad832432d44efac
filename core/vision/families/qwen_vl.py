"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its shape within limits on its area, and its rows have M-RoPE."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from heddle.core.vision.families.base import (
    Expansion,
    HFConfig,
    ImageLayout,
    Inputs,
    Processor,
    VisionFamily,
    require,
)


class GridLayout(ImageLayout, frozen=True, tag=True):
    token_edge: int  # in pixels
    min_pixels: int
    max_pixels: int

    @property
    def placeholder(self) -> str:
        return "<|image_pad|>"

    @property
    def markup(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def expand(self, width: int, height: int) -> Expansion:
        across, down = self._grid(width, height)
        return Expansion(self.placeholder * (across * down), across * down, grid_width=across)

    def _grid(self, width: int, height: int) -> list[int]:
        """It rounds as the processor does."""
        edge = self.token_edge
        grid = [round(side / edge) for side in (width, height)]
        pixels = math.prod(grid) * edge**2
        if pixels > self.max_pixels:
            shrinking = math.sqrt(width * height / self.max_pixels)
            return [max(1, math.floor(side / shrinking / edge)) for side in (width, height)]
        if pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            return [math.ceil(side * growth / edge) for side in (width, height)]
        return grid


def layout(hf_config: HFConfig, processor: Processor) -> GridLayout:
    tower = hf_config.vision_config
    require(
        processor,
        do_resize=True,
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        temporal_patch_size=tower.temporal_patch_size,
    )
    edge = tower.patch_size * tower.spatial_merge_size
    return GridLayout(edge, processor.size["shortest_edge"], processor.size["longest_edge"])


def consecutive_axes(hf_config: HFConfig, pairs: int) -> tuple[int, ...]:
    sections = _sections(hf_config, (16, 24, 24))
    if sum(sections) != pairs:
        raise ValueError(f"its mrope_section is for {sum(sections)} pairs of values, and its heads rotate {pairs}")
    return tuple(index % 3 for index, count in enumerate(sections) for _ in range(count))


def interleaved_axes(default_sections: Sequence[int], hf_config: HFConfig, pairs: int) -> tuple[int, ...]:
    """The axes take turns. Once the height or the width has its share of the pairs, the time takes its turn."""
    sections = _sections(hf_config, default_sections)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _sections(hf_config: HFConfig, default: Sequence[int]) -> Sequence[int]:
    return hf_config.text_config.rope_parameters.get("mrope_section", default)


def with_deepstack(model: Any, inputs: Inputs) -> list[Any]:
    features = model.get_image_features(**inputs, return_dict=True)
    return [rows for [rows] in (features.pooler_output, *features.deepstack_features)]


def deepstack_layers(hf_config: HFConfig) -> int:
    tower = hf_config.vision_config
    return sum(index in tower.deepstack_visual_indexes for index in range(tower.depth))


QWEN2_5_VL = VisionFamily(
    layout=layout,
    processors=("Qwen2VL", "Qwen2_5_VL"),
    patches=lambda hf_config, rows: rows * hf_config.vision_config.spatial_merge_size**2,
    rope_axes=consecutive_axes,
)
QWEN3_5 = replace(QWEN2_5_VL, rope_axes=functools.partial(interleaved_axes, (11, 11, 10)))
QWEN3_VL = replace(
    QWEN2_5_VL,
    rope_axes=functools.partial(interleaved_axes, (24, 20, 20)),
    encode=with_deepstack,
    deepstack_layers=deepstack_layers,
)
