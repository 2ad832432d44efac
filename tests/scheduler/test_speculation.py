"""Guessing ahead, on a clock that the test sets."""

import math

import pytest

from heddle.core.backends.base import Batch, Span
from heddle.core.config import WorkerConfig
from heddle.core.models.hf_config import read_model_config
from heddle.core.runner import ModelRunner
from heddle.core.sampling.grammar import TokenTable
from heddle.core.speculative.controller import SpeculationController
from heddle.core.speculative.ngram import Lookup
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_model
from heddle.scheduler.worker import try_one_step
from stepping import Engine
from support import expected_logits, logits_of, mean_kl, open_backend, random_tokens, write_adapter

PLAIN = dict(repetition_penalty=1, frequency_penalty=0, min_tokens=0)


class Timed:
    """A step reads the weights in ten seconds, a draft's in `draft`, and multiplies a row in `row`."""

    def __init__(self, backend, row=0.1, draft=1):
        self.backend, self.costs, self.now, self.batches = backend, (row, draft), 0.0, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def forward(self, batch):
        row, draft = self.costs
        self.now += math.hypot(draft if batch.draft else 10, row * len(batch.tokens))
        self.batches.append(batch)
        self.backend.forward(batch)

    def engine(self, pages=160):
        try_one_step(runner := ModelRunner(self, SpeculationController(self, lambda: self.now)))
        return Engine(runner, pages, speculative=True)

    def rows(self, draft):
        return [len(batch.tokens) for batch in self.batches if batch.draft == draft]


def draft_of(folder):
    shape = read_model_config(folder)
    return WorkerConfig(folder=str(folder), model=shape, tokenizer_size=0, backend="cpu", threads=1, max_running=1)


@pytest.fixture(scope="module")
def backends(heddle_toy, tmp_path_factory):
    toy_model(hidden_size=32, num_hidden_layers=1, vocab_size=200).save_pretrained(
        other := tmp_path_factory.mktemp("a")
    )
    drafts = {"lookup": "lookup", "self": "self", "twin": draft_of(heddle_toy), "stranger": draft_of(other)}
    return {name: open_backend(heddle_toy, draft=draft) for name, draft in drafts.items()}


@pytest.mark.parametrize("draft", ["lookup", "self", "twin", "stranger"])
@pytest.mark.parametrize("way", ["penalties", "greedy", "grammar", "stop"])
def test_guesses_change_no_token_and_no_score_alone_crowded_or_preempted(heddle_toy, backends, draft, way):
    tokenizer = Tokenizer(heddle_toy)
    compiled = TokenTable.of(tokenizer, tokenizer.size, frozenset()).compile("start: /([ab]=[01];){30}/")
    how = {
        "penalties": dict(logit_bias={5: 9.0, 6: 9.0, 250: 8.0}, stop_tokens=frozenset([7]), min_tokens=140),
        "greedy": dict(temperature=0, **PLAIN),
        "grammar": dict(compiled=compiled, stop_tokens=frozenset([tokenizer.end_token])),
        "stop": dict(logit_bias={5: 20.0, 6: 20.0}, stop_tokens=frozenset([6]), **PLAIN | dict(min_tokens=40)),
    }[way]
    prompts = [random_tokens(20 + 30 * number, seed=number) for number in range(4)]
    plain = Engine(ModelRunner(backends[draft]))
    expected = [plain.add(number, prompt, 150, **how).run().answer(number) for number, prompt in enumerate(prompts)]
    alone = (timed := Timed(backends[draft])).engine()
    assert [alone.add(n, prompt, 150, **how).run().answer(n) for n, prompt in enumerate(prompts)] == expected
    assert len(alone.plans) < len(plain.plans)
    assert bool(timed.rows(draft=True)) == (draft != "lookup")
    crowd = timed.engine(pages=12)
    for number, prompt in enumerate(prompts):
        crowd.add(number, prompt, 150, **how)
    assert [crowd.run().answer(number) for number in range(4)] == expected
    assert crowd.scheduler.stats.preemptions
    assert crowd.scheduler.stats.pages_in_use == 0


@pytest.mark.parametrize("new", [0, 1, 2, 3])
def test_no_guess_lies_beyond_the_last_token(backends, new):
    engine = (timed := Timed(backends["self"])).engine().add(0, [1], 50).run()
    timed.batches.clear()
    assert len(engine.add(1, random_tokens(32), new).run().tokens[1]) == new
    assert max(span.start + span.length for batch in timed.batches for span in batch.spans) == max(32, 31 + new)


@pytest.mark.parametrize("draft", ["self", "twin"])
def test_a_good_draft_saves_most_steps(backends, draft):
    engine = Timed(backends[draft]).engine().add(0, random_tokens(700), 300).run()
    assert len(engine.plans) < 100


def test_a_slow_first_step_does_not_rule_a_draft_out(backends):
    engine = (timed := Timed(backends["self"], draft=500)).engine().add(0, [1], 3).run()
    timed.costs, engine.plans = (0.1, 1), []
    assert timed.rows(draft=True)
    assert len(engine.add(1, [2], 600).run().plans) < 250


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer(backends):
    engine = (timed := Timed(backends["twin"])).engine().add(0, random_tokens(100), 50).run()
    timed.batches.clear()
    engine.add(1, random_tokens(1200, seed=1), 8).run()
    assert not timed.rows(draft=True)


def test_a_draft_of_itself_follows_each_rows_adapter(tmp_path):
    (model := toy_model()).save_pretrained(tmp_path / "base")
    adapted = write_adapter(model, tmp_path / "adapter", dict(r=4, target_modules="all-linear"))
    backend, tokens = open_backend(tmp_path / "base", adapters=[str(tmp_path / "adapter")], draft="self"), [1, 2, 3]
    logits_of(backend, (0, 0, tokens))
    backend.forward(Batch(tokens, [Span(0, 0, 3)], [0, 1, 2], adapters=[0] * 3, draft=True))
    assert mean_kl(expected_logits(adapted, tokens), backend.logits(0, 3)) < 0.02


def test_a_draft_model_does_not_read_a_cached_prefix_again(backends):
    engine = (timed := Timed(backends["twin"])).engine().add(0, random_tokens(320), 40).run()
    assert sum(timed.rows(draft=True)) > 320
    timed.batches.clear()
    engine.add(1, [*random_tokens(320), 1, 2], 60).run()
    assert sum(timed.rows(draft=True)) < 160
    assert len(timed.rows(draft=False)) < 25


@pytest.mark.parametrize(
    ("draft", "costs"),
    [("stranger", dict(draft=4)), ("self", dict(draft=11)), ("self", dict(row=10))],
    ids=["often wrong", "slow", "bound by arithmetic"],
)
def test_guessing_all_but_stops_where_it_does_not_pay(backends, draft, costs):
    engine = (timed := Timed(backends[draft], **costs)).engine().add(0, [1], 300, temperature=0.3).run()
    timed.batches.clear()
    engine.add(1, [2], 300, temperature=0.3).run()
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
    assert Lookup(tokens).guess(3) == expected
