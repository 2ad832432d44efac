"""Guesses the next tokens, so that one step can check several: a step with few rows is bound by memory.

A guess is kept only if it is the very token that the model draws there. So guesses change how long an answer takes and
nothing else, and how many to make can follow the clock.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

from heddle.core.backends.base import Backend, Batch, NewPages, Span
from heddle.core.slot import Slot
from heddle.core.speculative.draft_model import Drafter
from heddle.core.speculative.ngram import Lookup
from heddle.core.speculative.proposal import AcceptanceRate, Proposal
from heddle.core.step_cost import StepCost, reading

WORTHWHILE = 1.03  # the least gain that is believed
RETRY_STEPS = 64  # once in so many, a step does the other thing, or a wrong estimate would never be corrected


class _Memory:
    def __init__(self, slot: Slot, chance: float) -> None:
        self.lookup, self.draft_odds = Lookup(slot.tokens), AcceptanceRate(chance, 16)
        self.looked_up = 0, 0, 0  # the last match's length, and the position and token that it pointed to


class SpeculationController:
    """Each step begins with `guess` and ends with `settle`."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._began, self._cost, self._steps = clock, 0.0, StepCost(), 0
        self.drafter = Drafter(backend, lambda: clock() / self._cost.seconds(1, 0))
        self._has_draft, self._most_rows = bool(backend.draft), backend.logit_rows
        self._memories = WeakKeyDictionary[Slot, _Memory]()
        self._draft_odds, self._lookup_odds = (
            AcceptanceRate(0.8),
            defaultdict[int, AcceptanceRate](lambda: AcceptanceRate(0.4)),
        )

    def guess(self, rooms: dict[Slot, int], pages: NewPages) -> dict[Slot, Proposal]:
        """If each slot has one token to read, `rooms` says how many more it may try. `pages` are the new ones."""
        self._began = self._clock()
        if not self._cost.known or not any(rooms.values()) or len(rooms) >= self._most_rows:
            return {}
        for slot in rooms:
            if slot not in self._memories:
                self._memories[slot] = _Memory(slot, self._draft_odds.chance)
        found = {slot: self._look_up(slot, room) for slot, room in rooms.items()}
        lookup_gain, counts = self._plan_lookups(found)
        draft_gain, depth = self._plan_drafts(rooms) if self._has_draft else (0, 0)
        drafts, self._steps = draft_gain > max(lookup_gain, WORTHWHILE), self._steps + 1
        if retries := self._steps >= RETRY_STEPS * len(rooms):
            self._steps, lookup_gain = 0, 0
        if depth and drafts != retries and (drafted := self._draft(rooms, depth, draft_gain, pages)):
            return drafted
        all_guesses = {}
        for slot, count in counts.items() if lookup_gain > WORTHWHILE else ():
            guesses = all_guesses[slot] = Proposal(slot, count, [found[slot][0]])
            for token in found[slot][1][:count]:
                guesses.add(token)
            self._memories[slot].looked_up = 0, 0, 0
        return all_guesses

    def settle(self, batch: Batch, all_guesses: dict[Slot, Proposal]) -> None:
        self._cost.learn(len(batch.tokens), reading(batch.spans), self._clock() - self._began)
        for slot, guesses in all_guesses.items():
            right = slot.computed - guesses.start
            for odds in guesses.odds:
                odds.learn(right, right < len(guesses.tokens))
            self.drafter.settle(slot)

    def _draft(self, rooms: dict[Slot, int], depth: int, gain: float, pages: NewPages) -> dict[Slot, Proposal]:
        slots = self.drafter.ready([slot for slot in rooms if rooms[slot]], max(0, 1 - 1 / gain), pages)
        all_guesses = {
            slot: Proposal(slot, min(rooms[slot], depth), [self._memories[slot].draft_odds, self._draft_odds])
            for slot in slots
        }
        self.drafter.fill([*all_guesses.values()], pages)
        self._began = self._clock()  # the draft has a cost of its own
        return all_guesses

    def _look_up(self, slot: Slot, room: int) -> tuple[AcceptanceRate, list[int]]:
        memory = self._memories[slot]
        length, position, token = memory.looked_up
        if length:  # it was not checked, but by now its first token can be
            self._lookup_odds[length].learn(right := slot.tokens[position] == token, not right)
        length, tokens = memory.lookup.guess(room)
        memory.looked_up = (length, len(slot.tokens), tokens[0]) if tokens else (0, 0, 0)
        return self._lookup_odds[length], tokens

    def _plan_lookups(self, found: dict[Slot, tuple[AcceptanceRate, list[int]]]) -> tuple[float, dict[Slot, int]]:
        """The likeliest guesses that pay for their rows, and the gain in tokens a second."""
        options = [(odds.chance**turn, slot) for slot, (odds, own) in found.items() for turn in range(1, len(own) + 1)]
        rows, tokens, read = len(found), float(len(found)), reading(Span(0, slot.computed, 1) for slot in found)
        plain = best = tokens / self._cost.seconds(rows, read)
        counts: dict[Slot, int] = defaultdict(int)
        for chance, slot in sorted(options, key=lambda option: -option[0])[: self._most_rows - rows]:
            rows, tokens, read = rows + 1, tokens + chance, read + slot.computed
            if (speed := tokens / self._cost.seconds(rows, read)) < best:
                break
            best, counts[slot] = speed, counts[slot] + 1
        return best / plain, counts

    def _plan_drafts(self, rooms: dict[Slot, int]) -> tuple[float, int]:
        """The gain in tokens a second, and the number of the draft's steps that gives it."""
        rows, tokens, read = len(rooms), float(len(rooms)), reading(Span(0, slot.computed, 1) for slot in rooms)
        plain, drafting, best = tokens / self._cost.seconds(rows, read), 0.0, (0.0, 0)
        for depth in itertools.count(1):
            slots = [slot for slot, room in rooms.items() if room >= depth]
            if not slots or (rows := rows + len(slots)) > self._most_rows:
                break
            positions = sum(slot.computed for slot in slots)
            steps = self.drafter.cost.seconds(len(slots), reading([Span(0, positions, 1)]))
            drafting += steps * self._cost.seconds(1, 0)
            tokens += sum(self._memories[slot].draft_odds.chance ** depth for slot in slots)
            read += positions
            if (gain := tokens / (drafting + self._cost.seconds(rows, read)) / plain) < best[0]:
                break
            best = gain, depth
        return best
