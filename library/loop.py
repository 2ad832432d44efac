"""The thread on which the engine's event loop runs, and the ways to call into it from other threads and loops."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import uvloop

from heddle.api.engine.engine import AsyncEngine
from heddle.errors import HeddleError, translated_errors

T = TypeVar("T")
Work = Callable[[], Awaitable[T]]

POLL_SECONDS = 0.2
CLOSED = "The engine is closed."


class EngineLoop:
    """Its thread spawns the workers, which die with it. So it lasts until `close`, whichever thread made the engine."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._loop = uvloop.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._closing = asyncio.Event()
        self._lock = threading.RLock()  # the garbage collector may close it while this thread holds the lock
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=[engine], name="heddle", daemon=True)
        self._thread.start()

    def call(self, work: Work[T], while_waiting: Callable[[], None] = lambda: None) -> T:
        """Ctrl-C cancels the work."""
        future = self._submit(work)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                while_waiting()
            return _result_of(future)
        finally:
            future.cancel()

    async def call_async(self, work: Work[T], while_waiting: Callable[[], None] = lambda: None) -> T:
        """From another event loop. Cancelling the caller cancels the work."""
        future = asyncio.wrap_future(self._submit(work))
        try:
            while not future.done():
                await asyncio.wait([future], timeout=POLL_SECONDS)
                while_waiting()
            return _result_of(future)
        finally:
            future.cancel()

    def call_soon(self, function: Callable[[], None]) -> None:
        """Does nothing once the engine is closed."""
        if os.getpid() == self._pid:
            with self._lock:
                if not self._closed:
                    self._loop.call_soon_threadsafe(function)

    def close(self) -> None:
        """Ends the calls under way, and returns when the workers are gone."""
        if os.getpid() != self._pid:  # the engine is the parent's
            return
        with self._lock:
            self.call_soon(self._closing.set)
            self._closed = True
        if threading.current_thread() is not self._thread:  # the garbage collector may run on any thread
            self._thread.join()

    def _submit(self, work: Work[T]) -> concurrent.futures.Future[T]:
        if os.getpid() != self._pid:
            raise HeddleError("An Engine works only in the process that made it, and this one was forked from that.")
        with self._lock:
            if self._closed:
                raise HeddleError(CLOSED)
            return asyncio.run_coroutine_threadsafe(self._as_call(work), self._loop)

    async def _as_call(self, work: Work[T]) -> T:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            with translated_errors():
                return await work()
        finally:
            self._calls.remove(task)

    def _run(self, engine: AsyncEngine) -> None:
        """Not `asyncio.run`, which at its end may start a thread, as an interpreter that is exiting forbids."""
        self._loop.run_until_complete(self._hold_open(engine))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    async def _hold_open(self, engine: AsyncEngine) -> None:
        async with engine:
            await self._closing.wait()
            await _cancel(self._calls)
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})


def _result_of(future: concurrent.futures.Future[T] | asyncio.Future[T]) -> T:
    if future.cancelled():  # its caller is still waiting, so that was `close`
        raise HeddleError(CLOSED)
    return future.result()


async def _cancel(tasks: set[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
