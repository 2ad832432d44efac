"""Runs a workload in a closed loop, and sums it up."""

import asyncio
import itertools
import math
import time

import aiohttp
from msgspec import Struct

from heddle.perf.client import BenchError, Client, Timing
from heddle.perf.workloads import Prose, Request, Workload

FAILURES = (BenchError, aiohttp.ClientError, TimeoutError, ValueError)
SAMPLE_WORDS = 200


class Percentiles(Struct, frozen=True):
    """Milliseconds."""

    p50: float
    p90: float
    p99: float


class Result(Struct, frozen=True):
    workload: str
    streamed: bool
    clients: int
    requests: int  # that succeeded
    errors: list[str]
    seconds: float
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float  # of prompt tokens for prefill, and of new tokens otherwise
    first_token: Percentiles | None
    gap: Percentiles | None
    latency: Percentiles | None


def percentiles(seconds: list[float]) -> Percentiles | None:
    """By nearest rank."""
    ordered = sorted(seconds)
    if not ordered:
        return None
    return Percentiles(*(1000 * ordered[math.ceil(rank * len(ordered) / 100) - 1] for rank in (50, 90, 99)))


def describe(error: Exception) -> str:
    return "the server did not answer in time" if isinstance(error, TimeoutError) else str(error) or repr(error)


async def calibrate(client: Client, prose: Prose, stream: bool) -> None:
    """Learn what the server's tokenizer makes of the prose. This warms the server up, too."""
    timing = await client.complete(Request(prose.sample(SAMPLE_WORDS), max_tokens=2, seed=0), stream)
    prose.tokens_per_word = max(timing.prompt_tokens, 1) / SAMPLE_WORDS


async def run(client: Client, workload: Workload, prose: Prose, stream: bool) -> Result:
    shared, requests = prose.requests(workload)
    if shared:
        await client.complete(Request(shared, max_tokens=1, seed=0), stream)
    pending = iter(requests)
    timings: list[Timing] = []
    errors: list[str] = []

    async def one_client() -> None:
        for request in pending:
            try:
                timings.append(await client.complete(request, stream))
            except FAILURES as error:
                errors.append(describe(error))

    began = time.perf_counter()
    await asyncio.gather(*(one_client() for _ in range(workload.clients)))
    seconds = time.perf_counter() - began
    prompt_tokens, new_tokens = sum(t.prompt_tokens for t in timings), sum(t.new_tokens for t in timings)
    return Result(
        workload=workload.name,
        streamed=stream,
        clients=workload.clients,
        requests=len(timings),
        errors=errors,
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        tokens_per_second=(prompt_tokens if workload.counts_prompt else new_tokens) / seconds,
        first_token=percentiles([t.arrivals[0] - t.sent for t in timings if t.arrivals]),
        gap=percentiles([later - earlier for t in timings for earlier, later in itertools.pairwise(t.arrivals)]),
        latency=percentiles([t.ended - t.sent for t in timings]),
    )
