"""GGUF files of Qwen3-Embedding and Qwen3-Reranker, whose `pooling_type` says what sentence-transformers' files say."""

import pytest
import torch
from gguf import PoolingType
from gguf_layouts import Layout
from gguf_models import VOCAB_SIZE, source_tokenizer
from gguf_programs import llama_server
from writers import write_gguf

from heddle import Engine
from heddle.core.errors import StartError
from heddle.core.models.families.qwen3 import RERANKER_TEMPLATE
from heddle.core.models.hf_config import read_model_config
from heddle.core.weights import conversion, hub
from support import expected_logits, fetch, random_model

YES, NO = 88, 77
PROMPT = '<|im_start|>user\nSay "yes" {{ or not.\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\n'
QUERY, DOCUMENT = "what is a list?", "a list has items"


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "source", "qwen3", head_dim=32, vocab_size=VOCAB_SIZE)


def write_embedder(model, file):
    metadata = {"{}.pooling_type": int(PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    return write_gguf(model, source_tokenizer(), file, metadata=metadata)


def write_reranker(model, file, labels=("yes", "no"), prompt=PROMPT):
    layout = Layout(model)
    layout.tensors["cls.output.weight"] = layout.tensors.pop("output.weight")[[YES, NO]]
    layout.keys |= {"pooling_type": int(PoolingType.RANK), "classifier.output_labels": [*labels]}
    return write_gguf(layout, source_tokenizer(), file, metadata={"tokenizer.chat_template.rerank": prompt})


def converted(file):
    return conversion.folder_for(hub.locate(str(file)), None)


def embedding_of(model, text):
    """As Qwen3-Embedding's model card computes it."""
    tokens = [*source_tokenizer().encode(text), source_tokenizer().eos_token_id]
    with torch.no_grad():
        return torch.nn.functional.normalize(model.model(torch.tensor([tokens])).last_hidden_state[0, -1], dim=0)


def score_of(model):
    """As Qwen3-Reranker's model card computes it."""
    tokens = source_tokenizer().encode(PROMPT.replace("{query}", QUERY).replace("{document}", DOCUMENT))
    return expected_logits(model, tokens)[-1, [YES, NO]].softmax(0)[0].item()


@pytest.mark.slow
def test_an_embedder_normalizes_the_state_of_an_eos_after_the_text(model, tmp_path):
    file = write_embedder(model, tmp_path / "a.gguf")
    assert not read_model_config(converted(file)).transformers
    with Engine(file) as engine:
        assert engine.embed([QUERY])[0].tolist() == pytest.approx(embedding_of(model, QUERY).tolist(), abs=3e-3)


@pytest.mark.slow
def test_a_reranker_gives_the_probability_of_yes_after_the_files_own_prompt(model, tmp_path):
    file = write_reranker(model, tmp_path / "a.gguf")
    assert not read_model_config(converted(file)).transformers
    with Engine(file) as engine:
        assert engine.rerank(QUERY, [DOCUMENT]) == pytest.approx([score_of(model)], abs=3e-3)


def test_a_reranker_with_the_model_cards_prompt_gets_the_template_that_takes_an_instruction(model, tmp_path):
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    folder = converted(write_reranker(model, tmp_path / "a.gguf", prompt=prompt))
    assert read_model_config(folder).pooler.template == RERANKER_TEMPLATE


def test_a_classifier_with_other_labels_is_refused(model, tmp_path):
    with pytest.raises(StartError, match=r"sets classifier\.output_labels to"):
        converted(write_reranker(model, tmp_path / "a.gguf", ["spam", "ham"]))


@pytest.mark.full
def test_llama_cpp_gives_the_same_vector_and_the_same_score(conda, model, tmp_path):
    with llama_server(conda("llama.cpp"), write_embedder(model, tmp_path / "a.gguf"), "--embeddings") as url:
        vector = fetch(f"{url}/v1/embeddings", dict(input=QUERY))[1]["data"][0]["embedding"]
    assert vector == pytest.approx(embedding_of(model, QUERY).tolist(), abs=1e-4)
    with llama_server(conda("llama.cpp"), write_reranker(model, tmp_path / "b.gguf"), "--reranking") as url:
        [result] = fetch(f"{url}/v1/rerank", dict(query=QUERY, documents=[DOCUMENT]))[1]["results"]
    assert result["relevance_score"] == pytest.approx(score_of(model), abs=1e-4)
