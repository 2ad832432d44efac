"""Sends a workload's requests, in a closed or an open loop."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Struct

from heddle.perf.loadgen.client import Client, Failure, Timing
from heddle.perf.loadgen.workloads import Request, Workload


class Outcome(Struct, frozen=True):
    timings: list[Timing]
    failures: list[Failure]
    seconds: float


Watcher = Callable[[Timing | Failure], None]  # is called as each request ends
Sender = Callable[[Request, float | None], Coroutine[Any, Any, None]]  # takes a request, and when it is due


async def send(client: Client, workload: Workload, requests: list[Request], watch: Watcher) -> Outcome:
    timings: list[Timing] = []
    failures: list[Failure] = []

    async def turn(request: Request, due: float | None = None) -> Timing:
        timing = await client.complete(request, due)
        timings.append(timing)
        watch(timing)
        return timing

    async def chat(first: Request, due: float | None) -> None:
        """Each later turn is due when the last has ended. A failure ends the chat."""
        try:
            timing = await turn(first, due)
            for later in first.later:
                prompt = client.dialect.continued(timing.prompt, timing.answers[0], later.prompt)
                timing = await turn(Request(prompt, later.max_tokens, later.seed))
        except Failure as failure:
            failures.append(failure)
            watch(failure)

    began = time.perf_counter()
    if workload.rate:
        period = len(requests) / workload.rate
        due_times = [began + offset for offset in _arrivals(workload.name, len(requests), period)]
        await _open_loop(chat, requests, due_times)
        seconds = max(time.perf_counter() - began, period)
    else:
        await _closed_loop(chat, requests, workload.clients)
        seconds = time.perf_counter() - began
    return Outcome([await client.counted(timing) for timing in timings], failures, seconds)


async def _closed_loop(chat: Sender, requests: list[Request], clients: int) -> None:
    """Each client sends its next request when its last one has ended."""
    pending = iter(requests)

    async def one_client() -> None:
        for request in pending:
            await chat(request, None)

    async with asyncio.TaskGroup() as group:
        for _ in range(min(clients, len(requests))):
            group.create_task(one_client())


async def _open_loop(chat: Sender, requests: list[Request], due_times: list[float]) -> None:
    """Each request is sent when it is due, whether or not the others have ended."""
    async with asyncio.TaskGroup() as group:
        for request, due in zip(requests, due_times, strict=True):
            while (early := due - time.perf_counter()) > 0:  # the event loop's coarser clock may wake this too soon
                await asyncio.sleep(max(early, 0.001))
            group.create_task(chat(request, due))


def _arrivals(seed: str, count: int, seconds: float) -> list[float]:
    """Poisson arrivals, conditioned on their count. Left to chance, a short run would have another rate."""
    rng = random.Random(seed)
    return [0.0, *sorted(rng.uniform(0, seconds) for _ in range(count - 1))]
