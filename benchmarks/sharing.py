"""`sharing.py MODEL [FLAGS]` measures what callers cost each other: first tokens, throughput, and gaps in a stream."""

import asyncio
import itertools
import random
import re
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from heddle.api.testing import RunningServer

HEAVY = 64
ROUNDS = 4
WINDOW_SECONDS = 5
SOURCE = random.Random(0)


class Bench:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def stream(self, key: str, prompt: int, new: int, times: list[float]) -> float:
        """Notes when each token comes, and returns the time to the first."""
        ids = [SOURCE.randrange(100, 10_000) for _ in range(prompt)]
        began = time.perf_counter()
        body = {"prompt": ids, "max_tokens": new, "ignore_eos": True, "stream": True, "temperature": 0.8}
        async with self._session.post("/v1/completions", json=body, headers={"x-api-key": key}) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
        return times[0] - began

    @asynccontextmanager
    async def streams(self, key: str, count: int) -> AsyncIterator[list[list[float]]]:
        times: list[list[float]] = [[] for _ in range(count)]
        tasks = [asyncio.create_task(self.stream(key, 32, 4000, own)) for own in times]
        while not all(times):
            await asyncio.sleep(0.05)
        yield times
        for task in tasks:
            task.cancel()

    async def speed(self, with_light: bool, firsts: list[float]) -> float:
        """Generated tokens a second, of all callers."""
        before = await self._generated()
        began = time.perf_counter()
        while time.perf_counter() - began < WINDOW_SECONDS:
            await asyncio.sleep(SOURCE.uniform(0.2, 0.4))
            if with_light:
                firsts.append(await self.stream("light", 32, 32, []))
        return (await self._generated() - before) / (time.perf_counter() - began)

    async def fairness(self) -> None:
        idle = statistics.median([await self.stream("light", 32, 1, []) for _ in range(9)])
        ratios = []
        firsts = list[float]()
        steps = list[float]()
        for number in range(ROUNDS):
            async with self.streams("heavy", HEAVY) as times:
                # Steps slow down as the answers grow, so each kind of window comes both early and late.
                order = [number % 2 == 0, number % 2 == 1]
                speeds = {True: 0.0, False: 0.0}
                for with_light in order + order[::-1]:
                    speeds[with_light] += await self.speed(with_light, firsts)
                ratios.append(speeds[True] / speeds[False])
                steps += gaps(times[0])
        step = statistics.median(steps)
        print(f"First token: {ms(idle)} when idle. A step beside {HEAVY} long requests takes {ms(step)}")
        print(f"Beside them: median {ms(statistics.median(firsts))}, most {ms(max(firsts))}, of {len(firsts)}")
        print(f"Idle and two steps are {ms(idle + 2 * step)}")
        print("Tokens/s with the light caller, to without:", ", ".join(f"{ratio:.3f}" for ratio in ratios))

    async def smoothness(self) -> None:
        for _ in range(ROUNDS):
            async with self.streams("light", 4) as times:
                first = await self.stream("heavy", 4000, 1, [])
                print(f"4,000 tokens are read in {first:.1f} s: the longest gap is {longest_gap(times)}")

    async def tokenizing(self) -> None:
        text = " ".join(SOURCE.randbytes(3).hex() for _ in range(2**21))
        bodies: list[tuple[str, dict[str, Any]]] = [
            ("/tokenize", {"prompt": text[:200_000]}),
            ("/v1/completions", {"prompt": text}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text[:50]}] * 4000}),
        ]
        for path, body in bodies:
            data = aiohttp.JsonPayload(body)  # before the streams start, since it holds this process up
            async with self.streams("light", 1) as times:
                async with self._session.post(path, data=data, headers={"x-api-key": "heavy"}) as response:
                    await response.read()
                await asyncio.sleep(0.2)
                print(f"{data.size:,} bytes to {path} get a {response.status}: the longest gap is {longest_gap(times)}")

    async def _generated(self) -> float:
        async with self._session.get("/metrics", headers={"x-api-key": "light"}) as response:
            return float(re.findall(r"generation_tokens_total{.*} (.*)", await response.text())[0])


def gaps(times: list[float]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(times)]


def longest_gap(streams: list[list[float]]) -> str:
    return ms(max(max(gaps(times)) for times in streams))


def ms(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms"


async def measure(url: str) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        bench = Bench(session)
        for part in (bench.fairness, bench.smoothness, bench.tokenizing):
            await part()


if __name__ == "__main__":
    server = RunningServer(*sys.argv[1:], "--api-key=light", "--api-key=heavy", "--disable-plugin=request-log")
    try:
        asyncio.run(measure(server.url))
    finally:
        server.stop()
