"""Each sampler against transformers' logit processors, and the kernels against the reference."""

import functools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers.generation import logits_process as hf

from heddle.core.backends.reference import sampler as reference_sampler
from heddle.core.plan import SamplingParams
from heddle.core.sampling.sampler import Sampler
from heddle.core.toy import toy_model
from support import logits_of, open_backend, random_tokens

VOCAB_SIZE = 1003
TOKENIZER_SIZE = 990
PENALTIES = dict(repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.3)
KERNELS = ["cpu", pytest.param("triton", marks=pytest.mark.triton)]


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    toy_model(vocab_size=VOCAB_SIZE).save_pretrained(folder)

    @functools.cache
    def of(kind):
        if kind == "reference":
            return lambda logits, requests: [
                reference_sampler.sample(logits, request, TOKENIZER_SIZE) for request in requests
            ]
        backend = open_backend(folder, kind, tokenizer_size=TOKENIZER_SIZE)
        rows = 16
        logits_of(backend, (0, 0, [0] * rows))

        def sample(logits, requests):
            results = []
            for first in range(0, len(requests), rows):
                part = requests[first : first + rows]
                backend.logits(0, len(part)).copy_(logits)
                results += backend.sample(part)()
            return results

        return sample

    return of


@pytest.fixture(params=[*KERNELS, "reference"])
def sample(request, sampler):
    return sampler(request.param)


def random_logits(seed=0, spread=3.0):
    return torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(seed)) * spread


def make_requests(count, tokens=(0,), prompt_length=1, **params):
    return [
        Sampler(SamplingParams(seed=seed, **params), list(tokens), prompt_length).next_request()
        for seed in range(count)
    ]


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_draft_token_is_overturned_once_its_logit_falls_by_its_margin(sampler, temperature):
    logits = random_logits()
    for request in make_requests(8, temperature=temperature, logprobs=2):
        [(token, margin)] = sampler("cpu")(logits, [replace(request, wants_margin=True)])
        for fall, stays in (margin.logprob - 1e-3, True), (margin.logprob + 1e-3, False):
            lowered = logits.clone()
            lowered[token] -= fall
            assert (sampler("reference")(lowered, [request])[0][0] == token) == stays


@pytest.mark.parametrize("kind", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("params", "processors"),
    [
        ({}, []),
        ({"temperature": 1.7, "top_k": 12}, [hf.TemperatureLogitsWarper(1.7), hf.TopKLogitsWarper(12)]),
        ({"temperature": 0.8, "top_p": 0.7}, [hf.TemperatureLogitsWarper(0.8), hf.TopPLogitsWarper(0.7)]),
        ({"top_k": 20, "top_p": 0.8}, [hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(0.8)]),
        ({"top_p": 0.9, "min_p": 0.1}, [hf.TopPLogitsWarper(0.9), hf.MinPLogitsWarper(0.1)]),
    ],
)
def test_tokens_come_as_often_as_transformers_says(sampler, kind, params, processors):
    sample = sampler(kind)
    logits = random_logits(spread=2)
    count = 4000
    probabilities = hf.LogitsProcessorList(processors)(None, logits[None, :TOKENIZER_SIZE])[0].softmax(0)
    found = torch.tensor([token for token, _ in sample(logits, make_requests(count, **params))]).bincount(
        minlength=TOKENIZER_SIZE
    )
    assert not found[probabilities == 0].any()
    often = probabilities * count > 5
    assert ((found - probabilities * count)[often].abs() < 4.5 * (probabilities[often] * count).sqrt()).all()
    assert (
        abs(found[~often].sum() - count * probabilities[~often].sum())
        <= 4.5 * (count * probabilities[~often].sum()).sqrt()
    )


@pytest.mark.parametrize("kind", KERNELS)
@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    params=st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.floats(0, 2),
            "top_k": st.integers(0, 1100),
            "top_p": st.floats(0, 1),
            "min_p": st.floats(0, 1),
            "repetition_penalty": st.floats(0.1, 3),
            "frequency_penalty": st.floats(-2, 2),
            "logit_bias": st.dictionaries(st.integers(0, VOCAB_SIZE - 1), st.floats(-100, 100), max_size=40),
        },
    ),
)
def test_the_kernel_samples_the_very_token_that_the_reference_does(sampler, kind, seed, params):
    logits = random_logits(seed)
    requests = make_requests(2, logits.topk(30).indices.tolist() * 2, 40, **params)
    assert sampler(kind)(logits, requests) == [
        reference_sampler.sample(logits, request, TOKENIZER_SIZE) for request in requests
    ]


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"temperature": 1e-40}, {"temperature": 2e-5}, {"top_p": 1e-40}, {"top_k": 1}]
)
def test_a_tiny_temperature_or_top_p_is_greedy(sample, params):
    logits = random_logits()
    assert {token for token, _ in sample(logits, make_requests(10, **params))} == {
        logits[:TOKENIZER_SIZE].argmax().item()
    }


