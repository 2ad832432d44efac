"""Speculative decoding, on a clock that the test sets."""

from unittest import mock

import pytest

from heddle.core.backends.base import Batch, Span
from heddle.core.plan import Score
from heddle.core.runner import ModelRunner
from heddle.core.sampling.grammar import TokenTable
from heddle.core.speculative.ngram import NgramLookup
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_model
from stepping import SteppedWorker, Timed, draft_of
from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens, write_adapter

PLAIN = dict(repetition_penalty=1, frequency_penalty=0, min_tokens=0)


@pytest.fixture(scope="module")
def backends(heddle_toy, tmp_path_factory):
    """The twin is a draft model with the model's own weights, and the stranger is unrelated to it."""
    other = tmp_path_factory.mktemp("stranger")
    toy_model(hidden_size=32, num_hidden_layers=1, vocab_size=200).save_pretrained(other)
    drafts = {"lookup": "lookup", "self": "self", "twin": draft_of(heddle_toy), "stranger": draft_of(other)}
    return {name: open_backend(heddle_toy, draft=draft) for name, draft in drafts.items()}


@pytest.mark.parametrize("draft", ["lookup", "self", "twin", "stranger"])
@pytest.mark.parametrize("way", ["penalties", "window", "greedy", "grammar", "stop"])
def test_draft_tokens_change_no_token_and_no_score_alone_crowded_or_preempted(heddle_toy, backends, draft, way):
    tokenizer = Tokenizer(heddle_toy)
    compiled = TokenTable.of(tokenizer, tokenizer.size, frozenset()).compile("start: /([ab]=[01];){30}/")
    sampling = {
        "penalties": dict(logit_bias={5: 9.0, 6: 9.0, 250: 8.0}, stop_tokens=frozenset([7]), min_tokens=140),
        "window": dict(logit_bias={5: 9.0, 6: 9.0, 250: 8.0}, repeat_last_n=6),
        "greedy": dict(temperature=0, **PLAIN),
        "grammar": dict(compiled=compiled, stop_tokens=frozenset([tokenizer.end_token])),
        "stop": dict(logit_bias={5: 20.0, 6: 20.0}, stop_tokens=frozenset([6]), **PLAIN | dict(min_tokens=40)),
    }[way]
    prompts = [random_tokens(20 + 30 * number, seed=number) for number in range(4)]
    plain = SteppedWorker(ModelRunner(backends[draft]))
    expected = [
        plain.add(number, prompt, 150, **sampling).run().answer(number) for number, prompt in enumerate(prompts)
    ]
    timed = Timed(backends[draft])
    alone = timed.worker()
    assert [alone.add(n, prompt, 150, **sampling).run().answer(n) for n, prompt in enumerate(prompts)] == expected
    assert len(alone.plans) < len(plain.plans)
    assert bool(timed.rows(draft=True)) == (draft != "lookup")
    crowd = timed.worker(pages=12)
    for number, prompt in enumerate(prompts):
        crowd.add(number, prompt, 150, **sampling)
    assert [crowd.run().answer(number) for number in range(4)] == expected
    assert crowd.scheduler.stats.preemptions
    assert crowd.scheduler.stats.pages_in_use == 0


@pytest.mark.parametrize("new", [0, 1, 2, 3])
def test_no_draft_token_lies_beyond_the_last_token(backends, new):
    timed = Timed(backends["self"])
    worker = timed.worker().add(0, [1], 50).run()
    timed.batches.clear()
    assert len(worker.add(1, random_tokens(32), new).run().tokens[1]) == new
    assert max(span.start + span.length for batch in timed.batches for span in batch.spans) == max(32, 31 + new)


@pytest.mark.parametrize("draft", ["self", "twin"])
def test_a_good_draft_saves_most_steps(backends, draft):
    worker = Timed(backends[draft]).worker().add(0, random_tokens(700), 300).run()
    assert len(worker.plans) < 100


def test_a_draft_goes_on_while_it_is_sure_and_stops_at_a_token_that_it_doubts(backends):
    class Doubting(Timed):
        """The draft is right by a wide margin, but for every fifth position."""

        def sample(self, requests):
            batch = self.batches[-1]
            if not batch.draft:
                return self.backend.sample(requests)
            position = batch.spans[0].start + 1
            return lambda: [(5, Score(9, [])) if position % 5 else (6, Score(0, []))]

    timed = Doubting(backends["self"])
    sampling = dict(logit_bias={5: 99.0}, **PLAIN)
    with mock.patch.object(NgramLookup, "propose", return_value=(0, [])):
        assert timed.worker().add(0, [1], 200, **sampling).run().tokens[0] == [5] * 200
    verified = [batch.tokens for batch in timed.batches if not batch.draft]
    assert verified[-12:-2] == [[5, 5, 5, 5, 5, 6]] * 10


