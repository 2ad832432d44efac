"""Turns the scheduler's plans into a back end's batches and draws."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from heddle.core.backends.base import Backend, Batch, Sampled, logit_slices
from heddle.core.plan import PAGE_SIZE, Chunk, ChunkOutput, Plan
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.slot import Slot
from heddle.core.speculative.controller import SpeculationController
from heddle.core.speculative.proposal import Proposal


class _Row(NamedTuple):
    """A row of logits, which tells of the token at `position`."""

    slot: Slot
    position: int
    known: bool
    outcome: ChunkOutput
    planned: SampleRequest | None = None  # beside guesses

    def draw(self) -> SampleRequest:
        sampler = self.slot.sampler
        return self.planned or (sampler.score(self.slot.tokens[self.position]) if self.known else sampler.draw())


class ModelRunner:
    """Where the back end runs ahead, a step's layers are launched before the last step's tokens are read back.

    Its draws are launched after that, since penalties and masks depend on those tokens. The device has the layers to
    work on meanwhile, so it never waits for Python. Where `forward` blocks, a thread makes the masks beside it.
    """

    def __init__(self, backend: Backend, guesser: SpeculationController | None = None) -> None:
        """With a guesser, each step has to be collected before the next is launched."""
        self._backend, self._guesser = backend, guesser
        self._slots: dict[int, Slot] = {}
        self._launched: deque[list[ChunkOutput]] = deque()
        self._unread: list[tuple[list[_Row], Callable[[], Sampled]]] = []  # of the newest step
        self._masker = ThreadPoolExecutor(1, "masks")

    def launch(self, plan: Plan) -> None:
        batch = Batch()
        slots = [self._prepare(chunk, batch) for chunk in plan]
        if not self._guesser:
            return self._launch(plan, slots, batch, {})
        rooms = {slot: min(chunk.draft_tokens, slot.room - 1) for chunk, slot in zip(plan, slots, strict=True)}
        decoding = all(slot.computed == len(slot.tokens) - 1 for slot in slots)
        self._launch(plan, slots, batch, guesses := self._guesser.guess(rooms if decoding else {}, batch.pages))
        self._read_back()
        self._guesser.settle(batch, guesses)

    def _launch(self, plan: Plan, slots: list[Slot], batch: Batch, guesses: dict[Slot, Proposal]) -> None:
        rows: list[_Row] = []
        outcomes = []
        for chunk, slot in zip(plan, slots, strict=True):
            known, start = len(slot.tokens), slot.computed
            end = slot.computed = min(start + min(chunk.count, slot.room), known)
            outcomes.append(outcome := ChunkOutput(end))
            tokens, first = slot.tokens[start:end], max(start + 1, slot.logprobs_from)
            if own := guesses.get(slot):
                rows += [_Row(slot, end + turn, False, outcome, draw) for turn, draw in enumerate(own.draws)]
                tokens += own.tokens
            else:
                rows += [_Row(slot, position, position < known, outcome) for position in range(first, end + 1)]
            batch.add(slot.index, start, tokens, slot.adapter)
            batch.logit_indices += range(len(batch.tokens) - len(rows) + len(batch.logit_indices), len(batch.tokens))
            if end == known:
                slot.tokens += own.tokens if own else ()
                slot.tokens.append(-len(rows))  # until it is read back
        self._forward(batch, rows)
        self._read_back()
        for first, count in logit_slices(self._backend, len(rows)):
            self._backend.logits(first, count)
            part = rows[first : first + count]
            self._unread.append((part, self._backend.sample([row.draw() for row in part])))
        self._launched.append(outcomes)

    def collect(self) -> list[ChunkOutput]:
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

    def _prepare(self, chunk: Chunk, batch: Batch) -> Slot:
        if chunk.new_sequence:
            self._slots[chunk.slot] = Slot(chunk.slot, chunk.new_sequence)
        slot = self._slots[chunk.slot]
        if chunk.pages:
            batch.pages.append((chunk.slot, len(slot.pages), chunk.pages))
            slot.pages += chunk.pages
            if self._guesser:
                self._guesser.drafter.forget(
                    slot.pages[max(slot.computed // PAGE_SIZE, len(slot.pages) - len(chunk.pages)) :]
                )
        return slot

    def _read_back(self) -> None:
        for rows, read in self._unread:
            for (slot, position, known, outcome, planned), (token, score) in zip(rows, read(), strict=True):
                if planned and position >= len(slot.tokens):
                    continue  # it follows a wrong guess
                if planned:
                    slot.computed = outcome.computed = position
                    if token != slot.tokens[position]:
                        del slot.tokens[position + 1 :]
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
