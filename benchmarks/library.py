"""`library.py MODEL [EMBEDDER]` races the library against the server. `library.py --memory` runs 100,000 prompts."""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp
import psutil

from heddle import Engine
from heddle.api.testing import RunningServer
from heddle.perf.hardware.machine import processor

ROUNDS = 5
WORDS = " ".join(topics.values()).split()
# Prompts, words in each, and tokens in each answer.
LISTS = {"one prompt": (1, 60, 128), "16 prompts": (16, 60, 64), "600 short prompts": (600, 6, 8)}
TEXTS = 2000


def prompts_for(round_number: int, count: int, words: int) -> list[str]:
    """No two rounds share a prefix."""
    starts = range(0, count * 23, 23)
    return [f"{round_number}.{start} {' '.join(WORDS[start : start + words])}" for start in starts]


async def post_all(url: str, bodies: list[dict[str, Any]]) -> list[Any]:
    async def post(session: aiohttp.ClientSession, body: dict[str, Any]) -> Any:
        async with session.post(url, json=body, raise_for_status=True) as reply:
            return await reply.json()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(post(session, body) for body in bodies))


def race(name: str, library: Callable[[int], Any], server: Callable[[int], Any]) -> None:
    """Each gets the round's number and returns its answers, which have to be the same. Round 0 warms both up."""
    ratios = []
    for number in range(ROUNDS + 1):
        seconds = {}
        answers = {}
        for run in (library, server) if number % 2 else (server, library):
            began = time.perf_counter()
            answers[run] = run(number)
            seconds[run] = time.perf_counter() - began
        assert answers[library] == answers[server]
        ratios.append(seconds[server] / seconds[library])
    ratios = ratios[1:]
    print(f"{name}: {statistics.median(ratios):.2f} times the server's speed ({min(ratios):.2f} to {max(ratios):.2f})")


def race_generating(engine: Engine, url: str, name: str) -> None:
    count, words, tokens = LISTS[name]
    fields = {"seed": 1, "max_tokens": tokens, "ignore_eos": True}

    def library(number: int) -> list[str]:
        return [result.text for result in engine.generate(prompts_for(number, count, words), progress=False, **fields)]

    def server(number: int) -> list[str]:
        bodies = [{"prompt": prompt, **fields} for prompt in prompts_for(number, count, words)]
        return [reply["choices"][0]["text"] for reply in asyncio.run(post_all(f"{url}/v1/completions", bodies))]

    race(name, library, server)


def race_embedding(engine: Engine, url: str) -> None:
    def server(number: int) -> list[list[float]]:
        body = {"input": prompts_for(number, TEXTS, 30), "truncate": True}
        [reply] = asyncio.run(post_all(f"{url}/v1/embeddings", [body]))
        return [each["embedding"] for each in reply["data"]]

    def library(number: int) -> list[list[float]]:
        return engine.embed(prompts_for(number, TEXTS, 30), truncate=True, progress=False).tolist()

    race(f"{TEXTS:,} texts to embed", library, server)


def speed(model: str, *embedder: str) -> None:
    server = RunningServer(model, "--cache-memory=1G", *(f"--extra-model={name}" for name in embedder))
    try:
        url = server.url
        with Engine(model, cache_memory="1G", extra_model=embedder) as engine:
            for name in LISTS:
                race_generating(engine, url, name)
            if embedder:
                race_embedding(engine, url)
    finally:
        server.stop()


def memory() -> None:
    """What grows while a list runs on a toy model, beyond the results that it returns."""
    from heddle.core.toy import write_toy

    def resident() -> float:
        return sum(each.memory_info().rss for each in (process, *process.children())) / 2**20

    async def run(count: int) -> None:
        prompts = [f"{number} " + "word " * 40 for number in range(count)]
        before = peak = resident()
        began = time.perf_counter()
        call = asyncio.create_task(engine.agenerate(prompts, max_tokens=4, progress=False))
        while not call.done():
            await asyncio.wait([call], timeout=0.1)
            peak = max(peak, resident())
        results = sum(map(size_of, call.result())) / 2**20
        print(
            f"{count:,} prompts in {time.perf_counter() - began:.0f} s: "
            f"the peak is {peak - before:.0f} MiB above the start, and the results take {results:.0f}"
        )

    process = psutil.Process()
    with tempfile.TemporaryDirectory() as folder, Engine(write_toy(Path(folder)), cache_memory="32M") as engine:
        for count in (1000, 10_000, 100_000):
            asyncio.run(run(count))


def size_of(result: Any) -> int:
    parts = result, result.text, result.token_ids, result.logprobs, result.tool_calls, result.usage
    return sum(-(-sys.getsizeof(part) // 16) * 16 for part in parts)  # as the allocator rounds


if __name__ == "__main__":
    print(processor())
    if sys.argv[1:] == ["--memory"]:
        memory()
    else:
        speed(*sys.argv[1:])
