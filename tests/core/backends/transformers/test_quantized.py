"""Quantized checkpoints of families that run through transformers stay packed, however they hold their experts."""

import re

import pytest
import torch
from exact_backend import ExactBackend
from safetensors.torch import load_file, save_file
from scaled_formats import edit_config, fp8_module, quantization_config, quantized_module, random_mxfp4
from small_models import small_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from writers import _module_tensors, _quantize

from heddle.core import loader
from heddle.core.backends.transformers.packed import PackedWeight
from heddle.core.errors import StartError
from support import expected_logits, logits_of, open_backend, random_tokens

TOKENS = random_tokens(40)


def gptq_module(weight):
    linear = torch.nn.Linear(1, 1)
    linear.weight.data = weight
    codes, scales, zeros, _ = _quantize(linear, 4, 32, False, torch.Generator().manual_seed(0))
    return _module_tensors("gptq", 4, codes, scales, zeros, None), linear.weight.data


def write(folder, tensors, quantization):
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=quantization)


def bits_of_stacks(folder, model, monkeypatch):
    """After checking the logits."""
    backend = open_backend(folder, "transformers", threads=1)
    logits_of(backend, (0, 0, TOKENS))
    packed = {name: each for name, each in backend._model.named_parameters() if isinstance(each, PackedWeight)}
    assert all(each.loaded.unpacked is None for each in packed.values())
    monkeypatch.setattr(loader, "backend_class_of", lambda config: ExactBackend)
    actual = logits_of(open_backend(folder, "transformers"), (0, 0, TOKENS))
    torch.testing.assert_close(actual, expected_logits(model, TOKENS), atol=5e-3, rtol=0)
    return {each.loaded.matrix.bits for each in packed.values() if each.loaded.count}


def stacks_of(tensors):
    return [name for name in tensors if re.search(r"\.experts\.(gate_up|down)_proj$", name)]


@pytest.mark.parametrize(("layout", "bits"), [("compressed channels", 8), ("mxfp4", 4), ("gptq", 4)])
def test_separate_experts_are_joined_for_llama4(tmp_path, monkeypatch, layout, bits):
    model = small_model("llama4_text", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in stacks_of(tensors):
        experts, _, stack = name.rpartition(".")
        matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for index, expert in enumerate(tensors.pop(name)):
            for matrix, weight in zip(matrices, expert.T.chunk(len(matrices)), strict=True):
                copy = weight.contiguous()
                parts, meant = gptq_module(copy) if layout == "gptq" else quantized_module(copy, layout)
                weight.copy_(meant)
                tensors |= {f"{experts}.{index}.{matrix}.{part}": each for part, each in parts.items()}
    write(tmp_path, tensors, dict(quant_method="gptq") if layout == "gptq" else quantization_config(layout))
    assert bits_of_stacks(tmp_path, model, monkeypatch) == {bits}


@pytest.mark.parametrize("model_type", ["qwen4_moe_text", "granitemoehybrid"])
def test_stacks_in_fp8(tmp_path, monkeypatch, model_type):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in stacks_of(tensors):
        parts, meant = zip(*(fp8_module(expert, "blocks") for expert in tensors[name]), strict=True)
        tensors[name].copy_(torch.stack(meant))
        tensors[name] = torch.stack([each["weight"] for each in parts])
        tensors[f"{name}_scale_inv"] = torch.stack([each["weight_scale_inv"] for each in parts])
    write(tmp_path, tensors, quantization_config("blocks"))
    assert bits_of_stacks(tmp_path, model, monkeypatch) == {8}


def test_stacks_in_mxfp4(tmp_path, monkeypatch):
    model = small_model("gpt_oss", num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for name in stacks_of(tensors):
        stack = tensors.pop(name)
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], meant = random_mxfp4(*stack.mT.shape)
        stack.copy_(meant.mT)
    write(tmp_path, tensors, dict(quant_method="mxfp4"))
    assert bits_of_stacks(tmp_path, model, monkeypatch) == {4}


def test_deepseek_v4_has_fp8_beside_experts_in_mxfp4(tmp_path, monkeypatch):
    """As it is published: the scales are named `scale`, and the experts' codes are int8."""
    model = small_model("deepseek_v4")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    plain = dict(tensors)
    for name in filter(re.compile(r"\.(w[123]|wo_[ab])\.weight").search, plain):
        if ".experts." in name:
            codes, scales = quantized_module(plain[name], "mxfp4")[0].values()
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
            plain[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        else:
            parts, plain[name] = fp8_module(plain[name], "ue8m0")
            codes, scales = parts.values()
        tensors |= {name: codes, name.replace(".weight", ".scale"): scales}
    write(tmp_path, plain, None)
    model = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    write(tmp_path, tensors, quantization_config("ue8m0"))
    edit_config(tmp_path, expert_dtype="fp4")
    assert bits_of_stacks(tmp_path, model, monkeypatch) == {4, 8}


def test_codes_without_their_scales_are_refused(tmp_path):
    model = small_model("gpt_neox", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    name = "gpt_neox.layers.0.attention.dense.weight"
    write(tmp_path, tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, quantization_config("blocks"))
    with pytest.raises(StartError, match=f"{name} is torch.float8_e4m3fn, and the checkpoint has no scales for it"):
        open_backend(tmp_path, "transformers")
