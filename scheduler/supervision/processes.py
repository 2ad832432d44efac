"""The processes of one host's ranks."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil

from heddle.scheduler import messages
from heddle.scheduler.messages import HEARTBEAT_SECONDS, Command, Failure, Load, Report

Hearer = Callable[[int, Report], None]  # of a rank


class _Member:
    def __init__(self, descriptors: list[int]) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "heddle.scheduler.worker", str(theirs.fileno())]
            # In a group of its own, so that Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno(), *descriptors], process_group=0
            )
        self.writer: asyncio.StreamWriter | None = None

    async def relay(self, load: Load, hear: Hearer) -> None:
        with suppress(EOFError, OSError):
            reader, self.writer = await asyncio.open_connection(sock=self.channel)
            self.writer.write(messages.frame([load]))
            while True:
                hear(load.place.rank, messages.decode_report(await messages.read_frame(reader)))
        while (code := self.process.poll()) is None:
            await asyncio.sleep(0.01)
        ending = signal.Signals(-code).name if code < 0 else f"status {code}"
        hint = ", perhaps for want of memory" if ending == "SIGKILL" else ""
        hear(load.place.rank, Failure(f"ended with {ending}{hint}"))

    async def watch(self, rank: int, hear: Hearer) -> None:
        """A stopped process shows at once, also while it loads. Three looks allow for the whole server being paused."""
        looks = 0
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            while looks < 3:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                looks = looks + 1 if process.status() == psutil.STATUS_STOPPED else 0
            hear(rank, Failure("was stopped by a signal"))


class WorkerProcesses:
    def __init__(self, descriptors: list[list[int]]) -> None:
        """Starts a process for each list of descriptors. Their imports overlap with whatever comes before `load`."""
        self._members = [_Member(own) for own in descriptors]
        self._tasks: list[asyncio.Task[None]] = []

    def load(self, loads: list[Load], hear: Hearer) -> None:
        for member, load in zip(self._members, loads, strict=True):
            self._tasks += map(asyncio.create_task, (member.relay(load, hear), member.watch(load.place.rank, hear)))

    def send(self, orders: list[Command]) -> None:
        """To the first rank, once it is ready."""
        if orders and (writer := self._members[0].writer) and not writer.is_closing():
            writer.write(messages.frame(orders))

    async def dismiss(self) -> None:
        """Returns when the processes have given back their memory."""
        for task in self._tasks:
            task.cancel()
        for member in self._members:
            member.process.kill()
        for member in self._members:
            while member.process.poll() is None:
                await asyncio.sleep(0.01)
            (member.writer or member.channel).close()
