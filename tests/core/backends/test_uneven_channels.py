"""Checkpoints whose channels differ greatly in size, against transformers in float32 and in bfloat16."""

import copy
import gc
from pathlib import Path

import channels
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from writers import write_quantized

from heddle.core.backends.base import Batch, Span
from heddle.core.backends.cpu.form import VNNI
from heddle.core.backends.cuda import backend as triton_backend
from heddle.core.toy import toy_model
from support import (
    PROSE,
    TRITON_KL,
    expected_logits,
    logits_from_ranks,
    logits_of,
    mean_kl,
    open_backend,
    random_model,
    random_tokens,
    write_adapter,
)

TOKENS = [0, *random_tokens(79)]
WIDTHS = dict(hidden_size=128, intermediate_size=192, head_dim=32)
FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "mistral": {},
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": {},
    "gemma3_text": dict(tie_word_embeddings=False),  # with a tied head, the rescalings flatten its logits
    "phi3": {},
    # Each token takes every expert, or else the error would be the luck of which routes flip.
    "qwen3_moe": dict(num_experts=3, num_experts_per_tok=3, moe_intermediate_size=64),
}
TRAINED = [channels.massive_activations, channels.massive_tokens, channels.ignored_by_values, channels.single_weights]


def changed(folder, family, changes, factor, **fields):
    model = random_model(folder, family, **WIDTHS | FAMILIES[family] | fields)
    for change in changes:
        change(model, factor)
    model.bfloat16().save_pretrained(folder)
    return model.float()


