"""Decides what each step computes.

There are no phases. Each running sequence gets one position, and a budget of further positions goes to those with
tokens left to read: the least served caller's first, and of those the oldest. When slots or pages run out, the caller
that holds most gives up its youngest sequence, which is recomputed later.
"""

import math
from collections import deque

from heddle.core.plan import MAX_DRAFT_TOKENS, MAX_SPECULATING_SEQUENCES, PAGE_SIZE, Chunk, ChunkOutput, Plan, pages_for
from heddle.scheduler.budget import Budget, Pace
from heddle.scheduler.fairness import Share, Shares
from heddle.scheduler.kv_cache import PagePool
from heddle.scheduler.messages import Stats, Task, Update
from heddle.scheduler.sequence import Run, Sequence


class _Step:
    """A plan in the making."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.plan = budget, Plan()
        self.runs: list[tuple[Run, int]] = []
        self.claimed: set[bytes] = set()  # pages that an older sequence is about to compute
        self.full = False  # a sequence waits for room, which no later one may take


class Scheduler:
    def __init__(
        self, pages: int, slots: int, step_tokens: int, pace: Pace | None = None, speculative: bool = False
    ) -> None:
        self._guessing = speculative
        self._pool, self._step_tokens, self._pace = PagePool(pages), step_tokens, pace or Pace()
        self._free_slots, self._shares = list(reversed(range(slots))), Shares(pages, slots)
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Run] = {}
        self._launched: deque[list[tuple[Run, int]]] = deque()
        self._draining: set[Run] = set()  # runs that have ended, but whose pages a step in flight still writes
        self._reading: set[Run] = set()  # runs that have pages for only a part of their prompts
        self._preemptions = 0
        self._awaiting_drain = False  # a run is owed those pages, so it goes ahead of new sequences in the next step

    @property
    def stats(self) -> Stats:
        return Stats(len(self._running), len(self._waiting), self._pool.size - self._pool.free, self._preemptions)

    @property
    def steps_in_flight(self) -> int:
        return len(self._launched)

    def add(self, task: Task) -> None:
        """The task has to fit the cache by itself."""
        share = self._shares.of(task)
        share.weight = task.weight
        self._waiting[task.id] = share.waiting[task.id] = Sequence(task)

    def cancel(self, task_id: int) -> None:
        if sequence := self._waiting.pop(task_id, None):
            del self._shares.of(sequence.task).waiting[task_id]
            self._shares.forget_if_idle(sequence.task)
        elif run := self._running.get(task_id):
            self._end(run)

    def plan(self) -> Plan:
        """The next step, which may be planned before earlier ones are recorded. An empty one needs no recording."""
        shares = self._shares.begin_step()
        first = next((share for share in shares if share.waiting), None)
        if first and len(shares) > 1:
            self._make_room(first)
        watched = any(run.sequence.is_streaming for run in self._running.values())
        work = self._pace.work - len(self._running) if watched else math.inf
        step = _Step(Budget(self._step_tokens, self._pace, work))
        early, self._awaiting_drain = not self._awaiting_drain, False
        for share in shares:
            for run in list(share.running.values()) if share.running else ():
                if not self._advance(run, share, step):
                    break  # its younger ones may not take the pages that it waits for
            if early and not step.full and share.waiting and (not share.running or share is first):
                self._admit(share, step)  # ahead of later callers' long prompts
        while self._waiting and not step.full:
            self._admit(min((share for share in shares if share.waiting), key=Share.rank), step)
        if step.plan:
            self._launched.append(step.runs)
            self._pace.begin(len(step.plan) + step.budget.spent)
        return step.plan

    def record(self, outcomes: list[ChunkOutput]) -> list[Update]:
        """Take in the oldest step that has not been recorded."""
        self._pace.end()
        updates = []
        for (run, count), outcome in zip(self._launched.popleft(), outcomes, strict=True):
            run.in_flight -= count
            if run.ended:
                if not run.in_flight:
                    self._draining.remove(run)
                    self._vacate(run)
                continue
            update = run.sequence.confirm(outcome)
            computed = 0 if outcome.broken else min(outcome.computed, len(run.sequence.tokens))
            if computed // PAGE_SIZE > run.computed // PAGE_SIZE:
                for index in range(run.computed // PAGE_SIZE, computed // PAGE_SIZE):
                    self._pool.name(run.pages[index], run.sequence.page_name(index))
            run.computed = computed
            if update:
                updates.append(update)
                if update.finish:
                    self._end(run)
        return updates

    def _advance(self, run: Run, share: Share, step: _Step) -> bool:
        """Give the run its chunk of the step. False if it has to wait for pages."""
        if run.ended or (not run.begun and not self._reuse_prefix(run, step.claimed)):
            return True
        if (index := run.computed // PAGE_SIZE) < len(run.sequence.tokens) // PAGE_SIZE:
            step.claimed.add(run.sequence.page_name(index))
        if not (count := run.wanted):
            return True
        if count > 1:
            count = min(count, 1 + step.budget.left(run.computed))
        if not (chunk := self._chunk(run, count)):
            step.full, self._awaiting_drain = True, bool(self._draining)
            return False
        if count > 1:
            step.budget.spend(count - 1, run.computed)
        share.served += count / share.weight
        step.plan.append(chunk)
        step.runs.append((run, count))
        return True

    def _admit(self, share: Share, step: _Step) -> None:
        """Start the caller's first waiting sequence, if its tokens fit without preempting anyone."""
        if step.full or not step.budget.left() or not self._free_slots or self._pages_lacking(share) > 0:
            step.full = True
            return
        task_id, sequence = share.waiting.popitem(last=False)
        del self._waiting[task_id]
        run = self._running[task_id] = share.running[task_id] = Run(sequence, self._free_slots.pop())
        self._advance(run, share, step)

    def _pages_lacking(self, share: Share) -> int:
        """For the caller's first waiting sequence."""
        sequence = share.next
        shared = sum(self._pool.is_held(sequence.page_name(index)) for index in range(sequence.reusable_pages))
        headroom = len(self._running) // 4  # so that the others' next pages do not preempt it at once
        if len(share.running) < len(self._running):  # other callers' prompts may be half read
            headroom += sum(run.pages_to_come for run in self._reading)
        return pages_for(len(sequence.tokens)) - shared + headroom - self._pool.free

    def _make_room(self, share: Share) -> None:
        """For the caller's first waiting sequence."""
        while not self._will_fit(share) and (run := self._shares.yielding_to(share)):
            self._preempt(run)

    def _will_fit(self, share: Share) -> bool:
        """Once the steps in flight are back."""
        coming = sum(len(run.pages) for run in self._draining)
        return bool(self._free_slots or self._draining) and self._pages_lacking(share) <= coming

    def _reuse_prefix(self, run: Run, claimed: set[bytes]) -> bool:
        """Take what the cache has. False if the next page is worth waiting for."""
        while len(run.pages) < run.sequence.reusable_pages:
            name = run.sequence.page_name(len(run.pages))
            if (page := self._pool.share(name)) is None:
                return name not in claimed
            run.pages.append(page)
            run.computed += PAGE_SIZE
        return True

    def _chunk(self, run: Run, count: int) -> Chunk | None:
        held, planned = len(run.pages), run.computed + run.in_flight + count
        speculative = self._guessing and len(self._running) <= MAX_SPECULATING_SEQUENCES
        if run.begun and planned <= held * PAGE_SIZE and not speculative:  # as for most runs in most steps
            run.in_flight += count
            return Chunk(run.slot, count, [])
        missing = pages_for(planned) - held
        while missing > self._pool.free:
            if self._draining or (giver := self._shares.first_to_yield()) is run:
                return None
            self._preempt(giver)
        run.in_flight += count
        guesses = 0
        if speculative:
            guesses = max(0, min(MAX_DRAFT_TOKENS, run.sequence.limit - 1 - planned))
            if self._pool.free > missing + 2 * len(self._running):  # nobody is kept waiting for a guess's page
                missing = pages_for(planned + guesses) - held
        run.pages += [self._pool.take() for _ in range(missing)]
        (self._reading.add if run.pages_to_come else self._reading.discard)(run)
        if run.begun:
            return Chunk(run.slot, count, run.pages[held:], None, guesses)
        run.begun = True
        return Chunk(run.slot, count, list(run.pages), run.sequence.new_sequence(run.computed), guesses)

    def _preempt(self, run: Run) -> None:
        task = run.sequence.task
        waiting = self._shares.of(task).waiting
        self._waiting[task.id] = waiting[task.id] = run.sequence
        waiting.move_to_end(task.id, last=False)
        self._preemptions += 1
        self._end(run)

    def _end(self, run: Run) -> None:
        task = run.sequence.task
        del self._running[task.id], self._shares.of(task).running[task.id]
        self._shares.forget_if_idle(task)
        self._reading.discard(run)
        run.ended = True
        if run.in_flight:
            self._draining.add(run)
        else:
            self._vacate(run)

    def _vacate(self, run: Run) -> None:
        self._pool.release(run.pages)
        self._free_slots.append(run.slot)
