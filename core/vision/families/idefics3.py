"""Idefics3 and SmolVLM: an image is cut into square tiles, which are followed by a small copy of the whole."""

import math

from heddle.core.vision.families.base import Expansion, HFConfig, ImageLayout, Inputs, Processor, VisionFamily

MAX_EDGE = 4096  # the processor's own limit
_SEPARATOR = "<fake_token_around_image>"


class TiledLayout(ImageLayout, frozen=True, tag=True):
    longest_edge: int | None  # to which an image is scaled first
    tile_edge: int | None  # None if images are not cut
    tile_rows: int

    @property
    def placeholder(self) -> str:
        return "<image>"

    def expand(self, width: int, height: int) -> Expansion:
        across, down = self._tiles(width, height)
        tile = self.placeholder * self.tile_rows
        whole = f"{_SEPARATOR}<global-img>{tile}{_SEPARATOR}"
        if across == down == 1:
            return Expansion(whole, self.tile_rows)
        lines = (
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(across))
            for row in range(down)
        )
        return Expansion("\n".join([*lines, "", whole]), (across * down + 1) * self.tile_rows)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        if not self.tile_edge:
            return 1, 1
        if self.longest_edge:
            width, height = _scaled(width, height, self.longest_edge)
            width, height = max(1, width + width % 2), max(1, height + height % 2)
            if max(width, height) > MAX_EDGE:
                width, height = (max(1, side) for side in _scaled(width, height, MAX_EDGE))
        width, height = _scaled(width, height, math.ceil(max(width, height) / self.tile_edge) * self.tile_edge)
        return math.ceil(width / self.tile_edge), math.ceil(height / self.tile_edge)


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    """It rounds as the processor does."""
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def layout(hf_config: HFConfig, processor: Processor) -> TiledLayout:
    edge = processor.max_image_size["longest_edge"]
    patches = edge // hf_config.vision_config.patch_size  # the tower drops a margin that is less than a patch
    if patches % hf_config.scale_factor:
        raise ValueError(f"a tile of max_image_size is {patches} patches wide, which scale_factor does not divide")
    return TiledLayout(
        longest_edge=processor.size["longest_edge"] if processor.do_resize else None,
        tile_edge=edge if processor.do_image_splitting else None,
        tile_rows=(patches // hf_config.scale_factor) ** 2,
    )


def tiles(inputs: Inputs) -> list[Inputs]:
    """All have the same size, so none needs a mask."""
    return [{"pixel_values": tile} for tile in inputs["pixel_values"].split(1, dim=1)]


FAMILY = VisionFamily(layout=layout, processors=("Idefics3", "SmolVLM"), tiles=tiles)
