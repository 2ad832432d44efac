"""What the prefix cache does for windows and recurrent states, over a runner that checks every page that it reads."""

import itertools
import random

import pytest
from paging import FakeRunner

from heddle.core.plan import PAGE_SIZE, CacheGroups
from stepping import SteppedWorker

HYBRID = CacheGroups((None,), state_pages=50)  # as in Qwen3.5-0.8B
WINDOWED = CacheGroups((None, 512, 512))  # as in Gemma 4 E2B
ONLY_WINDOWS = CacheGroups((511,))  # as in Mistral 7B and Phi-3
GENERATION_PROMPT = [1, 2, 3, 4, 5]


class Chats:
    def __init__(self, groups, pages=4000, way="in turn"):
        runner = FakeRunner(groups, yields=[7, 0, 15, 3] if way == "drafts" else [1])
        self.worker = SteppedWorker(runner, pages, 16, 512, way == "ahead", way == "drafts", groups)
        self.random = random.Random(0)
        self.ids = itertools.count()

    def text(self, length):
        return [self.random.randrange(100, 10**5) for _ in range(length)]

    def fill_cache(self):
        """As on a server that has run for a while, every page holds an old entry."""
        pool = self.worker.scheduler._pool
        pages = pool.allocate(pool.free_pages)
        for page in pages:
            pool.commit((0, b"%d" % page), [page])
        pool.release(pages)
        return self

    def ask(self, history, new, **fields):
        """The prompt with its answer, and how much of the prompt was cached."""
        task_id = next(self.ids)
        prompt = history + GENERATION_PROMPT
        self.worker.add(task_id, prompt, new, **fields).run()
        return prompt + self.worker.tokens[task_id], self.worker.cached[task_id]


@pytest.mark.parametrize("way", ["in turn", "ahead", "drafts"])
@pytest.mark.parametrize("groups", [HYBRID, WINDOWED], ids=["states", "windows"])
def test_a_next_turn_computes_at_most_64_tokens_before_the_first_that_differs(groups, way):
    """A template may repeat the answer, drop its reasoning with the generation prompt, or respell a part of it."""
    chats = Chats(groups, way=way)
    history = chats.text(600)
    for _ in range(40):
        new = chats.random.choice([3, 20, 45, 200])
        whole, _ = chats.ask(history, new)
        common = chats.random.choice([len(history), len(whole), chats.random.randrange(len(history), len(whole))])
        history = whole[:common] + chats.text(chats.random.randrange(1, 50))
        assert common - chats.ask(history, 1)[1] <= 64
        history += chats.text(5)


@pytest.mark.parametrize("groups", [HYBRID, WINDOWED, ONLY_WINDOWS], ids=["states", "windows", "only windows"])
def test_in_a_full_cache_a_next_turn_may_still_respell_the_end_of_a_long_answer(groups):
    chats = Chats(groups, pages=2000).fill_cache()
    for respelled in 3, 40, 150:
        common = chats.ask(chats.text(100), 700)[0][:-respelled]
        assert len(common) - chats.ask(common + chats.text(9), 1)[1] <= 64


def test_a_loop_of_tool_calls_keeps_its_first_window_in_a_small_cache():
    chats = Chats(WINDOWED, pages=550)
    question = history = chats.text(1000)
    for call in range(20):
        history = chats.ask(history, 10, continues_turn=call > 0)[0] + chats.text(290)
        chats.ask(chats.text(150), 1)
    assert len(question) - chats.ask(question + chats.text(500), 1)[1] <= 64


@pytest.mark.parametrize("keeps_reasoning", [False, True])
def test_a_loop_of_tool_calls_keeps_its_first_snapshot_in_a_cache_that_holds_few(keeps_reasoning):
    chats = Chats(HYBRID, pages=300 + 5 * HYBRID.state_pages)
    question = history = chats.text(1000)
    common = 0
    for call in range(20):
        whole, cached = chats.ask(history, 100, continues_turn=call > 0)
        assert common - cached <= 64
        common = len(whole if keeps_reasoning else history)
        history = whole[:common] + chats.text(200)
    assert len(question) - chats.ask(question + chats.text(2000), 1)[1] <= 64


@pytest.mark.parametrize("way", ["in turn", "ahead"])
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("groups", [HYBRID, WINDOWED], ids=["states", "windows"])
def test_sixteen_agents_compute_their_system_prompt_at_most_twice(groups, at_once, way):
    chats = Chats(groups, way=way)
    system = chats.text(2990)
    chance = chats.text(30)  # with which the first two agents' tasks both begin
    for agent in range(16):
        chats.worker.add(agent, system + (chance if agent < 2 else []) + chats.text(300), 40)
        if not at_once:
            chats.worker.run()
    cached = sorted(chats.worker.run().cached.values())
    assert cached[2] >= len(system) - 64


@pytest.mark.parametrize("pages", [400, 600, 1000])
def test_sixteen_agents_share_a_snapshot_in_a_cache_that_holds_only_some_of_them(pages):
    chats = Chats(HYBRID, pages)
    system = chats.text(2990)
    for agent in range(16):
        chats.worker.add(agent, system + chats.text(300), 70)
    computed = sum(chunk.count for chunk in chats.worker.run().chunks)
    assert computed - 16 * 370 < 2.5 * len(system)
    assert chats.worker.scheduler.stats.pages_in_use == 0


def test_a_sequence_that_needs_the_whole_cache_gives_up_the_snapshot_at_its_fork():
    chats = Chats(HYBRID, pages=HYBRID.pages_needed(2000, 512))
    system = chats.text(200)
    chats.ask(system + chats.text(100), 1)
    assert len(chats.ask(system + chats.text(95), 1700)[0]) == 2000
    assert chats.worker.scheduler.stats.pages_in_use == 0


def test_with_only_windows_a_fork_is_found_although_the_first_pages_are_gone():
    chats = Chats(ONLY_WINDOWS, pages=100).fill_cache()
    system = chats.text(2990)
    cached = [chats.ask(system + chats.text(600), 1)[1] for _ in range(4)]
    assert cached[2] >= len(system) - 64


def test_the_choices_of_a_request_start_together_from_its_snapshot():
    chats = Chats(HYBRID)
    prompt = chats.text(400)
    for choice in range(8):
        chats.worker.add(choice, prompt, 5)
    assert list(chats.worker.run().cached.values()) == [0] + [352] * 7
    assert len(chats.worker.plans) == 6


def test_a_long_prompt_can_be_changed_in_its_middle():
    chats = Chats(HYBRID)
    document = chats.text(10000)
    chats.ask(document, 1)
    assert chats.ask(document[:9000] + chats.text(10), 1)[1] == 8192


def test_at_32000_tokens_a_window_holds_only_its_window_and_a_few_pages():
    pages = WINDOWED.pages_needed(32100, 512)
    assert pages < 1100
    worker = Chats(WINDOWED, pages).worker.add(0, list(range(32000)), 100).run(steps=70)
    assert worker.tokens[0]
    assert worker.scheduler.stats.pages_in_use - 1001 <= 2 * (512 // PAGE_SIZE + 2)
    assert (len(worker.run().tokens[0]), worker.scheduler.stats.preemptions) == (100, 0)


@pytest.mark.parametrize("groups", [HYBRID, WINDOWED], ids=["states", "windows"])
def test_what_one_long_answer_leaves_behind_evicts_no_other_chat(groups):
    chats = Chats(groups, pages=500)
    whole, _ = chats.ask(chats.text(900), 50)
    chats.ask(chats.text(100), 4000)
    assert len(whole) - chats.ask(whole, 1)[1] <= 64
