"""GGUF files against outside programs: llama.cpp runs what our tests write, and we read what Ollama converts."""

import itertools
import json
import statistics
import subprocess

import gguf
import pytest
import torch
from gguf_layouts import Layout, published_tensors
from gguf_models import MODELS, TOKENS, assert_reads_back, source_model, source_tokenizer
from gguf_programs import llama_cpps_logprobs, ollamas_converter
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from writers import write_gguf

from heddle.core.weights.formats.gguf import survey
from support import expected_logits, logits_from_ranks, logits_of, mean_kl, open_backend, prepared

pytestmark = pytest.mark.full
CPU_KL = 3e-4
DENSE = "qwen3.5", "gemma 4 e2b", "lfm2", "nemotron-h", "ministral 3"

# llama.cpp rounds the ends of YaRN's ramp for every model, and gpt-oss was trained without that.
AS_IN_LLAMA_CPP = {"gpt-oss": dict(rope_parameters=MODELS["gpt-oss"][1]["rope_parameters"] | dict(truncate=True))}


def assert_llama_cpp_agrees(conda, file, model):
    theirs = llama_cpps_logprobs(conda("llama.cpp"), file, TOKENS)
    expected = expected_logits(model, TOKENS)[-1].log_softmax(0)
    assert theirs == pytest.approx({token: expected[token].item() for token in theirs}, abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_sources_logits_from_the_files_that_we_test_with(conda, tmp_path, name):
    model = source_model(name, **AS_IN_LLAMA_CPP.get(name, {}))
    assert_llama_cpp_agrees(conda, write_gguf(model, source_tokenizer(), tmp_path / "a.gguf"), model)


def test_llama_cpp_agrees_on_deepseeks_older_layout_and_on_fused_experts(conda, tmp_path):
    rope = MODELS["deepseek v3"][1]["rope_parameters"] | dict(mscale=0.7, mscale_all_dim=0.7)
    model = source_model("deepseek v3", rope_parameters=rope)
    layout = Layout(model).with_whole_kv_b()
    layout.fuse(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1)
    assert_llama_cpp_agrees(conda, write_gguf(layout, source_tokenizer(), tmp_path / "a.gguf"), model)


def quantized_by_llama_cpp(programs, folder, name, kind):
    """Returns the first part of a split file, and the logits of its dequantized weights.

    The model is wide enough for K-quants, which differ from matrix to matrix.
    """
    folder.mkdir(exist_ok=True)
    layout = Layout(source_model(name, hidden_size=256))
    whole = write_gguf(layout, source_tokenizer(), folder / "whole.gguf")
    small = folder / "small.gguf"
    subprocess.run([programs / "llama-quantize", whole, small, kind, "1"], check=True)
    subprocess.run([programs / "llama-gguf-split", "--split-max-tensors", "9", small, folder / "part"], check=True)
    stored = gguf.GGUFReader(small).tensors
    assert any(kind.startswith(tensor.tensor_type.name) for tensor in stored)
    assert survey([small])[1] == []
    for tensor in stored:
        weights = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        layout.tensors[tensor.name] = weights.view_as(layout.tensors[tensor.name])
    wide = write_gguf(layout, source_tokenizer(), folder / "wide.gguf")
    return min(folder.glob("part-*")), logits_of(open_backend(prepared(wide), "reference"), (0, 0, TOKENS))


def median_kl(expected, actual):
    """Rounding tips a router's choice at a few positions."""
    return statistics.median(map(mean_kl, expected, actual))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(MODELS, ["Q4_K_M", "Q8_0", "IQ4_XS"]),
        *((name, "MXFP4_MOE") for name in MODELS if name not in DENSE),
    ],
)
def test_a_file_that_llama_cpp_has_quantized_and_split_matches_its_dequantized_weights(conda, tmp_path, name, kind):
    file, expected = quantized_by_llama_cpp(conda("llama.cpp"), tmp_path, name, kind)
    folder = prepared(file)
    assert mean_kl(expected, logits_of(open_backend(folder, "reference"), (0, 0, TOKENS))) <= 1e-9
    backend = open_backend(folder, threads=1)
    assert median_kl(expected, logits_of(backend, (0, 0, TOKENS))) <= CPU_KL
    assert f"in {8 if kind == 'Q8_0' else 4} bits" in backend.arithmetic


