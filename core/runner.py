"""Turns the scheduler's plans into a back end's batches and draws."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from heddle.core.backend import Backend, Batch, Drawn, Span, logit_slices
from heddle.core.plan import PAGE, Chunk, Outcome, Plan, Seat
from heddle.core.sampling import Sampler


class _Slot:
    def __init__(self, seat: Seat) -> None:
        self.tokens, self.computed, self.scored = list(seat.tokens), seat.computed, seat.scored
        self.pages, self.adapter = 0, seat.adapter
        self.sampler = Sampler(seat.sampling, seat.tokens, seat.prompt_length)


class _Row(NamedTuple):
    """A row of logits, which tells of the token at `position`."""

    slot: _Slot
    position: int
    known: bool
    outcome: Outcome


class ModelRunner:
    """Where the back end runs ahead, a step's layers are launched before the last step's tokens are read back.

    Its draws are launched after that, since penalties and masks depend on those tokens. The device has the layers to
    work on meanwhile, so it never waits for Python. Where `forward` blocks, a thread makes the masks beside it.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._slots: dict[int, _Slot] = {}
        self._launched: deque[list[Outcome]] = deque()
        self._unread: list[tuple[list[_Row], Callable[[], Drawn]]] = []  # of the newest step
        self._masker = ThreadPoolExecutor(1, "masks")

    def launch(self, plan: Plan) -> None:
        batch, outcomes = Batch(), []
        rows: list[_Row] = []
        for chunk in plan:
            slot = self._prepare(chunk, batch)
            known = len(slot.tokens)
            start, end = slot.computed, min(slot.computed + chunk.count, known, slot.pages * PAGE)
            outcomes.append(outcome := Outcome(end))
            for position in range(max(start + 1, slot.scored), end + 1):
                rows.append(_Row(slot, position, position < known, outcome))
                batch.wanted.append(len(batch.tokens) + position - 1 - start)
            batch.tokens += slot.tokens[start:end]
            batch.adapters += [slot.adapter] * (end - start)
            batch.spans.append(Span(chunk.slot, start, end - start))
            slot.computed = end
            if end == known:
                slot.tokens.append(-len(rows))  # until it is read back
        self._forward(batch, rows)
        self._read_back()
        for first, count in logit_slices(self._backend, len(rows)):
            self._backend.logits(first, count)
            draws = [
                slot.sampler.score(slot.tokens[position]) if known else slot.sampler.draw()
                for slot, position, known, _ in rows[first : first + count]
            ]
            self._unread.append((rows[first : first + count], self._backend.sample(draws)))
        self._launched.append(outcomes)

    def collect(self) -> list[Outcome]:
        if len(self._launched) == 1:
            self._read_back()
        return self._launched.popleft()

    def _forward(self, batch: Batch, rows: list[_Row]) -> None:
        constraints = [row.slot.sampler.constraint for row in rows if row.slot.sampler.constraint and not row.known]
        if self._unread or not constraints:  # a mask has to wait for the token before it
            return self._backend.forward(batch)
        masks = self._masker.submit(lambda: [constraint.mask() for constraint in constraints])
        self._backend.forward(batch)
        masks.result()

    def _prepare(self, chunk: Chunk, batch: Batch) -> _Slot:
        if chunk.seat:
            self._slots[chunk.slot] = _Slot(chunk.seat)
        slot = self._slots[chunk.slot]
        if chunk.pages:
            batch.pages.append((chunk.slot, slot.pages, chunk.pages))
            slot.pages += len(chunk.pages)
        return slot

    def _read_back(self) -> None:
        for rows, read in self._unread:
            for (slot, position, known, outcome), (token, score) in zip(rows, read(), strict=True):
                if token < 0:
                    outcome.broken = True
                    continue
                if score:
                    outcome.scores.append(score)
                if not known:
                    outcome.tokens.append(token)
                    slot.tokens[position] = token
                    slot.sampler.accept(token)
        self._unread.clear()
