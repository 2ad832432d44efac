"""The towers of Gemma 3 and Gemma 4."""

from heddle.core.weights.files import Tensors
from heddle.core.weights.formats.gguf.architectures.base import Fields, attention_names, mlp_names, transform
from heddle.core.weights.formats.gguf.model import GGUFModel
from heddle.core.weights.formats.gguf.projectors.base import (
    Mmproj,
    Projector,
    layer_names,
    normalization_fields,
    siglip_fields,
    siglip_names,
    tower_fields,
)
from heddle.core.weights.formats.gguf.tensors import less_one, reshaped

_GEMMA3_NAMES = siglip_names("model.vision_tower") | {
    "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
}

_GEMMA4_MODULES = {
    **attention_names("self_attn"),
    **mlp_names("mlp"),
    "attn_out": "self_attn.o_proj",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
# A projection holds the limits of its inputs and outputs, and a module with its matrix.
_GEMMA4_MATRICES = {
    f"{stem}.weight": f"{name}.linear.weight" for stem, name in _GEMMA4_MODULES.items() if "proj" in name
}
_GEMMA4_NAMES = {
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    **layer_names("model.vision_tower.encoder.layers", _GEMMA4_MODULES | _GEMMA4_MATRICES),
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
_GEMMA4_LIMITS = "input_min", "input_max", "output_min", "output_max"


def _gemma3_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    side = mmproj["image_size"] // mmproj["patch_size"] // mmproj.get("projector.scale_factor", 4)
    return dict(vision_config=siglip_fields(mmproj) | dict(vision_use_head=False), mm_tokens_per_image=side**2)


def _gemma3_processor_fields(mmproj: Mmproj) -> Fields:
    size = dict.fromkeys(("height", "width"), mmproj["image_size"])
    return normalization_fields(mmproj) | dict(image_processor_type="Gemma3ImageProcessor", size=size)


def _restore_gemma3(mmproj: Mmproj, tensors: Tensors) -> None:
    transform(tensors, "soft_emb_norm.weight", less_one)


def _gemma4_fields(mmproj: Mmproj, model: GGUFModel) -> Fields:
    """Neither file says how an image's tokens attend. They look both ways but in E2B and E4B, with per-layer inputs."""
    head_dim = mmproj.shape("v.blk.0.attn_q_norm.weight")[0]
    tower = tower_fields(mmproj) | dict(
        head_dim=head_dim,
        num_key_value_heads=mmproj.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        rms_norm_eps=mmproj["attention.layer_norm_epsilon"],
        pooling_kernel_size=_gemma4_pooling(mmproj),
        position_embedding_size=mmproj.shape("v.position_embd.weight")[1],
        use_clipped_linears=any(name.endswith(_GEMMA4_LIMITS) for name in mmproj.tensors),
        standardize="v.std_bias" in mmproj.tensors,
    )
    two_way = None if model.get("embedding_length_per_layer_input") else "vision"
    return dict(vision_config=tower, text_config=dict(use_bidirectional_attention=two_way))


def _gemma4_processor_fields(mmproj: Mmproj) -> Fields:
    return dict(
        image_processor_type="Gemma4ImageProcessor",
        patch_size=mmproj["patch_size"],
        pooling_kernel_size=_gemma4_pooling(mmproj),
    )


def _gemma4_pooling(mmproj: Mmproj) -> int:
    return int(mmproj.get("projector.scale_factor", 3))


def _restore_gemma4(mmproj: Mmproj, tensors: Tensors) -> None:
    """The converter makes a convolution of the patches' matrix, whose columns had the colors innermost."""
    transform(tensors, "v.patch_embd.weight", lambda tensor: tensor.then(lambda each: each.movedim(1, -1).flatten(1)))
    transform(tensors, _GEMMA4_LIMITS, reshaped)


GEMMA3 = Projector(
    model_types={"gemma3": "gemma3"},
    image_token="<image_soft_token>",
    image_token_field="image_token_index",
    config_fields=_gemma3_fields,
    processor_fields=_gemma3_processor_fields,
    names=_GEMMA3_NAMES,
    restore=_restore_gemma3,
)
GEMMA4 = Projector(
    model_types={"gemma4": "gemma4"},
    image_token="<|image|>",
    config_fields=_gemma4_fields,
    processor_fields=_gemma4_processor_fields,
    names=_GEMMA4_NAMES,
    restore=_restore_gemma4,
)