@pytest.mark.parametrize("draft", ["self", "twin"])
def test_each_new_page_is_sent_to_the_back_end_once(backends, draft):
    timed = Timed(backends[draft])
    worker = timed.worker()
    timed.batches.clear()
    worker.add(0, random_tokens(100), 300).run()
    assert any(batch.pages for batch in timed.batches if batch.draft)
    sent = [table for batch in timed.batches for table in batch.pages]
    assert sent == [table for chunk in worker.chunks for table in chunk.pages]


@pytest.mark.parametrize("draft", ["self", "twin"])
def test_a_slow_first_step_does_not_rule_a_draft_out(backends, draft):
    timed = Timed(backends[draft], draft=500)
    worker = timed.worker().add(0, [1], 3).run()
    timed.draft_seconds = 1
    worker.plans.clear()
    assert timed.rows(draft=True)
    assert len(worker.add(1, random_tokens(20), 200).run().plans) < 80


def test_a_draft_model_does_not_prefill_a_long_prompt_for_a_short_answer(backends):
    timed = Timed(backends["twin"])
    worker = timed.worker().add(0, random_tokens(100), 50).run()
    timed.batches.clear()
    worker.add(1, random_tokens(1200, seed=1), 8).run()
    assert not timed.rows(draft=True)


def test_a_draft_of_itself_follows_each_rows_adapter(tmp_path):
    model = toy_model()
    model.save_pretrained(tmp_path / "base")
    adapted = write_adapter(model, tmp_path / "adapter", dict(r=4, target_modules="all-linear"))
    backend = open_backend(tmp_path / "base", adapters=[str(tmp_path / "adapter")], draft="self")
    tokens = [1, 2, 3]
    logits_of(backend, (0, 0, tokens))
    backend.forward(Batch(tokens, [Span(0, 0, 3)], [0, 1, 2], adapters=[0] * 3, draft=True))
    assert mean_kl(expected_logits(adapted, tokens), backend.logits(0, 3)) < 0.02


def test_a_draft_model_drafts_as_well_for_an_adapter_that_changes_nothing(tmp_path):
    model = toy_model()
    model.save_pretrained(tmp_path / "base")
    write_adapter(model, tmp_path / "adapter", dict(r=4, lora_alpha=1e-6, target_modules=["v_proj"]))
    backend = open_backend(tmp_path / "base", adapters=[str(tmp_path / "adapter")], draft=draft_of(tmp_path / "base"))
    without, adapted = (
        Timed(backend).worker().add(0, random_tokens(40), 100, adapter=adapter).run() for adapter in (-1, 0)
    )
    assert len(adapted.plans) == len(without.plans) < 50


def test_an_8_bit_kv_cache_gives_the_same_answer_with_drafts_in_chunks_and_from_the_prefix_cache(heddle_toy):
    backend = open_backend(heddle_toy, draft="self", kv_cache_dtype="int8")
    prompt = random_tokens(70)
    expected = SteppedWorker(ModelRunner(backend), budget=9).add(0, prompt, 60).run().answer(0)
    worker = Timed(backend).worker()
    assert [worker.add(0, prompt, 60).run().answer(0) for _ in range(2)] == [expected] * 2
    assert worker.cached[0] == 64
    assert len(worker.plans) < 100


def test_a_draft_model_does_not_prefill_a_cached_prefix_again(backends):
    timed = Timed(backends["twin"])
    worker = timed.worker().add(0, random_tokens(320), 40).run()
    assert sum(timed.rows(draft=True)) > 320
    timed.batches.clear()
    worker.add(1, [*random_tokens(320), 1, 2], 60).run()
    assert sum(timed.rows(draft=True)) < 160
    assert len(timed.rows(draft=False)) < 25


@pytest.mark.parametrize(
    ("draft", "costs"),
    [("stranger", dict(draft=4)), ("self", dict(draft=11)), ("self", dict(row=10))],
    ids=["often wrong", "slow", "bound by arithmetic"],
)
def test_speculation_all_but_stops_where_it_does_not_pay(backends, draft, costs):
    timed = Timed(backends[draft], **costs)
    worker = timed.worker().add(0, [1], 300, temperature=0.3).run()
    timed.batches.clear()
    worker.add(1, [2], 300, temperature=0.3).run()
    assert len(timed.rows(draft=True)) <= 15


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], (0, [])),
        ([1, 2, 3, 4, 5, 6, 1, 2], (2, [3, 4, 5])),
        ([7, 8, 1, 2, 3, 9, 1, 2, 4, 7, 8, 1, 2], (4, [3, 9, 1])),
        ([1, 2, 1, 2], (2, [1, 2, 1])),
        ([0xD800, 256, 1, 0xD800, 256], (2, [1, 0xD800, 256])),
    ],
)
def test_lookup_follows_the_longest_match(tokens, expected):
    assert NgramLookup(tokens).propose(3) == expected
