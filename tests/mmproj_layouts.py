"""Writes a model that sees as llama.cpp's converter does: a GGUF file of its text model, and an mmproj file.

Keys and names come from the gguf package's own writer and table. That llama.cpp computes the model's logits from such
files is checked in `core/weights/test_mmproj_outside.py`.
"""

import functools
import re

import gguf
import torch
from gguf_layouts import Layout, interleave_rope
from gguf_models import with_merges
from seeing import toy_idefics3
from transformers import AutoConfig, AutoModelForCausalLM
from vision_models import VISION_MODELS, VisionToy
from writers import write_gguf

_TYPES = gguf.VisionProjectorType
# For a text model that transformers has no class of its own for: one with the same tensors, and the architecture.
_STAND_INS = {
    "qwen2_5_vl_text": ("qwen2", "qwen2vl"),
    "qwen3_vl_text": ("qwen3", "qwen3vl"),
    "qwen3_vl_moe_text": ("qwen3_moe", "qwen3vlmoe"),
}
_SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"


def write_text_model(model, tokenizer, file, kind="F32", title=None):
    fields = model.config.text_config.to_dict() | dict(tie_word_embeddings=model.config.tie_word_embeddings)
    model_type = fields.pop("model_type")
    model_type, architecture = _STAND_INS.get(model_type, (model_type, None))
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **fields) if architecture else model.config.text_config
        text_model = AutoModelForCausalLM.from_config(config)
    text_model.model = getattr(model.model, "language_model", None) or model.model.text_model
    text_model.lm_head = model.lm_head
    layout = Layout(text_model)
    if architecture:
        layout.architecture = architecture
        layout.keys["rope.dimension_sections"] = [*fields["rope_parameters"]["mrope_section"], 0]
        layout.keys["n_deepstack_layers"] = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    if spare := fields["vocab_size"] - len(tokenizer):
        tokenizer = with_merges(tokenizer, [["~", letter] for letter in "abcdefghijklmnop"[:spare]])
    return write_gguf(layout, tokenizer, file, kind, metadata={"general.name": title} if title else None)


