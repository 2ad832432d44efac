"""`scheduling.py` times the scheduler alone, with 256 sequences running and 10,000 waiting."""

import itertools
import random
import statistics
import time
from array import array

from relay import FakeRunner

from heddle.core.plan import SamplingParams
from heddle.core.step_cost import StepCost
from heddle.scheduler.messages import Task
from heddle.scheduler.scheduler import Scheduler

RUNNING = 256
WAITING = 10_000
STEPS = 2000


def random_task(task_id: int, caller: str, source: random.Random) -> Task:
    prompt = array("i", source.choices(range(50_000), k=source.randint(50, 220)))
    return Task(
        id=task_id,
        tokens=prompt.tobytes(),
        prompt_length=len(prompt),
        max_tokens=source.randint(48, 400),
        logprobs_from=len(prompt),
        sampling=SamplingParams(),
        caller=caller,
        streamed=True,
    )


def taught_cost() -> StepCost:
    """Of a machine on which a full step is too slow for streams, so that each plan has to search for its budget."""
    now = 0.0
    cost = StepCost(clock=lambda: now)
    for rows in (1, 256, 768) * 10:
        cost.begin_step([(0, 100, rows)])
        now += 0.01 + 0.00015 * rows
        cost.end_step()
    return cost


def measure(callers: int) -> list[float]:
    """The milliseconds that each nearly full step took to plan and to record."""
    source = random.Random(0)
    tasks = (random_task(number, str(number % callers), source) for number in itertools.count())
    scheduler = Scheduler(2**14, RUNNING, 512, taught_cost(), speculative=True)
    runner = FakeRunner(0)
    times = []
    for _ in range(STEPS):
        while scheduler.stats.waiting < WAITING:
            scheduler.add(next(tasks))
        began = time.perf_counter()
        plan = scheduler.plan()
        planned = time.perf_counter()
        runner.launch(plan)
        outputs = runner.collect()
        collected = time.perf_counter()
        scheduler.record(outputs)
        if len(plan) > 0.95 * RUNNING:
            times.append(1000 * (planned - began + time.perf_counter() - collected))
    return times


if __name__ == "__main__":
    for callers in (1, 16, 1000):
        times = measure(callers)
        median = statistics.median(times)
        worst = statistics.quantiles(times, n=100)[-1]
        print(f"{callers} callers: {median:.2f} ms to plan and record a step, and {worst:.2f} at the 99th percentile")
