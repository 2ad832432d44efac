"""`formats.py MODEL [FILE...]` races 16-bit weights against `--quantize`, four adapters, and the model's files."""

import asyncio
import statistics
import sys
import tempfile
from collections import defaultdict

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from heddle.api.testing import RunningServer
from heddle.perf import load
from heddle.perf.client import Client, Server
from heddle.perf.dialects import Json
from heddle.perf.race import Plan, prepare
from heddle.perf.results import Limits, sum_up
from heddle.perf.workloads import WORKLOADS, Prose, Request

ROUNDS, ADAPTERS = 3, "abcd"


class InTurn(Client):
    """Asks for each adapter in turn."""

    def body(self, request: Request) -> Json:
        return super().body(request) | {"model": ADAPTERS[request.seed % len(ADAPTERS)]}


async def main(name: str, files: list[str], folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).save_pretrained(folder)
    del model
    flags = {"16 bits": [name], "int8": [name, "--quantize=int8"], "int4": [name, "--quantize=int4"]}
    flags |= {"adapters": [name, *(f"--lora={each}={folder}" for each in ADAPTERS)], **{file: [file] for file in files}}
    servers, memory, speeds = {}, {}, defaultdict(list)
    try:
        for label, own in flags.items():
            servers[label] = server = RunningServer(*own)
            memory[label] = server.url and psutil.Process(server.process.pid).children()[0].memory_info().rss
        entrants = [Server(label, server.url, stream=False) for label, server in servers.items()]
        prose = Prose(0)
        await prepare(entrants, Plan([], prose, prose, Limits(), seed=0))
        for number in range(ROUNDS):
            for workload in (WORKLOADS[name] for name in ("solo", "chat", "prefill")):
                for entrant in entrants:
                    async with (InTurn if entrant.name == "adapters" else Client)(entrant) as client:
                        outcome = await load.send(client, workload, prose.requests(workload, number)[1], lambda _: None)
                    result = sum_up(outcome, entrant, workload, Limits(), number)
                    speeds[entrant.name, workload.name].append(result.tokens_per_second)
    finally:
        for server in servers.values():
            server.stop()
    for (label, workload), own in speeds.items():
        ratio = statistics.median(a / b for a, b in zip(own, speeds["16 bits", workload], strict=True))
        print(
            f"{label}, {memory[label] / 2**20:.0f} MiB, {workload}: {statistics.median(own):.0f} tokens/s, {ratio:.2f}x"
        )


with tempfile.TemporaryDirectory() as adapter:
    asyncio.run(main(sys.argv[1], sys.argv[2:], adapter))
