"""A model's work is what transformers' own modules and caches come to, and no more."""

from pathlib import Path

import pytest
import torch
from family_models import FAMILY_MODELS
from hybrid_models import HYBRIDS
from transformers import AutoConfig, AutoModelForCausalLM

from heddle.core.models.config import AttentionConfig, LatentConfig, LayerConfig, MLPConfig, ModelConfig
from heddle.perf.hardware import ceiling, model_work

QWEN = Path(__file__).parents[3] / "benchmarks/qwen3.5-0.8b"


def two_layers(**fields):
    attention = AttentionConfig(heads=4, scale=1, **dict(kv_heads=2, head_dim=8) | fields)
    return ModelConfig(layers=[LayerConfig(attention, MLPConfig(width=10))] * 2, hidden=16, vocab_size=100, context=99)


@pytest.mark.parametrize("name", [*FAMILY_MODELS, *HYBRIDS])
def test_a_token_reads_the_matrices_of_transformers_with_only_its_top_k_experts(name, tmp_path):
    (FAMILY_MODELS | HYBRIDS)[name](tmp_path)
    config = AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    expected = 0
    for tensor_name, tensor in model.named_parameters(remove_duplicate=False):
        if tensor.ndim > 1 and not any(word in tensor_name for word in ("embed", "conv1d", "conv.conv", "bias")):
            expected += top_k * tensor[0].numel() if tensor.ndim == 3 else tensor.numel()
    assert model_work.of_folder(tmp_path, 1, 1).decode_weights == pytest.approx(expected, rel=0.002)


def test_a_hybrid_reads_and_writes_its_states_and_reads_the_keys_of_its_few_attention_layers():
    work = model_work.of_folder(QWEN, prompt_tokens=1, context=1000)
    states = 18 * 4 * (2 * 16 * 128 * 128 + 4 * 6144)
    assert work.decode_cache_bytes == states + 6 * 1000 * 2 * (2 * 2 * 256)
    assert work.decode_bytes(8) == pytest.approx(752e6 + work.decode_cache_bytes, rel=0.001)


@pytest.mark.parametrize(("window", "seen"), [(None, [1, 2, 3, 4, 5]), (3, [1, 2, 3, 3, 3]), (9, [1, 2, 3, 4, 5])])
def test_attention_counts_only_its_window_and_the_last_layer_only_the_last_token(window, seen):
    work = model_work.of_config(two_layers(window=window), prompt_tokens=5, context=5)
    layer = 16 * (32 + 16 + 16 + 32) + 3 * 16 * 10
    assert work.prefill_operations == 2 * (5 * layer + sum(seen) * 4 * (8 + 8) + layer + 16 * 100) / 5
    assert work.decode_cache_bytes == 2 * seen[-1] * (16 + 16) * 2


def test_latent_attention_reads_only_the_latent_and_is_credited_with_its_cheaper_form():
    latent = LatentConfig(rank=32, query_rank=None, nope_dim=6, value_dim=5)
    config = two_layers(kv_heads=1, head_dim=32 + 2, latent=latent)
    work = model_work.of_config(config, prompt_tokens=1, context=7)
    assert work.decode_cache_bytes == 2 * 7 * 34 * 2
    assert work.prefill_operations == 2 * (work.decode_weights + 4 * (6 + 2 + 5))


def test_the_command_takes_a_models_folder(bench, monkeypatch):
    monkeypatch.setattr(ceiling, "MIN_BYTES", 2**22)
    monkeypatch.setattr(ceiling, "BYTES_PER_THREAD", 0)
    flags = "ceiling", "--seconds=0.01", "--threads=1", f"--model={QWEN}"
    [found] = bench.json(*flags, "--context=100000", "--prompt-tokens=100")
    assert found["bytes_per_second"] / found["one_user"]["16 bits"] == pytest.approx(1504e6 + 1229e6 + 40e6, rel=0.001)
    assert found["operations_per_second"]["int16"] / found["batched"]["int16"] == pytest.approx(1e9, rel=0.01)
    assert "not both" in bench(*flags, "--parameters=1B", status=2).stderr
