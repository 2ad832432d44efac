"""Families that run through transformers, against transformers alone."""

import json

import pytest
import torch
from family_models import FAMILY_MODELS
from small_models import POSITIONS, small_config
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.models.olmoe.modeling_olmoe import OlmoeMLP
from writers import write_quantized

from heddle.core.backends.cpu.form import VNNI
from heddle.core.backends.reference.attention import _attention
from heddle.core.backends.transformers.packed import PackedWeight
from heddle.core.backends.transformers.stored import MIN_PACKED_SIDE
from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from support import (
    PROSE,
    downloaded,
    expected_logits,
    in_chunks,
    logits_of,
    mean_kl,
    open_backend,
    random_model,
    random_tokens,
)

KL = 3e-4
PAGED = "the paged KV cache"
OWN = "its own cache for each sequence, and Heddle"
MODELS = {
    "gemma2": (PAGED, dict(sliding_window=20, head_dim=16, attn_logit_softcapping=2.0)),
    "gpt_neox": (PAGED, dict(num_key_value_heads=4)),
    "gpt2": (PAGED, {}),
    "falcon": (PAGED, {}),
    "olmoe": (PAGED, dict(num_experts=4, num_experts_per_tok=2)),
    "olmo3": (PAGED, dict(sliding_window=20, layer_types=["sliding_attention", "full_attention"])),
    "bloom": (OWN, {}),
    "llama4_text": (OWN, dict(head_dim=16, attention_chunk_size=24, num_local_experts=4, intermediate_size_mlp=64)),
    "falcon_h1": (OWN, dict(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=16, mamba_chunk_size=16)),
    "mamba": ("each prompt in one pass", {}),
    "openai-gpt": ("no cache", {}),
}
TOKENS = random_tokens(70)
STARTS = [0, 1, 33, 34, 69]


def write(folder, family):
    model = random_model(folder, family, **MODELS[family][1])
    model.set_attn_implementation("eager")
    return model


def packed_weights(backend):
    return [each for each in backend._model.parameters() if isinstance(each, PackedWeight)]


@pytest.mark.parametrize("family", MODELS)
def test_a_family_matches_transformers_with_its_matrices_on_the_kernels(tmp_path, family):
    model = write(tmp_path, family)
    sizes = read_model_config(tmp_path).transformers
    backend = open_backend(tmp_path, "transformers")
    assert MODELS[family][0] in backend.arithmetic
    assert mean_kl(expected_logits(model, TOKENS), in_chunks(backend, TOKENS, STARTS)) <= KL
    assert sizes.parameters == model.num_parameters()
    assert packed_weights(backend)
    assert all(weight.loaded.unpacked is None for weight in packed_weights(backend))


@pytest.mark.triton
@pytest.mark.parametrize("family", ["olmoe", "llama4_text"])
def test_the_gpus_kernels_serve_too(tmp_path, family):
    expected = expected_logits(write(tmp_path, family), TOKENS[:30])
    backend = open_backend(tmp_path, "transformers", device="cuda")
    assert mean_kl(expected, in_chunks(backend, TOKENS[:30], [0, 29])) <= 10 * KL


@pytest.mark.triton
def test_a_model_that_fails_in_16_bits_is_sent_to_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(NewGELUActivation, "forward", lambda self, x: x @ torch.eye(x.shape[-1], device=x.device))
    write(tmp_path, "gpt2")
    with pytest.raises(StartError, match=r"gpt2 model fails in b?float16 on the GPU .*dtype.*: use --device cpu"):
        open_backend(tmp_path, "transformers", device="cuda")


def test_attention_in_bfloat16_takes_sinks_in_float32():
    ones = torch.ones(1, 1, 2, dtype=torch.bfloat16)
    halved = _attention(0 * ones, ones, ones, torch.tensor([[True]]), 1.0, torch.zeros(1), None)
    assert torch.equal(halved, ones / 2)


@pytest.mark.parametrize("family", ["gemma4_small", "gpt_oss", "deepseek_v3", "ministral3"])
def test_a_family_with_kernels_of_its_own_also_runs_through_transformers(tmp_path, family):
    expected = expected_logits(FAMILY_MODELS[family](tmp_path), TOKENS)
    actual = in_chunks(open_backend(tmp_path, "transformers", quantize="int16"), TOKENS, STARTS)
    assert mean_kl(expected, actual) <= KL


@pytest.mark.slow
def test_gpt2_is_closer_to_float32_than_bfloat16_is():
    folder = downloaded("openai-community/gpt2")
    tokens = AutoTokenizer.from_pretrained(folder).encode(PROSE[:300])
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = expected_logits(model, tokens)
    ours = mean_kl(expected, in_chunks(open_backend(folder, "transformers"), tokens, [0, 33, 34]))
    assert ours < mean_kl(expected, expected_logits(model.bfloat16(), tokens).float())


