"""Checkpoints and configs in the forms in which the families' authors publish them."""

import json

import gguf
import pytest
import torch
from family_models import FAMILY_MODELS, TOWER, family_config, write_with_towers
from gguf_models import source_model, source_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig
from writers import write_gguf

from heddle.core.errors import StartError
from heddle.core.models.generation_config import read_generation_config
from heddle.core.models.hf_config import read_model_config
from heddle.core.weights.formats.gguf import open_tensors
from heddle.core.weights.grouped import dequantized
from heddle.core.weights.transforms import split_columns
from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens

TOKENS = random_tokens(40)
DEEPSEEK_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file)


def error_from(model, folder):
    return mean_kl(expected_logits(model, TOKENS), logits_of(open_backend(folder, "reference"), (0, 0, TOKENS)))


@pytest.mark.parametrize(
    ("model_type", "text", "towers"),
    [
        ("gemma4", "gemma4_small", dict(audio_config=TOWER | dict(output_proj_dims=16))),
        ("gemma4", "gemma4_moe", {}),
        ("gemma4_unified", "gemma4_unified", dict(vision_config=dict(mm_embed_dim=16), audio_config={})),
        ("mistral3", "ministral3", dict(tie_word_embeddings=False)),
        ("mistral3", "ministral3", dict(tie_word_embeddings=True)),
        ("kimi_k25", "deepseek_v3", dict(projection_hidden_size=16, tie_word_embeddings=False)),
    ],
)
def test_a_model_with_towers_serves_its_text(tmp_path, model_type, text, towers):
    model = write_with_towers(tmp_path, model_type, text, **towers)
    assert error_from(model, tmp_path) <= 1e-9


@pytest.mark.parametrize("name", ["deepseek_v3", "mixtral"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, name):
    model = FAMILY_MODELS[name](tmp_path)
    edit_tensors(tmp_path, lambda tensors: model.state_dict())
    assert error_from(model, tmp_path) <= 1e-9


def test_kimi_k2_is_deepseek_v3_under_another_name_and_with_its_code(tmp_path):
    model = FAMILY_MODELS["deepseek_v3"](tmp_path, n_group=1, topk_group=1)
    edit_config(tmp_path, model_type="kimi_k2", auto_map=DEEPSEEK_CODE, num_nextn_predict_layers=0)
    assert error_from(model, tmp_path) <= 1e-9


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_only_the_layers_that_are_declared_for_multi_token_prediction_are_dropped(tmp_path, name):
    model = FAMILY_MODELS[name](tmp_path)
    extra = f"model.layers.{model.config.num_hidden_layers}"
    head = dict.fromkeys([f"{extra}.eh_proj.weight", f"{extra}.shared_head.head.weight"], torch.ones(2))
    edit_tensors(tmp_path, lambda tensors: tensors | head)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert error_from(model, tmp_path) <= 1e-9
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(StartError, match=f"no place for, such as {extra}"):
        open_backend(tmp_path, "reference")


def test_gemma_4s_layers_that_share_keys_may_have_matrices_for_them_that_nothing_reads(tmp_path):
    model = FAMILY_MODELS["gemma4_small"](tmp_path)
    unread = [f"model.layers.5.self_attn.{module}.weight" for module in ("k_proj", "v_proj", "k_norm")]
    edit_tensors(tmp_path, lambda tensors: tensors | dict.fromkeys(unread, torch.ones(2)))
    assert error_from(model, tmp_path) <= 1e-9


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("deepseek_v3", dict(scoring_func="softmax"), "sets scoring_func to 'softmax'"),
        ("deepseek_v3", dict(topk_method="greedy"), "sets topk_method"),
        ("deepseek_v3", dict(moe_layer_freq=2), "sets moe_layer_freq"),
        ("deepseek_v3", dict(index_topk=2048), "sets index_topk"),
        ("deepseek_v3", dict(n_group=3), "n_group does not divide"),
        ("deepseek_v3", dict(topk_group=5), "topk_group is not between"),
        ("deepseek_v3", dict(topk_group=1), "fewer experts than num_experts_per_tok"),
        ("glm4_moe", dict(scoring_func="softmax"), "sets scoring_func"),
        ("gemma4_dense", dict(use_bidirectional_attention="all"), "is_causal is false"),
        ("gemma4_dense", dict(attn_logit_softcapping=50.0), "sets attn_logit_softcapping"),
        ("gemma4_dense", dict(per_layer_config={"0": {"skip": ["mlp"]}}), "per_layer_config sets skip"),
        ("gemma4_small", dict(num_kv_shared_layers=5), "num_kv_shared_layers"),
        ("gemma4_small", dict(vocab_size_per_layer_input=100), "vocab_size_per_layer_input"),
        ("gpt_oss", dict(hidden_act="gelu"), "sets hidden_act"),
        ("mixtral", dict(num_experts_per_tok=5), "num_experts_per_tok"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(tmp_path, name, fields, cause):
    family_config(name).save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(StartError, match=cause):
        read_model_config(tmp_path)


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "mistral4"])
def test_a_relative_that_we_lack_is_not_taken_for_its_family(tmp_path, model_type):
    AutoConfig.for_model(model_type, num_hidden_layers=2).save_pretrained(tmp_path)
    assert read_model_config(tmp_path).transformers


def test_gemma_4s_table_for_all_layers_is_unpacked_from_gguf_a_layer_at_a_time(tmp_path):
    file = write_gguf(source_model("gemma 4 e2b"), source_tokenizer(), tmp_path / "model.gguf", "Q8_0")
    [stored] = [each for each in gguf.GGUFReader(file).tensors if each.name == "per_layer_token_embd.weight"]
    whole = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    table = open_tensors([file])["model.embed_tokens_per_layer.weight"]
    for layers, width in (4, 32), (8, 16):  # a block of Q8_0 has 32 values
        for part, expected in zip(split_columns(table, layers, width), whole.split(width, 1), strict=True):
            torch.testing.assert_close(dequantized(part.read()), expected)
            assert part.read().stored_width == 32
    with pytest.raises(ValueError, match="implies 96 columns"):
        split_columns(table, 3, 32)[0].read()


def test_a_model_with_no_generation_config_ends_where_its_text_model_does(tmp_path):
    config = AutoConfig.for_model("qwen3_5", text_config=dict(eos_token_id=248044))
    config.save_pretrained(tmp_path)
    assert read_generation_config(tmp_path).end_tokens == [GenerationConfig.from_model_config(config).eos_token_id]
