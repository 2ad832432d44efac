"""Passes records to a plugin in such a way that nothing it does can reach a client."""

import asyncio
import inspect
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from heddle.api.extensions.records import Record
from heddle.core.errors import one_line

MAX_RECORDS = 10_000  # that may wait for one plugin
MAX_BYTES = 64 * 2**20  # of their text
SLOW_SECONDS = 2
QUIET_SECONDS = 10  # between two reports of one kind of trouble
CLOSE_SECONDS = 5

log = logging.getLogger("heddle")


class Sink:
    """A thread calls the hook for each record in turn, and has the event loop run it if it is a coroutine."""

    def __init__(self, name: str, hook: Callable[..., Any]) -> None:
        self._name = name
        self._hook = hook
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._bytes_put = self._bytes_taken = 0  # only one thread writes each, so they need no lock
        self._lost = 0
        self._busy_since: float | None = None
        self._reported: dict[str, float] = {}  # when each kind of trouble was last logged
        self._thread = threading.Thread(target=self._work, name=f"sink-{name}", daemon=True)

    async def __aenter__(self) -> "Sink":
        self._thread.start()
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watcher.cancel()
        self._queue.put(None)
        await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)
        if lost := self._lost + self._queue.qsize():  # the None stands in for a record that is still being written
            log.warning("The plugin %s has lost %d records in all", self._name, lost)

    def put(self, record: Record) -> None:
        if self._queue.qsize() >= MAX_RECORDS or self._bytes_put - self._bytes_taken > MAX_BYTES:
            self._lose("is too slow, so records are being dropped")
        else:
            self._bytes_put += _size(record)
            self._queue.put(record)

    def _work(self) -> None:
        while record := self._queue.get():
            self._busy_since = time.monotonic()
            try:
                if inspect.iscoroutine(result := self._hook(record=record)):
                    asyncio.run_coroutine_threadsafe(result, self._loop).result()
            except BaseException as error:
                self._lose("failed on a record", f"{type(error).__name__}: {one_line(error)}; ")
            self._busy_since = None
            self._bytes_taken += _size(record)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(SLOW_SECONDS)
            if (since := self._busy_since) and (spent := time.monotonic() - since) > SLOW_SECONDS:
                self._report("is slow", f"{spent:.0f} s on one record, and {self._queue.qsize()} more wait")

    def _lose(self, trouble: str, cause: str = "") -> None:
        self._lost += 1
        self._report(trouble, f"{cause}{self._lost} lost so far")

    def _report(self, trouble: str, details: str) -> None:
        if time.monotonic() >= self._reported.get(trouble, -QUIET_SECONDS) + QUIET_SECONDS:
            self._reported[trouble] = time.monotonic()
            log.warning("The plugin %s %s (%s)", self._name, trouble, details)


def _size(record: Record) -> int:
    return record.body_bytes + sum(map(len, record.answers))
