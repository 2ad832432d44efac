"""The front's side of an engine: starts the ranks, passes on tasks, and restarts the ranks when one dies or hangs."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec.structs import replace

from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError
from heddle.scheduler.messages import Cancel, Loading, Pause, Ready, Report, Stats, StepOutput, Task
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.connection import ABSENT_SECONDS
from heddle.scheduler.multihost.leader import Leader
from heddle.scheduler.supervision.replay import Listener, ReplayLog
from heddle.scheduler.supervision.watchdog import Watchdog

STALLED_SECONDS = 4  # without progress, after which the engine counts as unhealthy
STRANDED_SECONDS = 10  # that tasks wait for a missing host
MAX_FRUITLESS = 10  # lives in a row that end without a token or a culprit; finding one takes up to six
FRUITFUL_SECONDS = 600  # of life, which count as much as a token

log = logging.getLogger("heddle")


class Supervisor:
    def __init__(self, cluster: Cluster, hang_seconds: float) -> None:
        """Starts this host's processes at once."""
        self.cluster, self.stats = cluster, Stats()
        self.restarts = self.preemptions = 0
        self.stranded = False  # a host has been missing for too long
        self._hang_seconds, self._hosts, self._backlog = hang_seconds, Leader(cluster, hang_seconds), ReplayLog()
        self._life = Watchdog(cluster, self._hosts, hang_seconds)
        self._first_ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self._causes: list[str] = []  # of the fruitless lives
        self._task: asyncio.Task[NoReturn] | None = None

    async def __aenter__(self) -> "Supervisor":
        await self._hosts.open()
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._task:
            self._task.cancel()
        await self._life.crew.dismiss()
        await self._hosts.close(None if error is None else str(error))

    @property
    def failure(self) -> "asyncio.Task[NoReturn]":
        """Ends with a StartError when restarting is of no more use."""
        assert self._task
        return self._task

    @property
    def healthy(self) -> bool:
        return self._life.is_ready and self._life.still < STALLED_SECONDS and not self._backlog.trying_a_suspect

    @property
    def live_tasks(self) -> int:
        return len(self._backlog)

    @property
    def paused_tasks(self) -> int:
        return self._backlog.paused

    def live_tasks_of(self, caller: str) -> int:
        return self._backlog.count_of(caller)

    async def load(self, worker_config: WorkerConfig, on_progress: Callable[[str, float], None]) -> Ready:
        self._on_progress = on_progress
        self._task = asyncio.create_task(self._supervise(worker_config))
        either: list[asyncio.Future[Any]] = [self._task, self._first_ready]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in either if future.done()).result()

    def submit(self, tasks: list[tuple[Task, Listener]]) -> None:
        """Each listener hears of its task, through any restarts, until that finishes or is cancelled."""
        for task, listener in tasks:
            self._backlog.add(task, listener)
        self._send_due()

    def cancel(self, ids: list[int]) -> None:
        self._life.crew.send([Cancel(task_id) for task_id in ids if self._backlog.remove(task_id)])
        self._send_due()

    def pause(self, ids: list[int]) -> None:
        """The tasks give up their slots and pages. Tokens that are on their way still arrive."""
        self._life.crew.send([Pause(task_id) for task_id in ids if self._backlog.pause(task_id)])

    def resume(self, ids: list[int]) -> None:
        for task_id in ids:
            self._backlog.resume(task_id)
        self._send_due()

    async def _supervise(self, worker_config: WorkerConfig) -> NoReturn:
        await self._hosts.gather(worker_config, self._on_progress)
        while True:
            born = time.monotonic()
            lost = await self._life.run(worker_config, self._hear)
            if lost.final or not self._first_ready.done():
                raise StartError(lost.reason)
            explained = self._backlog.after_crash(worker_config.max_running)
            if explained or time.monotonic() - born > FRUITFUL_SECONDS:
                self._causes.clear()
            self._causes.append(lost.reason)
            if len(self._causes) >= MAX_FRUITLESS:
                raise StartError(f"The engine failed {MAX_FRUITLESS} times in a row. The first time: {self._causes[0]}")
            log.warning("%s Restarting, with %d choices to carry on", lost.reason, len(self._backlog))
            self.stats = Stats(waiting=len(self._backlog) - self._backlog.paused)
            self.restarts += 1
            self._hosts.halt()
            await self._life.crew.dismiss()
            self._life = Watchdog(self.cluster, self._hosts, self._hang_seconds)
            await self._await_hosts()
            worker_config = replace(
                worker_config, max_context=self._first_ready.result().context
            )  # live tasks rely on it

    async def _await_hosts(self) -> None:
        if not await self._hosts.all_present(STRANDED_SECONDS):
            log.warning("Host %d cannot be reached: requests fail until it is back", self._hosts.missing[0])
            self.stranded = True
            self._backlog.fail("stranded")
            if not await self._hosts.all_present(ABSENT_SECONDS):
                raise StartError(f"Host {self._hosts.missing[0]} has been out of reach for {ABSENT_SECONDS} seconds.")
            self.stranded = False

    def _hear(self, _rank: int, report: Report) -> None:
        match report:
            case Loading(stage, share) if not self._first_ready.done():
                self._on_progress(stage, share)
            case Ready() if not self._first_ready.done():
                self._first_ready.set_result(report)
            case Ready():
                log.info("The engine is back")
            case StepOutput(updates, stats):
                self.preemptions += stats.preemptions - self.stats.preemptions
                self.stats = stats
                for update in updates:
                    self._causes.clear()
                    self._backlog.deliver(update)
        self._send_due()

    def _send_due(self) -> None:
        if self._life.is_ready:
            self._life.crew.send(list(self._backlog.due()))
