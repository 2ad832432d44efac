"""What a model has done since the server started. Each choice, and each text of an encoder, counts as a request."""

import bisect
import time
from collections.abc import Iterable
from typing import Literal, get_args

from msgspec import Struct

from heddle.scheduler.messages import Update

SECONDS = [step * 10**power / 1000 for power in range(7) for step in (1, 1.5, 2.5, 4, 6)]  # from 1 ms to 100 minutes
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

Reason = Literal["stop", "length", "abort", "error"]


class Histogram:
    def __init__(self, bounds: Iterable[float]) -> None:
        self.bounds, self.sum = list(bounds), 0.0
        self.counts = [0] * (len(self.bounds) + 1)  # up to each bound from the one before, and then beyond the last

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Meter:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.ended: dict[Reason, int] = dict.fromkeys(get_args(Reason), 0)
        self.queue, self.first_token, self.gap, self.prefill, self.decode, self.whole = map(Histogram, [SECONDS] * 6)
        self.prompt_length, self.answer_length = Histogram(TOKENS), Histogram(TOKENS)

    def count_texts(self, lengths: list[int], seconds: float) -> None:
        self.prompt_tokens += sum(lengths)
        self.ended["stop"] += len(lengths)
        for length in lengths:
            self.prompt_length.add(length)
            self.whole.add(seconds)


class Figures(Struct, frozen=True, kw_only=True):
    """Of one engine, which a model shares with its adapters."""

    running: int
    waiting: int
    paused: int  # for their readers
    pages_in_use: int
    pages: int
    page_tokens: int
    preemptions: int
    restarts: int
    totals: Meter


class _Times(Struct):
    prompt_length: int
    begun: float
    first: float = 0
    last: float = 0
    tokens: int = 0


class Stopwatch:
    """Follows one job's choices for a meter. Times are on the monotonic clock."""

    def __init__(self, meter: Meter, arrived: float) -> None:
        self.queued_at = time.monotonic()
        self._meter, self._arrived = meter, arrived
        self._times: dict[int, _Times] = {}

    def hear(self, update: Update, prompt_length: int) -> None:
        meter, now = self._meter, time.monotonic()
        if not (times := self._times.get(update.id)):
            times = self._times[update.id] = _Times(prompt_length, update.begun_at)
            meter.queue.add(update.begun_at - self.queued_at)
            meter.prompt_tokens += prompt_length
            meter.cached_tokens += update.cached
        if not update.tokens:
            return
        if times.tokens:
            meter.gap.add(now - times.last)
        else:
            times.first = now
            meter.first_token.add(now - self._arrived)
            meter.prefill.add(now - times.begun)
        times.last = now
        times.tokens += len(update.tokens)
        meter.generated_tokens += len(update.tokens)

    def finish(self, task_id: int, reason: Reason) -> None:
        meter, times = self._meter, self._times.pop(task_id)
        meter.ended[reason] += 1
        meter.whole.add(time.monotonic() - self._arrived)
        meter.decode.add(times.last - times.first)
        meter.prompt_length.add(times.prompt_length)
        meter.answer_length.add(times.tokens)

    def abandon(self, task_ids: set[int], reason: Reason) -> None:
        self._meter.ended[reason] += len(task_ids)
