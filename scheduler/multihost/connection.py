"""The connection between the front and another host's supervisor.

The front puts a port and a secret into torchrun's store, and each other host connects there. Both ends send a pulse
twice a second.
"""

import asyncio
import importlib.metadata
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from heddle.core.errors import StartError, one_line
from heddle.scheduler.messages import HEARTBEAT_SECONDS, Heartbeat, Load, Report, frame, read_frame

T = TypeVar("T")

ABSENT_SECONDS = 300  # after which either end gives the other up
MAX_MESSAGE = 2**22
KEY = "heddle/front"  # in torchrun's store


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


_decode = msgspec.msgpack.Decoder(Hello | Launch | Relayed | Farewell | Heartbeat).decode


class Connection:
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
                    if not isinstance(message := _decode(data), Heartbeat):
                        yield message
        finally:
            pulse.cancel()
            self.writer.transport.abort()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.send(Heartbeat(0))


def torchrun_store(action: Callable[[Any], T]) -> T:
    from torch import distributed  # slow to import

    try:
        return action(next(distributed.rendezvous("env://"))[0])
    except RuntimeError as error:
        raise StartError(f"torchrun on host 0 cannot be reached: {one_line(error)[:200]}.") from None


def version() -> str:
    return importlib.metadata.version("heddle")
