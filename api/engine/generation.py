"""A job under way."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from heddle.api.engine.metrics import Stopwatch
from heddle.api.engine.types import Delta, Usage, whole_calls
from heddle.api.errors import CLIENT_LEFT, ApiError
from heddle.api.outputs.processor import Choice
from heddle.scheduler.messages import Task, Update
from heddle.scheduler.supervision.supervisor import Supervisor

MAX_UNREAD = 1024  # deltas, and eight more for each choice, beyond which a job waits for its reader

_FAILURES = {
    "broken": (
        "The model could not choose a token: its logits were not numbers, or every token was ruled out, "
        "as by a grammar that is too complex to follow.",
        500,
    ),
    "fatal": ("This request was given up, since the model's engine failed each time that it ran.", 500),
    "stranded": ("One of the hosts that hold the model cannot be reached.", 503),
}

log = logging.getLogger("heddle")


def failure(update: Update) -> ApiError | None:
    if update.finish not in _FAILURES:
        return None
    message, status = _FAILURES[update.finish]
    # OpenAI's and Anthropic's clients would otherwise send the request twice more.
    return ApiError(message, status=status, headers={"X-Should-Retry": str(status == 503).lower()})


class Generation:
    """Iterate over it for each delta as it comes, or `fold` it. Either raises ApiError if the job fails midway."""

    def __init__(
        self, engine: Supervisor, work: list[tuple[Task, Choice]], tried: int, kept: int, watch: Stopwatch
    ) -> None:
        """Of the `tried` choices of each prompt, the `kept` likeliest are the answer."""
        self.choices = len(work) // tried * kept
        self.queue_seconds: float | None = None
        self.first_token_at: float | None = None  # on the monotonic clock
        self._engine, self._work, self._tried, self._kept = engine, work, tried, kept
        self._unfinished = {task.id for task, _ in work}
        self._deltas: list[Delta] = []
        self._backlog: list[tuple[Choice, Update]] = []
        self._news, self._over = asyncio.Event(), asyncio.Event()
        self._error: ApiError | None = None
        self._watch, self._has_reader, self._paused = watch, False, False
        engine.submit([(task, functools.partial(self._hear, choice)) for task, choice in work])

    @property
    def texts(self) -> list[str]:
        """Each choice's text so far."""
        return ["".join(choice.pieces) for choice in self._best()]

    @property
    def usage(self) -> Usage:
        firsts = [choice for task, choice in self._work if task.sampling.choice == 0]
        return Usage(
            prompt_tokens=sum(len(choice.prompt.tokens) for choice in firsts),
            cached_tokens=sum(choice.cached for choice in firsts),
            completion_tokens=sum(choice.generated for _, choice in self._work),
            reasoning_tokens=sum(choice.reasoned for _, choice in self._work),
        )

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async for deltas in self.batches():
            for delta in deltas:
                yield delta

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """All the deltas that have come since the last batch. With `best_of`, none come before the end."""
        if self._tried > self._kept:
            await self._over.wait()
            places = {choice.index: place for place, choice in enumerate(self._best())}
            self._deltas = [replace(d, index=places[d.index]) for d in self._deltas if d.index in places]
        self._has_reader = True
        while self._deltas or self._unfinished:
            if deltas := self._deltas:
                self._deltas = []
                if self._paused:
                    self._paused = False
                    self._engine.resume(sorted(self._unfinished))
                yield deltas
            else:
                self._news.clear()
                await self._news.wait()
        if self._error:
            raise self._error

    async def fold(self) -> list[Delta]:
        """Each choice whole, in order."""
        await self._over.wait()
        pieces: list[list[Delta]] = [[] for _ in range(self.choices)]
        async for delta in self:
            pieces[delta.index].append(delta)
        return [
            replace(
                own[-1],
                text="".join(delta.text for delta in own),
                scored=[token for delta in own for token in delta.scored],
                reasoning="".join(delta.reasoning for delta in own),
                calls=whole_calls([piece for delta in own for piece in delta.calls]),
            )
            for own in pieces
        ]

    def abort(self, error: ApiError) -> None:
        """Stop whatever is unfinished. Whoever still reads gets the error."""
        if self._unfinished:
            self._error = error
            self._watch.abandon(self._unfinished, "abort" if error.status == CLIENT_LEFT else "error")
            self._end(list(self._unfinished))

    def _best(self) -> list[Choice]:
        """As OpenAI ranks them: by log-probability per token."""
        choices = [choice for _, choice in self._work]
        if self._tried == self._kept:
            return choices
        choices.sort(key=lambda choice: (choice.index // self._tried, -choice.logprob / max(choice.generated, 1)))
        return [choice for place, choice in enumerate(choices) if place % self._tried < self._kept]

    def _hear(self, choice: Choice, update: Update) -> None:
        if error := failure(update):
            return self.abort(error)
        if self.queue_seconds is None:
            self.queue_seconds = update.begun_at - self._watch.queued_at
        if update.tokens and not self.first_token_at:
            self.first_token_at = time.monotonic()
        self._watch.hear(update, len(choice.prompt.tokens))
        backlog, self._backlog = [*self._backlog, (choice, update)], []
        try:
            for each in sorted(backlog, key=lambda each: not each[0].scores_prompt):
                self._take(*each)
        except Exception:  # it would otherwise end the relay, and with it every other request
            log.exception("An answer could not be turned into text")
            self.abort(ApiError("The answer could not be turned into text.", status=500))

    def _take(self, choice: Choice, update: Update) -> None:
        if choice.must_wait:
            self._backlog.append((choice, update))
            return
        for delta in choice.add(update) if update.id in self._unfinished else ():
            self._deltas.append(delta)
            self._news.set()
            if delta.finish:
                self._watch.finish(update.id, "length" if delta.finish == "length" else "stop")
                self._end([update.id])
            elif len(self._deltas) > MAX_UNREAD + 8 * self.choices and self._has_reader and not self._paused:
                self._paused = True
                self._engine.pause(list(self._unfinished))

    def _end(self, ids: list[int]) -> None:
        self._engine.cancel(ids)
        self._unfinished.difference_update(ids)
        self._news.set()
        if not self._unfinished:
            self._over.set()
