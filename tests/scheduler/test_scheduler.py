"""The scheduler over a real runner: chunked prefill, the prefix cache, preemption and steps launched ahead."""

import functools
import re

import pytest

from heddle.core.runner import ModelRunner
from heddle.core.sampling.grammar import TokenTable
from heddle.core.tokenization.tokenizer import Tokenizer
from stepping import RunsAhead, SteppedWorker
from support import open_backend, random_tokens


@pytest.fixture(scope="module")
def runner(heddle_toy):
    return ModelRunner(open_backend(heddle_toy))


@pytest.mark.parametrize("logprobs_from", [None, 1])
@pytest.mark.parametrize("way", ["in turn", "ahead", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_seed_gives_the_same_bits_alone_crowded_cached_chunked_or_preempted(heddle_toy, way, logprobs_from):
    backend = open_backend(heddle_toy, "triton" if way == "triton" else "cpu")
    prompt = random_tokens(100)
    expected = SteppedWorker(ModelRunner(backend)).add(0, prompt, 150, logprobs_from).run().answer(0)
    runner = ModelRunner(RunsAhead(backend) if way == "ahead" else backend)
    worker = functools.partial(SteppedWorker, runner, ahead=way != "in turn")
    alone = worker()
    assert alone.add(0, prompt, 150, logprobs_from).run().answer(0) == expected
    assert len(set(expected[0])) > 30
    assert len(expected[1]) == 150 + (99 if logprobs_from else 0)

    assert alone.add(0, prompt, 150, logprobs_from).run().answer(0) == expected
    assert alone.cached[0] == (0 if logprobs_from else 96)
    assert worker(budget=7).add(0, prompt, 150, logprobs_from).run().answer(0) == expected
    for pages in (160, 14):
        crowd = worker(pages)
        for other in (1, 2, 3):
            crowd.add(other, random_tokens(9 * other, seed=other), 200)
        assert crowd.add(0, prompt, 150, logprobs_from).run().answer(0) == expected
        starts = [chunk for chunk in crowd.chunks if chunk.new_sequence and chunk.new_sequence.sampling.seed == 0]
        assert (len(starts) > 1) == (pages == 14)


@pytest.mark.parametrize("way", ["in turn", "ahead", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_grammar_keeps_its_place_through_preemption_and_steps_launched_ahead(heddle_toy, way):
    pytest.importorskip("llguidance")
    backend = open_backend(heddle_toy, "triton" if way == "triton" else "cpu")
    tokenizer = Tokenizer(heddle_toy)
    pattern = "([a-z][0-9]){70}"
    prompt = random_tokens(100)
    compiled = TokenTable.of(tokenizer, tokenizer.size, frozenset()).compile(f"start: /{pattern}/")
    sampling = dict(compiled=compiled, stop_tokens=frozenset([tokenizer.end_token]))
    expected = SteppedWorker(ModelRunner(backend)).add(0, prompt, 150, **sampling).run().answer(0)
    assert re.fullmatch(pattern + re.escape("<|im_end|>"), tokenizer.spell(expected[0]))
    crowd = SteppedWorker(ModelRunner(RunsAhead(backend) if way == "ahead" else backend), 14, ahead=way != "in turn")
    for other in (1, 2, 3):
        crowd.add(other, random_tokens(9 * other, seed=other), 200)
    assert crowd.add(0, prompt, 150, **sampling).run().answer(0) == expected
    assert sum(bool(chunk.new_sequence and chunk.new_sequence.sampling.compiled) for chunk in crowd.chunks) > 1


@pytest.mark.parametrize("ahead", [False, True])
def test_making_room_for_other_callers_changes_nobodys_bits(heddle_toy, ahead):
    backend = open_backend(heddle_toy)
    prompts = [random_tokens(40 + 9 * seed, seed=seed) for seed in range(7)]
    alone = SteppedWorker(ModelRunner(backend))
    expected = [alone.add(number, prompt, 90).run().answer(number) for number, prompt in enumerate(prompts)]
    crowd = SteppedWorker(ModelRunner(RunsAhead(backend) if ahead else backend), 14, ahead=ahead)
    for number, prompt in enumerate(prompts):
        crowd.add(number, prompt, 90, caller="aaaabbc"[number]).run(steps=5)
    assert [crowd.run().answer(number) for number in range(7)] == expected
    assert crowd.scheduler.stats.preemptions >= 3


def test_a_step_is_launched_before_the_last_ones_tokens_are_read(heddle_toy):
    backend = RunsAhead(open_backend(heddle_toy))
    worker = SteppedWorker(ModelRunner(backend), ahead=True).add(0, [1, 2], 3).run()
    assert backend.events == ["forward", "forward", "read", "forward", "read", "read"]
    assert (len(worker.tokens[0]), worker.scheduler.stats.pages_in_use) == (3, 0)


def test_a_burst_with_a_new_common_prefix_computes_it_once(runner):
    worker = SteppedWorker(runner, budget=100)
    for task_id in range(4):
        worker.add(task_id, random_tokens(320) + random_tokens(5, seed=task_id + 1))
    assert sum(chunk.count for chunk in worker.run().chunks) == 320 + 4 * 5
    assert list(worker.cached.values()) == [0, 320, 320, 320]


def test_cancelling_the_first_of_a_burst_hands_its_work_to_the_next(runner):
    worker = SteppedWorker(runner, budget=63).add(0, random_tokens(200)).add(1, random_tokens(200)).run(steps=1)
    worker.scheduler.cancel(0)
    assert worker.run().cached == {1: 64}


def test_prefixes_are_not_shared_between_scopes(runner):
    worker = SteppedWorker(runner)
    for task_id, scope in enumerate([b"a", b"b", b"a"]):
        worker.add(task_id, random_tokens(70), scope=scope).run()
    assert list(worker.cached.values()) == [0, 0, 64]


def test_the_least_recently_used_prefix_is_evicted_first(runner):
    worker = SteppedWorker(runner, pages=6)
    for task_id, seed in enumerate([0, 1, 0, 2, 0, 1]):
        worker.add(task_id, random_tokens(65, seed=seed)).run()
    assert list(worker.cached.values()) == [0, 0, 64, 0, 64, 32]


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode(runner):
    worker = SteppedWorker(runner, budget=99).add(0, [1], 50).run(steps=1).add(1, random_tokens(1000)).run(steps=10)
    assert len(worker.tokens[0]) == 11
    assert [[chunk.count for chunk in plan] for plan in worker.plans[1:]] == [[1, 100]] * 10


def test_a_cancelled_request_frees_its_pages_and_gets_no_further_step(runner):
    worker = SteppedWorker(runner, slots=1).add(0, random_tokens(100), 50).add(1, [1], 50).run(steps=2)
    for task_id in (0, 1, 99):
        worker.scheduler.cancel(task_id)
    assert worker.scheduler.plan() == []
    assert worker.scheduler.stats.pages_in_use == 0
