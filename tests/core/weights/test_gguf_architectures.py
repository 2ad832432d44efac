"""A GGUF file of each architecture reads back as the checkpoint that it was made from."""

import gguf
import pytest
import torch
from gguf_layouts import Layout
from gguf_models import MODELS, TOKENS, assert_reads_back, source_model, source_tokenizer
from writers import write_gguf

from heddle.core.errors import StartError
from heddle.core.weights.formats.gguf import json_files, open_tensors, survey
from heddle.core.weights.grouped import dequantized, laid_out
from support import expected_logits, logits_of, mean_kl, open_backend, prepared


@pytest.fixture
def write(tmp_path):
    def write(layout, kind="F32", name="model.gguf"):
        return write_gguf(layout, source_tokenizer(), tmp_path / name, kind)

    return write


@pytest.mark.parametrize("name", MODELS)
def test_a_file_reads_back_as_its_source(write, name):
    model = source_model(name)
    assert_reads_back(write(model), model)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_alone_gives_its_sources_logits(write, name):
    model = source_model(name)
    backend = open_backend(prepared(write(model)), "reference")
    assert mean_kl(expected_logits(model, TOKENS), logits_of(backend, (0, 0, TOKENS))) <= 1e-9


@pytest.mark.parametrize("name", ["qwen3.5 moe", "gpt-oss", "glm-4.5", "mixtral"])
def test_fused_matrices_are_taken_apart(write, name):
    model = source_model(name)
    layout = Layout(model)
    layout.fuse(["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)
    layout.fuse(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1)
    assert_reads_back(write(layout), model)


def test_blocks_for_multi_token_prediction_and_a_vision_tower_are_left_out(write):
    model = source_model("qwen3.5")
    layout = Layout(model)
    layout.keys |= {"block_count": 3, "nextn_predict_layers": 1, "attention.head_count_kv": [0, 2, 1]}
    extras = "blk.2.attn_q.weight", "blk.2.nextn.eh_proj.weight", "mtp.fc.weight", "v.blk.0.attn_q.weight", "mm.0.bias"
    layout.tensors |= dict.fromkeys(extras, torch.ones(4, 32))
    assert_reads_back(write(layout), model)


def test_mixtrals_early_files_have_a_tensor_for_each_expert(write):
    model = source_model("mixtral")
    layout = Layout(model)
    for name in [name for name in layout.tensors if "_exps" in name]:
        layout.tensors |= {name.replace("_exps", f".{n}"): each for n, each in enumerate(layout.tensors.pop(name))}
    assert_reads_back(write(layout), model)


@pytest.mark.parametrize(
    "changes",
    [
        dict(q_lora_rank=None),
        dict(rope_parameters=MODELS["deepseek v3"][1]["rope_parameters"] | dict(beta_fast=1.0)),  # as Kimi K2
        dict(rope_parameters=MODELS["deepseek v3"][1]["rope_parameters"] | dict(mscale=0.7, mscale_all_dim=0.7)),
    ],
)
def test_deepseeks_older_files_have_one_matrix_for_keys_and_values(write, changes):
    model = source_model("deepseek v3", **changes)
    assert_reads_back(write(Layout(model).with_whole_kv_b()), model)


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3.5 moe", "Q4_0"), ("gemma 4 moe", "Q8_0"), ("gpt-oss", "MXFP4"), ("qwen3.5 moe", "MXFP4")]
)
def test_quantized_matrices_stay_packed_through_every_reordering(write, name, kind):
    layout = Layout(source_model(name))
    packed_file = write(layout, kind)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(packed_file).tensors}
    layout.tensors = {name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for name, each in stored.items()}
    expected = {name: tensor.read() for name, tensor in open_tensors([write(layout, name="wide.gguf")]).items()}
    actual = {name: tensor.read() for name, tensor in open_tensors([packed_file]).items()}
    torch.testing.assert_close({name: dequantized(weight) for name, weight in actual.items()}, expected)
    matrices = [weight for name, weight in actual.items() if "proj" in name and name.endswith(".weight")]
    assert not any(isinstance(weight, torch.Tensor) for weight in matrices)
    assert survey([packed_file])[1] == []
    assert all(laid_out([weight]).order is None for weight in matrices)  # no kernel has to gather its inputs


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5 moe", "expert_weights_scale", 2.5),
        ("qwen3.5", "final_logit_softcapping", 30.0),
        ("gemma 4 e2b", "feed_forward_length", [96, 96, 96, 192]),
        ("gemma 4 e2b", "attention.head_count_kv", [2, 1, 2, 1]),
        ("gemma 4 e2b", "attention.sliding_window_pattern", [True, False, False, True]),
        ("gemma 4 e2b", "rope.scaling.factor", 8.0),
        ("gpt-oss", "swiglu_clamp_exp", [5.0, 5.0]),
        ("deepseek v3", "expert_gating_func", 1),
        ("deepseek v3", "attention.temperature_scale", 0.1),
        ("lfm2", "attention.sliding_window", 16),
        ("lfm2", "attention.head_count_kv", [2]),
        ("mixtral", "expert_gating_func", 2),
        ("ministral 3", "expert_count", 8),
        ("ministral 3", "pooling_type", 4),
    ],
)
def test_a_key_that_the_architecture_cannot_follow_is_refused_by_name(write, name, key, value):
    layout = Layout(source_model(name))
    layout.keys[key] = value
    with pytest.raises(StartError, match=f"sets {key} to"):
        json_files([write(layout)])


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("deepseek v3", "rope.dimension_count", 64, "qk_nope_head_dim would be -16"),
        ("qwen3.5", "ssm.time_step_rank", 0, "fits no model"),
        ("qwen3.5", "ssm.inner_size", "wide", "fits no model"),
        ("qwen3.5", "block_count", 2**32 - 1, r"lacks 'blk\.4294967294\."),
    ],
)
def test_a_senseless_key_gets_an_error_that_names_the_file(write, name, key, value, message):
    layout = Layout(source_model(name))
    layout.keys[key] = value
    with pytest.raises(StartError, match=rf"model\.gguf .*{message}"):
        json_files([write(layout)])


def test_what_a_file_lacks_is_named_and_so_is_a_lone_vision_tower(write):
    layout = Layout(source_model("nemotron-h"))
    del layout.keys["ssm.state_size"]
    with pytest.raises(StartError, match=r"lacks 'nemotron_h\.ssm\.state_size'"):
        json_files([write(layout)])
    layout.architecture = "clip"
    with pytest.raises(StartError, match="only a model's vision or audio tower"):
        json_files([write(layout)])
