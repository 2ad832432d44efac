"""The threads that compile grammars, in the front and in the worker, and their cache."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

THREADS = 4
CACHED_GRAMMARS = 64

Source = TypeVar("Source", bound=Hashable)
Result = TypeVar("Result")


class CompilePool(Generic[Source, Result]):
    """A caller has one thread at most, so its slow grammars delay only its own, and a cached one waits for nothing.

    Callers share no result, since the time that an answer takes would tell what others have used.
    """

    def __init__(self, compile_one: Callable[[Source], Result]) -> None:
        self._compile_one = compile_one
        self._queues: dict[str, deque[tuple[Source, Future[Result]]]] = {}  # by caller
        self._turns: deque[str] = deque()  # the callers that have a queue and no thread
        self._caches: dict[str, dict[Source, Result]] = {}  # by caller. On both levels the latest use is last
        self._changed = threading.Condition()
        self._closed = False
        for _ in range(THREADS):
            threading.Thread(target=self._work, name="grammars", daemon=True).start()

    def submit(self, caller: str, source: Source) -> Future[Result]:
        """Cancelling the future saves the work, unless that has begun."""
        future = Future[Result]()
        with self._changed:
            if (result := self._caches.get(caller, {}).get(source)) is not None:
                self._remember(caller, source, result)
                future.set_result(result)
            elif caller in self._queues:
                self._queues[caller].append((source, future))
            else:
                self._queues[caller] = deque([(source, future)])
                self._turns.append(caller)
                self._changed.notify()
        return future

    def close(self) -> None:
        """The threads end when they run out of work."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._turns or self._closed)
            if not self._turns:
                return False
            caller = self._turns.popleft()
            source, future = self._queues[caller].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._result(caller, source))
            except BaseException as error:  # a panic in llguidance is no Exception
                future.set_exception(error)
        with self._changed:
            if self._queues[caller]:
                self._turns.append(caller)
            else:
                del self._queues[caller]
        return True

    def _result(self, caller: str, source: Source) -> Result:
        with self._changed:
            result = self._caches.get(caller, {}).get(source)
        if result is None:
            result = self._compile_one(source)
        with self._changed:
            self._remember(caller, source, result)
        return result

    def _remember(self, caller: str, source: Source, result: Result) -> None:
        """A full cache takes from the caller that holds most, so that nobody can push the others out."""
        cache = self._caches.pop(caller, {})
        cache.pop(source, None)
        cache[source] = result
        self._caches[caller] = cache
        if sum(map(len, self._caches.values())) > CACHED_GRAMMARS:
            holder, largest = max(self._caches.items(), key=lambda entry: len(entry[1]))
            del largest[next(iter(largest))]
            if not largest:
                del self._caches[holder]
