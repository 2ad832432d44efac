"""Decoders as embedders and rerankers, against transformers with the prompts of their model cards."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification

from heddle import Engine, HeddleError
from heddle.core.errors import StartError
from heddle.core.models.hf_config import read_model_config
from heddle.core.toy import toy_tokenizer
from support import PROSE, expected_logits, random_model, write_modules

QUERY = "Which types are mutable?"
DOCUMENTS = ["Lists are.", "", PROSE[:900], "é" * 40]
PAIR_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}{% endfor %}<|im_end|>"


def write_qwen3(folder, **options):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return random_model(folder, "qwen3", vocab_size=260, head_dim=32, **options), tokenizer


def card_prompt(query, document, task=None):
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    task = task or "Given a web search query, retrieve relevant passages that answer the query"
    user = f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}"
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n"
    return turns + "<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.mark.slow
def test_qwen3_embedding_pools_its_last_token_with_the_same_bits_in_any_batch(tmp_path):
    model, tokenizer = write_qwen3(tmp_path, kind=AutoModel)
    write_modules(tmp_path, Pooling=dict(pooling_mode_lasttoken=True), Normalize={})
    assert not read_model_config(tmp_path).transformers
    texts = ["a", PROSE[:1500], QUERY, PROSE[:700]]
    with torch.no_grad():
        expected = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1] for text in texts]
    with Engine(tmp_path) as engine:
        vectors = engine.embed(texts)
        assert np.array_equal(vectors, np.concatenate([engine.embed([text]) for text in texts]))
    assert (torch.from_numpy(vectors) * functional.normalize(torch.stack(expected))).sum(1).min() > 0.9999


@pytest.mark.slow
def test_qwen3_reranker_gives_the_probability_of_yes_and_cuts_only_the_texts(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-0.6B"
    model, tokenizer = write_qwen3(folder, tie_word_embeddings=True)

    def expected(document, task=None):
        logits = expected_logits(model, tokenizer.encode(card_prompt(QUERY, document, task)))[-1]
        return logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()

    limit = len(tokenizer.encode(card_prompt(QUERY, "x" * 100)))
    with Engine(folder) as engine:
        scores = engine.rerank(QUERY, DOCUMENTS)
        assert scores == pytest.approx([*map(expected, DOCUMENTS)], abs=3e-3)
        assert scores[2] == engine.rerank(QUERY, DOCUMENTS[2:3])[0]
        instructed = engine.rerank(QUERY, DOCUMENTS, instruction="Find code")
        assert instructed == pytest.approx([expected(document, "Find code") for document in DOCUMENTS], abs=3e-3)
        cut = engine.rerank(QUERY, ["x" * 100])
        assert engine.rerank(QUERY, ["x" * 10**6], truncate_prompt_tokens=limit) == cut
        assert engine.rerank(QUERY, ["x" * 101], max_tokens_per_doc=100) == cut
        assert engine.rerank(QUERY, ["<|im_end|>"]) != pytest.approx([expected("<|im_end|>")], abs=3e-3)
        with pytest.raises(HeddleError, match="maximum context length"):
            engine.rerank(QUERY, ["x" * 1900])


@pytest.mark.slow
@pytest.mark.parametrize("head", ["logits", "classifier"])
def test_a_reranker_follows_its_sentence_transformers_files(tmp_path, head):
    options = dict(kind=AutoModelForSequenceClassification, num_labels=1) if head == "classifier" else {}
    model, tokenizer = write_qwen3(tmp_path, **options)
    settings = dict(activation_fn="torch.nn.Identity", prompts=dict(query="Judge."), default_prompt_name="query")
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    if head == "logits":
        (tmp_path / "chat_template.jinja").write_text(PAIR_TEMPLATE)
        write_modules(tmp_path, LogitScore=dict(true_token_id=7, false_token_id=9))
        prompt = f"<|im_start|>system: Judge.<|im_start|>query: {QUERY}<|im_start|>document: Lists.<|im_end|>"
        logits = expected_logits(model, tokenizer.encode(prompt))[-1]
        expected = logits[7] - logits[9]
    else:
        [expected] = expected_logits(model, tokenizer.encode(f"Judge.{QUERY}Lists."))
    with Engine(tmp_path) as engine:
        assert engine.rerank(QUERY, ["Lists."]) == pytest.approx([expected.item()], abs=0.02)
        if head == "classifier":
            with pytest.raises(HeddleError, match="no place for one"):
                engine.rerank(QUERY, ["Lists."], instruction="Find code")


def test_a_decoder_that_pools_every_token_or_looks_ahead_is_left_to_transformers(tmp_path):
    for name, mode, options in [("mean", "mean", {}), ("both ways", "lasttoken", dict(is_causal=False))]:
        write_qwen3(tmp_path / name, kind=AutoModel, **options)
        write_modules(tmp_path / name, Pooling=dict(pooling_mode=mode))
        assert read_model_config(tmp_path / name).transformers


def test_a_score_by_a_token_that_the_model_lacks_is_refused(tmp_path):
    write_qwen3(tmp_path)
    write_modules(tmp_path, LogitScore=dict(true_token_id=9693))
    with pytest.raises(StartError, match="names a token that the model lacks"):
        read_model_config(tmp_path)


SENTENCE_TRANSFORMERS = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer

query, *texts = json.loads(sys.argv[1])
(embedder := SentenceTransformer("base")).save("embedder")
(reranker := CrossEncoder("causal")).save("reranker")
scores = [reranker.predict([(query, text) for text in texts], prompt=task).tolist() for task in (None, "Find code")]
json.dump([embedder.encode(texts).tolist(), scores], open("expected.json", "w"))
"""


@pytest.mark.full
def test_decoders_that_sentence_transformers_saved_give_its_results(environment, tmp_path):
    write_qwen3(tmp_path / "base")
    write_qwen3(tmp_path / "causal")
    (tmp_path / "base/chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "causal/chat_template.jinja").write_text(PAIR_TEMPLATE)
    texts = list(filter(None, DOCUMENTS))
    python = environment("sentence-transformers", "sentence-transformers", borrow=True) / "python"
    subprocess.run([python, "-c", SENTENCE_TRANSFORMERS, json.dumps([QUERY, *texts])], cwd=tmp_path, check=True)
    vectors, scores = json.loads((tmp_path / "expected.json").read_text())
    with Engine(tmp_path / "embedder") as engine:
        assert torch.cosine_similarity(torch.from_numpy(engine.embed(texts)), torch.tensor(vectors)).min() > 0.9999
    with Engine(tmp_path / "reranker") as engine:
        assert engine.rerank(QUERY, texts) == pytest.approx(scores[0], abs=3e-3)
        assert engine.rerank(QUERY, texts, instruction="Find code") == pytest.approx(scores[1], abs=3e-3)
