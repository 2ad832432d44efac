"""How much work fits into a step that streams are waiting for, learnt from the steps before it."""

import math
import time
from collections import deque
from collections.abc import Callable

STEP_SECONDS = 0.1  # a step may take three times as long as planned when the cores have other work
FLOOR = 32  # prompt tokens that a step may always read: with fewer, a large model would mostly be fetching weights


class Pace:
    """Work is counted in positions. One that lies `depth` into its prompt counts twice, for its attention."""

    def __init__(self, depth: float = math.inf, work: float = math.inf, clock: Callable[[], float] = time.monotonic):
        """`work` is what is thought to fit until steps have been measured."""
        self.work, self._depth, self._clock = work, depth, clock
        self._launched: deque[tuple[float, float]] = deque()
        self._last_end = -math.inf

    def cost(self, position: int) -> float:
        return 1 + position / self._depth

    def begin(self, work: float) -> None:
        self._launched.append((self._clock(), work))

    def end(self) -> None:
        """Of the oldest step, which could not start before the one ahead of it had ended."""
        (launched_at, work), now = self._launched.popleft(), self._clock()
        seconds, self._last_end = now - max(launched_at, self._last_end), now
        fitting = work * STEP_SECONDS / max(seconds, 1e-6)
        # A short step is mostly fixed costs, so it only shows that at least this much fits.
        self.work = fitting if seconds > STEP_SECONDS else max(self.work, fitting)


class Budget:
    """The positions that one step hands out, beyond the one that each running sequence gets."""

    def __init__(self, tokens: int, pace: Pace, work: float) -> None:
        self.spent = 0.0  # in work
        self._tokens, self._pace, self._work, self._floor = tokens, pace, work, FLOOR

    def left(self, position: int = 0) -> int:
        """For a prompt that has been read up to `position`."""
        return int(min(self._tokens, max(self._floor, (self._work - self.spent) / self._pace.cost(position), 0)))

    def spend(self, tokens: int, position: int) -> None:
        self._tokens -= tokens
        self._floor -= tokens
        self.spent += tokens * self._pace.cost(position)
