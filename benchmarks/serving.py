"""`serving.py FOLDER [FLAGS]` measures a model's shape on a GPU: Heddle over HTTP, and then transformers in process."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from heddle.api.testing import RunningServer
from heddle.perf.loadgen.dialects import SAMPLING
from heddle.perf.loadgen.workloads import WORKLOADS, Prose, Request

CLIENTS = 256
REQUESTS = 768
RUNS = [("solo", 1, 3), ("prefill", 1, 16), ("chat", 16, 48), ("agent", CLIENTS, 1024), ("chat", CLIENTS, REQUESTS)]


@contextmanager
def watching() -> Iterator[list[int]]:
    """Afterwards, the list has the driver's samples of the share of time in which a kernel ran, in percent."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100"]
    samples: list[int] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        yield samples
        watcher.terminate()
        samples += map(int, watcher.communicate()[0].split())


def heddle(folder: str, flags: list[str]) -> float:
    """Returns the last run's tokens a second."""
    began = time.perf_counter()
    server = RunningServer(folder, "--random-weights", *flags)
    try:
        bench = [sys.executable, "-P", "-m", "heddle.api", "bench", server.url, "--token-ids", "--json"]
        print(f"{server.log}Ready after {time.perf_counter() - began:.0f} s")
        for seed, (name, clients, requests) in enumerate(RUNS, 1):  # with its own prompts, so that none is cached
            with watching() as samples:
                sizes = [f"--workload={name}", f"--clients={clients}", f"--requests={requests}", f"--seed={seed}"]
                result = json.loads(subprocess.run([*bench, *sizes], stdout=subprocess.PIPE, check=True).stdout)
            # The load ends the watch. Its first half second is left out, since a sample looks that far back.
            loaded = samples[-max(1, round(10 * result["seconds"]) - 5) :]
            gap = f", gap {result['gap']['p50']:.1f} ms" if result["gap"] else ""
            print(
                f"{name}, {clients} clients: {result['tokens_per_second']:,.1f} tokens/s, "
                f"first token {result['first_token']['p50']:.0f} ms{gap}, GPU busy {statistics.mean(loaded):.0f}%"
            )
    finally:
        server.stop()
    return result["tokens_per_second"]


def transformers(folder: str) -> float:
    """The last run's requests in the same closed loop, with its continuous batching at its default settings."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    how = GenerationConfig(do_sample=True, temperature=SAMPLING["temperature"], top_p=SAMPLING["top_p"], top_k=0)
    with model.continuous_batching_context_manager(how) as manager:

        def run(requests: list[Request]) -> float:
            began = time.perf_counter()
            tokens = 0
            for index in range(len(requests) + CLIENTS):
                if index >= CLIENTS:
                    tokens += len(manager.get_result(timeout=120).generated_tokens)
                if index < len(requests):
                    manager.add_request(requests[index].prompt, None, requests[index].max_tokens, eos_token_id=-1)
            assert tokens == sum(request.max_tokens for request in requests)
            return tokens / (time.perf_counter() - began)

        chat = replace(WORKLOADS["chat"], requests=REQUESTS)
        run([replace(request, max_tokens=4) for request in Prose(0, as_ids=True).requests(chat)[1][:CLIENTS]])
        speed = run(Prose(1, as_ids=True).requests(chat)[1])
        print(f"transformers ({model.config._attn_implementation}), chat, {CLIENTS} clients: {speed:,.0f} tokens/s")
    return speed


if __name__ == "__main__":
    ours = heddle(sys.argv[1], sys.argv[2:])
    print(f"Heddle is {ours / transformers(sys.argv[1]):.1f} times as fast, on one {torch.cuda.get_device_name()}")