def references(folder, tokens=TOKENS):
    """The logits in float32, and the mean KL of those in bfloat16."""
    exact, coarse = (
        expected_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    return exact, mean_kl(exact, coarse)


def draft_logits(backend, tokens):
    rows = list(range(len(tokens)))
    backend.forward(Batch(tokens, [Span(0, 0, len(tokens))], rows, backend.tables[0], draft=True))
    return backend.logits(0, len(tokens))


@pytest.mark.parametrize("factor", [12, 1 / 3000, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_rescaled_channels_cost_neither_accuracy_nor_bits(tmp_path, family, factor):
    changed(tmp_path, family, channels.RESCALINGS, factor)
    exact, limit = references(tmp_path)
    backend = open_backend(tmp_path)
    assert mean_kl(exact, logits_of(backend, (0, 0, TOKENS))) < limit
    assert "100% in 10 bits" in backend.arithmetic


@pytest.mark.parametrize("change", TRAINED, ids=lambda change: change.__name__)
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_moe"])
def test_the_outliers_of_trained_models_cost_less_than_in_bfloat16(tmp_path, family, change):
    changed(tmp_path, family, [change], 2000)
    exact, limit = references(tmp_path)
    backend = open_backend(tmp_path)
    whole = logits_of(backend, (0, 0, TOKENS))
    assert mean_kl(exact, whole) < limit
    pieces = [logits_of(backend, (1, start, TOKENS[start:end])) for start, end in [(0, 1), (1, 14), (14, 80)]]
    assert torch.equal(torch.cat(pieces), whole)


def test_only_a_matrix_with_outliers_in_every_row_keeps_16_bits(tmp_path):
    model = toy_model(**WIDTHS)
    down = model.model.layers[0].mlp.down_proj.weight.data
    down[torch.rand(down.shape, generator=torch.Generator().manual_seed(0)) < 0.02] *= 12
    model.save_pretrained(tmp_path)
    assert open_backend(tmp_path).recorder.packer.stored[16] == down.numel()


@pytest.mark.parametrize(("quantize", "limit"), [(None, 1e-4), ("int8", 1e-3)])
def test_a_few_tokens_may_use_columns_that_all_others_leave_empty(tmp_path, quantize, limit):
    model = toy_model(vocab_size=4000)
    model.lm_head.weight.data[3:, :20] = 0
    model.save_pretrained(tmp_path)
    exact = expected_logits(model, TOKENS)[:, :3]
    assert mean_kl(exact, logits_of(open_backend(tmp_path, quantize=quantize), (0, 0, TOKENS))[:, :3]) < limit


@pytest.mark.parametrize("kind", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_large_key_biases_take_no_bits_from_the_kv_cache(tmp_path, kind):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    changed(tmp_path, "qwen2", [channels.key_biases], 300, rope_parameters=rope, num_hidden_layers=1)
    tokens = TOKENS[:20] if kind == "triton" else random_tokens(600)
    exact, limit = references(tmp_path, tokens)
    assert mean_kl(exact, logits_of(open_backend(tmp_path, kind), (0, 0, tokens))) < min(limit / 10, 3e-4)


def in_q8_0(x):
    """As ggml rounds: each 32 values have a scale, at which the largest is 127."""
    blocks = x.unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round() * scales).flatten(-2)


def attention_in_q8_0(module, query, key, value, mask, **options):
    """llama.cpp rounds the queries too, to multiply them by such keys."""
    return sdpa_attention_forward(module, in_q8_0(query), in_q8_0(key), in_q8_0(value), mask, **options)


@pytest.mark.parametrize(("factor", "share"), [(1, 1.5), (16, 0.1)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_8_bit_kv_cache_errs_about_as_q8_0_does_and_far_less_with_outlier_channels(tmp_path, family, factor, share):
    model = changed(tmp_path, family, [channels.queries_and_keys, channels.values_and_output], factor)
    exact = expected_logits(model, TOKENS)
    AttentionInterface.register("q8_0", attention_in_q8_0)
    model.set_attn_implementation("q8_0")
    backend = open_backend(tmp_path, quantize="int16", kv_cache_dtype="int8")
    assert "int8 KV cache" in backend.arithmetic
    assert mean_kl(exact, logits_of(backend, (0, 0, TOKENS))) < share * mean_kl(exact, expected_logits(model, TOKENS))


def test_an_adapter_may_wake_a_channel_of_the_values_that_is_silent_in_the_model(tmp_path):
    def silence(model, factor):
        for layer in model.model.layers:
            layer.self_attn.v_proj.weight.data[channels.CHANNELS] *= factor

    model = changed(tmp_path / "model", "mistral", [silence], 1e-8)
    adapted = write_adapter(copy.deepcopy(model), tmp_path / "adapter", dict(r=8, target_modules=["v_proj"]))
    backend = open_backend(tmp_path / "model", quantize="int16", adapters=[str(tmp_path / "adapter")])
    with_adapter, without = logits_of(backend, (0, 0, TOKENS), (1, 0, TOKENS), adapters=[0, -1]).chunk(2)
    assert mean_kl(expected_logits(adapted, TOKENS), with_adapter) < 1e-5
    assert mean_kl(expected_logits(model, TOKENS), without) < 1e-5


@pytest.mark.parametrize("kind", ["cpu", "transformers"])
def test_a_rare_token_may_wake_a_channel_of_the_values_that_is_all_but_silent_in_the_probe(tmp_path, kind):
    def silence(model, factor):
        embeddings = model.model.embed_tokens.weight.data
        embeddings[:, 5] *= factor
        embeddings[TOKENS[7], 5] = 3 * embeddings.std()
        values = model.model.layers[0].self_attn.v_proj.weight.data
        values[::32] = values[0].norm() * (torch.arange(values.shape[1]) == 5)

    changed(tmp_path, "mistral", [silence], 1e-4)
    exact, limit = references(tmp_path)
    assert mean_kl(exact, logits_of(open_backend(tmp_path, kind, quantize="int16"), (0, 0, TOKENS))) < limit


@pytest.mark.parametrize(("silent", "large"), [("q_norm", "k_norm"), ("k_norm", "q_norm")])
def test_a_large_channel_that_meets_only_zeros_takes_no_bits_from_the_others(tmp_path, silent, large):
    def unbalance(model, factor):
        for layer in model.model.layers:
            getattr(layer.self_attn, silent).weight.data[1::16] = 0
            getattr(layer.self_attn, large).weight.data[1::16] *= factor

    changed(tmp_path, "qwen3", [unbalance], 3000)
    exact, limit = references(tmp_path)
    assert mean_kl(exact, logits_of(open_backend(tmp_path), (0, 0, TOKENS))) < limit


def test_key_biases_keep_no_file_of_the_checkpoint_mapped(tmp_path):
    random_model(tmp_path, "qwen2")
    backend = open_backend(tmp_path)
    gc.collect()
    assert backend
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("quantize", ["int16", "int8", "int4", *["w8a8"] * VNNI])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_rescaled_channels_are_quantized_as_well_as_even_ones(tmp_path, family, quantize):
    errors = []
    for changes in [], channels.RESCALINGS:
        exact = expected_logits(changed(tmp_path, family, changes, 1000), TOKENS)
        errors.append(mean_kl(exact, logits_of(open_backend(tmp_path, quantize=quantize), (0, 0, TOKENS))))
    assert errors[1] < 1.5 * errors[0]


def test_a_quantized_checkpoint_may_rescale_whole_groups(tmp_path):
    model = toy_model(**WIDTHS)
    file = write_quantized(model, tmp_path, "gptq") / "model.safetensors"
    tensors = {name: tensor.float() if "scales" in name else tensor for name, tensor in load_file(file).items()}
    tensors["model.layers.0.mlp.up_proj.scales"][:, :32] *= 4096  # [group, output]
    tensors["model.layers.0.mlp.down_proj.scales"][0] /= 4096
    save_file(tensors, file)
    assert mean_kl(expected_logits(model, TOKENS), logits_of(open_backend(tmp_path), (0, 0, TOKENS))) < 1e-4


@pytest.mark.triton
def test_triton_multiplies_rescaled_quantized_weights_as_the_reference_does(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_backend.Gpu, "dtype", torch.float32)  # like bfloat16, it has the range
    changed(tmp_path, "qwen3_moe", channels.RESCALINGS, 4096, num_hidden_layers=1, tie_word_embeddings=True)
    expected, actual = (
        logits_of(open_backend(tmp_path, kind, quantize="int8"), (0, 0, TOKENS[:4])) for kind in ("reference", "triton")
    )
    assert mean_kl(expected, actual) < TRITON_KL


def test_the_coarse_copy_drafts_as_well_for_rescaled_channels(tmp_path):
    errors = []
    for changes in [], channels.RESCALINGS:
        exact = expected_logits(changed(tmp_path, "llama", changes, 1000), TOKENS[:64])
        errors.append(mean_kl(exact, draft_logits(open_backend(tmp_path, draft="self"), TOKENS[:64])))
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_adapter_may_scale_its_channels_otherwise_than_the_model(tmp_path, ranks):
    model = changed(tmp_path / "model", "llama", channels.RESCALINGS, 1 / 1000)
    adapted = write_adapter(copy.deepcopy(model), tmp_path / "adapter", dict(r=8, target_modules=["gate_proj"]))
    for layer in adapted.base_model.model.model.layers:
        gate = layer.mlp.gate_proj
        gate.lora_A.default.weight.data[0] *= 4096
        gate.lora_B.default.weight.data[:, 0] /= 4096
    adapted.save_pretrained(tmp_path / "adapter")
    exact = expected_logits(adapted, TOKENS)
    coarse = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    limit = mean_kl(exact, expected_logits(PeftModel.from_pretrained(coarse, tmp_path / "adapter"), TOKENS))
    adapters = [str(tmp_path / "adapter")]
    if ranks == 1:
        actual = logits_of(open_backend(tmp_path / "model", adapters=adapters), (0, 0, TOKENS), adapters=[0])
    else:
        [(actual, _)] = logits_from_ranks([tmp_path / "model"], TOKENS, ranks, adapters=adapters)
    assert mean_kl(exact, actual) < limit


def hidden_states(backend, tokens):
    rows = list(range(len(tokens)))
    backend.forward(Batch(tokens, [Span(0, 0, len(tokens))], rows, backend.tables[0], position_ids=rows))
    return backend.logits(0, len(tokens))


@pytest.mark.parametrize("factor", [1000, 1 / 1000])
def test_an_encoder_with_rescaled_channels_is_closer_than_in_bfloat16(tmp_path, factor):
    model = random_model(tmp_path, "bert", AutoModel, type_vocab_size=1, num_key_value_heads=4)
    channels.encoder(model, factor)
    model.bfloat16().save_pretrained(tmp_path)
    with torch.no_grad():
        coarse, exact = (
            model.to(dtype)(torch.tensor([TOKENS[:64]]))[0][0] for dtype in (torch.bfloat16, torch.float32)
        )
    actual = hidden_states(open_backend(tmp_path), TOKENS[:64])
    # Medians over the tokens, since a few magnify any rounding, and would decide a sum by luck.
    assert (actual - exact).norm(dim=1).median() < (coarse - exact).norm(dim=1).median()


@pytest.mark.parametrize(("factor", "dtype"), [(1, "float16"), (4096, "bfloat16")])
def test_a_gpu_runs_an_encoder_in_float16_only_if_that_has_the_range(tmp_path, monkeypatch, factor, dtype):
    monkeypatch.setattr(triton_backend.Gpu, "dtype", torch.bfloat16)
    model = random_model(tmp_path, "bert", AutoModel, num_key_value_heads=4)
    channels.encoder(model, factor)
    model.save_pretrained(tmp_path)
    assert f": {dtype} products" in open_backend(tmp_path, "triton").arithmetic


def test_smollm2_with_rescaled_channels_is_closer_than_in_bfloat16(smol_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.bfloat16)
    for change in channels.norms, channels.up_and_down, channels.values_and_output:
        change(model, 1024)
    model.bfloat16().save_pretrained(tmp_path)
    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(PROSE[:1000])[:100]
    exact, limit = references(tmp_path, tokens)
    backend = open_backend(tmp_path)
    assert mean_kl(exact, logits_of(backend, (0, 0, tokens))) < min(limit, 3e-4)
    assert "100% in 10 bits" in backend.arithmetic


@pytest.mark.parametrize(
    ("kind", "quantize"), [("cpu", None), ("cpu", "int8"), pytest.param("triton", "int8", marks=pytest.mark.triton)]
)
def test_most_of_an_experts_neurons_may_be_dead(tmp_path, monkeypatch, kind, quantize):
    """Weight decay leaves them tiny, and the median column with them."""
    monkeypatch.setattr(triton_backend.Gpu, "dtype", torch.float32)  # like bfloat16, it has the range

    def kill_neurons(model, factor):
        down = model.model.layers[0].mlp.experts.down_proj.data  # [expert, output, neuron]
        down[0] *= 100
        down[0, :, :40] *= factor

    exact = expected_logits(changed(tmp_path, "qwen3_moe", [kill_neurons], 1e-30, num_hidden_layers=1), TOKENS[:4])
    assert mean_kl(exact, logits_of(open_backend(tmp_path, kind, quantize=quantize), (0, 0, TOKENS[:4]))) < 1e-3
