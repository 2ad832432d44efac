"""Decides what each step computes.

There are no phases. Each running sequence gets one position, and a budget of further positions goes to those with
tokens left to read, oldest first. When pages run out, the youngest sequence gives up its own and is recomputed later.
"""

from collections import OrderedDict, deque

from heddle.core.plan import PAGE, Chunk, Outcome, Plan, pages_for
from heddle.scheduler.messages import Stats, Task, Update
from heddle.scheduler.pages import PagePool
from heddle.scheduler.sequence import Run, Sequence


class Scheduler:
    def __init__(self, pages: int, slots: int, step_tokens: int) -> None:
        self._pool, self._step_tokens = PagePool(pages), step_tokens
        self._free_slots = list(reversed(range(slots)))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Run] = {}  # oldest first
        self._launched: deque[list[tuple[Run, int]]] = deque()
        self._draining = 0  # runs that have ended, but whose pages a step in flight still writes

    @property
    def stats(self) -> Stats:
        return Stats(len(self._running), len(self._waiting), self._pool.size - self._pool.free)

    @property
    def steps_in_flight(self) -> int:
        return len(self._launched)

    def add(self, task: Task) -> None:
        """The task has to fit the cache by itself."""
        self._waiting[task.id] = Sequence(task)

    def cancel(self, task_id: int) -> None:
        self._waiting.pop(task_id, None)
        if run := self._running.get(task_id):
            self._end(run)

    def plan(self) -> Plan:
        """The next step, which may be planned before earlier ones are recorded. An empty one needs no recording."""
        plan: Plan = []
        launched: list[tuple[Run, int]] = []
        claimed: set[bytes] = set()  # pages that an older sequence is about to compute
        budget, runs = self._step_tokens, deque(self._running.values())
        while run := runs.popleft() if runs else self._admit() if budget else None:
            if run.ended or (not run.begun and not self._reuse_prefix(run, claimed)):
                continue
            if (index := run.computed // PAGE) < len(run.sequence.tokens) // PAGE:
                claimed.add(run.sequence.page_name(index))
            if not (count := min(run.wanted, 1 + budget)):
                continue
            if not (chunk := self._chunk(run, count)):
                break  # nothing younger may take the pages that this one waits for
            budget -= count - 1
            plan.append(chunk)
            launched.append((run, count))
        if plan:
            self._launched.append(launched)
        return plan

    def record(self, outcomes: list[Outcome]) -> list[Update]:
        """Take in the oldest step that has not been recorded."""
        updates = []
        for (run, count), outcome in zip(self._launched.popleft(), outcomes, strict=True):
            run.in_flight -= count
            if run.ended:
                if not run.in_flight:
                    self._draining -= 1
                    self._vacate(run)
                continue
            update = run.sequence.confirm(outcome)
            computed = 0 if outcome.broken else min(outcome.computed, len(run.sequence.tokens))
            for index in range(run.computed // PAGE, computed // PAGE):
                self._pool.name(run.pages[index], run.sequence.page_name(index))
            run.computed = computed
            if update:
                updates.append(update)
                if update.finish:
                    self._end(run)
        return updates

    def _admit(self) -> Run | None:
        """Start the first waiting sequence, if its tokens fit without preempting anyone."""
        if not self._waiting or not self._free_slots:
            return None
        sequence = next(iter(self._waiting.values()))
        shared = sum(self._pool.is_held(sequence.page_name(index)) for index in range(sequence.reusable_pages))
        headroom = len(self._running) // 4  # so that the others' next pages do not preempt it at once
        if pages_for(len(sequence.tokens)) - shared + headroom > self._pool.free:
            return None
        del self._waiting[sequence.task.id]
        run = self._running[sequence.task.id] = Run(sequence, self._free_slots.pop())
        return run

    def _reuse_prefix(self, run: Run, claimed: set[bytes]) -> bool:
        """Take what the cache has. False if the next page is worth waiting for."""
        while len(run.pages) < run.sequence.reusable_pages:
            name = run.sequence.page_name(len(run.pages))
            if (page := self._pool.share(name)) is None:
                return name not in claimed
            run.pages.append(page)
            run.computed += PAGE
        return True

    def _chunk(self, run: Run, count: int) -> Chunk | None:
        held = len(run.pages)
        missing = pages_for(run.computed + run.in_flight + count) - held
        while missing > self._pool.free:
            youngest = next(reversed(self._running.values()))
            if self._draining or youngest is run:
                return None
            self._end(youngest)
            self._waiting[youngest.sequence.task.id] = youngest.sequence
            self._waiting.move_to_end(youngest.sequence.task.id, last=False)
        run.pages += [self._pool.take() for _ in range(missing)]
        run.in_flight += count
        if run.begun:
            return Chunk(run.slot, count, run.pages[held:])
        run.begun = True
        return Chunk(run.slot, count, list(run.pages), run.sequence.seat(run.computed))

    def _end(self, run: Run) -> None:
        del self._running[run.sequence.task.id]
        run.ended = True
        if run.in_flight:
            self._draining += 1
        else:
            self._vacate(run)

    def _vacate(self, run: Run) -> None:
        self._pool.release(run.pages)
        self._free_slots.append(run.slot)
