"""Tiny random models that see, each with its image processor, a tokenizer of bytes and a chat template.

`VISION_MODELS[name](folder, **fields)` writes one and returns a `VisionToy`. The fields replace its text config's.
"""

import ast
import copy
import functools
import importlib
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from family_models import GEMMA4_DENSE, GEMMA4_LARGE, GEMMA4_SMALL, MINISTRAL3, WINDOW, with_random_weights
from hybrid_models import QWEN, QWEN3_5_ROPE, QWEN_EXPERTS, as_if_trained
from transformers.models.pixtral import image_processing_pil_pixtral

from heddle.core.toy import CHAT_TEMPLATE, TOY_CONFIG, toy_tokenizer

VOCAB_SIZE = 272
HIDDEN = TOY_CONFIG["hidden_size"]
QUESTION = "What is the difference, and which came first?"
_CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MARKUP' }}{% endfor %}{% endif %}"
)


class VisionToy(NamedTuple):
    model: Any
    processor: Any  # transformers' own, of text and images

    def inputs(self, pictures, question=QUESTION):
        """The model's, for one message that has the pictures and then the question."""
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        text = self.processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return dict(
            self.processor(text=[text], images=[pictures] if pictures else None, padding=False, return_tensors="pt")
        )

    def asked(self, pictures, question=QUESTION, answer=()):
        """The tokens of that message and of an answer to it, and transformers' logits for them."""
        inputs = self.inputs(pictures, question)
        answer = torch.tensor([answer], dtype=torch.long)
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], answer * (name == "input_ids")], 1)
        inputs["attention_mask"] = None
        if self.model.config.model_type == "gemma4_unified":  # only in `generate` does it keep its full layers causal
            rows = torch.zeros(*inputs["input_ids"].shape, 1)
            arguments = self.model.config, rows, None, None, None, inputs["mm_token_type_ids"]
            inputs["attention_mask"] = self.model.create_masks_for_generate(*arguments)
        with torch.no_grad():
            return inputs["input_ids"][0].tolist(), self.model(**inputs).logits[0].float()


def _tokenizer(markup, **special_tokens):
    tokenizer = toy_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens.values())})
    tokenizer._set_model_specific_special_tokens(special_tokens)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ message.content }}", _CONTENT.replace("MARKUP", markup))
    return tokenizer


def _processor(name, **parts):
    """It goes without its parts for video, which need torchvision, and for audio."""
    kind = getattr(transformers, name)
    return type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None, "__module__": __name__})(**parts)


def _written(folder, model_type, processor, text, tower, randomize=with_random_weights, **fields):
    text = TOY_CONFIG | dict(vocab_size=VOCAB_SIZE, pad_token_id=None) | text
    fields = copy.deepcopy(dict(text_config=text, vision_config=tower, **fields))
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for part in model, processor.image_processor, processor.tokenizer:
        part.save_pretrained(folder)
    return VisionToy(model, processor)


def _qwen(model_type, text, tower, folder, **fields):
    """A token is 8 pixels wide, and an image has from 4 to 48."""
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>",
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=4 * 64, max_pixels=48 * 64)
    name = "Qwen2_5_VLProcessor" if model_type == "qwen2_5_vl" else "Qwen3VLProcessor"
    processor = _processor(name, image_processor=images, tokenizer=tokenizer, video_processor=None)
    tower = (
        dict(depth=3, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=4, out_hidden_size=HIDDEN) | tower
    )
    tokens = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in ("image_token", "video_token")}
    randomize = _qwen3_5_weights if "qwen3_5" in model_type else with_random_weights
    return _written(folder, model_type, processor, text | fields, tower, randomize, **tokens)


def _qwen3_5_weights(model):
    """Its attention, which is all that M-RoPE acts on, weighs as much as in the other families."""
    for name, weight in as_if_trained(model).state_dict().items():
        if "visual" in name and "norm" in name and name.endswith("weight"):
            weight += 1
        elif "o_proj" in name:
            weight *= 8
    return model


def gemma3(folder, **fields):
    """An image has 16 tokens."""
    tokens = dict(boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>")
    tokenizer = _tokenizer("<start_of_image>", **tokens)
    images = transformers.Gemma3ImageProcessorPil(size=dict(height=32, width=32))
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    text = dict(num_hidden_layers=3, layer_types=layer_types, sliding_window=WINDOW, head_dim=16)
    text |= dict(query_pre_attn_scalar=16) | fields
    tower = _TOWER | dict(image_size=32, vision_use_head=False)
    outer = dict(mm_tokens_per_image=16, image_token_index=tokenizer.image_token_id)
    return _written(folder, "gemma3", processor, text, tower, **outer)


def _gemma4(text, tower, folder, **fields):
    """An image has up to 70 tokens, which is more than a window."""
    tokenizer = _tokenizer("<|image|>", **_GEMMA4_TOKENS)
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    parts = dict(feature_extractor=None, image_processor=images, tokenizer=tokenizer, video_processor=None)
    processor = _processor("Gemma4Processor", **parts)
    text = text | dict(pad_token_id=7, vocab_size_per_layer_input=VOCAB_SIZE) | fields
    tower = _TOWER | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=256) | tower
    return _written(folder, "gemma4", processor, text, tower, _gemma4_weights, image_token_id=tokenizer.image_token_id)


