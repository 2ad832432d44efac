"""The official client against a real model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import PROSE, SMOL, expected_logits

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(heddle_server, smol_folder):
    """A downloaded model starts with no network: nothing listens where the hub is said to be."""
    server = heddle_server(model=SMOL, env={"HF_ENDPOINT": "http://127.0.0.1:1"})
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def transformers(smol_folder):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    model = AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    return tokenizer, model


def test_a_greedy_chat_says_what_transformers_says(client, transformers):
    tokenizer, model = transformers
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, length:]
    request = dict(model=SMOL, messages=QUESTION, temperature=0, max_tokens=12)
    reply = client.chat.completions.create(**request)
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))
    with client.chat.completions.stream(**request) as stream:
        assert "".join(e.delta for e in stream if e.type == "content.delta") == reply.choices[0].message.content


def test_echo_scores_every_token_of_a_long_prompt_also_when_it_is_cached(client, transformers):
    tokenizer, model = transformers
    text = PROSE[:3500]
    tokens = tokenizer.encode(text)
    assert len(tokens) > 600
    expected = expected_logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    cold, warm = (
        client.completions.create(model=SMOL, prompt=text, echo=True, logprobs=2, max_tokens=0).choices[0] for _ in "ab"
    )
    assert cold == warm
    assert (cold.text, cold.logprobs.token_logprobs[0], cold.logprobs.top_logprobs[0]) == (text, None, None)
    assert (torch.tensor(cold.logprobs.token_logprobs[1:]) - expected).abs().mean() < 0.02
    for token, offset in zip(cold.logprobs.tokens, cold.logprobs.text_offset, strict=True):
        assert text.startswith(token, offset) or token.startswith("bytes:")


def test_a_seed_gives_the_same_text_and_logprobs_cold_cached_and_in_a_batch(client):
    def ask(seed, prompt=PROSE[5000:5400]):
        return client.completions.create(model=SMOL, prompt=prompt, seed=seed, max_tokens=24, logprobs=3).choices

    cold = ask(7)
    assert ask(7) == cold != ask(8)
    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(ask, seed, PROSE[seed * 100 : seed * 150]) for seed in range(1, 8)]
        assert ask(7) == cold
    assert all(other.result() for other in others)
