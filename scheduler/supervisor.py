"""The front's side of an engine: starts its process, passes it tasks, and watches that it lives."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from heddle.core.errors import StartError
from heddle.core.setup import Setup
from heddle.scheduler import messages
from heddle.scheduler.messages import HEADER, PULSE_SECONDS, Report, Task, Update

STALLED_SECONDS = 4  # without progress, after which the engine counts as unhealthy
HUNG_SECONDS = 60  # after which it is given up

Listener = Callable[[Update], None]


class Supervisor:
    def __init__(self) -> None:
        """Starts the process at once, so that its imports overlap with whatever the caller does before `load`."""
        self._channel, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "heddle.scheduler.engine", str(theirs.fileno())]
            # In a group of its own, so that Ctrl-C reaches only the front.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )
        self._listeners: dict[int, Listener] = {}
        self._progress = 0
        self._still = 0.0  # seconds since the engine last advanced
        self._ready = False
        self.stats = messages.Stats()

    @property
    def healthy(self) -> bool:
        return self._ready and self._still < STALLED_SECONDS

    @property
    def live_tasks(self) -> int:
        return len(self._listeners)

    async def load(self, setup: Setup, on_progress: Callable[[str, float], None]) -> messages.Ready:
        self._reader, self._writer = await asyncio.open_connection(sock=self._channel)
        self._send([messages.Load(setup)])
        while True:
            match await self._receive():
                case messages.Loading(stage, share):
                    on_progress(stage, share)
                case messages.Refused(reason):
                    raise StartError(reason)
                case messages.Ready() as ready:
                    self._ready = True
                    return ready

    def submit(self, tasks: list[tuple[Task, Listener]]) -> None:
        """Each listener hears of its task until that finishes or is cancelled."""
        self._listeners.update((task.id, listener) for task, listener in tasks)
        self._send([task for task, _ in tasks])

    def cancel(self, ids: list[int]) -> None:
        if live := [task_id for task_id in ids if self._listeners.pop(task_id, None)]:
            self._send([messages.Cancel(task_id) for task_id in live])

    async def relay(self) -> NoReturn:
        """Hand out the engine's updates. Raises when the engine is lost."""
        watch = asyncio.create_task(self._watch())
        try:
            while True:
                match await self._receive():
                    case messages.Pulse(progress) if progress != self._progress:
                        self._progress, self._still = progress, 0
                    case messages.Step(updates, stats):
                        self.stats, self._still = stats, 0
                        for update in updates:
                            self._deliver(update)
        finally:
            watch.cancel()

    def stop(self) -> None:
        self._ready = False
        self._process.kill()
        self._process.wait()

    def _deliver(self, update: Update) -> None:
        if listener := self._listeners.get(update.id):
            if update.finish:
                del self._listeners[update.id]
            listener(update)

    def _send(self, orders: list[messages.Order]) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.frame(orders))

    async def _receive(self) -> Report:
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER))
            return messages.decode_report(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._ready = False
            code = await asyncio.to_thread(self._process.wait)
        if self._still >= HUNG_SECONDS:
            raise StartError(f"The engine made no progress for {HUNG_SECONDS} seconds.")
        if code == -signal.SIGKILL:
            raise StartError("The engine was killed, perhaps for want of memory: try a lower --cache-memory.")
        raise StartError(f"The engine ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}.")

    async def _watch(self) -> None:
        """Counts its own ticks and not the clock's, so that pausing the whole server does not look like a hang."""
        while self._still < HUNG_SECONDS:
            await asyncio.sleep(PULSE_SECONDS)
            self._still += PULSE_SECONDS
        self._process.kill()