class MmprojLayout:
    """Each of `keys` is one of the writer's methods, without `add_`. A test may change them, and `tensors`."""

    def __init__(self, model, image_processor):
        self._config = config = model.config
        self._tower = tower = config.vision_config
        self._processor = image_processor
        self._model = model
        self.keys = dict(
            clip_has_vision_encoder=True,
            vision_projection_dim=config.text_config.hidden_size,
            vision_image_size=getattr(tower, "image_size", 224),
            vision_patch_size=tower.patch_size,
            vision_embedding_length=tower.hidden_size,
            vision_feed_forward_length=tower.intermediate_size,
            vision_block_count=tower.num_hidden_layers,
            vision_head_count=tower.num_attention_heads,
            vision_attention_layernorm_eps=getattr(tower, "layer_norm_eps", 1e-6),
            vision_image_mean=list(image_processor.image_mean),
            vision_image_std=list(image_processor.image_std),
        )
        is_text = re.compile(r"language_model|text_model|lm_head").search
        self.tensors = {name: tensor for name, tensor in model.state_dict().items() if not is_text(name)}
        next(convert for prefix, convert in _CONVERSIONS.items() if config.model_type.startswith(prefix))(self)
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 128)
        self.tensors = {
            name if name.startswith("v.") else table.get_name(name, _SUFFIXES): torch.atleast_1d(tensor)
            for name, tensor in self.tensors.items()
        }

    def write(self, file, kind="F32"):
        writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.MMPROJ])
        for key, value in self.keys.items():
            getattr(writer, f"add_{key}")(value)
        for name, tensor in self.tensors.items():
            is_matrix = tensor.dim() == 2 and "embd" not in name and tensor.shape[1] % 32 == 0
            ggml_type = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), ggml_type), raw_dtype=ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    def as_early_converters_wrote_it(self):
        for up in [name for name in self.tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            self.tensors[up], self.tensors[down] = self.tensors[down], self.tensors[up]
        self.keys["vision_feed_forward_length"] = 0
        return self

    def _respell(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}

    def _idefics3(self):
        self.keys |= dict(
            clip_projector_type=_TYPES.IDEFICS3,
            vision_use_gelu=True,
            vision_projector_scale_factor=self._config.scale_factor,
            vision_preproc_image_size=self._processor.size["longest_edge"],
        )

    def _gemma3(self):
        scale_factor = self._tower.image_size // self._tower.patch_size // int(self._config.mm_tokens_per_image**0.5)
        self.keys |= dict(
            clip_projector_type=_TYPES.GEMMA3, vision_use_gelu=True, vision_projector_scale_factor=scale_factor
        )
        self._respell(r"^model\.", "")
        self._respell(r"^vision_tower", "vision_tower.vision_model")
        self._respell("_weight$", ".weight")
        norm = "multi_modal_projector.mm_soft_emb_norm.weight"
        self.tensors[norm] = self.tensors[norm] + 1

    def _gemma4(self):
        self.keys["clip_vision_projector_type"] = _TYPES.GEMMA4V
        self._respell(r"^model\.vision_tower\.encoder", "vision_model.model")
        self._respell(r"\.linear\.weight", ".weight")
        self._respell(r"_table$", "_table.weight")
        patches = "model.vision_tower.patch_embedder.input_proj.weight"
        size = self._tower.patch_size
        self.tensors[patches] = self.tensors[patches].view(-1, size, size, 3).permute(0, 3, 1, 2)

    def _mistral3(self):
        self.keys |= dict(
            clip_projector_type=_TYPES.PIXTRAL,
            vision_attention_layernorm_eps=1e-5,
            vision_spatial_merge_size=self._config.spatial_merge_size,
        )
        self.keys[f"vision_use_{self._tower.hidden_act}"] = True
        self._respell(r"^model\.", "")
        for name in filter(re.compile(r"[qk]_proj").search, self.tensors):
            self.tensors[name] = interleave_rope(self.tensors[name], self._tower.head_dim)
        image_break = self._config.image_token_id + 1
        self.tensors["v.token_embd.img_break"] = self._model.get_input_embeddings().weight.data[image_break]

    def _qwen(self):
        size = self._processor.size
        self.keys |= dict(vision_min_pixels=size["shortest_edge"], vision_max_pixels=size["longest_edge"])
        self._respell(r"^model\.(?!visual\.deepstack)", "")
        frames = self.tensors.pop("visual.patch_embed.proj.weight")
        self.tensors |= {"v.patch_embd.weight": frames[:, :, 0], "v.patch_embd.weight.1": frames[:, :, 1]}

    def _qwen2_5(self):
        self._qwen()
        self.keys |= dict(
            clip_projector_type=_TYPES.QWEN25VL,
            vision_use_silu=True,
            vision_n_wa_pattern=self._tower.fullatt_block_indexes[0] + 1,
            vision_window_size=self._tower.window_size,
        )
        for name in [name for name in self.tensors if ".qkv." in name]:
            parts = zip("qkv", self.tensors.pop(name).chunk(3), strict=True)
            self.tensors |= {name.replace("qkv", part): rows for part, rows in parts}

    def _qwen3(self):
        self._qwen()
        deepstack = getattr(self._tower, "deepstack_visual_indexes", [])
        self.keys |= dict(
            clip_projector_type=_TYPES.QWEN3VL,
            vision_use_gelu=True,
            vision_image_size=int(self._tower.num_position_embeddings**0.5) * self._tower.patch_size,
            vision_spatial_merge_size=self._tower.spatial_merge_size,
            vision_is_deepstack_layers=[layer in deepstack for layer in range(self._tower.depth)],
        )
        self._respell(r"(?<=merger_list\.)\d+", lambda index: str(deepstack[int(index[0])]))
        for qwen3, qwen2 in dict(norm="ln_q", linear_fc1="mlp.0", linear_fc2="mlp.2").items():
            self._respell(rf"merger\.{qwen3}", f"merger.{qwen2}")


_CONVERSIONS = {
    "idefics3": MmprojLayout._idefics3,
    "gemma3": MmprojLayout._gemma3,
    "gemma4": MmprojLayout._gemma4,
    "mistral3": MmprojLayout._mistral3,
    "qwen2_5": MmprojLayout._qwen2_5,
    "qwen3": MmprojLayout._qwen3,
}


def write_pair(toy, folder, name="toy", kind="F32"):
    """Returns the text model's file. Its mmproj file is beside it."""
    folder.mkdir(exist_ok=True)
    MmprojLayout(toy.model, toy.processor.image_processor).write(folder / f"mmproj-{name}-{kind}.gguf", kind)
    return write_text_model(toy.model, toy.processor.tokenizer, folder / f"{name}-{kind}.gguf", kind)


def _gemma4(name, folder, **fields):
    toy = VISION_MODELS[name](folder, pad_token_id=0, **fields)
    toy.processor.image_processor.max_soft_tokens = 280
    return toy


# What the files do not state is as in the published models.
TOYS = {
    **{name: toy for name, toy in VISION_MODELS.items() if not name.startswith("gemma")},
    **{name: functools.partial(_gemma4, name) for name in ("gemma4_small", "gemma4_large")},
    "gemma3": functools.partial(VISION_MODELS["gemma3"], num_hidden_layers=6, layer_types=None),
    "idefics3": lambda folder: VisionToy(*toy_idefics3(folder)),
}
