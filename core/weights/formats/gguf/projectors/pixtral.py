"""Mistral 3, whose tower is Pixtral's."""

from heddle.core.weights import transforms
from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import Fields, mlp_names, transform
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.projectors.base import (
    Mmproj,
    Projector,
    layer_names,
    normalization_fields,
    tower_fields,
)

_MODULES = {
    **{f"attn_{matrix}": f"attention.{matrix}_proj" for matrix in "qkv"},
    **mlp_names("feed_forward"),
    **dict(attn_out="attention.o_proj", ln1="attention_norm", ln2="ffn_norm"),
}
_NAMES = {
    "v.patch_embd": "model.vision_tower.patch_conv",
    "v.pre_ln": "model.vision_tower.ln_pre",
    **layer_names("model.vision_tower.transformer.layers", _MODULES),
    "mm.input_norm": "model.multi_modal_projector.norm",
    "mm.patch_merger": "model.multi_modal_projector.patch_merger.merging_layer",
    "mm.1": "model.multi_modal_projector.linear_1",
    "mm.2": "model.multi_modal_projector.linear_2",
}


def _config_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    if "mm.patch_merger.weight" not in mmproj.tensors:
        raise ValueError("it has no patch merger, like Pixtral 12B, which is not served")
    activation = "silu" if mmproj.get("use_silu") else "gelu" if mmproj.get("use_gelu") else "quick_gelu"
    return dict(
        vision_config=tower_fields(mmproj) | dict(image_size=mmproj["image_size"], hidden_act=activation),
        spatial_merge_size=mmproj["spatial_merge_size"],
        multimodal_projector_bias="mm.1.bias" in mmproj.tensors,
    )


def _processor_fields(mmproj: Mmproj) -> Fields:
    return normalization_fields(mmproj) | dict(
        image_processor_type="PixtralImageProcessor",
        size=dict(longest_edge=mmproj["image_size"]),
        patch_size=mmproj["patch_size"],
    )


def _restore(mmproj: Mmproj, tensors: Tensors) -> None:
    tensors.pop("v.token_embd.img_break", None)  # a copy of the text model's row
    head_dim = mmproj["embedding_length"] // mmproj["attention.head_count"]
    transform(tensors, ("attn_q.weight", "attn_k.weight"), lambda each: transforms.deinterleave_rope(each, head_dim))


PIXTRAL = Projector(
    model_types=dict.fromkeys(("llama", "mistral3"), "mistral3"),
    image_token="[IMG]",
    image_token_field="image_token_index",
    config_fields=_config_fields,
    processor_fields=_processor_fields,
    names=_NAMES,
    restore=_restore,
)
