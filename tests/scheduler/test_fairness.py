"""Callers' shares and the time of a step, over a runner that only counts and a clock that it turns."""

from array import array
from collections import Counter, deque

import pytest

from heddle.core.plan import ChunkOutput, SamplingParams
from heddle.scheduler.budget import Pace
from heddle.scheduler.messages import Task
from heddle.scheduler.scheduler import Scheduler
from heddle.scheduler.worker import advance

either_way = pytest.mark.parametrize("ahead", [False, True])


class World:
    """A step takes 10 ms, and `cost` for each position, or twice that at position 3,000."""

    def __init__(self, pages=4000, slots=64, ahead=False, cost=0.0, work=0):
        self.now, self.cost, self.ahead, self.count = 0.0, cost, ahead, 0
        self.scheduler = Scheduler(pages, slots, 512, Pace(3000, work, lambda: self.now))
        self.slots, self.launched, self.callers, self.tokens, self.steps = {}, deque(), {}, Counter(), []

    def add(self, caller, count=1, prompt=10, new=1000, **fields):
        for _ in range(count):
            self.count += 1
            tokens, self.callers[self.count] = array("i", [self.count] * prompt).tobytes(), caller
            sizes = dict(prompt_length=prompt, max_tokens=new, logprobs_from=prompt)
            self.scheduler.add(
                Task(id=self.count, tokens=tokens, sampling=SamplingParams(), caller=caller, **sizes, **fields)
            )
        return self

    def launch(self, plan):
        outcomes, seconds = [], 0.01
        for chunk in plan:
            start, known = (
                (chunk.new_sequence.computed, len(chunk.new_sequence.tokens))
                if chunk.new_sequence
                else self.slots[chunk.slot]
            )
            end = start + chunk.count
            self.slots[chunk.slot] = end, known + (end == known)
            outcomes.append(ChunkOutput(end, [1] * (end == known)))
            seconds += self.cost * chunk.count * (1 + (start + end) / 6000)
        self.launched.append((outcomes, seconds, sum(chunk.count for chunk in plan)))

    def collect(self):
        outcomes, seconds, positions = self.launched.popleft()
        self.now += seconds
        self.steps.append((seconds, positions))
        return outcomes

    def run(self, steps):
        self.tokens, self.steps = Counter(), []
        for _ in range(steps):
            for update in advance(self.scheduler, self, self.ahead)[0]:
                self.tokens[self.callers[update.id]] += len(update.tokens)
        return self


@either_way
@pytest.mark.parametrize(("pages", "slots", "prompt"), [(4000, 64, 10), (200, 256, 300)], ids=["slots", "pages"])
def test_a_newcomer_gets_a_place_at_once_from_a_caller_that_has_them_all(ahead, pages, slots, prompt):
    world = World(pages, slots, ahead).add("heavy", 200, prompt).run(40)
    before = world.scheduler.stats.preemptions
    assert world.add("light", prompt=prompt).run(1 + 2 * ahead).tokens["light"] == 1
    assert world.run(100).tokens["light"] == 100
    assert world.scheduler.stats.preemptions > before


@either_way
def test_a_caller_alone_has_every_slot_and_a_light_one_costs_no_token(ahead):
    world = World(ahead=ahead).add("heavy", 100).run(5)
    assert world.run(100).tokens == {"heavy": 6400}
    assert world.add("light").run(3).run(100).tokens == {"heavy": 6300, "light": 100}
    assert world.scheduler.stats.preemptions == 1


def test_a_short_prompt_overtakes_another_callers_long_ones():
    assert World().add("heavy", 20, prompt=4000).run(3).add("light", prompt=100).run(1).tokens == {"light": 1}


@either_way
@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize(("prompt", "new"), [(10, 1000), (10, 40), (2000, 1)])
def test_busy_callers_share_by_their_weights_whoever_came_first(ahead, weight, prompt, new):
    world = World(ahead=ahead).add("first", 2000, prompt, new).run(300)
    tokens = world.add("second", 2000, prompt, new, weight=weight).run(200).run(800).tokens
    assert tokens["second"] / tokens["first"] == pytest.approx(weight, rel=0.15)
    assert world.scheduler.stats.preemptions < 100


def test_starting_level_with_a_light_caller_is_no_claim_on_the_whole_engine():
    world = World().add("light", new=10**5).add("first", 3000, new=100).run(3000)
    tokens = world.add("second", 3000, new=100).run(500).run(500).tokens
    assert tokens["second"] / tokens["first"] == pytest.approx(1, rel=0.2)


@either_way
@pytest.mark.parametrize(("pages", "slots", "prompt"), [(4000, 1, 10), (100, 64, 2000)], ids=["slots", "pages"])
def test_callers_take_turns_where_only_one_fits(ahead, pages, slots, prompt):
    world = World(pages, slots, ahead).add("a", prompt=prompt).add("b", prompt=prompt).run(1100)
    assert min(world.tokens["a"], world.tokens["b"]) > 450
    assert world.scheduler.stats.preemptions <= 4


@either_way
@pytest.mark.parametrize("cached", [False, True])
def test_a_long_prompt_is_cut_by_time_while_someone_streams(ahead, cached):
    world = World(ahead=ahead, cost=0.001).add("a", prompt=4000 if cached else 10, new=1).run(20)
    world.add("b", streamed=True).run(5)
    world.count = 0 if cached else world.count  # the same tokens again, which start deep in the prompt
    world.add("a", prompt=6000 if cached else 4000, new=1).run(110)
    assert world.tokens["a"] == 1
    assert 0.09 < max(seconds for seconds, _ in world.steps) < 0.13


@pytest.mark.parametrize(("cost", "streamed", "positions"), [(0.001, False, 514), (0.00002, True, 514), (1, True, 34)])
def test_steps_are_full_without_streams_or_on_a_fast_device_and_a_prompt_always_advances(cost, streamed, positions):
    world = World(cost=cost, work=float("inf")).add("a", streamed=streamed).run(3).add("a", prompt=4000).run(5)
    assert [size for _, size in world.steps] == [positions] * 5