def gemma4_unified(folder, **fields):
    """It has no tower, only an embedder of patches. An image has up to 70 tokens."""
    tokenizer = _tokenizer("<|image|>", **_GEMMA4_TOKENS)
    images = Gemma4UnifiedImageProcessor(patch_size=4, max_soft_tokens=70)
    parts = dict(feature_extractor=None, image_processor=images, tokenizer=tokenizer, video_processor=None)
    processor = _processor("Gemma4Processor", **parts)
    text = GEMMA4_LARGE | dict(pad_token_id=7) | fields
    tower = dict(patch_size=4, mm_embed_dim=48, output_proj_dims=48, mm_posemb_size=70)
    return _written(folder, "gemma4_unified", processor, text, tower, image_token_id=tokenizer.image_token_id)


class Gemma4UnifiedImageProcessor(transformers.Gemma4ImageProcessorPil):
    """transformers' own imports torchvision. This is Gemma 4's, followed by that one's `patches_merge`."""

    def _preprocess(self, *arguments, **options):
        source = Path(transformers.__file__).parent / "models/gemma4_unified/image_processing_gemma4_unified.py"
        [function] = [
            each for each in ast.parse(source.read_text()).body if getattr(each, "name", "") == "patches_merge"
        ]
        exec(ast.unparse(function), names := dict(math=math, torch=torch))
        inputs = super()._preprocess(*arguments, **options)
        pixels, positions = (torch.as_tensor(inputs[name]) for name in ("pixel_values", "image_position_ids"))
        inputs["pixel_values"] = torch.zeros(len(pixels), self.max_soft_tokens, 9 * pixels.shape[-1])
        inputs["image_position_ids"] = torch.full((len(pixels), self.max_soft_tokens, 2), -1)
        for index, rows in enumerate(map(int, inputs["num_soft_tokens_per_image"])):
            merged = names["patches_merge"](pixels[index, : 9 * rows], positions[index, : 9 * rows], rows)
            inputs["pixel_values"][index, :rows], inputs["image_position_ids"][index, :rows] = merged
        return inputs


def _gemma4_weights(model):
    generator = torch.Generator().manual_seed(2)
    for name, tensor in with_random_weights(model).state_dict().items():
        if name.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif name.endswith(("put_min", "put_max")):
            tensor.fill_(2 if name.endswith("max") else -2)
    return model


def mistral3(folder, **fields):
    """A token is 8 pixels wide, and an image's longer side has up to 25."""
    tokenizer = _tokenizer("[IMG]", image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
    images = transformers.PixtralImageProcessorPil(patch_size=4, size=dict(longest_edge=200))
    processor = _pixtral_processor()(images, tokenizer, patch_size=4, spatial_merge_size=2)
    text = dict(model_type="ministral3") | MINISTRAL3 | fields
    tower = _TOWER | dict(model_type="pixtral", image_size=200, head_dim=16)
    return _written(folder, "mistral3", processor, text, tower, image_token_index=tokenizer.image_token_id)


def _pixtral_processor():
    """Its module takes one function from a module that imports torchvision, which the one for Pillow has too."""
    name = "transformers.models.pixtral.image_processing_pixtral"
    sys.modules[name] = image_processing_pil_pixtral
    kind = importlib.import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
    del sys.modules[name]
    return kind


_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
_GEMMA4_TOKENS = dict(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>")
_GEMMA4_TOKENS |= dict(boa_token="<|audio>", audio_token="<|audio|>", eoa_token="<audio|>")
# With so small a theta, every pair of a head's values turns enough for its axis to matter.
_ROPE = dict(rope_type="default", rope_theta=100.0)
_QWEN2_5_VL = dict(rope_parameters=_ROPE | dict(mrope_section=[2, 3, 3]))
_QWEN3_VL = dict(num_hidden_layers=3, head_dim=32, rope_parameters=_ROPE | dict(mrope_section=[8, 5, 3]))
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)
_QWEN3_5 = QWEN | dict(rope_parameters=QWEN3_5_ROPE | _ROPE)
_POSITIONS = dict(num_position_embeddings=36)
_DEEPSTACK = _POSITIONS | dict(deepstack_visual_indexes=[0, 1])

qwen2_5_vl = functools.partial(_qwen, "qwen2_5_vl", _QWEN2_5_VL, dict(window_size=16, fullatt_block_indexes=[1]))
qwen3_vl = functools.partial(_qwen, "qwen3_vl", _QWEN3_VL, _DEEPSTACK)
qwen3_vl_moe = functools.partial(_qwen, "qwen3_vl_moe", _QWEN3_VL | _EXPERTS, _DEEPSTACK)
qwen3_5 = functools.partial(_qwen, "qwen3_5", _QWEN3_5, _POSITIONS)
qwen3_5_moe = functools.partial(_qwen, "qwen3_5_moe", _QWEN3_5 | QWEN_EXPERTS, _POSITIONS)
# As published, the small sizes attend one way and have per-layer embeddings, and the large ones attend both ways.
gemma4_small = functools.partial(
    _gemma4, GEMMA4_SMALL | dict(use_bidirectional_attention=None), dict(use_clipped_linears=True)
)
gemma4_large = functools.partial(_gemma4, GEMMA4_DENSE, dict(standardize=True))

VISION_MODELS = {
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "gemma3": gemma3,
    "gemma4_small": gemma4_small,
    "gemma4_large": gemma4_large,
    "gemma4_unified": gemma4_unified,
    "mistral3": mistral3,
}
