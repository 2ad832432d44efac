"""One task's state in the scheduler."""

import hashlib
import time
from array import array

from heddle.core.plan import PAGE_SIZE, ChunkOutput, NewSequence, pages_for
from heddle.scheduler.messages import Finish, Task, Update

TURN = 256  # tokens, at the least, that a sequence generates before it gives up its caller's only place


class Sequence:
    """The confirmed tokens. They outlast preemption."""

    def __init__(self, task: Task) -> None:
        self.task, self.tokens, self.logprobs_from = task, array("i", task.tokens), task.logprobs_from
        self.limit = task.prompt_length + task.max_tokens
        self.cached, self.begun_at = 0, 0.0
        self._names = [hashlib.sha256(task.adapter.to_bytes(4, signed=True) + task.scope).digest()]

    @property
    def reusable_pages(self) -> int:
        """How many may come from the cache: a position whose logits are wanted has to be computed."""
        return (min(len(self.tokens), self.logprobs_from) - 1) // PAGE_SIZE

    @property
    def is_streaming(self) -> bool:
        return self.task.streamed and len(self.tokens) > self.task.prompt_length

    def page_name(self, index: int) -> bytes:
        while len(self._names) <= index + 1:
            start = (len(self._names) - 1) * PAGE_SIZE
            self._names.append(
                hashlib.sha256(self._names[-1] + self.tokens[start : start + PAGE_SIZE].tobytes()).digest()
            )
        return self._names[index + 1]

    def new_sequence(self, computed: int) -> NewSequence:
        if not self.begun_at:
            self.cached, self.begun_at = computed, time.monotonic()
        return NewSequence(
            list(self.tokens),
            self.task.prompt_length,
            computed,
            self.logprobs_from,
            self.task.sampling,
            self.task.adapter,
        )

    def confirm(self, outcome: ChunkOutput) -> Update | None:
        """Take the outcome's tokens up to the first that ends the sequence."""
        if outcome.broken:
            return Update(self.task.id, [], [], self.cached, self.begun_at, "broken")
        known = len(self.tokens)
        finish: Finish | None = None
        for token in outcome.tokens[: self.limit - known]:
            self.tokens.append(token)
            if token in self.task.sampling.stop_tokens:
                finish = "stop"
                break
        if outcome.tokens and not finish and len(self.tokens) == self.limit:
            finish = "length"
        scores = outcome.scores[: len(self.tokens) - self.logprobs_from]
        self.logprobs_from = len(self.tokens) if outcome.tokens else self.logprobs_from + len(scores)
        if not outcome.tokens and not scores:
            return None
        return Update(self.task.id, self.tokens[known:].tolist(), scores, self.cached, self.begun_at, finish)


class Run:
    """A sequence's stay in a slot."""

    def __init__(self, sequence: Sequence, slot: int) -> None:
        self.sequence, self.slot = sequence, slot
        self.pages: list[int] = []
        self.computed = 0  # positions that the cache is known to hold
        self.in_flight = 0  # positions in steps that have not come back
        self.begun = self.ended = False
        self._first_length = len(sequence.tokens)

    @property
    def has_had_its_turn(self) -> bool:
        """A long sequence gets a long turn, since it costs more to recompute."""
        return len(self.sequence.tokens) - self._first_length >= max(TURN, self._first_length // 8)

    @property
    def pages_to_come(self) -> int:
        """For the rest of a prompt that it has begun to read."""
        return max(pages_for(len(self.sequence.tokens)) - len(self.pages), 0)

    @property
    def wanted(self) -> int:
        """Positions to compute next: the known tokens, or else the one that a step in flight is drawing."""
        unread = len(self.sequence.tokens) - (planned := self.computed + self.in_flight)
        return unread if unread > 0 else int(planned < self.sequence.limit - 1)
