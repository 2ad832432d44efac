"""The other hosts, as the front sees them."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import aclosing

from heddle.core.config import WorkerConfig, digest_of
from heddle.core.errors import StartError
from heddle.scheduler.messages import Failure, Load
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.connection import (
    KEY,
    Connection,
    Farewell,
    Hello,
    Launch,
    Relayed,
    torchrun_store,
    version,
)
from heddle.scheduler.supervision.processes import Hearer


class Leader:
    """With one host it does nothing."""

    def __init__(self, cluster: Cluster, patience: float) -> None:
        self._cluster, self._patience, self._secret = cluster, patience, secrets.token_hex(16)
        self._lines: dict[int, Connection] = {}
        self._hellos: dict[int, Hello] = {}
        self._digest = ""
        self._life = 0
        self._hear: Hearer = lambda rank, report: None

    @property
    def missing(self) -> list[int]:
        return [host for host in range(1, self._cluster.hosts) if host not in self._lines]

    def listener(self) -> socket.socket:
        """On every address, since the name by which the others know this host may point to loopback here."""
        return socket.create_server(("", 0), family=socket.getaddrinfo(os.environ["MASTER_ADDR"], 0)[0][0])

    async def open(self) -> None:
        if self._cluster.hosts > 1:
            self._server = await asyncio.start_server(self._serve, sock=(listener := self.listener()))
            invitation = f"{listener.getsockname()[1]} {self._secret}"
            self._store = await asyncio.to_thread(torchrun_store, lambda store: store.set(KEY, invitation) or store)

    async def gather(self, worker_config: WorkerConfig, on_progress: Callable[[str, float], None]) -> None:
        """Wait until each host has the model, however long its download takes."""
        if self._cluster.hosts > 1:
            on_progress("Waiting for the other hosts", 0)
            self._digest = await asyncio.to_thread(digest_of, worker_config)
            await self.all_present(float("inf"))

    async def all_present(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            for hello in self._hellos.values():
                self._check(hello)
            if not self.missing or time.monotonic() > deadline:
                return not self.missing
            await asyncio.sleep(0.1)

    def addresses(self, host: int) -> tuple[str, str]:
        """The front's address as that host reaches it, and that host's own."""
        if self._cluster.hosts == 1:
            return "127.0.0.1", "127.0.0.1"
        front, other = (self._lines[host or 1].writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
        return front, other if host else front

    def launch(self, loads: list[list[Load]], hear: Hearer) -> None:
        """`loads` has a list for each host after the first."""
        self._life, self._hear = self._life + 1, hear
        for host, line in self._lines.items():
            line.send(Launch(self._life, loads[host - 1]))

    def halt(self) -> None:
        self.launch([[]] * self._cluster.hosts, lambda rank, report: None)

    async def close(self, problem: str | None) -> None:
        for line in list(self._lines.values()):
            line.send(Farewell(problem))
        deadline = time.monotonic() + 2
        while self._lines and time.monotonic() < deadline:  # each hangs up when it has heard
            await asyncio.sleep(0.02)

    def _check(self, hello: Hello) -> None:
        if hello.problem:
            raise StartError(f"Host {hello.host} cannot start: {hello.problem}")
        if hello.version != version():
            raise StartError(f"Host {hello.host} runs Heddle {hello.version}, but host 0 runs {version()}.")
        if hello.digest != self._digest:
            raise StartError(f"Host {hello.host} has another checkpoint than host 0: give all hosts the same files.")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = Connection(reader, writer, self._patience)
        async with aclosing(line.messages()) as messages:
            hello = await anext(messages, None)
            if not isinstance(hello, Hello) or not secrets.compare_digest(hello.secret.encode(), self._secret.encode()):
                return
            self._drop(hello.host)
            self._lines[hello.host], self._hellos[hello.host] = line, hello
            async for message in messages:
                if isinstance(message, Relayed) and message.life == self._life:
                    self._hear(message.rank, message.report)
        if self._lines.get(hello.host) is line:
            self._drop(hello.host)

    def _drop(self, host: int) -> None:
        if self._lines.pop(host, None):
            self._hear(self._cluster.ranks_of(host).start, Failure(f"was cut off, with its host {host}"))
