"""GGUF files in NVFP4 and the IQ types, against transformers with the weights that the gguf package gives."""

import gguf
import pytest
import torch
from gguf_blocks import LOW_BIT_TYPES, random_blocks
from gguf_layouts import Layout
from gguf_models import TOKENS, source_model, source_tokenizer
from transformers import AutoModelForCausalLM
from writers import is_quantized_in_gguf, write_gguf

from heddle.core.errors import StartError
from heddle.core.toy import toy_model, toy_tokenizer
from heddle.core.weights.formats.gguf import open_tensors, survey
from heddle.core.weights.grouped import dequantized
from support import (
    TRITON_KL,
    expected_logits,
    logits_from_ranks,
    logits_of,
    mean_kl,
    open_backend,
    prepared,
    write_adapter,
)

BYTE_KL = 1e-4  # with activations in 8 bits


def write_llama(folder, kind, **others):
    """Returns the folder to load, and transformers' logits for the file. `others` are the types of some modules."""
    folder.mkdir(exist_ok=True)
    layout = Layout(toy_model(hidden_size=256, intermediate_size=512, num_hidden_layers=1, vocab_size=258))
    matrices = {name: weight for name, weight in layout.tensors.items() if is_quantized_in_gguf(name, weight)}
    kinds = {name: others.get(name.split(".")[-2], kind) for name in matrices}
    blocks = {name: random_blocks(kinds[name], *weight.shape) for name, weight in matrices.items()}
    layout.tensors |= {name: meant for name, (_, _, meant) in blocks.items()}
    write_gguf(layout, toy_tokenizer(), folder / "wide.gguf")
    model = AutoModelForCausalLM.from_pretrained(folder, gguf_file="wide.gguf", dtype=torch.float32)
    file = write_gguf(layout, toy_tokenizer(), folder / "packed.gguf", blocks=blocks)
    assert survey([file])[1] == []
    return prepared(file), expected_logits(model, TOKENS)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "IQ4_XS" else pytest.mark.full) for kind in LOW_BIT_TYPES]
)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_file_matches_transformers_and_stays_in_4_bits(tmp_path, kind, backend):
    folder, expected = write_llama(tmp_path, kind)
    opened = open_backend(folder, backend, threads=1)
    assert "100% in 4 bits" in opened.arithmetic
    count, limit = (len(TOKENS), BYTE_KL) if backend == "cpu" else (5, TRITON_KL)
    assert mean_kl(expected[:count], logits_of(opened, (0, 0, TOKENS[:count]))) <= limit


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_values_in_a_finer_type_do_not_widen_the_queries_and_keys(tmp_path, backend):
    """llama-quantize writes IQ4_XS so, for a model with grouped queries."""
    folder, expected = write_llama(tmp_path, "IQ4_XS", attn_v="Q5_K")
    sizes = {each.name: each.n_elements for each in gguf.GGUFReader(tmp_path / "packed.gguf").tensors}
    opened = open_backend(folder, backend, threads=1)
    assert f"{1 - sizes['blk.0.attn_v.weight'] / sum(sizes.values()):.0%} in 4 bits" in opened.arithmetic
    count, limit = (len(TOKENS), BYTE_KL) if backend == "cpu" else (5, TRITON_KL)
    assert mean_kl(expected[:count], logits_of(opened, (0, 0, TOKENS[:count]))) <= limit


def test_a_lora_adapter_applies_to_queries_keys_and_values_of_three_types(tmp_path):
    folder, _ = write_llama(tmp_path, "Q4_K", attn_k="Q5_K", attn_v="Q6_K")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="wide.gguf", dtype=torch.float32)
    adapted = write_adapter(model, tmp_path / "lora", dict(r=4, target_modules="all-linear"))
    opened = open_backend(folder, threads=1, adapters=[str(tmp_path / "lora")])
    assert mean_kl(expected_logits(adapted, TOKENS), logits_of(opened, (0, 0, TOKENS), adapters=[0])) <= BYTE_KL


@pytest.mark.full
@pytest.mark.parametrize("ranks", [2, 3])
def test_files_match_on_several_ranks(tmp_path, ranks):
    folders, logits = zip(*(write_llama(tmp_path / kind, kind, attn_v="Q5_K") for kind in LOW_BIT_TYPES), strict=True)
    for expected, (whole, chunked) in zip(logits, logits_from_ranks(folders, TOKENS, ranks), strict=True):
        assert mean_kl(expected, whole) <= BYTE_KL
        assert torch.equal(whole, chunked)


def in_nvfp4(name):
    """As llama.cpp's converter writes it. Returns its layout and blocks, and the layout of the weights it means."""
    model = source_model(name)
    packed, wide, blocks = Layout(model), Layout(model), {}
    for tensor, weight in Layout(model).tensors.items():
        if is_quantized_in_gguf(tensor, weight) and weight.shape[-1] % 64 == 0:
            blocks[tensor] = random_blocks("NVFP4", *weight.shape, peaks=(100, 2000))
            scale_name = tensor.replace(".weight", ".scale")
            if scale_name in packed.tensors:  # Gemma 4's layers apply it
                wide.tensors[tensor] = blocks[tensor][2]
                continue
            scales = torch.linspace(1e-4, 3e-4, len(weight) if "_exps" in tensor else 1)
            wide.tensors[tensor] = blocks[tensor][2] * scales.view(-1, *[1] * (weight.dim() - 1))
            packed.tensors |= {scale_name: scales, tensor.replace(".weight", ".input_scale"): scales}
    packed.tensors["blk.0.attn_k.k_scale"] = torch.ones(1)
    return packed, blocks, wide


@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma 4 moe", "deepseek v3"])
def test_nvfp4_is_scaled_by_the_tensor_beside_it(tmp_path, name):
    packed, blocks, wide = in_nvfp4(name)
    assert any("_exps" in tensor for tensor in blocks)
    packed_file = write_gguf(packed, source_tokenizer(), tmp_path / "packed.gguf", blocks=blocks)
    wide_file = write_gguf(wide, source_tokenizer(), tmp_path / "wide.gguf")
    actual, expected = (
        {name: dequantized(tensor.read()) for name, tensor in open_tensors([file]).items()}
        for file in (packed_file, wide_file)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("scales", [torch.ones(77), torch.tensor([torch.nan])])
def test_a_damaged_scale_is_refused(tmp_path, scales):
    packed, blocks, _ = in_nvfp4("qwen3.5 moe")
    packed.tensors["token_embd.scale"] = scales
    with pytest.raises(StartError, match=r"token_embd\.scale in .* is not one finite number"):
        open_tensors([write_gguf(packed, source_tokenizer(), tmp_path / "a.gguf", blocks=blocks)])


def test_rows_that_end_within_a_block_are_refused(tmp_path):
    file = write_gguf(toy_model(), toy_tokenizer(), tmp_path / "a.gguf")
    field = gguf.GGUFReader(file, "r+").tensors[0].field
    field.parts[-2][0] = gguf.GGMLQuantizationType.IQ4_XS
    with pytest.raises(StartError, match=r"a\.gguf .* have 64 weights, in blocks of 256"):
        open_tensors([file])
