"""SIGINT, SIGTERM and SIGHUP, for the commands that own their process."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


class Signals:
    """Each signal ends one wait."""

    def __init__(self) -> None:
        self._received = asyncio.Semaphore(0)
        self._stopping = False
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._hang_up)

    async def unless_stopped(self, work: Awaitable[T], *others: asyncio.Future[Any]) -> T | None:
        """The work's result, or None if a signal or the end of one of the others has cancelled it."""
        task = asyncio.ensure_future(work)
        stop = asyncio.create_task(self._received.acquire())
        await asyncio.wait([task, stop, *others], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        return None if task.cancel() else task.result()

    def _stop(self) -> None:
        self._stopping = True
        self._received.release()

    def _hang_up(self) -> None:
        """SIGHUP counts only as the first signal: a closing terminal sends two, and systemd one after its SIGTERM."""
        if not self._stopping:
            self._stop()
