"""Starts Heddle, ik_llama.cpp or Ollama on a GGUF file, for `race.py`, and measures its start and its memory."""

import asyncio
import hashlib
import os
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
from msgspec import Struct

from heddle.core.machine import usable_cores
from heddle.perf.loadgen.client import Client, Failure, Server
from heddle.perf.loadgen.race import Unmeasurable
from heddle.perf.loadgen.workloads import Request

HOST = "127.0.0.1"
MODEL = "raced"
KV_POSITIONS = 10240  # that a peer reserves, and divides evenly between its slots
START_SECONDS = 900
REQUEST_SECONDS = 3600


class Contestant:
    dialect = "completions"

    def __init__(self, name: str, program: Path, file: Path, folder: Path, options: list[str]) -> None:
        """`folder` is for its log and its own files."""
        self.name = name
        self.program = program
        self.file = file
        self.folder = folder
        self.options = options

    def command(self, port: int, slots: int) -> list[object]:
        raise NotImplementedError

    def variables(self, port: int, slots: int) -> dict[str, object]:
        return {}

    def request_fields(self, slots: int) -> dict[str, object]:
        return {}

    async def add_model(self, url: str) -> None:
        """For a server that does not take the file on its command line."""


class Heddle(Contestant):
    def command(self, port: int, slots: int) -> list[object]:
        serve = [self.program, "-P", "-m", "heddle.api", "serve", self.file, "--served-model-name", MODEL]
        return [*serve, "--device=cpu", "--host", HOST, "--port", port, "--request-log=requests", *self.options]


class IkLlama(Contestant):
    def command(self, port: int, slots: int) -> list[object]:
        sizes = ["-t", usable_cores(), "-np", slots, "-c", KV_POSITIONS, "-cram", 0]
        return [self.program, "-m", self.file, "-a", MODEL, "--host", HOST, "--port", port, *sizes, *self.options]


class Ollama(Contestant):
    """Its options are variables, as NAME=VALUE."""

    dialect = "ollama-generate"

    def command(self, port: int, slots: int) -> list[object]:
        return [self.program, "serve"]

    def variables(self, port: int, slots: int) -> dict[str, object]:
        return {
            "HOME": self.folder,
            "OLLAMA_MODELS": self.folder / "models",
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_NO_CLOUD": 1,
            "OLLAMA_KEEP_ALIVE": -1,
            "OLLAMA_NUM_PARALLEL": slots,
        } | dict(option.split("=", 1) for option in self.options)

    def request_fields(self, slots: int) -> dict[str, object]:
        return {"options": {"num_thread": usable_cores(), "num_ctx": KV_POSITIONS // slots}}

    async def add_model(self, url: str) -> None:
        """Through a link in its store, where `ollama create` would copy the file."""
        if any(self.folder.glob(f"models/manifests/*/*/{MODEL}")):
            return
        with self.file.open("rb") as data:
            digest = hashlib.file_digest(data, "sha256").hexdigest()
        (self.folder / "models" / "blobs" / f"sha256-{digest}").symlink_to(self.file.resolve())
        body = {"model": MODEL, "files": {"model.gguf": f"sha256:{digest}"}, "stream": False}
        async with aiohttp.request("POST", f"{url}/api/create", json=body) as response:
            if not response.ok:
                raise Failure(f"HTTP {response.status}", await response.text())


class Memory(Struct, frozen=True):
    """Bytes, over all of a server's processes. A file counts once, and in full even if another program shares it."""

    resident: int
    mapped: int  # the same, as if each mapped file other than a library had been read through


def memory_of(pid: int) -> Memory:
    anonymous = 0
    resident: defaultdict[str, int] = defaultdict(int)
    mapped: defaultdict[str, int] = defaultdict(int)
    for process in process_tree(pid):
        has_ended = process.status() == psutil.STATUS_ZOMBIE
        for region in [] if has_ended else process.memory_maps():
            anonymous += min(region.anonymous, region.pss)
            resident[region.path] = max(resident[region.path], region.rss - region.anonymous)
            path = Path(region.path)
            if path.is_file() and ".so" not in path.suffixes:
                mapped[region.path] = max(mapped[region.path], min(region.size, path.stat().st_size))
    read_through = sum(max(size, mapped[path]) for path, size in resident.items())
    return Memory(anonymous + sum(resident.values()), anonymous + read_through)


def process_tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


class Started(Struct, frozen=True):
    server: Server
    seconds: float  # from the command to its first token, since Ollama loads a model only when it is asked for one
    memory: Memory


@asynccontextmanager
async def started(contestant: Contestant, slots: int) -> AsyncIterator[Started]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}
    variables = inherited | {name: str(value) for name, value in contestant.variables(port, slots).items()}
    command = [str(word) for word in contestant.command(port, slots)]
    contestant.folder.mkdir(parents=True, exist_ok=True)
    log = contestant.folder / "log"
    began = time.perf_counter()
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=variables, cwd=contestant.folder)
    server = Server(
        contestant.name,
        f"http://{HOST}:{port}",
        contestant.dialect,
        stream=False,
        model=MODEL,
        extra=contestant.request_fields(slots),
        timeout=REQUEST_SECONDS,
        pid=process.pid,
    )
    try:
        try:
            async with asyncio.timeout(START_SECONDS):
                await _first_token(contestant, server, process)
        except (Failure, TimeoutError) as error:
            ending = log.read_text(errors="replace")[-1500:]
            raise Unmeasurable(f"{contestant.name} did not start: {error!r}. Its log ends:\n{ending}") from None
        yield Started(server, time.perf_counter() - began, memory_of(process.pid))
    finally:
        _stop(process)


async def _first_token(contestant: Contestant, server: Server, process: subprocess.Popen[bytes]) -> None:
    async with Client(server) as client:
        while process.poll() is None:
            try:
                await client.find_model()
                await contestant.add_model(server.url)
                await client.complete(Request("Hello", max_tokens=1, seed=0))
                return
            except Failure as failure:
                if failure.cause not in ("connection", "HTTP 503"):
                    raise
            await asyncio.sleep(0.05)
    raise Failure("connection", f"it ended with status {process.returncode}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    family = process_tree(process.pid) if process.poll() is None else []
    for member in family:
        with suppress(psutil.Error):
            member.resume()
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
