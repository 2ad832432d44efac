"""`stalls.py [WORDS]` sends each route its largest bodies, and reports how long each holds up everybody else.

One client polls `/health`, and another caller sends short chats. The model is a tiny one with SmolLM2's tokenizer, a
long context and a short window, so that the front gets all the work that it can. WORDS picks the cases that have them.
"""

import gzip
import http.client
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import bodies
import msgspec
import psutil

from heddle.api.testing import RunningServer
from heddle.core.toy import TOY_CONFIG

HEALTH_BOUND = 0.1  # seconds
CALLER_BOUND = 1
SPARE_MEMORY = 2**30  # that the front may take beyond what it has when it is ready
PATIENCE = 20  # seconds without a byte of the reply, after which the client leaves
FLAGS = [
    "--random-weights",
    "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct",
    "--extra-model=embedder=sentence-transformers/all-MiniLM-L6-v2",
    "--extra-model=cross-encoder/ms-marco-MiniLM-L6-v2",
    "--served-model-name=tiny",
    "--threads=1",
]
HEAVY = {"x-api-key": "heavy"}
SHORT_CHAT = msgspec.json.encode({"messages": [bodies.QUESTION], "max_tokens": 1})


def ask(address: str, route: str, body: bytes | None, headers: dict[str, str]) -> tuple[str, int]:
    """The status, and the size of the reply."""
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    try:
        connection.request("GET" if body is None else "POST", route, body, headers)
        response = connection.getresponse()
        return str(response.status), sum(map(len, iter(lambda: response.read(2**20), b"")))
    except TimeoutError:
        return "left", 0
    except ConnectionError:
        return "broken", 0
    finally:
        connection.close()


class Bystander(threading.Thread):
    def __init__(self, address: str, route: str, body: bytes | None) -> None:
        super().__init__()
        self.longest = 0.0
        self.failed = False
        self.done = threading.Event()
        self._request = address, route, body, {"x-api-key": "light"}
        self.start()

    def run(self) -> None:
        while not self.done.wait(0.01):
            began = time.perf_counter()
            self.failed |= ask(*self._request)[0] != "200"
            self.longest = max(self.longest, time.perf_counter() - began)


def requests(words: str) -> Iterator[tuple[str, str, bytes, dict[str, str]]]:
    for route, name, make in bodies.cases():
        if words in f"{route} {name}":
            yield route, name, msgspec.json.encode(make()), HEAVY
    if words in "gzip":
        bomb = gzip.compress(b" " * 1000 * 2**20)
        yield "/v1/completions", "gzip of 1,000 MiB", bomb, HEAVY | {"Content-Encoding": "gzip"}
        yield "/v1/completions", "gzip of 1,000 MiB, with no key", bomb, {"Content-Encoding": "gzip"}


def measure(server: RunningServer, words: str) -> bool:
    address = server.url.removeprefix("http://")
    front = psutil.Process(server.process.pid)
    front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + SPARE_MEMORY,) * 2)
    health = other = 0.0
    failures = 0
    print(f"{'route':26}{'shape':34}status  seconds  reply MiB  /health ms  other caller ms")
    for route, name, body, headers in requests(words):
        bystanders = Bystander(address, "/health", None), Bystander(address, "/v1/chat/completions", SHORT_CHAT)
        began = time.perf_counter()
        status, size = ask(address, route, body, headers)
        seconds = time.perf_counter() - began
        time.sleep(0.3)  # for what the request leaves to be done or freed
        for bystander in bystanders:
            bystander.done.set()
            bystander.join()
        stall, wait = (bystander.longest for bystander in bystanders)
        failed = status.startswith(("5", "broken")) or any(bystander.failed for bystander in bystanders)
        verdict = "  FAILED" if failed else "  SLOW" if stall > HEALTH_BOUND or wait > CALLER_BOUND else ""
        figures = f"{seconds:9.2f}{size / 2**20:11.1f}{1000 * stall:12.0f}{1000 * wait:17.0f}"
        print(f"{route:26}{name:34}{status:>6}{figures}{verdict}", flush=True)
        health = max(health, stall)
        other = max(other, wait)
        failures += bool(verdict)
    peak = next(line for line in Path(f"/proc/{front.pid}/status").read_text().splitlines() if "VmHWM" in line)
    print(f"Longest stall of /health: {1000 * health:.0f} ms. Longest wait of the other caller: {1000 * other:.0f} ms.")
    print(f"The front's peak memory: {int(peak.split()[1]) // 1024} MiB. Cases beyond a bound: {failures}.")
    return not failures


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": 49152, "max_position_embeddings": 2**17, "model_type": "mistral", "sliding_window": 32}
        Path(folder, "config.json").write_text(json.dumps(TOY_CONFIG | sizes))
        Path(folder, "keys.toml").write_text('heavy = "heavy"\nlight = "light"\n')
        server = RunningServer(folder, *FLAGS, "--api-key-file", Path(folder, "keys.toml"))
        try:
            passed = measure(server, " ".join(sys.argv[1:]))
        finally:
            server.stop()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
