"""The link between the front and the other hosts' supervisors, which start and end their ranks when it says so.

The front puts a port and a secret into torchrun's store, and each other host connects there. Both ends send a pulse
twice a second. When the link falls silent, the other host ends its ranks and keeps trying to connect again.
"""

import asyncio
import functools
import importlib.metadata
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.errors import StartError, one_line
from heddle.core.setup import Setup, digest_of
from heddle.scheduler.cluster import Cluster
from heddle.scheduler.crew import Crew, Hearer
from heddle.scheduler.messages import PULSE_SECONDS, Load, Lost, Pulse, Report, frame, read_frame

ABSENT_SECONDS = 300  # after which either end gives the other up
MAX_MESSAGE = 2**22
KEY = "heddle/front"  # in torchrun's store

log = logging.getLogger("heddle")


class Hello(Struct, frozen=True, tag=True):
    secret: str
    host: int
    version: str
    digest: str
    problem: str | None  # why this host cannot take part


class Launch(Struct, frozen=True, tag=True):
    """End any ranks that are running, and start these."""

    life: int
    loads: list[Load]


class Relayed(Struct, frozen=True, tag=True):
    life: int
    rank: int
    report: Report


class Farewell(Struct, frozen=True, tag=True):
    problem: str | None


_decode = msgspec.msgpack.Decoder(Hello | Launch | Relayed | Farewell | Pulse).decode


class _Line:
    """One connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, patience: float) -> None:
        self._reader, self.writer, self._patience = reader, writer, patience

    def send(self, message: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(frame(message))

    async def messages(self) -> AsyncGenerator[Any]:
        """Ends when the connection closes or falls silent."""
        pulse = asyncio.create_task(self._pulse())
        try:
            with suppress(EOFError, OSError, msgspec.DecodeError):
                while True:
                    data = await asyncio.wait_for(read_frame(self._reader, MAX_MESSAGE), self._patience)
                    if not isinstance(message := _decode(data), Pulse):
                        yield message
        finally:
            pulse.cancel()
            self.writer.transport.abort()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            self.send(Pulse(0))


class Hosts:
    """The front's end. With one host it does nothing."""

    def __init__(self, cluster: Cluster, patience: float) -> None:
        self._cluster, self._patience, self._secret = cluster, patience, secrets.token_hex(16)
        self._lines: dict[int, _Line] = {}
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
            self._store = await asyncio.to_thread(_torchrun_store)
            self._store.set(KEY, f"{listener.getsockname()[1]} {self._secret}")

    async def gather(self, setup: Setup, on_progress: Callable[[str, float], None]) -> None:
        """Wait until each host has the model, however long its download takes."""
        if self._cluster.hosts > 1:
            on_progress("Waiting for the other hosts", 0)
            self._digest = await asyncio.to_thread(digest_of, setup)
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
        if hello.version != _version():
            raise StartError(f"Host {hello.host} runs Heddle {hello.version}, but host 0 runs {_version()}.")
        if hello.digest != self._digest:
            raise StartError(f"Host {hello.host} has another checkpoint than host 0: give all hosts the same files.")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = _Line(reader, writer, self._patience)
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
            self._hear(self._cluster.ranks_of(host).start, Lost(f"was cut off, with its host {host}"))


async def follow_front(cluster: Cluster, patience: float, read_setup: Callable[[], Setup]) -> None:
    """Another host's end. Returns when the front says farewell, and raises if the front failed or is gone."""
    setup, digest, problem = None, "", None
    try:
        setup = await asyncio.to_thread(read_setup)
        digest = await asyncio.to_thread(digest_of, setup)
    except StartError as error:
        problem = str(error)
    port, secret = (await asyncio.to_thread(lambda: _torchrun_store().get(KEY))).decode().split()
    log.info("Host %d of %d has the ranks %s", cluster.host, cluster.hosts, list(cluster.ranks_of(cluster.host)))
    deadline = time.monotonic() + ABSENT_SECONDS
    while time.monotonic() < deadline:
        try:
            streams = await asyncio.wait_for(asyncio.open_connection(os.environ["MASTER_ADDR"], int(port)), 2)
        except ConnectionRefusedError:
            break
        except OSError:
            await asyncio.sleep(PULSE_SECONDS)
            continue
        line = _Line(*streams, patience)
        line.send(Hello(secret, cluster.host, _version(), digest, problem))
        if farewell := await _obey(line, setup):
            if farewell.problem:
                raise StartError(f"The front has failed: {farewell.problem}")
            return
        log.warning("The link to the front is lost: trying again")
        deadline = time.monotonic() + ABSENT_SECONDS
        await asyncio.sleep(PULSE_SECONDS)
    raise StartError(problem or "The front on host 0 is gone.")


async def _obey(line: _Line, own: Setup | None) -> Farewell | None:
    def relay(life: int, rank: int, report: Report) -> None:
        line.send(Relayed(life, rank, report))

    crew = Crew([])
    try:
        async with aclosing(line.messages()) as messages:
            async for message in messages:
                if isinstance(message, Farewell):
                    return message
                assert own
                await crew.dismiss()
                local: dict[str, Any] = {"folder": own.folder, "stamp": own.stamp, "threads": own.threads}
                crew = Crew([[] for _ in message.loads])
                loads = [Load(replace(load.setup, **local), load.place) for load in message.loads]
                crew.load(loads, functools.partial(relay, message.life))
        return None
    finally:
        await crew.dismiss()


def _torchrun_store() -> Any:
    from torch import distributed  # slow to import

    try:
        return next(distributed.rendezvous("env://"))[0]
    except RuntimeError as error:
        raise StartError(f"torchrun's store cannot be reached: {one_line(error)[:200]}.") from None


def _version() -> str:
    return importlib.metadata.version("heddle")
