"""The threads that replay a table, without the GIL.

Each thread owns a run of an entry's tasks, so it streams neighbouring weights, and then takes what others have left.
Threads wait for work to be done and never for each other to arrive: one that is asleep, or has lost its core, holds
nobody up. A wait spins for microseconds, then yields the core, then sleeps.
"""

import threading

import numpy as np

from heddle.core.backends.cpu.call_table import ADDRESS, COUNT, ENTRY, FIRST_ARGUMENT, MULTIPLIER
from heddle.core.backends.cpu.compiler import Ints, Kernel, inline, routine
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.primitives import (
    as_ints,
    atomic_add,
    atomic_load,
    call_kernel,
    pause,
    sched_yield,
    usleep,
)

SPINS, YIELDS = 256, 4096
NEIGHBOURS = 3  # whose tasks a follower may take; the leader takes anyone's
WORDS = 8  # in a cache line: counters that different threads write lie this far apart
MAX_ENTRIES = 1024  # in one run

# The board, which the threads share. OPEN is the number of the run that followers may join, or 0.
OPEN, INSIDE, PROGRESS, RUNS, TABLE, ENTRIES, COUNTERS = (WORDS * line for line in range(7))


@inline
def wait(turn: int) -> None:
    if turn < SPINS:
        pause()
    elif turn < SPINS + YIELDS:
        sched_yield()
    else:
        usleep(50)


@routine
def _replay(board: Ints, thread: int, threads: int) -> None:
    for index in range(board[ENTRIES]):
        entry = as_ints(board[TABLE]) + index * ENTRY
        tasks = as_ints(entry[COUNT])[0] * entry[MULTIPLIER]
        done = board + (COUNTERS + index * (threads + 1) * WORDS)  # then each owner's count of claimed tasks
        for turn in range(threads if thread == 0 else min(threads, 1 + NEIGHBOURS)):
            owner = (thread + turn) % threads
            first, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            claimed, finished = done + (1 + owner) * WORDS, 0
            while first + atomic_load(claimed) < end:
                task = first + atomic_add(claimed, 1)
                if task >= end:
                    break
                call_kernel(entry[ADDRESS], task, thread, entry + FIRST_ARGUMENT)
                finished += 1
                if thread == 0:
                    board[PROGRESS] += 1
            if finished and atomic_add(done, finished) + finished == tasks:
                break
        turn = 0
        while atomic_load(done) < tasks:
            wait(turn)
            turn += 1


@Kernel
def _work(board: Ints, thread: int, threads: int) -> None:
    """Thread 0 leads one run. The others join each run that opens, and return when none has for a while."""
    turn = 0
    if thread == 0:
        for line in range(board[ENTRIES] * (threads + 1)):
            board[COUNTERS + line * WORDS] = 0
        board[RUNS] += 1
        atomic_add(board + OPEN, board[RUNS])
        _replay(board, thread, threads)
        atomic_add(board + OPEN, -board[RUNS])
        while atomic_load(board + INSIDE):
            wait(turn)
            turn += 1
        return
    last = 0
    while turn < SPINS + YIELDS:
        run = atomic_load(board + OPEN)
        if run and run != last:
            atomic_add(board + INSIDE, 1)
            if atomic_load(board + OPEN) == run:  # else the leader has left, and may be rewriting the board
                _replay(board, thread, threads)
            atomic_add(board + INSIDE, -1)
            last, turn = run, 0
        wait(turn)
        turn += 1


class Team:
    """The thread that calls `run` is the leader."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = Arena(huge_pages=False).zeros((COUNTERS + MAX_ENTRIES * (threads + 1) * WORDS,), np.int64)
        self._work = _work.compiled.ctypes  # ctypes lets go of the GIL for the call
        self._pointer = self._board.ctypes.data_as(self._work.argtypes[0])
        self._alarms = [threading.Event() for _ in range(1, threads)]
        for thread, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._follow, args=(thread, alarm), name=f"team-{thread}", daemon=True).start()

    def run(self, entries: np.ndarray) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        for first in range(0, len(entries), MAX_ENTRIES):
            part = entries[first : first + MAX_ENTRIES]
            self._board[TABLE], self._board[ENTRIES] = part.ctypes.data, len(part)
            self._work(self._pointer, 0, self.threads)

    def progress(self) -> int:
        return int(self._board[PROGRESS])

    def _follow(self, thread: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            self._work(self._pointer, thread, self.threads)
