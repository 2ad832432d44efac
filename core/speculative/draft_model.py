"""Has a back end's draft guess. It draws with the model's noise, so the two agree where their logits nearly do."""

import itertools
from collections.abc import Callable
from weakref import WeakKeyDictionary

from heddle.core.backends.base import Backend, Batch, NewPages
from heddle.core.plan import PAGE_SIZE
from heddle.core.slot import Slot
from heddle.core.speculative.proposal import Proposal
from heddle.core.step_cost import StepCost, reading

LAG = 4  # positions that a draft may read along with its first guess
CATCH_UP = 128  # positions that it may read in a step beside that


class Drafter:
    """A draft with a cache of its own reads a sequence only once guesses for it have been missed for long enough."""

    def __init__(self, backend: Backend, clock: Callable[[], float]) -> None:
        """The clock counts the model's shortest steps, so that the cost follows the machine while the draft rests."""
        self.cost, self._backend, self._clock = StepCost(), backend, clock
        self._own_cache = backend.draft == "model"
        self._read = WeakKeyDictionary[Slot, int]()  # positions in that cache
        self._missed = WeakKeyDictionary[Slot, float]()  # the time that guesses would have saved
        self._full_pages: set[int] = set()

    def ready(self, slots: list[Slot], saving: float, pages: NewPages) -> list[Slot]:
        """Those that it can guess for now. For each of the others, this step misses a `saving`."""
        if not self._own_cache:
            return slots
        batch = Batch(pages=pages, draft=True)
        for slot in slots:
            if slot not in self._read:
                self._read[slot] = PAGE_SIZE * len([*itertools.takewhile(self._full_pages.__contains__, slot.pages)])
            start, budget = self._read[slot], CATCH_UP - len(batch.tokens)
            if (lag := slot.computed - start) <= LAG:
                self._missed[slot] = 0
                continue
            self._missed[slot] = self._missed.get(slot, 0) + saving
            if budget and self._missed[slot] >= self.cost.seconds(lag, lag * (start + lag / 2)):
                batch.add(slot.index, start, slot.tokens[start : start + min(lag, budget)], slot.adapter)
                self._read[slot] += min(lag, budget)
        if batch.tokens:
            self._step(batch, [])
        return [slot for slot in slots if slot.computed - self._read[slot] <= LAG]

    def fill(self, all_guesses: list[Proposal], pages: NewPages) -> None:
        while active := [guesses for guesses in all_guesses if guesses.room]:
            batch = Batch(pages=pages, draft=True)
            for guesses in active:
                slot = guesses.slot
                last = slot.computed + len(guesses.tokens)
                start = min(self._read[slot], last) if self._own_cache else last
                batch.add(slot.index, start, guesses.tokens[-1:] or slot.tokens[start:], slot.adapter)
                batch.logit_indices.append(len(batch.tokens) - 1)
                self._read[slot] = last + 1
            self._step(batch, active)

    def settle(self, slot: Slot) -> None:
        """What it read beyond the guesses that were right does not count."""
        if self._own_cache and slot in self._read:
            read = self._read[slot] = min(self._read[slot], slot.computed)
            self._full_pages.update(slot.pages[: read // PAGE_SIZE])

    def forget(self, pages: list[int]) -> None:
        """These are about to be written."""
        self._full_pages.difference_update(pages)

    def _step(self, batch: Batch, active: list[Proposal]) -> None:
        began = self._clock()
        self._backend.forward(batch)
        if active:
            self._backend.logits(0, len(active))
            drawn = self._backend.sample([guesses.draws[-1] for guesses in active])()
            for guesses, (token, _) in zip(active, drawn, strict=True):
                guesses.add(token)
        self.cost.learn(len(batch.tokens), reading(batch.spans), self._clock() - began)