def test_sequences_with_their_own_caches_share_each_product_and_keep_their_bits(tmp_path, monkeypatch):
    write(tmp_path, "falcon_h1")
    backend = open_backend(tmp_path, "transformers")
    multiply = backend._kernels.multiply
    rows = []
    monkeypatch.setattr(backend._kernels, "multiply", lambda x, *rest: rows.append(len(x)) or multiply(x, *rest))
    alone = logits_of(backend, (0, 0, TOKENS[:9]))
    products = len(rows)
    together = logits_of(backend, (1, 0, TOKENS[20:25]), (2, 0, TOKENS[:9]), (3, 0, [7]))
    assert torch.equal(together[5:14], alone)
    assert rows[products:] == [15] * products


class SeparateExperts(torch.nn.ModuleList):
    """As quantized checkpoints hold them."""

    def __init__(self, stacked):
        super().__init__(OlmoeMLP(stacked.config) for _ in stacked.down_proj)
        for expert, gate_up, down in zip(self, stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.clone().chunk(2)
            expert.down_proj.weight.data = down

    def forward(self, x, chosen, weights):
        outputs = torch.stack([expert(x) for expert in self], 1)
        return (outputs.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


@pytest.mark.parametrize("kind", ["gptq", "awq"])
def test_a_quantized_checkpoint_stays_packed_through_the_joining_of_its_experts(tmp_path, kind):
    model = write(tmp_path / "plain", "olmoe")
    for layer in model.model.layers:
        layer.mlp.experts = SeparateExperts(layer.mlp.experts)
    write_quantized(model, tmp_path / "packed", kind)
    backend = open_backend(tmp_path / "packed", "transformers")
    assert {weight.loaded.matrix.bits for weight in packed_weights(backend) if weight.ndim == 3} == {4}
    assert mean_kl(expected_logits(model, TOKENS), in_chunks(backend, TOKENS, STARTS)) <= KL


def test_quantize_narrows_the_experts_and_leaves_tables_eight_bits(tmp_path):
    model = write(tmp_path, "olmoe")
    backend = open_backend(tmp_path, "transformers", quantize="int4")
    assert {weight.loaded.matrix.bits for weight in packed_weights(backend) if weight.ndim == 3} == {4}
    assert backend._model.lm_head.weight.loaded.matrix.bits == 8
    assert KL / 10 < mean_kl(expected_logits(model, TOKENS), in_chunks(backend, TOKENS, STARTS)) < 0.1


def test_a_tied_table_that_a_file_holds_twice_is_packed_once(tmp_path):
    model = write(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    backend = open_backend(tmp_path, "transformers")
    assert backend._kernels.stored.total() == sum(weight.numel() for weight in packed_weights(backend))
    assert mean_kl(expected_logits(model, TOKENS), in_chunks(backend, TOKENS, STARTS)) <= KL


def test_a_weight_that_a_model_reads_by_other_means_is_unpacked(tmp_path):
    model = write(tmp_path, "gpt2")
    packed = open_backend(tmp_path, "transformers")._model.transformer.h[0].mlp.c_fc.weight
    torch.testing.assert_close(packed[3:5] * 2, model.transformer.h[0].mlp.c_fc.weight[3:5] * 2, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["olmoe", "falcon_h1"])
def test_random_weights_need_only_the_config(tmp_path, family):
    write(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    assert logits_of(open_backend(tmp_path, "transformers", random_weights=True), (0, 0, TOKENS)).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(intermediate_size=128), r"has the shape \(.*96.*\), but the model's config implies"),
        (dict(num_hidden_layers=3), "lacks the tensor .*layers.2"),
        (dict(num_key_value_heads=3), "config.json cannot be served: transformers' own OlmoeForCausalLM fails on it"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, message):
    write(tmp_path, "olmoe")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(StartError, match=message):
        open_backend(tmp_path, "transformers")


LONGROPE = dict(rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=64, factor=2.5)
LONGROPE |= dict(short_factor=[1.0] * 8, long_factor=[2.0] * 8)


@pytest.mark.parametrize(
    ("family", "fields", "context"),
    [
        ("mpt", {}, POSITIONS),
        ("whisper", {}, POSITIONS),
        ("roberta", {}, POSITIONS - 2),
        ("bloom", {}, 1000),
        ("olmo", dict(rope_parameters=LONGROPE), 64),
        ("olmo3", dict(rope_parameters=dict(full_attention=LONGROPE, sliding_attention=dict(rope_theta=1e4))), 64),
    ],
)
def test_the_context_ends_where_positions_run_out_or_depend_on_the_batch(tmp_path, family, fields, context):
    small_config(family, **fields).save_pretrained(tmp_path)
    assert read_model_config(tmp_path, max_context=1000).context == context


def test_loading_leaves_other_models_parameters_alone(tmp_path):
    write(tmp_path, "gpt2")
    open_backend(tmp_path, "transformers")
    assert type(torch.nn.Linear(MIN_PACKED_SIDE, 64).weight) is torch.nn.Parameter


def test_a_deep_model_is_not_refused_for_the_rounding_of_its_activations(tmp_path):
    random_model(tmp_path, "olmoe", num_hidden_layers=40, num_experts=16, num_experts_per_tok=4, intermediate_size=32)
    assert PAGED in open_backend(tmp_path, "transformers", threads=1, quantize="w8a8" if VNNI else "int8").arithmetic