def test_quantized_files_match_on_two_ranks(conda, tmp_path):
    written = [quantized_by_llama_cpp(conda("llama.cpp"), tmp_path / name, name, "Q4_K_M") for name in MODELS]
    results = logits_from_ranks([prepared(file) for file, _ in written], TOKENS, 2)
    for name, (_, expected), (whole, chunked) in zip(MODELS, written, results, strict=True):
        assert median_kl(expected, whole) <= CPU_KL, name
        assert torch.equal(whole, chunked), name


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe", "lfm2"])
def test_transformers_own_reader_agrees(tmp_path, name):
    model = source_model(name)
    write_gguf(model, source_tokenizer(), tmp_path / "a.gguf")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf", dtype=torch.float32)
    assert mean_kl(expected_logits(model, TOKENS), expected_logits(theirs, TOKENS)) <= 1e-9


@pytest.fixture(scope="module")
def convert(conda, tmp_path_factory):
    with ollamas_converter(conda("ollama", "ollama=*=cpu*"), tmp_path_factory.mktemp("ollama")) as convert:
        yield convert


def published_config(model):
    """With the keys of the published configs, which Ollama reads and transformers 5 no longer writes."""
    fields = model.config.to_dict() | dict(architectures=[type(model).__name__])
    rope = fields.get("rope_parameters") or {}
    fields |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type") == "yarn":
        fields["rope_scaling"] = rope | dict(type="yarn")
    match model.config.model_type:
        case "qwen3_5_text" | "qwen3_5_moe_text":
            fields["architectures"] = [type(model).__name__.replace("CausalLM", "ConditionalGeneration")]
            fields["full_attention_interval"] = 2
        case "qwen3_next":
            fields["full_attention_interval"] = 2
        case "gemma4_text":
            last = model.model.layers[-1].self_attn
            kv_heads = fields["num_attention_heads"] // last.num_key_value_groups
            fields |= dict(global_head_dim=last.head_dim, num_global_key_value_heads=kv_heads)
            return dict(architectures=["Gemma4ForConditionalGeneration"], text_config=fields)
        case "gpt_oss":
            fields |= dict(experts_per_token=2, initial_context_length=rope["original_max_position_embeddings"])
        case "deepseek_v3" | "glm4_moe_lite":
            fields |= dict(scoring_func="sigmoid", first_k_dense_replace=1)
        case "lfm2":
            fields["block_ff_dim"] = fields["intermediate_size"]
        case "nemotron_h":
            pattern = model.config.hybrid_override_pattern
            fields |= dict(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern), time_step_limit=None)
            if "E" not in pattern:
                fields = {key: value for key, value in fields.items() if "expert" not in key and "moe" not in key}
    return fields


def with_mxfp4_experts(model):
    """gpt-oss's published tensors. The model's experts become what those mean."""
    tensors = published_tensors(model)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name)
        shape = len(stack), stack.shape[2], stack.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return tensors


# Ollama has no converter for GLM-4.5, and the one for Mixtral mixes up its experts' matrices.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("glm-4.5", "mixtral")])
def test_a_file_from_ollamas_converter_reads_back_as_its_source(convert, tmp_path, name):
    model = source_model(name, **dict(n_group=1, topk_group=1) if name == "deepseek v3" else {})  # it drops the groups
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())  # in which it stores the matrices
    tensors = with_mxfp4_experts(model) if name == "gpt-oss" else published_tensors(model)
    if name.startswith("gemma"):
        tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    folder = tmp_path / "source"
    source_tokenizer().save_pretrained(folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(published_config(model)))
    assert_reads_back(convert(folder), model)
