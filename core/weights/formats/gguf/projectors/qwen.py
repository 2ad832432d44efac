"""The towers of Qwen2.5-VL and of Qwen3-VL, which Qwen3.5 has too."""

import functools
from collections.abc import Callable

import torch

from heddle.core.weights.files import LazyTensor, Tensors
from heddle.core.weights.formats.gguf.architectures.base import Fields, mlp_names
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.projectors.base import Mmproj, Projector, layer_names, normalization_fields

_NAMES = {
    "v.patch_embd": "model.visual.patch_embed.proj",
    **layer_names("model.visual.blocks", dict(ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj")),
}
_QWEN2_5_NAMES = _NAMES | {
    **layer_names("model.visual.blocks", mlp_names("mlp")),
    "v.post_ln": "model.visual.merger.ln_q",
    "mm.0": "model.visual.merger.mlp.0",
    "mm.2": "model.visual.merger.mlp.2",
}
_QWEN3_NAMES = _NAMES | {
    "v.position_embd": "model.visual.pos_embed",
    **layer_names("model.visual.blocks", dict(ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2")),
    "v.post_ln": "model.visual.merger.norm",
    "mm.0": "model.visual.merger.linear_fc1",
    "mm.2": "model.visual.merger.linear_fc2",
    "v.deepstack.{}.norm": "model.visual.deepstack_merger_list.{}.norm",
    "v.deepstack.{}.fc1": "model.visual.deepstack_merger_list.{}.linear_fc1",
    "v.deepstack.{}.fc2": "model.visual.deepstack_merger_list.{}.linear_fc2",
}


def _tower_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    return dict(
        depth=mmproj.layers,
        hidden_size=mmproj["embedding_length"],
        intermediate_size=mmproj.mlp_width,
        num_heads=mmproj["attention.head_count"],
        patch_size=mmproj["patch_size"],
        spatial_merge_size=_merge_size(mmproj),
        out_hidden_size=model["embedding_length"],
    )


def _merge_size(mmproj: Mmproj) -> int:
    return int(mmproj.get("spatial_merge_size", 2))


def _qwen2_5_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    period = mmproj["n_wa_pattern"]
    full = list(range(period - 1, mmproj.layers, period))
    windows = dict(window_size=mmproj.get("window_size") or 112, fullatt_block_indexes=full)
    return dict(vision_config=_tower_fields(mmproj, model) | windows)


def _qwen3_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    deepstack = _deepstack_layers(mmproj)
    if len(deepstack) != (taken := model.get("n_deepstack_layers", 0)):
        raise ValueError(f"it has {len(deepstack)} DeepStack layers, and the model takes {taken}")
    tower = _tower_fields(mmproj, model) | dict(
        num_position_embeddings=mmproj.shape("v.position_embd.weight")[0], deepstack_visual_indexes=deepstack
    )
    return dict(vision_config=tower)


def _deepstack_layers(mmproj: Mmproj) -> list[int]:
    return [layer for layer in range(mmproj.layers) if f"v.deepstack.{layer}.fc1.weight" in mmproj.tensors]


def _processor_fields(mmproj: Mmproj, min_tokens: int) -> Fields:
    """Unless the file limits an image's pixels, the limits are those of the published processors."""
    token_pixels = (mmproj["patch_size"] * _merge_size(mmproj)) ** 2
    size = dict(
        shortest_edge=mmproj.get("image_min_pixels") or min_tokens * token_pixels,
        longest_edge=mmproj.get("image_max_pixels") or 16384 * token_pixels,
    )
    return normalization_fields(mmproj) | dict(
        image_processor_type="Qwen2VLImageProcessor",
        size=size,
        patch_size=mmproj["patch_size"],
        merge_size=_merge_size(mmproj),
    )


def _join(tensors: Tensors, whole: str, names: list[str], join: Callable[[list[torch.Tensor]], torch.Tensor]) -> None:
    if all(name in tensors for name in names):
        parts = [tensors.pop(name) for name in names]
        tensors[whole] = LazyTensor(parts[0].file, lambda: join([part.read() for part in parts]))


def _join_frames(tensors: Tensors) -> None:
    """The converter cuts the patches' convolution into one for each of its two frames."""
    name = "v.patch_embd.weight"
    _join(tensors, name, [name, f"{name}.1"], functools.partial(torch.stack, dim=2))


def _restore_qwen2_5(mmproj: Mmproj, tensors: Tensors) -> None:
    _join_frames(tensors)
    tensors.pop("v.position_embd.weight", None)  # early files have one that is never used
    for layer in range(mmproj.layers):
        for suffix in "weight", "bias":
            parts = [f"v.blk.{layer}.attn_{part}.{suffix}" for part in "qkv"]
            _join(tensors, f"v.blk.{layer}.attn_qkv.{suffix}", parts, torch.cat)


def _restore_qwen3(mmproj: Mmproj, tensors: Tensors) -> None:
    """A DeepStack merger is numbered by the layer that it reads, and in transformers by its place among the others."""
    _join_frames(tensors)
    for index, layer in enumerate(_deepstack_layers(mmproj)):
        for name in [name for name in tensors if name.startswith(f"v.deepstack.{layer}.")]:
            tensors[name.replace(str(layer), str(index), 1)] = tensors.pop(name)


QWEN2_5_VL = Projector(
    model_types={"qwen2vl": "qwen2_5_vl"},
    image_token="<|image_pad|>",
    config_fields=_qwen2_5_fields,
    processor_fields=functools.partial(_processor_fields, min_tokens=4),
    names=_QWEN2_5_NAMES,
    restore=_restore_qwen2_5,
)
QWEN3_VL = Projector(
    model_types={"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
    image_token="<|image_pad|>",
    config_fields=_qwen3_fields,
    processor_fields=functools.partial(_processor_fields, min_tokens=64),
    names=_QWEN3_NAMES,
    restore=_restore_qwen3,
)
