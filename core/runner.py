"""Turns the scheduler's plans into a back end's batches and draws."""

from collections import deque

from heddle.core.backend import LOGIT_ROWS, Backend, Batch, Span
from heddle.core.plan import PAGE, Chunk, Outcome, Plan, Seat
from heddle.core.sampling import Draw, Sampler


class _Slot:
    def __init__(self, seat: Seat) -> None:
        self.tokens, self.computed, self.scored = list(seat.tokens), seat.computed, seat.scored
        self.pages = 0
        self.sampler = Sampler(seat.sampling, seat.tokens, seat.prompt_length)


class ModelRunner:
    """Runs each step within `launch`: on a CPU, planning ahead would only take a core from the model."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._slots: dict[int, _Slot] = {}
        self._done: deque[list[Outcome]] = deque()

    def launch(self, plan: Plan) -> None:
        batch, outcomes = Batch(), []
        rows: list[tuple[Draw, _Slot, Outcome]] = []
        for chunk in plan:
            slot = self._prepare(chunk, batch)
            start, end = slot.computed, min(slot.computed + chunk.count, len(slot.tokens), slot.pages * PAGE)
            outcomes.append(outcome := Outcome(end))
            # The logits at one position tell of the token at the next.
            for position in range(max(start + 1, slot.scored), end + 1):
                known = position < len(slot.tokens)
                rows.append(
                    (slot.sampler.score(slot.tokens[position]) if known else slot.sampler.draw(), slot, outcome)
                )
                batch.wanted.append(len(batch.tokens) + position - 1 - start)
            batch.tokens += slot.tokens[start:end]
            batch.spans.append(Span(chunk.slot, start, end - start))
            slot.computed = end
        self._backend.forward(batch)
        for first in range(0, len(rows), LOGIT_ROWS):
            self._sample(first, rows[first : first + LOGIT_ROWS])
        self._done.append(outcomes)

    def collect(self) -> list[Outcome]:
        return self._done.popleft()

    def _prepare(self, chunk: Chunk, batch: Batch) -> _Slot:
        if chunk.seat:
            self._slots[chunk.slot] = _Slot(chunk.seat)
        slot = self._slots[chunk.slot]
        if chunk.pages:
            batch.pages.append((chunk.slot, slot.pages, chunk.pages))
            slot.pages += len(chunk.pages)
        return slot

    def _sample(self, first: int, rows: list[tuple[Draw, _Slot, Outcome]]) -> None:
        self._backend.logits(first, len(rows))
        drawn = self._backend.sample([draw for draw, _, _ in rows])
        for (draw, slot, outcome), (token, score) in zip(rows, drawn, strict=True):
            if token < 0:
                outcome.broken = True
                continue
            if score:
                outcome.scores.append(score)
            if draw.forced < 0:
                outcome.tokens.append(token)
                slot.tokens.append(token)
                slot.sampler.accept(token)
