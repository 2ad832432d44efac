"""Each family in FP8, MXFP4 or NVFP4, with the layout and the unquantized modules of its published checkpoints."""

import json
import re
from typing import NamedTuple

import pytest
import torch
from family_models import FAMILY_MODELS, with_random_weights
from hybrid_models import HYBRIDS, as_if_trained
from safetensors.torch import load_file, save_file
from scaled_formats import edit_config, quantization_config, quantized_module, random_mxfp4
from transformers import AutoConfig, AutoModelForImageTextToText

from support import expected_logits, logits_from_ranks, logits_of, mean_kl, open_backend, random_tokens

TOKENS = random_tokens(40)

# Most axes end in a part of a block. Each token takes every expert, since rounding could tip a router's choice.
SIZES = dict(hidden_size=160, intermediate_size=288)
EXPERTS = dict(moe_intermediate_size=160, num_experts_per_tok=3)
QWEN_MOE = EXPERTS | dict(num_experts=3)
SIGMOID_MOE = EXPERTS | dict(n_routed_experts=3, n_group=1, topk_group=1)
LATENT_MOE = SIGMOID_MOE | dict(q_lora_rank=160, kv_lora_rank=160)
GEMMA_MOE = dict(moe_intermediate_size=160, num_experts=3, top_k_experts=3)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1, head_dim=32)
QWEN_TOWER = dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=1, out_hidden_size=160)

ALWAYS_KEPT = r"embed|lm_head|visual|vision|projector|\.gate$|router|shared_expert_gate|in_proj_(a|b|ba)$"


class Published(NamedTuple):
    family: str
    layout: str
    fields: dict = {}  # noqa: RUF012
    parent: str = ""  # the model type that adds a vision tower
    kept: str = ALWAYS_KEPT  # the modules that are not quantized


CHECKPOINTS = {
    "qwen3.5": Published("qwen3_5", "default blocks", parent="qwen3_5"),
    "qwen3.5 moe": Published("qwen3_5_moe", "default blocks", QWEN_MOE, "qwen3_5_moe"),
    "qwen3.5 moe by channel": Published("qwen3_5_moe", "compressed channels", QWEN_MOE, kept=f"{ALWAYS_KEPT}|linear_"),
    "qwen3.5 moe in mxfp4": Published("qwen3_5_moe", "mxfp4", QWEN_MOE, kept=f"{ALWAYS_KEPT}|attn"),
    "qwen3-next": Published("qwen3_next", "default blocks", QWEN_MOE),
    "deepseek v3": Published("deepseek_v3", "default blocks", LATENT_MOE),
    "deepseek v3 in mxfp4": Published("deepseek_v3", "mxfp4", LATENT_MOE),
    "glm-4.7-flash": Published("glm4_moe_lite", "compressed channels", LATENT_MOE),
    "glm-4.7-flash by block": Published("glm4_moe_lite", "compressed blocks", LATENT_MOE),
    "glm-4.5": Published("glm4_moe", "compressed channels", SIGMOID_MOE),
    "ministral 3": Published("ministral3", "ministral", parent="mistral3"),
    "mixtral": Published("mixtral", "compressed tensor", dict(num_local_experts=2)),
    "gpt-oss": Published("gpt_oss", "stacks", dict(num_local_experts=3, num_experts_per_tok=3), kept=""),
    "nemotron-h": Published("nemotron_h", "modelopt of 2024"),
    "nemotron 3": Published("nemotron_h_moe", "modelopt of 2024", SIGMOID_MOE, kept=rf"{ALWAYS_KEPT}|\.[23]\.mixer"),
    "nemotron 3 by block": Published("nemotron_h_latent_moe", "compressed blocks", SIGMOID_MOE),
    "lfm2 moe": Published("lfm2_moe", "compressed channels", QWEN_MOE),
    "gemma 4 e2b": Published("gemma4_small", "compressed channels", parent="gemma4"),
    "gemma 4 dense": Published("gemma4_dense", "compressed blocks", parent="gemma4"),
    "gemma 4 moe": Published("gemma4_moe", "compressed channels", GEMMA_MOE, "gemma4"),
    "gemma 4 in nvfp4": Published("gemma4_dense", "modelopt nvfp4", parent="gemma4", kept=f"{ALWAYS_KEPT}|self_attn"),
    "gemma 4 moe in nvfp4": Published("gemma4_moe", "nvfp4", GEMMA_MOE, "gemma4"),
    "qwen3.5 moe in nvfp4": Published("qwen3_5_moe", "nvfp4", QWEN_MOE, "qwen3_5_moe"),
    "qwen3-next in nvfp4": Published("qwen3_next", "modelopt nvfp4", QWEN_MOE),
    "deepseek v3 in nvfp4": Published("deepseek_v3", "modelopt nvfp4", LATENT_MOE),
    "nemotron 3 in nvfp4": Published("nemotron_h_moe", "modelopt nvfp4", SIGMOID_MOE),
}
QUICK = "qwen3.5 moe", "deepseek v3", "ministral 3", "gpt-oss", "nemotron 3", "gemma 4 moe", "gemma 4 in nvfp4"


