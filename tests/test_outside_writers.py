"""Checkpoints from the programs that people make them with, against those programs' own idea of them."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch
from gguf_programs import llama_cpps_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer
from writers import GGUF_FAMILIES, write_gguf, write_meta

from heddle.core.toy import toy_model, toy_tokenizer, write_toy
from heddle.core.weights.formats.gguf import survey
from support import (
    PROSE,
    expected_logits,
    fetch,
    logits_of,
    mean_kl,
    open_backend,
    prepared,
    random_model,
    random_tokens,
    train_sentencepiece,
)

pytestmark = pytest.mark.full
TOKENS = random_tokens(60)

AUTO_ROUND = """
import sys, torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

source, bits, symmetric, *formats = sys.argv[1:]
for name in formats:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    how = dict(bits=int(bits), group_size=64, sym=symmetric == "True", iters=0, disable_opt_rtn=True, device_map="cpu")
    rounder = AutoRound(model, AutoTokenizer.from_pretrained(source), **how)
    rounder.quantize()[0].save_pretrained(name) if name == "widened" else rounder.quantize_and_save(name, format=name)
"""


def assert_matches(folder, model, tokens=TOKENS, limit=1e-4):
    backend = open_backend(folder)
    kl = mean_kl(expected_logits(model, tokens), logits_of(backend, (0, 0, tokens)))
    print(f"{folder.name}: {kl:.2g}")
    assert kl <= limit
    return backend.arithmetic


@pytest.fixture(scope="module")
def llama_cpp(conda):
    return conda("llama.cpp")


@pytest.mark.parametrize(
    ("bits", "symmetric", "formats"),
    [(4, False, ["auto_gptq", "auto_awq", "llm_compressor"]), (4, True, ["auto_gptq", "llm_compressor", "auto_round"])],
)
def test_auto_rounds_files_match_its_own_dequantized_weights(environment, tmp_path, bits, symmetric, formats):
    source = write_toy(tmp_path / "toy", hidden_size=256, intermediate_size=512)
    python = environment("auto-round", "auto-round", "compressed-tensors", borrow=True) / "python"
    subprocess.run(
        [python, "-c", AUTO_ROUND, source, str(bits), str(symmetric), "widened", *formats], cwd=tmp_path, check=True
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "widened", dtype=torch.float32)
    for name in formats:
        assert f"in {bits} bits" in assert_matches(next((tmp_path / name).iterdir()), model, limit=3e-4)


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0", "Q5_K_M", "Q2_K", "IQ4_NL", "IQ4_XS", "IQ3_S"])
def test_llama_quantizes_files_match_the_gguf_packages_dequantized_weights(llama_cpp, smol_folder, tmp_path, kind):
    """SmolLM2's widths rule K-quants out for most matrices, so a random model with wider ones is tested too."""
    wide = toy_model(hidden_size=256, intermediate_size=512, vocab_size=258, num_hidden_layers=4)
    sources = [(wide, toy_tokenizer(), TOKENS)]
    if kind == "Q4_K_M":
        tokenizer = AutoTokenizer.from_pretrained(smol_folder)
        sources.append((AutoModelForCausalLM.from_pretrained(smol_folder), tokenizer, tokenizer.encode(PROSE[:500])))
    for model, tokenizer, tokens in sources:
        whole = write_gguf(model, tokenizer, tmp_path / "whole.gguf", "F16")
        file = tmp_path / "small.gguf"
        subprocess.run([llama_cpp / "llama-quantize", whole, file, kind], check=True, capture_output=True)
        assert gguf.GGUFReader(file).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind}"]
        model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
        arithmetic = assert_matches(prepared(file), model, tokens, 3e-4)
        assert survey([file])[1] == []
        assert "in 16 bits" not in arithmetic


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_llama_cpp_reads_each_family_as_we_do(llama_cpp, smol_folder, tmp_path, family):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    model = random_model(tmp_path / "source", family, **GGUF_FAMILIES[family], vocab_size=len(tokenizer))
    file = write_gguf(model, tokenizer, tmp_path / "model.gguf")
    expected = llama_cpps_logprobs(llama_cpp, file, TOKENS)
    ours = logits_of(open_backend(prepared(file)), (0, 0, TOKENS))[-1].log_softmax(0)
    assert {token: ours[token].item() for token in expected} == pytest.approx(expected, abs=0.05)


def test_metas_layout_is_what_transformers_converter_takes(environment, tmp_path):
    """The wheels of transformers had the converter up to 4.44.2."""
    source = write_meta(toy_model(vocab_size=600, intermediate_size=192), tmp_path / "meta", 2)
    train_sentencepiece(source)
    copy = shutil.copytree(source, tmp_path / "copy")
    (copy / "params.json").write_text(json.dumps(json.loads((copy / "params.json").read_text()) | {"vocab_size": 600}))
    python = environment("converter", "transformers==4.44.2", borrow=True) / "python"
    script = "from transformers.models.llama.convert_llama_weights_to_hf import *; "
    script += "write_model('out', 'copy', num_shards=2, vocab_size=600, llama_version='2')"
    subprocess.run([python, "-c", script], cwd=tmp_path, check=True)
    assert_matches(prepared(source), AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32))


SENTENCE_TRANSFORMERS = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer, models

texts, vectors = json.loads(sys.argv[1]), []
for name in sys.argv[2:]:
    vectors.append((model := SentenceTransformer(name)).encode(texts).tolist())
model.append(models.Dense(len(vectors[-1][0]), 32))
model.save("embedder")
(scorer := CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")).save("scorer")
scores = scorer.predict([(texts[0], text) for text in texts]).tolist()
json.dump([[*vectors, model.encode(texts).tolist()], scores], open("expected.json", "w"))
"""


def test_embedders_and_rerankers_match_sentence_transformers(environment, heddle_server, tmp_path):
    texts = ["A cat sits.", " Olá, CAFE\u0301 日本語 🙂 [SEP] </s>\n", PROSE[:6000], "query: what is a list?"]
    names = ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2", "all-MiniLM-L6-v2"]
    names = ["intfloat/e5-small-v2", *(f"sentence-transformers/{name}" for name in names)]
    python = environment("sentence-transformers", "sentence-transformers", borrow=True) / "python"
    subprocess.run([python, "-c", SENTENCE_TRANSFORMERS, json.dumps(texts), *names], cwd=tmp_path, check=True)
    vectors, scores = json.loads((tmp_path / "expected.json").read_text())
    names = [*names, str(tmp_path / "embedder")]
    url = heddle_server(*(f"--extra-model={name}" for name in names), model=tmp_path / "scorer").url
    for name, expected in zip(names, map(torch.tensor, vectors), strict=True):
        data = fetch(f"{url}/v1/embeddings", dict(model=name, input=texts, truncate=True))[1]["data"]
        ours = torch.tensor([each["embedding"] for each in data])
        assert torch.cosine_similarity(ours, expected).min() > 0.9999, name
        torch.testing.assert_close(ours.norm(dim=1), expected.norm(dim=1), rtol=0.005, atol=0)
    results = fetch(f"{url}/v1/rerank", dict(query=texts[0], documents=texts, truncate=True))[1]["results"]
    assert {each["index"]: each["relevance_score"] for each in results} == pytest.approx(
        dict(enumerate(scores)), abs=0.03
    )
