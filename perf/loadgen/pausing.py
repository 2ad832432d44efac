"""Pauses the idle servers of a race, so that they take no CPU time from the one that is measured."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil


def check_pausable(pid: int) -> None:
    """Raises a ValueError if the process cannot be paused, with the reason."""
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        raise ValueError(f"process {pid} cannot be paused: {error}.") from None
    if pid in (os.getpid(), *(parent.pid for parent in psutil.Process().parents())):
        raise ValueError(f"process {pid} runs this command, which would pause itself. Give the server's own.")


class Pauser:
    def __init__(self, pids: list[int]) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]  # a Process knows when its id has been reused
        self._paused: list[psutil.Process] = []

    def pause_all_but(self, pid: int | None) -> None:
        """Process trees are listed anew each time, since servers start and end workers."""
        spared = [process for root in self._roots if root.pid == pid for process in _tree(root)]
        for process in [process for root in self._roots for process in _tree(root)]:
            if process not in spared and process not in self._paused:
                self._paused.append(process)  # before suspending it, so that an interruption cannot lose it
                with suppress(psutil.Error):
                    process.suspend()
        self._resume(spared)

    def resume_all(self) -> None:
        self._resume(list(self._paused))

    def _resume(self, processes: list[psutil.Process]) -> None:
        for process in reversed(processes):  # children first, so that no parent takes them for hung
            if process in self._paused:
                with suppress(psutil.Error):
                    process.resume()
                self._paused.remove(process)


@contextmanager
def pausing(pids: list[int]) -> Iterator[Pauser]:
    """Resumes every process on exit. Until then, the signals that would skip that cleanup act as Ctrl-C does."""
    pauser = Pauser(pids)
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if pids and signal.getsignal(number) == signal.SIG_DFL:
                previous = signal.signal(number, _interrupt)
                stack.callback(signal.signal, number, previous)
        stack.callback(pauser.resume_all)
        yield pauser


def _interrupt(*_signal: object) -> None:
    handler = signal.getsignal(signal.SIGINT)  # the event loop's, which cancels its work in good order
    if not callable(handler):
        handler = signal.default_int_handler
    handler(signal.SIGINT, None)


def _tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return []
