"""Logits against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from heddle.core.backends.cpu.form import VNNI
from heddle.core.errors import StartError
from heddle.core.toy import toy_model
from support import (
    PROSE,
    SMOL,
    TRITON_KL,
    downloaded,
    expected_logits,
    logits_of,
    mean_kl,
    open_backend,
    prepared,
    random_tokens,
)

LIMITS = {"cpu": 3e-4, "reference": 1e-9, "triton": TRITON_KL}
KINDS = ["cpu", "reference"]
SCALED = {"rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 256}
SHAPES = {
    "odd widths": dict(
        hidden_size=75, intermediate_size=101, num_attention_heads=3, num_key_value_heads=1, head_dim=10
    ),
    "wide heads": dict(
        hidden_size=40, intermediate_size=33, num_attention_heads=5, num_key_value_heads=5, head_dim=100
    ),
    "many heads to a KV head": dict(hidden_size=130, num_attention_heads=26, num_key_value_heads=2, head_dim=18),
    "tied, odd vocabulary": dict(tie_word_embeddings=True, vocab_size=1001, num_hidden_layers=1),
    "biases": dict(attention_bias=True, mlp_bias=True, intermediate_size=300, num_hidden_layers=3),
    "linear rotary": dict(rope_parameters={"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}),
    "dynamic rotary": dict(rope_parameters={"rope_type": "dynamic", "rope_theta": 5000.0, "factor": 4.0}),
    "yarn": dict(rope_parameters={"rope_type": "yarn", **SCALED}),
    "llama3": dict(rope_parameters={"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}),
}


def assert_matches(folder, kind, tokens):
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    backend = open_backend(folder, kind)
    actual = torch.cat([logits_of(backend, (1, 0, tokens[:-1])), logits_of(backend, (1, len(tokens) - 1, tokens[-1:]))])
    assert mean_kl(expected, actual) <= LIMITS[kind]
    assert mean_kl(expected[-1:], actual[-1:]) <= 10 * LIMITS[kind]
    return expected, actual


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_random_model_of_awkward_shape_matches_transformers(tmp_path, shape, kind):
    toy_model(**SHAPES[shape]).save_pretrained(tmp_path)
    assert_matches(tmp_path, kind, random_tokens(600))


@pytest.mark.triton
@pytest.mark.parametrize("shape", [*SHAPES][:5])
def test_the_triton_kernels_match_transformers_on_an_awkward_shape(tmp_path, shape):
    toy_model(**SHAPES[shape]).save_pretrained(tmp_path)
    assert_matches(tmp_path, "triton", random_tokens(35))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_sharded_checkpoint_of_each_type_loads(tmp_path, dtype, kind):
    toy_model().to(dtype).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(tmp_path, kind, random_tokens(40))


@pytest.mark.parametrize(
    "name", [SMOL, pytest.param(SMOL.replace("135M", "360M"), marks=pytest.mark.full)], ids=["135M", "360M"]
)
@pytest.mark.slow
def test_smollm2_is_closer_to_float32_than_transformers_in_bfloat16(name):
    folder = downloaded(name)
    tokens = AutoTokenizer.from_pretrained(folder).encode(PROSE[:1000])[:150]
    expected, actual = assert_matches(folder, "cpu", tokens)
    coarse = expected_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), tokens)
    assert mean_kl(expected, actual) < mean_kl(expected, coarse)


@pytest.mark.parametrize("shape", ["odd widths", "tied, odd vocabulary", "biases"])
def test_w8a8_is_close_to_transformers_with_the_same_bits_in_any_chunks_or_else_is_refused(tmp_path, shape):
    model = toy_model(**SHAPES[shape])
    model.save_pretrained(tmp_path)
    if not VNNI:
        with pytest.raises(StartError, match="VNNI"):
            prepared(tmp_path, quantize="w8a8")
        return
    backend = open_backend(tmp_path, quantize="w8a8")
    tokens = random_tokens(60)
    whole = logits_of(backend, (0, 0, tokens))
    assert 1e-6 < mean_kl(expected_logits(model, tokens), whole) < 5e-3
    pieces = [logits_of(backend, (1, start, tokens[start:end])) for start, end in [(0, 1), (1, 14), (14, 60)]]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(("quantize", "limit"), [("int16", 6e-5), ("w8a8" if VNNI else "int8", 0.012)])
def test_each_precision_of_smollm2_is_as_close_as_stated(smol_folder, quantize, limit):
    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(PROSE[:1000])[:150]
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32), tokens)
    assert mean_kl(expected, logits_of(open_backend(smol_folder, quantize=quantize), (0, 0, tokens))) < limit
