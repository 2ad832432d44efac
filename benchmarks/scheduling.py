"""`scheduling.py` times the scheduler alone, with 256 sequences running and 10,000 waiting."""

import random
import statistics
import time
from array import array

from relay import FakeRunner

from heddle.core.plan import SamplingParams
from heddle.scheduler.messages import Task
from heddle.scheduler.scheduler import Scheduler

RUNNING, WAITING, STEPS = 256, 10_000, 2000


def measure(callers: int) -> list[float]:
    source, scheduler, runner, times = random.Random(0), Scheduler(2**14, RUNNING, 512, None, True), FakeRunner(0), []
    ids = iter(range(10**9))
    for _ in range(STEPS):
        while scheduler.stats.waiting < WAITING:
            tokens, number = array("i", source.choices(range(50_000), k=source.randint(50, 220))), next(ids)
            sizes = dict(prompt_length=len(tokens), logprobs_from=len(tokens), max_tokens=source.randint(48, 400))
            caller = str(number % callers)
            scheduler.add(
                Task(
                    id=number, tokens=tokens.tobytes(), sampling=SamplingParams(), caller=caller, streamed=True, **sizes
                )
            )
        began = time.perf_counter()
        plan = scheduler.plan()
        planned = time.perf_counter()
        runner.launch(plan)
        outcomes, collected = runner.collect(), time.perf_counter()
        scheduler.record(outcomes)
        if len(plan) > 0.95 * RUNNING:
            times.append(1000 * (planned - began + time.perf_counter() - collected))
    return times


if __name__ == "__main__":
    for callers in (1, 16, 1000):
        times = measure(callers)
        median, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"{callers} callers: {median:.2f} ms to plan and record a step, and {worst:.2f} at the 99th percentile")
