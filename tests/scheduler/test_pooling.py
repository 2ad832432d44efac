"""Pooling tasks in the scheduler, over an embedder that only notes its texts."""

from collections import Counter

import pytest

from heddle.core.plan import NO_CACHE, PoolingParams
from heddle.core.pooling import EncoderRunner
from heddle.scheduler.loop import StepLoop
from heddle.scheduler.messages import Stats
from heddle.scheduler.scheduler import Scheduler
from stepping import make_task

NOT_A_NUMBER = 13  # a text of this token has no vector


class Encoder:
    """A text's vector is its first token and its first segment's length."""

    def __init__(self, slots=8, rows=30):
        self.scheduler = Scheduler(1, slots, rows, groups=NO_CACHE)
        self.loop = StepLoop(self.scheduler, EncoderRunner(self))
        self.batches = []  # the lengths of each step's texts
        self.tasks = []

    def run(self, texts):
        self.batches.append([len(tokens) for tokens, _ in texts])
        return [None if tokens[0] == NOT_A_NUMBER else bytes([tokens[0], first]) for tokens, first in texts]

    def request(self, lengths, token=1, first_segment=1, **fields):
        scope = len(self.tasks).to_bytes(8)
        fields |= dict(pooling=PoolingParams(first_segment), logprobs_from=0, scope=scope)
        for length in lengths:
            self.tasks.append(make_task(len(self.tasks), [token] * length, 0, **fields))
            self.scheduler.add(self.tasks[-1])
        return self

    def step(self):
        updates, _ = self.loop.step()
        return updates

    def tokens_by_caller(self, steps):
        tokens = Counter()
        for _ in range(steps):
            for update in self.step():
                tokens[self.tasks[update.id].caller] += self.tasks[update.id].prompt_length
        return tokens


def test_a_text_ends_in_one_update_with_its_vector_or_as_broken():
    encoder = Encoder().request([5], token=7, first_segment=2).request([5], token=NOT_A_NUMBER)
    updates = encoder.step()
    assert [(each.finish, each.vector, each.tokens) for each in updates] == [("stop", b"\7\2", []), ("broken", b"", [])]
    assert all(update.begun_at for update in updates)
    assert encoder.loop.step() == ([], False)
    assert encoder.scheduler.stats == Stats()


def test_a_search_takes_its_turn_beside_a_batch():
    encoder = Encoder().request([10] * 99).request([10])
    encoder.scheduler.cancel(1)
    assert [update.id for update in encoder.step()] == [0, 99, 2]


@pytest.mark.parametrize("caller", ["batch", "another"])
def test_a_search_that_comes_in_the_middle_of_a_large_batch_is_in_the_next_step(caller):
    encoder = Encoder(256, 768).request([200] * 2048, caller="batch")
    encoder.tokens_by_caller(steps=100)
    assert 2048 in [update.id for update in encoder.request([8], caller=caller).step()]


@pytest.mark.parametrize(("callers", "length"), [(2, 400), (5, 200), (40, 50)])
def test_callers_that_send_one_text_at_a_time_leave_a_batch_its_share(callers, length):
    encoder = Encoder(256, 768).request([length] * 2000, caller="batch")
    for number in range(callers):
        encoder.request([length], caller=str(number))
    texts = Counter()
    for _ in range(500):
        for update in encoder.step():
            texts[caller := encoder.tasks[update.id].caller] += 1
            if caller != "batch":
                encoder.request([length], caller=caller)
    assert 0.5 < texts["batch"] / texts["0"] < 3


def test_a_text_is_never_chunked_and_a_step_is_full_to_its_last_row_or_slot():
    encoder = Encoder().request([20, 10, 25, 6, 24, 30] + [1] * 10)
    encoder.tokens_by_caller(steps=10)
    assert encoder.batches == [[20, 10], [25], [6, 24], [30], [1] * 8, [1] * 2]


def test_the_same_text_again_is_computed_again_and_takes_no_page():
    encoder = Encoder(rows=100).request([100, 100])
    assert [chunk.pages for chunk in encoder.scheduler.plan()] == [[]]
    assert encoder.scheduler.stats == Stats(running=1, waiting=1)
    encoder = Encoder(rows=100).request([100, 100])
    assert [update.cached for update in encoder.step() + encoder.step()] == [0, 0]
    assert encoder.batches == [[100], [100]]


def test_short_texts_do_not_starve_one_that_fills_a_step():
    encoder = Encoder().request([4] * 1000, caller="short").request([30], caller="long")
    assert encoder.tokens_by_caller(steps=3)["long"] == 30


@pytest.mark.parametrize("weight", [0.25, 1, 3])
@pytest.mark.parametrize("length", [10, 500])
def test_callers_share_tokens_by_weight_whatever_their_requests_and_lengths(weight, length):
    encoder = Encoder(256, 768)
    for _ in range(50):
        encoder.request([20] * 200, caller="many requests")
    encoder.tokens_by_caller(steps=20)
    encoder.request([length] * (100_000 // length), caller="one request", weight=weight)
    tokens = encoder.tokens_by_caller(steps=150)
    assert tokens["one request"] / tokens["many requests"] == pytest.approx(weight, rel=0.05)


def test_a_text_that_is_cancelled_in_flight_gets_no_update_and_frees_its_slot():
    encoder = Encoder(slots=1).request([5, 5])
    runner = EncoderRunner(encoder)
    runner.launch(encoder.scheduler.plan())
    encoder.scheduler.cancel(0)
    assert encoder.scheduler.record(runner.collect()) == []
    assert [update.id for update in encoder.step()] == [1]
