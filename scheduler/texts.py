"""An encoder's queue. A text is read whole in one step, and nothing of it is kept."""

import time
from array import array
from collections import OrderedDict
from collections.abc import Callable

from heddle.scheduler.messages import Stats, Task, Update

Encode = Callable[[list[tuple[list[int], int]]], list[bytes | None]]


class TextQueue:
    """Scopes take turns, so that a search does not wait behind a batch of documents."""

    def __init__(self, encode: Encode, slots: int, rows: int) -> None:
        self._encode, self._slots, self._rows = encode, slots, rows
        self._scopes: OrderedDict[bytes, OrderedDict[int, Task]] = OrderedDict()
        self._scope_of: dict[int, bytes] = {}

    @property
    def stats(self) -> Stats:
        return Stats(waiting=len(self._scope_of))

    def add(self, task: Task) -> None:
        self._scopes.setdefault(task.scope, OrderedDict())[task.id], self._scope_of[task.id] = task, task.scope

    def cancel(self, task_id: int) -> None:
        if (scope := self._scope_of.pop(task_id, None)) is not None:
            del self._scopes[scope][task_id]
            if not self._scopes[scope]:
                del self._scopes[scope]

    def advance(self) -> tuple[list[Update], bool]:
        """Also tells whether there was any work."""
        ids, texts, room, begun_at = list[int](), list[tuple[list[int], int]](), self._rows, time.monotonic()
        while self._scopes and len(ids) < self._slots:
            task = next(iter(next(iter(self._scopes.values())).values()))
            tokens = array("i", task.tokens).tolist()
            if (room := room - len(tokens)) < 0:
                break
            self._scopes.move_to_end(task.scope)
            self.cancel(task.id)
            ids.append(task.id)
            texts.append((tokens, task.pooling.first_segment if task.pooling else len(tokens)))
        results = zip(ids, self._encode(texts) if texts else [], strict=True)
        return [
            Update(each, [], [], 0, begun_at, "stop" if own else "broken", own or b"") for each, own in results
        ], bool(ids)
