"""One thread at which callers take turns, so that nobody's prompt waits behind another's whole batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Work = tuple[Future[Any], Callable[[], Any]]


class FairThread:
    """Unlike a ThreadPoolExecutor it works on after a script's main thread has ended, as the script's others may."""

    def __init__(self, name: str) -> None:
        self._queues: dict[str, deque[_Work]] = {}  # by caller, in the order of their turns
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, caller: str, function: Callable[[], T]) -> asyncio.Future[T]:
        future = Future[T]()
        with self._changed:
            self._queues.setdefault(caller, deque()).append((future, function))
            self._changed.notify()
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """The thread ends when it runs out of work."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queues or self._closed)
            if not self._queues:
                return False
            caller = next(iter(self._queues))
            queue = self._queues.pop(caller)
            future, function = queue.popleft()
            if queue:
                self._queues[caller] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        return True
