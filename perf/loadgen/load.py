"""Sends a workload's requests, in a closed or an open loop."""

import asyncio
import random
import time
from collections.abc import Callable

from msgspec import Struct

from heddle.perf.loadgen.client import Client, Failure, Timing
from heddle.perf.loadgen.workloads import Request, Workload


class Outcome(Struct, frozen=True):
    timings: list[Timing]
    failures: list[Failure]
    seconds: float


Watcher = Callable[[Timing | Failure], None]


def _arrivals(workload: Workload, count: int) -> list[float]:
    """A Poisson process, given that it has the expected count. Left to chance, a short run would have another rate."""
    source, span = random.Random(workload.name), count / (workload.rate or 1)
    return [0.0, *sorted(source.uniform(0, span) for _ in range(count - 1))]


async def send(client: Client, workload: Workload, requests: list[Request], watch: Watcher) -> Outcome:
    timings: list[Timing] = []
    failures: list[Failure] = []
    pending = iter(requests)

    async def chat(first: Request, due: float | None = None) -> None:
        """Each later turn is due when the last has ended. A failure ends the chat."""
        try:
            timings.append(timing := await client.complete(first, due))
            watch(timing)
            for turn in first.later:
                prompt = client.dialect.continued(timing.prompt, timing.answers[0], turn.prompt)
                timings.append(timing := await client.complete(Request(prompt, turn.max_tokens, turn.seed)))
                watch(timing)
        except Failure as failure:
            failures.append(failure)
            watch(failure)

    async def one_client() -> None:
        for request in pending:
            await chat(request)

    began = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        if workload.rate:
            for request, due in zip(requests, (began + at for at in _arrivals(workload, len(requests))), strict=True):
                while (early := due - time.perf_counter()) > 0:  # the loop's clock is coarser, and may wake too soon
                    await asyncio.sleep(max(early, 0.001))
                group.create_task(chat(request, due))
        else:
            for _ in range(min(workload.clients, len(requests))):
                group.create_task(one_client())
    seconds = max(time.perf_counter() - began, len(requests) / workload.rate if workload.rate else 0)
    return Outcome([await client.counted(timing) for timing in timings], failures, seconds)
