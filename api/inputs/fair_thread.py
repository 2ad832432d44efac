"""One thread at which callers take turns, so that nobody's prompt waits behind another's whole batch."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class FairThread(Executor):
    def __init__(self, name: str) -> None:
        self._thread, self._lock = ThreadPoolExecutor(1, name), threading.Lock()
        self._queues: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # the next caller's first

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        return self.submit_for("", functools.partial(function, *arguments, **named))

    def submit_for(self, caller: str, work: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._queues.setdefault(caller, deque()).append((future, work))
        self._thread.submit(self._take_a_turn)
        return future

    def _take_a_turn(self) -> None:
        with self._lock:
            queue = self._queues.pop(caller := next(iter(self._queues)))
            future, work = queue.popleft()
            if queue:
                self._queues[caller] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
