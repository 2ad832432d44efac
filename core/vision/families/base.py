"""What a family of vision-language models states about itself. The front reads this too, so it imports no torch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct

HFConfig = Any  # transformers' config of the whole model
Processor = Any  # its image processor
Inputs = dict[str, Any]  # the tensors that the processor makes of one image
TwoWayLayers = Literal["none", "sliding", "all"]


class Expansion(Struct, frozen=True):
    """What takes the place of an image's placeholder in a prompt."""

    text: str  # with an image token for each row of the tower's
    rows: int
    grid_width: int = 0  # of those rows, for M-RoPE


class ImageLayout(Struct, frozen=True):
    """The image processor's arithmetic on sizes, by which the front counts tokens without torch or any pixels."""

    @property
    def placeholder(self) -> str:
        """The control token that a chat template writes for an image."""
        raise NotImplementedError

    @property
    def markup(self) -> str:
        """All that a chat template writes for an image."""
        return self.placeholder

    @property
    def longest_span(self) -> int:
        """The most image tokens in a row. Only a family with two-way attention has to say."""
        raise NotImplementedError

    def expand(self, width: int, height: int) -> Expansion:
        raise NotImplementedError


def require(settings: Any, **values: Any) -> None:
    """Raises ValueError unless a config or a processor has these values. An unset option counts as false."""
    for name, value in values.items():
        if ((found := getattr(settings, name, None)) or False) != value:
            raise ValueError(f"{name} is {found!r}, where {value!r} is needed")


def image_features(model: Any, inputs: Inputs) -> Sequence[Any]:
    """As most of transformers' models give them."""
    return [model.get_image_features(**inputs, return_dict=True).pooler_output[0]]


def tile_patches(hf_config: HFConfig, rows: int) -> int:
    """For a tower whose inputs all have one size."""
    return (hf_config.vision_config.image_size // hf_config.vision_config.patch_size) ** 2


class VisionFamily(Struct, frozen=True, kw_only=True):
    layout: Callable[[HFConfig, Processor], Any]  # an ImageLayout
    # What checkpoints call the image processor, before "ImageProcessor". The first one's version for Pillow is used.
    processors: tuple[str, ...]
    processor_options: Callable[[HFConfig], dict[str, Any]] = lambda hf_config: {}  # these replace its file's
    # Runs the tower. It returns the rows that replace the tokens' embeddings, and then those of each DeepStack layer.
    encode: Callable[[Any, Inputs], Sequence[Any]] = image_features
    # The parts of an image that attention keeps apart. They are encoded one by one, which takes less memory.
    tiles: Callable[[Inputs], list[Inputs]] = lambda inputs: [inputs]
    # How many patches go through the tower's layers at once, for an image of this many rows.
    patches: Callable[[HFConfig, int], int] = tile_patches
    deepstack_layers: Callable[[HFConfig], int] = lambda hf_config: 0
    embedded_token: Callable[[HFConfig], int] = lambda hf_config: 0
    two_way_layers: Callable[[HFConfig], TwoWayLayers] = lambda hf_config: "none"
    rope_axes: Callable[[HFConfig, int], tuple[int, ...]] = lambda hf_config, pairs: ()
