"""Each key of a GGUF file that changes the answer is honoured as in llama.cpp, or refused by name."""

import json
import math
import subprocess

import pytest
from gguf_programs import llama_cpps_logprobs
from transformers import AutoTokenizer
from writers import GGUF_FAMILIES, write_gguf

from heddle.core.errors import StartError
from heddle.core.models.generation_config import read_generation_config
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_model, toy_tokenizer
from support import (
    expected_logits,
    logits_of,
    mean_kl,
    open_backend,
    prepared,
    random_model,
    random_tokens,
    train_sentencepiece,
    write_pieces_tokenizer,
)

TOKENS = random_tokens(60)
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=512)
YARNS_OWN_FACTOR = 0.1 * math.log(4) + 1  # from its paper
LINEAR = dict(rope_type="linear", factor=4.0)
GEMMA = GGUF_FAMILIES["gemma3_text"]


def scaling(keys):
    return {f"{{}}.rope.scaling.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        (YARN_KEYS | {"attn_factor": 0.6}, YARN | dict(attention_factor=0.6 * YARNS_OWN_FACTOR)),
        (YARN_KEYS | {"yarn_attn_factor": 0.6}, YARN | dict(attention_factor=0.6 * YARNS_OWN_FACTOR)),
        (YARN_KEYS | {"yarn_attn_factor": YARNS_OWN_FACTOR, "yarn_beta_fast": 32.0}, YARN),
        (YARN_KEYS | {"yarn_beta_fast": 1.0}, YARN | dict(beta_fast=1.0)),
        ({"attn_factor": 1.5}, YARN | dict(factor=1.0, attention_factor=1.5)),
        ({"factor": 4.0}, LINEAR),
        ({"type": "none", "factor": 4.0}, dict(rope_type="default")),
    ],
)
def test_rope_scaling_matches_its_source(tmp_path, keys, rope):
    model = toy_model(rope_parameters=rope | dict(rope_theta=1e4))
    folder = prepared(write_gguf(model, toy_tokenizer(), tmp_path / "a.gguf", metadata=scaling(keys)))
    assert mean_kl(expected_logits(model, TOKENS), logits_of(open_backend(folder, "reference"), (0, 0, TOKENS))) <= 1e-9


@pytest.mark.parametrize("pattern", [2, [True, False] * 3])
def test_gemmas_layers_slide_as_its_pattern_says(tmp_path, pattern):
    model = random_model(tmp_path, "gemma3_text", **GEMMA, layer_types=["sliding_attention", "full_attention"] * 3)
    metadata = {"{}.attention.sliding_window_pattern": pattern}
    folder = prepared(write_gguf(model, toy_tokenizer(), tmp_path / "a.gguf", metadata=metadata))
    assert mean_kl(expected_logits(model, TOKENS), logits_of(open_backend(folder, "reference"), (0, 0, TOKENS))) <= 1e-9


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.causal", False), ("rope.scaling.yarn_ext_factor", 0.5), ("rope.scaling.yarn_attn_factor", 1.5)],
)
def test_a_key_that_is_not_served_is_refused_by_name(tmp_path, key, value):
    metadata = scaling(YARN_KEYS) | {f"{{}}.{key}": value}
    with pytest.raises(StartError, match=f"sets {key} to {value}"):
        prepared(write_gguf(toy_model(), toy_tokenizer(), tmp_path / "a.gguf", metadata=metadata))


def test_its_sampling_defaults_and_its_template_for_tools_are_kept(tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.chat_template.tool_use": "tools"}
    folder = prepared(write_gguf(toy_model(), toy_tokenizer(), tmp_path / "a.gguf", metadata=metadata))
    assert (read_generation_config(folder).temperature, read_generation_config(folder).top_k) == (0.6, 20)
    assert AutoTokenizer.from_pretrained(folder).get_chat_template(tools=[{}]) == "tools"


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "fields", "metadata"),
    [
        ("qwen3", {}, scaling(YARN_KEYS | {"attn_factor": 0.6})),
        ("llama", {}, scaling({"factor": 4.0, "attn_factor": 1.3})),
        ("llama", GGUF_FAMILIES["llama"], scaling({"type": "linear", "factor": 4.0})),
        ("gemma3_text", GEMMA, scaling(YARN_KEYS | {"attn_factor": 0.6}) | {"{}.attention.sliding_window_pattern": 2}),
    ],
)
def test_llama_cpp_reads_the_keys_as_we_do(conda, smol_folder, tmp_path, family, fields, metadata):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    model = random_model(tmp_path / "source", family, **fields, vocab_size=len(tokenizer))
    file = write_gguf(model, tokenizer, tmp_path / "a.gguf", metadata=metadata)
    expected = llama_cpps_logprobs(conda("llama.cpp"), file, TOKENS)
    ours = logits_of(open_backend(prepared(file), "reference"), (0, 0, TOKENS))[-1].log_softmax(0)
    assert {token: ours[token].item() for token in expected} == pytest.approx(expected, abs=0.02)


@pytest.mark.full
@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.add_space_prefix": False}])
def test_llama_cpp_splits_sentencepieces_spaces_as_we_do(conda, tmp_path, metadata):
    source = write_pieces_tokenizer(tmp_path)
    scores = [*map(train_sentencepiece(tmp_path).get_score, range(600))]
    file = write_gguf(toy_model(vocab_size=600), source, tmp_path / "a.gguf", scores=scores, metadata=metadata)
    tokenizer = Tokenizer(prepared(file))
    for text in "the list", " the list", "   the  list ", " ", "\n é", "a</s> the</s>the</s></s>":
        command = [conda("llama.cpp") / "llama-tokenize", "-m", file, "--ids", "--log-disable", "-p", text]
        assert tokenizer.encode(text) == json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
