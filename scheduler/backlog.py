"""The front's copy of every live task, from which a new engine carries on.

A task that was in the engine through two crashes without advancing is a suspect. Suspects go to the next engine one at
a time, each when the one before has advanced. A task that keeps crashing the engine while alone in it is given up.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable

from msgspec import structs

from heddle.scheduler.messages import Finish, Task, Update

Listener = Callable[[Update], None]

SUSPECT_STRIKES = 2
LONE_STRIKES = 3


class _Live:
    def __init__(self, task: Task, listener: Listener) -> None:
        self.task, self.listener = task, listener
        self.generated, self.scored = array("i"), task.scored
        self.strikes = self.lone_strikes = 0
        self.advanced = False  # in this engine

    def rest(self) -> Task:
        scored = self.task.prompt_length + len(self.generated) if self.generated else self.scored
        return structs.replace(self.task, tokens=self.task.tokens + self.generated.tobytes(), scored=scored)


class Backlog:
    def __init__(self) -> None:
        self._sent: dict[int, _Live] = {}
        self._held: OrderedDict[int, _Live] = OrderedDict()
        self._on_trial: int | None = None

    def __len__(self) -> int:
        return len(self._sent) + len(self._held)

    @property
    def trying_a_suspect(self) -> bool:
        return self._on_trial in self._sent

    def add(self, task: Task, listener: Listener) -> None:
        self._held[task.id] = _Live(task, listener)

    def remove(self, task_id: int) -> bool:
        """Whether the engine has to be told."""
        self._held.pop(task_id, None)
        return self._sent.pop(task_id, None) is not None

    def due(self) -> list[Task]:
        """What a ready engine should be sent now."""
        tasks = []
        while self._held and not self.trying_a_suspect:
            task_id, live = self._held.popitem(last=False)
            self._sent[task_id], live.advanced = live, False
            self._on_trial = task_id if live.strikes >= SUSPECT_STRIKES else None
            tasks.append(live.rest())
        return tasks

    def deliver(self, update: Update) -> None:
        if not (live := self._sent.get(update.id)):
            return
        live.generated.extend(update.tokens)
        live.scored += len(update.scores)
        live.advanced, live.strikes, live.lone_strikes = True, 0, 0
        if self._on_trial == update.id:
            self._on_trial = None
        if update.finish:
            del self._sent[update.id]
        live.listener(update)

    def after_crash(self, slots: int) -> bool:
        """Take everything back, and say whether a task was given up. Only the first `slots` can have been running."""
        sent = list(self._sent.values())
        for live in sent[:slots]:
            live.strikes += not live.advanced
            live.lone_strikes += not live.advanced and len(sent) == 1
        everything = [*sent, *self._held.values()]
        everything.sort(key=lambda live: (-live.strikes if live.strikes >= SUSPECT_STRIKES else 0, live.task.id))
        self._sent, self._held = {}, OrderedDict((live.task.id, live) for live in everything)
        self.fail("fatal", culprits := [live.task.id for live in sent if live.lone_strikes >= LONE_STRIKES])
        return bool(culprits)

    def fail(self, finish: Finish, ids: list[int] | None = None) -> None:
        """End tasks that no engine has: by default, all."""
        for task_id in list(self._held) if ids is None else ids:
            if live := self._held.pop(task_id, None):
                live.listener(Update(task_id, [], [], 0, 0, finish))
