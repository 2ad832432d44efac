"""Drives the scheduler with a fake runner that answers one step late, with zero to several tokens."""

from array import array
from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from heddle.core.plan import PAGE_SIZE, ChunkOutput, SamplingParams, Score
from heddle.core.step_cost import StepCost
from heddle.scheduler.messages import Task
from heddle.scheduler.scheduler import Scheduler

STOP = 0


def next_token(tokens, seed):
    return hash((*tokens, seed)) % 97


class FakeSlot:
    def __init__(self, sequence):
        self.sequence = sequence
        self.tokens = list(sequence.tokens)
        self.computed = sequence.computed
        self.block_table = []

    def address(self, position):
        return self.block_table[position // PAGE_SIZE], position % PAGE_SIZE

    def prefix_hash(self, position):
        return hash(tuple(self.tokens[: position + 1]))


class FakeRunner:
    """Its KV cache holds, at each position, a hash of the tokens up to there, so reading a wrong page shows."""

    def __init__(self):
        self.kv_cache = {}
        self.slots = {}
        self.launched = deque()

    def launch(self, plan, yields):
        outputs = []
        writers = {}  # the slot that writes each page
        for number, chunk in enumerate(plan):
            if chunk.new_sequence:
                self.slots[chunk.slot] = FakeSlot(chunk.new_sequence)
            slot = self.slots[chunk.slot]
            slot.block_table += chunk.pages
            outputs.append(self.compute(slot, chunk.count, yields[number % len(yields)], writers))
        for _, earlier in self.launched:
            assert all(earlier[page] is writers[page] for page in earlier.keys() & writers.keys())
        self.launched.append((outputs, writers))

    def compute(self, slot, count, new_tokens, writers):
        start = slot.computed
        known = len(slot.tokens)
        capacity = len(slot.block_table) * PAGE_SIZE
        for position in range(start):
            assert self.kv_cache[slot.address(position)] == slot.prefix_hash(position)
        end = min(start + count, known, capacity)
        if end == known:
            for _ in range(min(new_tokens, capacity - known + 1)):
                slot.tokens.append(next_token(slot.tokens, slot.sequence.sampling.seed))
            end = len(slot.tokens) - 1
        for position in range(start, end):
            assert writers.setdefault(slot.block_table[position // PAGE_SIZE], slot) is slot
            self.kv_cache[slot.address(position)] = slot.prefix_hash(position)
        slot.computed = end
        scores = [Score(position, []) for position in range(max(start + 1, slot.sequence.logprobs_from), end + 1)]
        return ChunkOutput(end, slot.tokens[known:], scores)


class Serving(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(4, 10),
        slots=st.integers(1, 6),
        budget=st.sampled_from([7, 40, 200]),
        speculative=st.booleans(),
        timed=st.booleans(),
    )
    def start(self, pages, slots, budget, speculative, timed):
        cost = StepCost()  # it never measures a step, so streams get the smallest prefill budget
        self.scheduler = Scheduler(pages, slots, budget, cost if timed else None, speculative)
        self.runner = FakeRunner()
        self.pages = pages
        self.live = {}
        self.count = 0

    @rule(
        stem=st.integers(1, 2),
        length=st.sampled_from([1, 31, 32, 33, 64, 65, 90]),
        new=st.sampled_from([0, 1, 2, 30, 70]),
        copies=st.integers(1, 4),
        scores=st.booleans(),
        caller=st.sampled_from("abc"),
        weight=st.sampled_from([1, 5]),
    )
    def arrive(self, stem, length, new, copies, scores, caller, weight):
        for _ in range(copies):
            self.count += 1
            task = Task(
                id=self.count,
                tokens=array("i", [stem] * length).tobytes(),
                prompt_length=length,
                max_tokens=min(new, self.pages * PAGE_SIZE - length),
                logprobs_from=1 if scores else length,
                sampling=SamplingParams(seed=self.count, stop_tokens=frozenset([STOP])),
                caller=caller,
                weight=weight,
                streamed=scores,
            )
            self.live[task.id] = task, [], []
            self.scheduler.add(task)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 20))
    def cancel(self, which):
        task_id = list(self.live)[which % len(self.live)]
        del self.live[task_id]
        self.scheduler.cancel(task_id)

    @rule(yields=st.lists(st.integers(0, 4), min_size=1, max_size=4), times=st.sampled_from([1, 2, 15]))
    def step(self, yields, times):
        for _ in range(times):
            if plan := self.scheduler.plan():
                self.runner.launch(plan, yields)
            if len(self.runner.launched) > bool(plan):
                for update in self.scheduler.record(self.runner.launched.popleft()[0]):
                    self.check(update)
            yields = [*yields[1:], yields[0]]

    def check(self, update):
        task, tokens, scores = self.live[update.id]
        tokens += update.tokens
        scores += [score.logprob for score in update.scores]
        if update.finish:
            expected = []
            while len(expected) < task.max_tokens and STOP not in expected:
                expected.append(next_token([*array("i", task.tokens), *expected], task.sampling.seed))
            assert (tokens, update.finish) == (expected, "stop" if STOP in expected else "length")
            assert scores == list(range(task.logprobs_from, task.prompt_length + len(tokens)))
            del self.live[update.id]

    @invariant()
    def every_task_is_running_or_waiting(self):
        assert self.scheduler.stats.running + self.scheduler.stats.waiting == len(self.live)

    def teardown(self):
        if not hasattr(self, "live"):
            return
        for _ in range(300 * len(self.live) + 3):
            if self.live or self.runner.launched:
                self.step([1, 0, 3], 1)
        assert not self.live
        assert self.scheduler.stats.pages_in_use == 0


TestNoPageLeaksAndEveryRequestEnds = Serving.TestCase
TestNoPageLeaksAndEveryRequestEnds.settings = settings(max_examples=150, stateful_step_count=25)
