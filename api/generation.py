"""A job under way."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncIterator

from heddle.api.choice import Choice
from heddle.api.errors import ApiError
from heddle.api.job import Delta, Usage
from heddle.scheduler.messages import Task, Update
from heddle.scheduler.supervisor import Supervisor


class Generation:
    """Iterate over it for each delta as it comes, or `fold` it. Either raises ApiError if the job fails midway."""

    def __init__(self, engine: Supervisor, work: list[tuple[Task, Choice]]) -> None:
        self.choices = len(work)
        self._engine, self._work = engine, work
        self._unfinished = {task.id for task, _ in work}
        self._deltas: deque[Delta] = deque()
        self._news, self._over = asyncio.Event(), asyncio.Event()
        self._error: ApiError | None = None
        engine.submit([(task, functools.partial(self._hear, choice)) for task, choice in work])

    @property
    def usage(self) -> Usage:
        firsts = [choice for task, choice in self._work if task.sampling.choice == 0]
        return Usage(
            prompt_tokens=sum(len(choice.prompt.tokens) for choice in firsts),
            cached_tokens=sum(choice.cached for choice in firsts),
            completion_tokens=sum(choice.generated for _, choice in self._work),
        )

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while self._deltas or self._unfinished:
            if self._deltas:
                yield self._deltas.popleft()
            else:
                self._news.clear()
                await self._news.wait()
        if self._error:
            raise self._error

    async def fold(self) -> list[Delta]:
        """Each choice whole, in order."""
        await self._over.wait()
        pieces: list[list[Delta]] = [[] for _ in self._work]
        async for delta in self:
            pieces[delta.index].append(delta)
        return [
            Delta(index, "".join(d.text for d in own), [token for d in own for token in d.scored], own[-1].finish)
            for index, own in enumerate(pieces)
        ]

    def abort(self, error: ApiError) -> None:
        """Stop whatever is unfinished. Whoever still reads gets the error."""
        if self._unfinished:
            self._error = error
            self._end(list(self._unfinished))

    def _hear(self, choice: Choice, update: Update) -> None:
        if update.finish == "broken":
            message = "The model could not choose a token: its logits were not numbers, or every token was ruled out."
            self.abort(ApiError(message, status=500))
        elif delta := choice.add(update):
            self._deltas.append(delta)
            self._news.set()
            if delta.finish:
                self._end([update.id])

    def _end(self, ids: list[int]) -> None:
        self._engine.cancel(ids)
        self._unfinished.difference_update(ids)
        self._news.set()
        if not self._unfinished:
            self._over.set()
