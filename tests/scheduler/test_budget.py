"""How much prefill a step takes while someone streams, on a simulated clock."""

import pytest

from stepping import Simulation

either_way = pytest.mark.parametrize("ahead", [False, True])


@either_way
@pytest.mark.parametrize("cached", [False, True])
def test_a_long_prompt_is_cut_by_time_while_someone_streams(ahead, cached):
    world = Simulation(ahead=ahead, per_row=0.001).add("a", prompt=4000 if cached else 10, new=1).run(20)
    world.add("b", streamed=True).run(5)
    if cached:
        world.last_id = 0  # the same tokens again, so that the prefill starts deep in the prompt
    world.add("a", prompt=6000 if cached else 4000, new=1).run(110)
    assert world.tokens["a"] == 1
    assert 0.09 < max(world.step_seconds) < 0.13


@pytest.mark.parametrize(("per_row", "streamed", "rows"), [(0.001, False, 514), (0.00002, True, 514), (1, True, 34)])
def test_steps_are_full_without_streams_or_on_a_fast_device_and_a_prompt_always_advances(per_row, streamed, rows):
    world = Simulation(per_row=per_row, on_gpu=True).add("a", streamed=streamed).run(3).add("a", prompt=4000).run(5)
    assert world.step_rows == [rows] * 5


@either_way
def test_a_slow_gpu_takes_full_steps_only_until_one_has_been_too_long(ahead):
    world = Simulation(ahead=ahead, per_row=0.0005, on_gpu=True).add("a", streamed=True).run(3)
    world.add("a", prompt=4000).run(20)
    assert world.step_rows[ahead] == 514
    assert all(0.08 < seconds < 0.13 for seconds in world.step_seconds[3:])


@pytest.mark.parametrize("per_row", [0.00005, 0.0003, 0.002])
@pytest.mark.parametrize("depth", [1000, 3000, 20_000])
def test_a_cpu_that_has_only_decoded_works_up_to_the_right_size_without_a_long_step(per_row, depth):
    world = Simulation(per_row=per_row, fixed=0.004, depth=depth).add("a", prompt=1, streamed=True).run(50)
    world.add("a", prompt=4000).run(8)
    assert world.step_rows[0] == 34
    assert max(world.step_seconds) < 0.13
    assert world.step_seconds[-1] > 0.09 or world.step_rows[-1] == 514


def test_chunks_shrink_as_attention_grows():
    world = Simulation(per_row=0.0003).add("a", prompt=100, streamed=True).run(5).add("a", prompt=9000).run(60)
    assert world.step_seconds[2:] == [pytest.approx(0.1, rel=0.1)] * 58
    assert world.step_rows[-1] < world.step_rows[2] / 2


@either_way
def test_steps_shrink_at_once_when_the_cores_are_taken_and_grow_when_they_are_back(ahead):
    world = Simulation(ahead=ahead, per_row=0.0003, depth=30_000).add("a", streamed=True).run(5)
    world.add("a", prompt=30_000).run(20)
    world.slowdown = 3
    assert max(world.run(30).step_seconds[1 + ahead :]) < 0.12
    world.slowdown = 1
    assert world.run(10).step_seconds[3 + ahead :] == [pytest.approx(0.1, rel=0.2)] * (7 - ahead)


def test_one_stalled_step_is_soon_forgotten():
    world = Simulation(per_row=0.0003).add("a", streamed=True).run(5).add("a", prompt=9000).run(10)
    world.slowdown = 20
    world.run(1).slowdown = 1
    assert world.run(8).step_seconds[4:] == [pytest.approx(0.1, rel=0.2)] * 4
