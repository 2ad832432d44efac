"""Fair shares between callers, over a simulated runner."""

import pytest

from heddle.core.plan import SamplingParams
from stepping import Simulation

either_way = pytest.mark.parametrize("ahead", [False, True])


@either_way
@pytest.mark.parametrize(("pages", "slots", "prompt"), [(4000, 64, 10), (200, 256, 300)], ids=["slots", "pages"])
def test_a_newcomer_gets_a_slot_at_once_from_a_caller_that_has_them_all(ahead, pages, slots, prompt):
    world = Simulation(pages, slots, ahead).add("heavy", 200, prompt).run(40)
    before = world.scheduler.stats.preemptions
    assert world.add("light", prompt=prompt).run(1 + 2 * ahead).tokens["light"] == 1
    assert world.run(100).tokens["light"] == 100
    assert world.scheduler.stats.preemptions > before


@either_way
def test_a_caller_alone_has_every_slot_and_a_light_one_costs_no_token(ahead):
    world = Simulation(ahead=ahead).add("heavy", 100).run(5)
    assert world.run(100).tokens == {"heavy": 6400}
    assert world.add("light").run(3).run(100).tokens == {"heavy": 6300, "light": 100}
    assert world.scheduler.stats.preemptions == 1


def test_a_short_prompt_overtakes_another_callers_long_ones():
    assert Simulation().add("heavy", 20, prompt=4000).run(3).add("light", prompt=100).run(1).tokens == {"light": 1}


@either_way
@pytest.mark.parametrize("weight", [1, 3])
@pytest.mark.parametrize(("prompt", "new"), [(10, 1000), (10, 40), (2000, 1)])
def test_busy_callers_share_by_their_weights_whoever_came_first(ahead, weight, prompt, new):
    world = Simulation(ahead=ahead).add("first", 2000, prompt, new).run(300)
    tokens = world.add("second", 2000, prompt, new, weight=weight).run(200).run(800).tokens
    assert tokens["second"] / tokens["first"] == pytest.approx(weight, rel=0.15)
    assert world.scheduler.stats.preemptions < 100


def test_starting_level_with_a_light_caller_is_no_claim_on_the_whole_engine():
    world = Simulation().add("light", new=10**5).add("first", 3000, new=100).run(3000)
    tokens = world.add("second", 3000, new=100).run(500).run(500).tokens
    assert tokens["second"] / tokens["first"] == pytest.approx(1, rel=0.2)


@either_way
@pytest.mark.parametrize(("pages", "slots", "prompt"), [(4000, 1, 10), (100, 64, 2000)], ids=["slots", "pages"])
def test_callers_take_turns_where_only_one_fits(ahead, pages, slots, prompt):
    world = Simulation(pages, slots, ahead).add("a", prompt=prompt).add("b", prompt=prompt).run(1100)
    assert min(world.tokens["a"], world.tokens["b"]) > 450
    assert world.scheduler.stats.preemptions <= 4


def test_accepted_draft_tokens_count_toward_a_callers_share():
    world = Simulation(slots=3)
    world.tokens_per_decode[7] = 4
    world.add("speculating", sampling=SamplingParams(seed=7)).add("plain", 2).run(100)
    assert world.tokens["speculating"] > 1.5 * world.tokens["plain"]
    world.scheduler.cancel(world.last_id)  # each caller now has one slot, and both ask for the third
    assert world.add("speculating").add("plain").run(1).tokens["plain"] == 2