def write_floats(folder, published):
    """Returns transformers' class for the model."""
    model = (FAMILY_MODELS | HYBRIDS)[published.family](folder, **SIZES | published.fields)
    if published.parent:
        config = AutoConfig.for_model(
            published.parent,
            text_config=model.config.to_dict() | dict(pad_token_id=0),
            vision_config=dict(QWEN_TOWER if published.family in HYBRIDS else TOWER),
            tie_word_embeddings=model.config.tie_word_embeddings,
        )
        randomize = as_if_trained if published.family in HYBRIDS else with_random_weights
        model = randomize(AutoModelForImageTextToText.from_config(config))
        model.save_pretrained(folder)
    return type(model)


def uneven(weight):
    """With rows of many sizes and a few large columns, so that blocks have different scales."""
    factors = torch.linspace(0.3, 1.2, len(weight))[:, None].repeat(1, weight.shape[1])
    factors[:, 5::131] *= 6
    return weight * factors


def quantize_linear(name, weight, published):
    """The tensors that stand for one of the checkpoint's, or none if it is kept, and the weight that they mean."""
    module = name.removesuffix(".weight")
    if weight.dim() != 2 or re.search(published.kept, module):
        return {}, weight
    parts, meant = quantized_module(uneven(weight), published.layout)
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}, meant


def quantize_stack(name, stack, published):
    """gpt-oss's experts stay stacked. llm-compressor makes a module of each of Gemma 4's."""
    if published.layout == "stacks":
        blocks, scales, meant = random_mxfp4(*stack.mT.shape)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, meant.mT
    experts, _, kind = name.rpartition(".")
    matrices = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    tensors, meant = {}, stack.clone()
    for index, expert in enumerate(meant):
        for matrix, weight in zip(matrices, expert.chunk(len(matrices)), strict=True):
            parts, weight[:] = quantize_linear(f"{experts}.{index}.{matrix}.weight", weight, published)
            tensors |= parts
    return tensors, meant


class Expected(NamedTuple):
    logits: torch.Tensor  # of the weights that the files mean, in float32
    bfloat16_kl: float  # how far from those transformers is in bfloat16
    packed_share: float  # of the text model's weights


def write_published(folder, name):
    published = CHECKPOINTS[name]
    model_class = write_floats(folder, published)
    file = folder / "model.safetensors"
    floats, tensors, kept = load_file(file), {}, []
    packed = total = 0
    for key, weight in floats.items():
        quantize = quantize_stack if re.search(r"experts\.\w+_proj$", key) else quantize_linear
        parts, meant = quantize(key, weight, published)
        floats[key] = meant.contiguous().clone()
        tensors |= parts or {key: weight.clone()}
        if weight.dim() == 2 and not parts:
            kept.append(key.removesuffix(".weight"))
        if weight.dim() > 1 and not re.search("visual|vision|projector|conv1d|bias", key):
            total += weight.numel()
            packed += weight.numel() * bool(parts and "kv_b_proj" not in key)  # its keys' part is unpacked
    save_file(floats, file)
    logits, rounded = (
        expected_logits(model_class.from_pretrained(folder, dtype=dtype), TOKENS)
        for dtype in (torch.float32, torch.bfloat16)
    )
    file.unlink()  # the tensors may be views of it
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, file)
    write_quantization(folder, published.layout, kept)
    return Expected(logits, mean_kl(logits, rounded), packed / total)


def write_quantization(folder, layout, kept):
    if layout.startswith("modelopt"):
        algorithm = "NVFP4" if layout.endswith("nvfp4") else "FP8"
        fields = dict(quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=kept)
        (folder / "hf_quant_config.json").write_text(json.dumps(dict(quantization=fields)))
        return
    quantization = dict(quant_method="mxfp4") if layout == "stacks" else quantization_config(layout)
    key = "ignore" if quantization["quant_method"] == "compressed-tensors" else "modules_to_not_convert"
    edit_config(folder, quantization_config=quantization | {key: kept})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in CHECKPOINTS]
)
def test_a_checkpoint_matches_its_exact_weights_and_stays_packed(tmp_path, name):
    expected = write_published(tmp_path, name)
    assert mean_kl(expected.logits, logits_of(open_backend(tmp_path, "reference"), (0, 0, TOKENS))) <= 1e-9
    backend = open_backend(tmp_path, threads=1)
    kl = mean_kl(expected.logits, logits_of(backend, (0, 0, TOKENS)))
    print(f"{name}: {kl:.2g}, and {expected.bfloat16_kl:.2g} in bfloat16")
    assert kl <= expected.bfloat16_kl
    percent = re.search(r"(\d+)% in [48] bits", backend.arithmetic)[1]
    assert int(percent) / 100 >= expected.packed_share - 0.01  # Gemma 4 loads some keys again as values


@pytest.mark.full
def test_every_checkpoint_matches_on_three_ranks_and_on_two(tmp_path):
    folders = [tmp_path / name for name in CHECKPOINTS]
    written = [write_published(folder, folder.name) for folder in folders]
    for ranks in 3, 2:
        results = logits_from_ranks(folders, TOKENS, ranks)
        for name, expected, (whole, chunked) in zip(CHECKPOINTS, written, results, strict=True):
            print(f"{name} on {ranks} ranks: {mean_kl(expected.logits, whole):.2g}")
            assert mean_kl(expected.logits, whole) <= expected.bfloat16_kl, name
            assert torch.equal(whole, chunked), name
