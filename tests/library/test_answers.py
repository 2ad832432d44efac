"""The library against a server with the same models, through OpenAI's client."""

import asyncio
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from heddle import Engine, HeddleError
from support import SMOL, fetch

EXTRA = {"embedder": "sentence-transformers/all-MiniLM-L6-v2", "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
PROMPTS = ["The sky is", "Water boils at", "def add(a, b):"]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Rome"]
    sunny: bool


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": Place.model_json_schema()}}]


@pytest.fixture(scope="module")
def server(heddle_server):
    return heddle_server(
        "--cache-memory=64M", *(f"--extra-model={name}={model}" for name, model in EXTRA.items()), model=SMOL
    )


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


@pytest.fixture(scope="module")
def engine(server):
    with Engine(SMOL, cache_memory="64M", extra_model=EXTRA) as engine:
        yield engine


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1, "max_tokens": 30, "n": 2, "stop": ["."], "logprobs": 2, "logit_bias": {198: -5}},
        {"seed": 2, "echo": True, "logprobs": 0, "max_tokens": 3, "best_of": 3},
    ],
)
def test_generate_gives_the_servers_bytes(engine, client, fields):
    results = engine.generate(PROMPTS, **fields)
    reply = client.completions.create(model=SMOL, prompt=PROMPTS, **fields)
    choices = [choice for result in results for choice in result.choices]
    assert [(c.text, c.finish_reason) for c in choices] == [(c.text, c.finish_reason) for c in reply.choices]
    assert sum(result.usage.total_tokens for result in results) == reply.usage.total_tokens
    for ours, theirs in zip(choices, reply.choices, strict=True):
        expected = (
            [*zip(theirs.logprobs.tokens, theirs.logprobs.token_logprobs, strict=True)] if theirs.logprobs else []
        )
        assert [(each.token, each.logprob) for each in ours.logprobs] == expected


def test_chat_gives_the_servers_bytes_and_the_ids_of_its_tokens(engine, client):
    chat = [{"role": "user", "content": [{"type": "text", "text": "Say"}, {"type": "text", "text": "hello."}]}]
    fields = {"seed": 3, "temperature": 0.3, "max_tokens": 100, "logprobs": True, "top_logprobs": 2}
    [result] = engine.chat(chat, **fields)
    [expected] = client.chat.completions.create(model=SMOL, messages=chat, **fields).choices
    assert (result.text, result.finish_reason) == (expected.message.content, "stop")
    tops = [[(other.token, other.logprob) for other in each.top_logprobs] for each in expected.logprobs.content]
    assert [[(other.token, other.logprob) for other in each.top] for each in result.logprobs] == tops
    assert AutoTokenizer.from_pretrained(SMOL).decode(result.token_ids) == result.text + "<|im_end|>"
    assert [each.token_id for each in result.logprobs] == result.token_ids[:-1]
    assert len(result.token_ids) == result.usage.completion_tokens


def test_a_pydantic_class_or_a_schema_is_the_format(engine, client):
    schema = Place.model_json_schema()
    openai_format = {"type": "json_schema", "json_schema": {"name": "Place", "schema": schema}}
    reply = client.chat.completions.create(model=SMOL, messages=QUESTION, seed=0, response_format=openai_format)
    text = reply.choices[0].message.content
    parsed = [engine.chat(QUESTION, seed=0, response_format=each)[0].parsed for each in (Place, schema, openai_format)]
    assert parsed == [Place.model_validate_json(text), json.loads(text), json.loads(text)]
    with pytest.raises(HeddleError, match="raise max_tokens"):
        _ = engine.chat(QUESTION, response_format=Place, max_tokens=2)[0].parsed


def test_a_tool_call_is_the_servers_and_goes_back_into_the_chat(engine, client):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    [result] = engine.chat(QUESTION, **fields)
    message = client.chat.completions.create(model=SMOL, messages=QUESTION, **fields).choices[0].message
    [call], [expected] = result.tool_calls, message.tool_calls
    assert (call.name, call.arguments, result.finish_reason) == ("weather", expected.function.arguments, "tool_calls")
    pieces = [piece.arguments for delta in engine.chat(QUESTION, stream=True, **fields) for piece in delta.tool_calls]
    assert "".join(pieces) == call.arguments

    def history(answer, call_id):
        return [*QUESTION, answer, {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}]

    fields = {"tools": TOOLS, "tool_choice": "none", "temperature": 0, "max_tokens": 12}
    reply = client.chat.completions.create(model=SMOL, messages=history(message, expected.id), **fields)
    assert engine.chat(history(result.message, call.id), **fields)[0].text == reply.choices[0].message.content


def test_embed_gives_the_servers_vectors_for_more_texts_than_it_takes(engine, client):
    texts = [f"Text {number % 7}" for number in range(2100)]
    expected = np.float32([each.embedding for each in client.embeddings.create(model="embedder", input=texts[:7]).data])
    vectors = engine.embed(texts)
    assert vectors.dtype == np.float32
    assert np.array_equal(vectors, np.tile(expected, (300, 1)))
    assert np.array_equal(asyncio.run(engine.aembed(texts[0])), expected[:1])
    assert engine.embed([]).shape == (0, 384)


def test_rerank_gives_the_servers_scores_in_the_documents_order(engine, server):
    documents = ["Rain falls.", "A cat sits.", "Stocks fell."]
    ranks = fetch(f"{server.url}/v1/rerank", {"query": "Pets?", "documents": documents})[1]["results"]
    expected = [rank["relevance_score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
    assert engine.rerank("Pets?", documents).tolist() == expected
    assert asyncio.run(engine.arerank("Pets?", documents)).tolist() == expected


@pytest.mark.parametrize(
    ("bad", "told"),
    [("a " * 999, "text 300 has at least"), ("", "is empty"), (None, "got null"), ([10**6], "token ids run")],
)
def test_a_bad_text_is_named_by_its_place_in_the_whole_list(engine, bad, told):
    with pytest.raises(HeddleError, match=told) as caught:
        engine.embed(["a"] * 300 + [bad])
    assert caught.value.index == 300 and str(caught.value).startswith("Text 300: ")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "temperature": 9},
        {"prompt": "a", "max_tokens": "many"},
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "model": "absent"},
        {"prompt": "a", "model": "embedder"},
        {"prompt": "a", "guided_regex": "("},
        {"prompt": "a " * 9000},
        {"prompt": [10**6]},
        {"messages": [{"role": "robot", "content": "a"}]},
        {"messages": [{"content": "a"}]},
        {"messages": QUESTION, "top_logprobs": 2},
    ],
)
def test_an_error_has_the_servers_message(engine, server, fields):
    is_chat = "messages" in fields
    expected = fetch(f"{server.url}/v1/{'chat/' if is_chat else ''}completions", fields)[1]["error"]
    first, *names = fields
    with pytest.raises(HeddleError) as caught:
        (engine.chat if is_chat else engine.generate)(fields[first], **{name: fields[name] for name in names})
    error = caught.value
    assert (str(error), error.param, error.code) == (expected["message"], expected["param"], expected["code"])
