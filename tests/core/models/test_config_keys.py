"""What a model's configs say is honoured, or refused by name."""

import json
import math
import shutil

import pytest
from transformers import AutoConfig, AutoModel
from writers import write_meta

from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from heddle.core.toy import toy_model
from support import (
    expected_logits,
    logits_of,
    mean_kl,
    open_backend,
    prepared,
    random_model,
    random_tokens,
    train_sentencepiece,
)

YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=512)
YARNS_OWN_FACTOR = 0.1 * math.log(4) + 1  # from its paper
LONGROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1] * 8, long_factor=[2] * 8, factor=4.0)
LONGROPE["original_max_position_embeddings"] = 512
TRANSFORMER = {"path": "", "type": "sentence_transformers.models.Transformer"}
NOMIC_CODE = "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"


@pytest.fixture
def folder(heddle_toy, tmp_path):
    return shutil.copytree(heddle_toy, tmp_path / "toy")


def edit(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        (YARN | dict(attn_factor=0.6), YARN | dict(attention_factor=0.6 * YARNS_OWN_FACTOR)),
        (YARN | dict(apply_yarn_scaling=False), YARN | dict(attention_factor=1.0)),
        (
            YARN | dict(extrapolation_factor=0, attention_factor=1.0),
            dict(rope_type="linear", rope_theta=1e4, factor=4.0),
        ),
        (LONGROPE | dict(short_mscale=1.5, long_mscale=2.0), LONGROPE | dict(attention_factor=1.5)),
    ],
)
def test_the_rope_keys_that_transformers_passes_over_are_applied(folder, stated, meant):
    edit(folder / "config.json", rope_parameters=stated)
    tokens = random_tokens(40)
    actual = logits_of(open_backend(folder, "reference"), (0, 0, tokens))
    assert mean_kl(expected_logits(toy_model(rope_parameters=meant), tokens), actual) <= 1e-9


def test_a_rope_key_that_would_be_passed_over_is_refused(folder):
    edit(folder / "config.json", rope_parameters=YARN | dict(attn_factor=0.6))
    with pytest.raises(StartError, match="sets attn_factor"):
        read_model_config(folder, use_transformers=True)
    edit(folder / "config.json", rope_parameters=YARN | dict(llama_4_scaling_beta=0.1))
    with pytest.raises(StartError, match="sets llama_4_scaling_beta"):
        read_model_config(folder)


def test_a_generator_may_carry_a_copy_of_transformers_code_but_none_of_its_own(folder):
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "org/name--modeling_llama.LlamaForCausalLM"})
    read_model_config(folder)
    for reference in "modeling_llama.LoopedForCausalLM", "modeling_looped.LlamaForCausalLM":
        edit(folder / "config.json", auto_map={"AutoModelForCausalLM": reference})
        with pytest.raises(StartError, match=f"auto_map names {reference}"):
            read_model_config(folder)


@pytest.mark.parametrize(
    ("model_type", "reference"),
    [
        ("phimoe", "modeling_phimoe.PhiMoEForCausalLM"),
        ("ernie4_5", "modeling_ernie4_5.Ernie4_5_ForCausalLM"),
        ("eurobert", "modeling_eurobert.EuroBertModel"),
        ("nomic_bert", NOMIC_CODE),
    ],
)
def test_a_model_whose_code_transformers_has_ported_is_served(tmp_path, model_type, reference):
    AutoConfig.for_model(model_type, num_hidden_layers=1, auto_map={"AutoModel": reference}).save_pretrained(tmp_path)
    assert read_model_config(tmp_path).family == model_type


def test_a_port_that_would_pass_over_the_originals_rope_is_refused(tmp_path):
    AutoConfig.for_model("nomic_bert", rotary_emb_base=1e4, auto_map={"AutoModel": NOMIC_CODE}).save_pretrained(
        tmp_path
    )
    with pytest.raises(StartError, match="auto_map names nomic-ai"):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("config.json", dict(auto_map={"AutoModel": "modeling_qwen2.Qwen2Model"}), "auto_map names modeling_qwen2"),
        ("modules.json", [TRANSFORMER | dict(type="custom_st.Transformer")], "custom_st.Transformer"),
        ("sentence_bert_config.json", dict(config_args={"is_causal": False}), "sets config_args"),
        ("config_sentence_transformers.json", dict(truncate_dim=16), "sets truncate_dim"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(tmp_path, file, fields, cause):
    random_model(tmp_path, "qwen2", AutoModel)
    (tmp_path / "modules.json").write_text(json.dumps([TRANSFORMER]))
    assert read_model_config(tmp_path).pooler
    if isinstance(fields, list):
        (tmp_path / file).write_text(json.dumps(fields))
    else:
        edit(tmp_path / file, **fields)
    with pytest.raises(StartError, match=cause):
        read_model_config(tmp_path)


def test_a_field_that_metas_llamas_lack_is_refused(tmp_path):
    train_sentencepiece(tmp_path)
    write_meta(toy_model(vocab_size=600, intermediate_size=192), tmp_path, 1, sliding_window=8)
    with pytest.raises(StartError, match=r"params\.json sets sliding_window"):
        prepared(tmp_path)
