"""`relay.py [STREAMS]` counts the tokens that the front streams in a second of its core, from a fake engine."""

import asyncio
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import aiohttp
import psutil

from heddle.api.testing import RunningServer
from heddle.core.plan import ChunkOutput, Plan
from heddle.scheduler import messages, worker
from heddle.scheduler.channel import Channel
from heddle.scheduler.grammars import GrammarGate
from heddle.scheduler.scheduler import Scheduler

STEP_SECONDS, TOKENS, ROUNDS = 0.004, 256, 4
# On a server's PYTHONPATH, this takes its engine's process over.
HIJACK = "import sys\nif 'heddle.scheduler.worker' in sys.orig_argv:\n    import relay\n    relay.fake_engine()\n"


class FakeRunner:
    def __init__(self, seconds: float = STEP_SECONDS) -> None:
        self._seconds = seconds
        self._slots: dict[int, tuple[int, int]] = {}  # positions computed and known

    def launch(self, plan: Plan) -> None:
        self._outcomes = []
        for chunk in plan:
            computed, known = (
                (chunk.new_sequence.computed, len(chunk.new_sequence.tokens))
                if chunk.new_sequence
                else self._slots[chunk.slot]
            )
            drawn = [65 + known % 20] * ((computed := computed + chunk.count) == known)
            self._slots[chunk.slot] = computed, known + len(drawn)
            self._outcomes.append(ChunkOutput(computed, drawn))

    def collect(self) -> list[ChunkOutput]:
        time.sleep(self._seconds)
        return self._outcomes


def fake_engine() -> NoReturn:
    channel = Channel(socket.socket(fileno=int(sys.orig_argv[-1])))
    while not (orders := channel.receive(wait=True)):
        pass
    channel.send(messages.Ready(2048, 2**20, "none"))
    scheduler, runner = Scheduler(2**15, 1024, 2048), FakeRunner()
    gate = GrammarGate(orders[0].worker_config, channel.wake)
    worker.serve(channel, gate, scheduler, lambda: worker.advance(scheduler, runner, False))


async def load(url: str, streams: int) -> int:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": TOKENS, "stream": True}

    async def client(session: aiohttp.ClientSession, number: int) -> int:
        tokens = 0
        for _ in range(ROUNDS):
            async with session.post(
                "/v1/chat/completions", json=body, headers={"x-api-key": f"k{number % 8}"}
            ) as reply:
                tokens += (await reply.read()).count(b'"delta":{"content"')
        return tokens

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(client(session, number) for number in range(streams))))


def main(streams: int = 256) -> None:
    from heddle.core.toy import write_toy  # which the fake engine has no need of

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(HIJACK)
        paths = os.pathsep.join([folder, str(Path(__file__).parent)])
        keys = [f"--api-key=k{number}" for number in range(8)]
        flags = [*keys, "--tokens-per-minute=1000000000", f"--request-log={folder}/log"]
        server = RunningServer(write_toy(Path(folder, "toy")), *flags, env={"PYTHONPATH": paths})
        try:
            url, front, cores = server.url, psutil.Process(server.process.pid), sorted(os.sched_getaffinity(0))
            for thread in front.threads():
                os.sched_setaffinity(thread.id, cores[:1])
            for process in (psutil.Process(), *front.children()):
                process.cpu_affinity(cores[1:] or cores)
            for _ in range(3):
                began, used = time.perf_counter(), sum(front.cpu_times()[:2])
                tokens = asyncio.run(load(url, streams))
                seconds, used = time.perf_counter() - began, sum(front.cpu_times()[:2]) - used
                assert tokens == streams * ROUNDS * TOKENS
                print(f"{tokens / seconds:,.0f} tokens/s, and {tokens / used:,.0f} in a second of the front's core")
        finally:
            server.stop()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
