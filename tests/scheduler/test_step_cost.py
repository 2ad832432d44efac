"""The model of a step's time, on a clock that the test turns."""

import math

import pytest

from heddle.core.step_cost import StepCost


class Machine:
    def __init__(self):
        self.now = 0.0
        self.cost = StepCost(clock=lambda: self.now)

    def seconds(self, rows, position):
        return math.hypot(0.02, 0.0004 * rows) + 1e-7 * self.cost.attention(position, rows)

    def step(self, rows, position, slowdown=1):
        self.cost.begin_step([(0, position, rows)])
        self.now += slowdown * self.seconds(rows, position)
        self.cost.end_step()

    def predicted(self, rows, position):
        return self.cost.seconds(rows, self.cost.attention(position, rows))


@pytest.fixture
def machine():
    machine = Machine()
    for rows, position in [(1, 0), (200, 0), (200, 3000), (1, 3000)] * 10:
        machine.step(rows, position)
    return machine


@pytest.mark.parametrize(("rows", "position"), [(1, 100), (16, 8000), (500, 1000)])
def test_it_predicts_steps_of_sizes_that_it_has_not_seen(machine, rows, position):
    assert machine.predicted(rows, position) == pytest.approx(machine.seconds(rows, position), rel=0.1)


def test_a_stall_changes_what_fits_at_once_but_hardly_the_terms(machine):
    assert machine.cost.fits(200, 0, 0.1)
    machine.step(200, 0, slowdown=10)
    assert not machine.cost.fits(200, 0, 0.1)
    assert machine.predicted(200, 0) == pytest.approx(machine.seconds(200, 0), rel=0.15)


def test_a_stall_in_the_first_prefill_at_most_doubles_the_prediction():
    machine = Machine()
    machine.step(1, 0)
    before = machine.predicted(100, 0)
    machine.step(100, 0, slowdown=30)
    assert machine.predicted(100, 0) < 2.1 * before


def test_a_step_launched_ahead_is_timed_from_the_end_of_the_one_before(machine):
    machine.cost.begin_step([(0, 0, 200)])
    for _ in range(20):
        machine.cost.begin_step([(0, 0, 200)])
        machine.now += machine.seconds(200, 0)
        machine.cost.end_step()
    assert machine.predicted(200, 0) == pytest.approx(machine.seconds(200, 0), rel=0.05)


@pytest.mark.parametrize("jump", [-100, 100])
def test_the_clock_may_jump_between_steps_as_a_drafts_does(machine, jump):
    for _ in range(20):
        machine.now += jump
        machine.step(200, 0)
    assert machine.predicted(200, 0) == pytest.approx(machine.seconds(200, 0), rel=0.05)


def test_before_any_step_nothing_fits_on_a_cpu_and_everything_on_a_gpu():
    assert not StepCost().fits(1, 0, 0.1)
    assert StepCost(on_gpu=True).fits(2048, 10**9, 0.1)
