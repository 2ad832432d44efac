"""`soak.py [SECONDS] [REQUESTS_A_SECOND]` has 1,000 connections use and misuse a toy server, and reports in JSON."""

import asyncio
import json
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from heddle.api.testing import RunningServer
from heddle.core.toy import write_toy

CONNECTIONS = 1000
CALLERS = 20
STALL_SECONDS = 3
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
ERROR_EVENT = re.compile(rb'(^|data: )\{("type":"error",)?"error":|response\.failed', re.MULTILINE)
BAD = [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": [999]}', b'{"prompt": "a", "n": 0}', b"\xff" * 5000]
BAD.append(json.dumps({"prompt": "a" * 20_000}).encode())


def dialects(text: str, tokens: int) -> list[tuple[str, dict[str, Any]]]:
    chat = {"model": "toy", "messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    return [
        ("/v1/completions", {"prompt": text, "max_tokens": tokens, "n": 2, "stop": ["ab"]}),
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens}),
        ("/api/chat", chat | {"options": {"num_predict": tokens}}),
        ("/generate", {"prompt": text, "max_tokens": tokens}),
    ]


class Client:
    """One connection, which it opens again whenever it has hung up."""

    def __init__(self, url: str, number: int, seen: Counter[str]) -> None:
        self._seen = seen
        self._random = random.Random(number)
        self._session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(keepalive_timeout=3000),
            headers={"x-api-key": f"key{number % CALLERS}"},
            timeout=aiohttp.ClientTimeout(120),
            read_bufsize=2**12,
        )

    async def run(self, until: float, pause: float) -> None:
        habits = {self.ask: 70, self.leave: 12, self.blunder: 14, self.dawdle: 2, self.stall: 1, self.flood: 0.2}
        async with self._session:
            await self._connect()
            while time.monotonic() + (wait := self._random.expovariate(1 / pause)) < until:
                await asyncio.sleep(wait)
                [habit] = self._random.choices(list(habits), list(habits.values()))
                try:
                    await habit()
                    await self._connect()
                except (aiohttp.ClientError, TimeoutError) as error:
                    self._seen[f"fault: {type(error).__name__} in {habit.__name__}"] += 1
            await asyncio.sleep(until - time.monotonic())

    async def ask(self) -> None:
        text = "A common start. " * self._random.randrange(12) + self._random.randbytes(20).hex()
        path, body = self._random.choice(dialects(text, self._random.randrange(16, 80)))
        async with self._session.post(path, json=body | {"stream": self._random.random() < 0.7}) as response:
            self._note(f"ask {path}", response, await response.read())

    async def leave(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._random.uniform(0, 0.05)):
                body = ENDLESS | {"stream": self._random.random() < 0.5, "n": 4}
                async with self._session.post("/v1/completions", json=body) as response:
                    await response.read()
        self._seen["leave"] += 1

    async def blunder(self) -> None:
        async with self._session.post("/v1/completions", data=self._random.choice(BAD)) as response:
            self._note("blunder", response, await response.read(), expected=400)

    async def dawdle(self, seconds: float = STALL_SECONDS / 4) -> None:
        body = ENDLESS | {"stream": True, "logprobs": 20, "max_tokens": 2500}
        async with self._session.post("/v1/completions", json=body) as response:
            await asyncio.sleep(seconds)
            self._note("dawdle", response, await response.read())

    async def stall(self) -> None:
        try:
            await self.dawdle(2 * STALL_SECONDS)
        except aiohttp.ClientPayloadError:
            self._seen["dropped"] += 1

    async def flood(self) -> None:
        body = ENDLESS | {"prompt": ["a"] * 8, "n": 128, "stream": True}
        for response in [await self._session.post("/v1/completions", json=body) for _ in range(5)]:
            self._note("flood", response, b"")
            response.close()

    async def _connect(self) -> None:
        async with self._session.get("/health") as response:
            await response.read()

    def _note(self, what: str, response: aiohttp.ClientResponse, body: bytes, expected: int = 200) -> None:
        if response.status not in (expected, 429) or (response.status == 200 and ERROR_EVENT.search(body)):
            what = f"fault: {what} {body[-200:]!r}"
        self._seen[f"{what} {response.status}"] += 1


async def figures(url: str) -> dict[str, float]:
    async with aiohttp.request("GET", f"{url}/metrics", headers={"x-api-key": "key0"}) as response:
        return {
            name: float(value) for name, value in re.findall(r"^heddle:(\w+){.*} (.*)", await response.text(), re.M)
        }


async def soak(server: RunningServer, seconds: float, rate: float) -> dict[str, Any]:
    url = server.url
    seen = Counter[str]()
    until = time.monotonic() + seconds
    front = psutil.Process(server.process.pid)
    sizes = []
    files = 0
    clients = asyncio.gather(
        *(Client(url, number, seen).run(until, CONNECTIONS / rate) for number in range(CONNECTIONS))
    )
    for _ in range(10):
        await asyncio.sleep(seconds / 10)
        sizes.append([each.memory_info().rss // 2**20 for each in (front, *front.children())])
        files = max(files, front.num_fds())
    await clients
    for _ in range(600):
        left = await figures(url)
        if not any(gauges := [left[f"num_requests_{state}"] for state in ("running", "waiting", "paused")]):
            break
        await asyncio.sleep(0.1)
    return {
        "faults": {what: count for what, count in seen.items() if what.startswith("fault")},
        "tracebacks": server.log.count("Traceback"),
        "requests_left": sum(gauges),
        "cache_left": left["kv_cache_usage_perc"],
        "restarts": left["engine_restarts_total"],
        "preemptions": left["num_preemptions_total"],
        "tokens": left["generation_tokens_total"],
        "open_files": files,
        "front_and_engine_mib": sizes,
        "seen": dict(sorted(seen.items())),
    }


def main(seconds: float = 1200, rate: float = 20) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        keys = Path(folder, "keys.toml")
        terms = {1: "weight = 3", 2: "concurrent_requests = 1", 3: "tokens_per_minute = 3000"}
        keys.write_text("".join(f'[c{n}]\nkey = "key{n}"\n{terms.get(n, "")}\n' for n in range(CALLERS)))
        flags = f"--served-model-name toy --threads 1 --max-running 8 --cache-memory 2M --stall-seconds {STALL_SECONDS}"
        model = write_toy(Path(folder, "toy"), max_position_embeddings=4096)
        server = RunningServer(model, *flags.split(), "--api-key-file", keys, "--request-log", Path(folder, "log"))
        try:
            print(json.dumps(asyncio.run(soak(server, seconds, rate))))
        finally:
            server.stop()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
