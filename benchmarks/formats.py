"""`formats.py MODEL [FILE...]` races 16-bit weights against `--quantize`, four adapters, and the model's files."""

import asyncio
import statistics
import sys
import tempfile
from collections import defaultdict

import aiohttp
import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from heddle.api.testing import RunningServer
from heddle.perf import load
from heddle.perf.client import Client, Timing
from heddle.perf.workloads import WORKLOADS, Prose, Request

ROUNDS, ADAPTERS = 3, "abcd"


class InTurn(Client):
    """Asks for each adapter in turn."""

    async def complete(self, request: Request, stream: bool) -> Timing:
        self.model = ADAPTERS[request.seed % len(ADAPTERS)]
        return await super().complete(request, stream)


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
        async with aiohttp.ClientSession() as session:
            for number in range(ROUNDS):
                for workload in ("solo", "chat", "prefill"):
                    for label, server in servers.items():
                        client, prose = (
                            (InTurn if label == "adapters" else Client)(session, server.url, None),
                            Prose(number),
                        )
                        await load.calibrate(client, prose, False)
                        result = await load.run(client, WORKLOADS[workload], prose, False)
                        speeds[label, workload].append(result.tokens_per_second)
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