def test_spare_rows_of_the_output_layer_are_never_sampled_or_listed(sample):
    logits = random_logits()
    logits[TOKENIZER_SIZE:] = 50
    for token, score in sample(logits, make_requests(5, logprobs=20, logit_bias={TOKENIZER_SIZE: 100})):
        assert max(token, *dict(score.top)) < TOKENIZER_SIZE


def test_penalties_follow_transformers_and_openais_formula(sample):
    prompt = [1, 2]
    generated = [2, 3, 3, 4]
    bias = {4: 0.4, 5: -0.3}
    params = dict(repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.3, logit_bias=bias, temperature=0)
    for seed in range(50):
        logits = random_logits(seed, spread=1) - 1
        logits[7:] = -50
        expected = logits + torch.tensor([bias.get(token, 0) for token in range(VOCAB_SIZE)])
        expected = hf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + generated]), expected[None])[0]
        for token, count in Counter(generated).items():
            expected[token] -= 0.2 + 0.3 * count
        assert sample(logits, make_requests(1, prompt + generated, 2, **params))[0][0] == expected.argmax()


def penalised_as_in_llama_cpp(logits, tokens, window):
    logits = logits.clone()
    for token, count in Counter(tokens[-window:] if window else []).items():
        logits[token] = logits[token] * 1.3 if logits[token] <= 0 else logits[token] / 1.3
        logits[token] -= count * 0.3 + 0.2
    return logits


@pytest.mark.parametrize("window", [0, 1, 4, 100])
def test_with_a_window_all_three_penalties_count_the_last_tokens_of_prompt_and_answer(sample, window):
    for seed in range(4):
        logits = random_logits(seed, spread=0.3)
        logits[7:] = -50
        tokens = random_tokens(12, vocab_size=7, seed=seed)
        requests = make_requests(1, tokens, 12 - 3 * seed, repeat_last_n=window, temperature=0, **PENALTIES)
        assert sample(logits, requests)[0][0] == penalised_as_in_llama_cpp(logits, tokens, window).argmax()


def test_a_rejected_draft_token_leaves_the_window_as_it_was():
    def edits(state):
        return state.next_request().edits.tolist()

    params = SamplingParams(repeat_last_n=3, **PENALTIES)
    tokens = random_tokens(30, vocab_size=5)
    stepped = Sampler(params, tokens[:4], 4)
    for length in range(4, 30):
        drafted = stepped.after(tokens[length])
        stepped.after(9).after(8)
        stepped.accept(tokens[length])
        assert edits(stepped) == edits(drafted) == edits(Sampler(params, tokens[: length + 1], 4))


def test_logprobs_are_the_raw_models(sample):
    logits = random_logits()
    expected = logits.log_softmax(0)
    [(token, score)] = sample(logits, make_requests(1, logprobs=20, temperature=0.3, logit_bias={17: 100}))
    assert (token, score.logprob) == (17, pytest.approx(expected[17].item(), abs=1e-5))
    values, tokens = expected[:TOKENIZER_SIZE].topk(20)
    assert score.top == [(t, pytest.approx(v, abs=1e-5)) for t, v in zip(tokens.tolist(), values.tolist(), strict=True)]


def masked(requests, allowed):
    flags = np.zeros(1024, bool)
    flags[list(allowed)] = True
    return [replace(request, mask=np.packbits(flags, bitorder="little").view(np.int32)) for request in requests]


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.8}, {"logit_bias": {1: 100, 31: 2}}]
)
@pytest.mark.parametrize("allowed", [[989], [0, 31, 32, 995], range(60, 700), range(0, 1003, 3)])
def test_a_mask_acts_as_if_the_other_tokens_had_no_chance_and_leaves_logprobs_raw(sample, params, allowed):
    logits = random_logits()
    requests = make_requests(3, logprobs=2, **params)
    banned = torch.full_like(logits, -1e30)
    banned[list(allowed)] = logits[list(allowed)]
    expected = [reference_sampler.sample(banned, request, TOKENIZER_SIZE)[0] for request in requests]
    *found, (free, _) = sample(logits, [*masked(requests, allowed), requests[0]])
    assert [token for token, _ in found] == expected
    assert free == reference_sampler.sample(logits, requests[0], TOKENIZER_SIZE)[0]
    for token, score in found:
        assert score.logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-5)
        assert list(dict(score.top)) == logits[:TOKENIZER_SIZE].topk(2).indices.tolist()


def test_a_stop_token_is_banned_for_exactly_min_tokens(sample):
    logits = random_logits()
    params = dict(min_tokens=2, stop_tokens=frozenset([9]), logit_bias={9: 100})
    assert [sample(logits, make_requests(1, [0] * length, **params))[0][0] == 9 for length in (1, 2, 3)] == [
        False,
        False,
        True,
    ]


def test_no_token_is_sampled_from_nan_or_when_all_are_banned(sample):
    logits = random_logits()
    assert sample(logits, make_requests(1, min_tokens=1, stop_tokens=frozenset(range(TOKENIZER_SIZE))))[0][0] == -1
    assert sample(logits, masked(make_requests(1), [TOKENIZER_SIZE]))[0][0] == -1
    logits[500] = torch.nan
    assert sample(logits, make_requests(1))[0][0] == -1
