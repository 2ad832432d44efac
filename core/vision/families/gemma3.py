"""Gemma 3: every image is scaled to one square, and its rows attend to each other both ways."""

from heddle.core.vision.families.base import (
    Expansion,
    HFConfig,
    ImageLayout,
    Inputs,
    Processor,
    VisionFamily,
    require,
)


class SquareLayout(ImageLayout, frozen=True, tag=True):
    rows: int

    @property
    def placeholder(self) -> str:
        return "<start_of_image>"

    @property
    def longest_span(self) -> int:
        return self.rows

    def expand(self, width: int, height: int) -> Expansion:
        return Expansion(f"\n\n{self.placeholder}{'<image_soft_token>' * self.rows}<end_of_image>\n\n", self.rows)


def layout(hf_config: HFConfig, processor: Processor) -> SquareLayout:
    edge = hf_config.vision_config.image_size
    require(processor, do_resize=True, do_pan_and_scan=False)
    require(processor.size, height=edge, width=edge)
    return SquareLayout(hf_config.mm_tokens_per_image)


def tiles(inputs: Inputs) -> list[Inputs]:
    return [{"pixel_values": inputs["pixel_values"]}]


FAMILY = VisionFamily(layout=layout, processors=("Gemma3",), tiles=tiles, two_way_layers=lambda hf_config: "all")
