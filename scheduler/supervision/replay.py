"""The front's copy of every live task, from which a new engine carries on.

A task that was in the engine through two crashes without advancing is a suspect. Suspects go to the next engine one at
a time, each when the one before has advanced. A task that keeps crashing the engine while alone in it is given up.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable

from msgspec import structs

from heddle.scheduler.messages import Finish, Task, Update

Listener = Callable[[Update], None]

SUSPECT_STRIKES = 2
LONE_STRIKES = 3


class _Live:
    def __init__(self, task: Task, listener: Listener) -> None:
        self.task, self.listener = task, listener
        self.generated, self.logprobs_from = array("i"), task.logprobs_from
        self.strikes = self.lone_strikes = 0
        self.advanced = False  # in this engine
        self.paused = self.recalled = False  # the second while the engine has yet to answer a Pause

    def rest(self) -> Task:
        logprobs_from = self.task.prompt_length + len(self.generated) if self.generated else self.logprobs_from
        return structs.replace(
            self.task, tokens=self.task.tokens + self.generated.tobytes(), logprobs_from=logprobs_from
        )


class ReplayLog:
    def __init__(self) -> None:
        self._sent: dict[int, _Live] = {}
        self._held: OrderedDict[int, _Live] = OrderedDict()
        self._paused: dict[int, _Live] = {}
        self._on_trial: int | None = None
        self._callers: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._sent) + len(self._held) + len(self._paused)

    @property
    def paused(self) -> int:
        return len(self._paused)

    def count_of(self, caller: str) -> int:
        return self._callers[caller]

    @property
    def trying_a_suspect(self) -> bool:
        return self._on_trial in self._sent

    def add(self, task: Task, listener: Listener) -> None:
        self._held[task.id] = _Live(task, listener)
        self._callers[task.caller] += 1

    def remove(self, task_id: int) -> bool:
        """Whether the engine has to be told."""
        sent = self._sent.pop(task_id, None)
        if live := sent or self._held.pop(task_id, None) or self._paused.pop(task_id, None):
            self._callers[live.task.caller] -= 1
            if not self._callers[live.task.caller]:
                del self._callers[live.task.caller]
        return sent is not None

    def pause(self, task_id: int) -> bool:
        """Whether the engine has to be told."""
        if not (live := self._sent.get(task_id) or self._held.get(task_id)):
            return False
        tell = task_id in self._sent and not live.recalled
        live.paused = live.recalled = True
        return tell

    def resume(self, task_id: int) -> None:
        if task_id in self._paused:
            self._held[task_id] = self._paused.pop(task_id)
        if live := self._sent.get(task_id) or self._held.get(task_id):
            live.paused = False

    def due(self) -> list[Task]:
        """What a ready engine should be sent now."""
        tasks = []
        while self._held and not self.trying_a_suspect:
            task_id, live = self._held.popitem(last=False)
            if live.paused:
                self._paused[task_id] = live
                continue
            self._sent[task_id], live.advanced, live.recalled = live, False, False
            self._on_trial = task_id if live.strikes >= SUSPECT_STRIKES else None
            tasks.append(live.rest())
        return tasks

    def deliver(self, update: Update) -> None:
        if not (live := self._sent.get(update.id)):
            return
        if update.finish == "paused":
            self._held[update.id] = self._sent.pop(update.id)
            return
        live.generated.extend(update.tokens)
        live.logprobs_from += len(update.scores)
        live.advanced, live.strikes, live.lone_strikes = True, 0, 0
        if self._on_trial == update.id:
            self._on_trial = None
        if update.finish:
            self.remove(update.id)
        live.listener(update)

    def after_crash(self, slots: int) -> bool:
        """Take everything back, and say whether a task was given up. Only a caller's first `slots` can have run."""
        sent, seen = list(self._sent.values()), Counter[str]()
        for live in sent:
            seen[live.task.caller] += 1
            if seen[live.task.caller] <= slots and not live.advanced:
                live.strikes += 1
                live.lone_strikes += len(sent) == 1
        everything = [*sent, *self._held.values()]
        everything.sort(key=lambda live: (-live.strikes if live.strikes >= SUSPECT_STRIKES else 0, live.task.id))
        self._sent, self._held = {}, OrderedDict((live.task.id, live) for live in everything)
        self.fail("fatal", culprits := [live.task.id for live in sent if live.lone_strikes >= LONE_STRIKES])
        return bool(culprits)

    def fail(self, finish: Finish, ids: list[int] | None = None) -> None:
        """End tasks that no engine has: by default, all."""
        for task_id in list(self._held) if ids is None else ids:
            if live := self._held.get(task_id):
                self.remove(task_id)
                live.listener(Update(task_id, [], [], 0, 0, finish))
