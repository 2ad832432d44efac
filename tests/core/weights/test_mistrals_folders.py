"""Mistral's own folders: `params.json`, consolidated weights, and `tekken.json` or a numbered `tokenizer.model`."""

import json

import pytest
import torch
from gguf_layouts import interleave_rope, published_tensors
from gguf_models import TOKENS, source_model
from safetensors.torch import save_file
from vocabularies import write_tekken

from heddle.core.errors import StartError
from heddle.core.models.generation_config import read_generation_config
from heddle.core.tokenization.tokenizer import Tokenizer
from support import expected_logits, logits_of, mean_kl, open_backend, prepared, train_sentencepiece

NAMES = {"self_attn": "attention", "mlp": "feed_forward", "block_sparse_moe": "feed_forward", "lm_head": "output"}
NAMES |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", **{f"{part}_proj": f"w{part}" for part in "qkvo"}}
NAMES |= dict(input_layernorm="attention_norm", post_attention_layernorm="ffn_norm", embed_tokens="tok_embeddings")
SIZES = dict(dim=64, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=32, hidden_dim=96, vocab_size=600, norm_eps=1e-5)
MINISTRAL = SIZES | dict(
    rope_theta=5e4,
    tied_embeddings=True,
    max_position_embeddings=128,
    q_lora_rank=None,
    llama_4_scaling=dict(original_max_position_embeddings=32, beta=0.1),
    yarn=dict(original_max_position_embeddings=32, factor=4, apply_scale=False, beta=32, alpha=1),
    vision_encoder=dict(hidden_size=8),
)


def native_tensors(model):
    tensors = {"vision_encoder.ln_pre.weight": torch.ones(8)}
    for name, weight in published_tensors(model).items():
        name = ".".join(NAMES.get(word, word) for word in name.removeprefix("model.").split("."))
        tensors[name] = (interleave_rope(weight, 32) if ".wq" in name or ".wk" in name else weight).clone()
    return tensors


def assert_matches(folder, model):
    backend = open_backend(folder, "reference")
    assert mean_kl(expected_logits(model, TOKENS), logits_of(backend, (0, 0, TOKENS))) <= 1e-9


def test_ministral_3_in_fp8_with_its_vision_tower(tmp_path, caplog):
    model = source_model("ministral 3", vocab_size=600, tie_word_embeddings=True)
    scale = torch.tensor(1 / 512, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = (weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    tensors = native_tensors(model)
    for module in [name.removesuffix(".weight") for name in tensors if name.split(".")[-2].startswith("w")]:
        tensors[f"{module}.weight"] = (tensors[f"{module}.weight"] / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{module}.qscale_weight": scale.clone(), f"{module}.qscale_act": scale.clone()}
    save_file(tensors, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(MINISTRAL | dict(quantization=dict(qformat_weight="fp8_e4m3"))))
    write_tekken(tmp_path)
    folder = prepared(tmp_path)
    assert_matches(folder, model)
    assert caplog.text.count("Only text is served.") == 1
    assert read_generation_config(folder).end_tokens == [2]
    assert Tokenizer(folder).encode("[INST]") == [1, 3]


def test_mixtral_as_one_pickle_with_a_numbered_tokenizer(tmp_path):
    model = source_model("mixtral", vocab_size=600, head_dim=32)
    torch.save(native_tensors(model), tmp_path / "consolidated.00.pth")
    (tmp_path / "params.json").write_text(json.dumps(SIZES | dict(moe=dict(num_experts=4, num_experts_per_tok=2))))
    reader = train_sentencepiece(tmp_path)
    (tmp_path / "tokenizer.model").rename(tmp_path / "tokenizer.model.v1")
    folder = prepared(tmp_path)
    assert_matches(folder, model)
    assert Tokenizer(folder).encode("the list") == reader.encode("the list", add_bos=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(kv_lora_rank=512), "kv_lora_rank"),
        (dict(sliding_window=[None, 4096]), "sliding_window"),
        (dict(moe=dict(num_experts=4, num_experts_per_tok=2, num_shared_experts=1)), "num_shared_experts"),
        (dict(quantization=dict(qformat_weight="nvfp4")), "qformat_weight"),
    ],
)
def test_a_field_that_is_not_served_is_named(tmp_path, changes, named):
    save_file({"norm.weight": torch.ones(64)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(MINISTRAL | changes))
    write_tekken(tmp_path)
    with pytest.raises(StartError, match=named):
        prepared(tmp_path)
