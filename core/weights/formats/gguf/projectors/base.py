"""An mmproj file's header, what a projector type states about itself, and what most of them share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import Fields, Names
from heddle.core.weights.formats.gguf.header import read_header
from heddle.core.weights.formats.gguf.model import GGUFModel


class Mmproj:
    """Keys are named without `clip.vision.` or `clip.` before them. An audio tower is left out."""

    def __init__(self, file: Path) -> None:
        header = read_header(file)
        self.file = file
        self._metadata = header.metadata
        self.tensors = {name: info for name, info in header.tensors.items() if not name.startswith(("a.", "mm.a."))}

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"it lacks clip.vision.{key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        spellings = f"clip.vision.{key}", f"clip.{key}", key
        return next((self._metadata[each] for each in spellings if each in self._metadata), default)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return self.tensors[name].shape

    @property
    def layers(self) -> int:
        count = int(self["block_count"])
        self.shape(f"v.blk.{count - 1}.ln1.weight")  # which bounds the loops over layers
        return count

    @property
    def has_swapped_mlp(self) -> bool:
        """Early converters gave ffn_up's name to ffn_down, and the other way round."""
        return self.shape("v.blk.0.ffn_down.weight")[0] != self["embedding_length"]

    @property
    def mlp_width(self) -> int:
        """Some early files state 0."""
        return self.shape("v.blk.0.ffn_down.weight")[0 if self.has_swapped_mlp else 1]


class Projector(NamedTuple):
    model_types: dict[str, str]  # for each architecture of a text model that it serves, transformers' type of the whole
    image_token: str
    config_fields: Callable[[Mmproj, GGUFModel], Fields]  # those under `text_config` are added to the text model's
    processor_fields: Callable[[Mmproj], Fields]
    names: Names  # in which {} is a layer's number
    # Undoes what the converter did to the tensors' orders and values. They still have GGUF's names.
    restore: Callable[[Mmproj, Tensors], None] = lambda mmproj, tensors: None
    image_token_field: str = "image_token_id"


def tower_fields(mmproj: Mmproj) -> Fields:
    return dict(
        hidden_size=mmproj["embedding_length"],
        intermediate_size=mmproj.mlp_width,
        num_hidden_layers=mmproj.layers,
        num_attention_heads=mmproj["attention.head_count"],
        patch_size=mmproj["patch_size"],
    )


def normalization_fields(mmproj: Mmproj) -> Fields:
    return dict(image_mean=mmproj["image_mean"], image_std=mmproj["image_std"])


def layer_names(prefix: str, modules: Names) -> Names:
    return {f"v.blk.{{}}.{stem}": f"{prefix}.{{}}.{module}" for stem, module in modules.items()}


def siglip_fields(mmproj: Mmproj) -> Fields:
    return tower_fields(mmproj) | dict(
        image_size=mmproj["image_size"], layer_norm_eps=mmproj["attention.layer_norm_epsilon"]
    )


def siglip_names(tower: str) -> Names:
    modules = {
        **{f"attn_{matrix}": f"self_attn.{matrix}_proj" for matrix in ("q", "k", "v", "out")},
        **dict(ln1="layer_norm1", ln2="layer_norm2", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
    }
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        **layer_names(f"{tower}.encoder.layers", modules),
        "v.post_ln": f"{tower}.post_layernorm",
    }
