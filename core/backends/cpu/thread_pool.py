"""The thread pool that replays a call table, without the GIL.

Each thread owns a contiguous range of an entry's tasks, so that it streams adjacent weights, and then steals the tasks
that others have left. Threads wait for work to be done and never for each other to arrive: one that is asleep, or has
lost its core, holds nobody up. A wait spins for microseconds, then yields the core, then sleeps.
"""

import threading

import numpy as np

from heddle.core.backends.cpu.call_table import ADDRESS, COUNT, ENTRY_WORDS, FIRST_ARGUMENT, MULTIPLIER
from heddle.core.backends.cpu.compiler import Ints, Kernel, inline, routine
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.primitives import (
    as_ints,
    atomic_add,
    atomic_load,
    call_kernel,
    pause,
    prefetch,
    prefetch_for_writing,
    sched_yield,
    usleep,
)

SPINS, YIELDS = 256, 4096  # attempts of each kind before a wait sleeps
NEIGHBOURS = 3  # threads that a follower may steal from; the leader steals from all
LINE_WORDS = 8  # int64 in a cache line: counters that different threads write lie this far apart
MAX_ENTRIES = 1024  # entries in one run

# The fields of the state that the threads share. OPEN is the number of the run that followers may join, or 0, and
# INSIDE counts the followers that have joined.
OPEN, INSIDE, PROGRESS, RUNS, TABLE, ENTRIES, COUNTERS = (LINE_WORDS * line for line in range(7))


@inline
def wait(attempt: int) -> None:
    """Back off, for longer as the attempts add up."""
    if attempt < SPINS:
        pause()
    elif attempt < SPINS + YIELDS:
        sched_yield()
    else:
        usleep(50)


@routine
def _replay(state: Ints, thread: int, threads: int) -> None:
    """Run this thread's tasks of each entry, steal others, and wait for the entry to be done."""
    for index in range(state[ENTRIES]):
        entry = as_ints(state[TABLE]) + index * ENTRY_WORDS
        tasks = as_ints(entry[COUNT])[0] * entry[MULTIPLIER]
        # An entry's counters: the tasks that are done, and then for each owner the tasks that have been claimed.
        done = state + (COUNTERS + index * (threads + 1) * LINE_WORDS)
        # The weights have pushed the next entry out of the caches, and the leader has last written its counters.
        for word in range(ENTRY_WORDS, 2 * ENTRY_WORDS + LINE_WORDS, LINE_WORDS):
            prefetch(entry + word)
        prefetch_for_writing(done + (threads + 2 + thread) * LINE_WORDS)
        for distance in range(threads if thread == 0 else min(threads, 1 + NEIGHBOURS)):
            owner = (thread + distance) % threads
            first, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            claimed = done + (1 + owner) * LINE_WORDS
            finished = 0
            while first + atomic_load(claimed) < end:
                task = first + atomic_add(claimed, 1)
                if task >= end:
                    break
                call_kernel(entry[ADDRESS], task, thread, entry + FIRST_ARGUMENT)
                finished += 1
                if thread == 0:
                    state[PROGRESS] += 1
            if finished and atomic_add(done, finished) + finished == tasks:
                break
        attempt = 0
        while atomic_load(done) < tasks:
            wait(attempt)
            attempt += 1


@inline
def _lead(state: Ints, thread: int, threads: int) -> None:
    """Open a run, take part in it, and wait until the followers have left it."""
    for line in range(state[ENTRIES] * (threads + 1)):
        state[COUNTERS + line * LINE_WORDS] = 0
    state[RUNS] += 1
    atomic_add(state + OPEN, state[RUNS])
    _replay(state, thread, threads)
    atomic_add(state + OPEN, -state[RUNS])
    attempt = 0
    while atomic_load(state + INSIDE):
        wait(attempt)
        attempt += 1


@inline
def _join_runs(state: Ints, thread: int, threads: int) -> None:
    """Join each run that opens, and return when none has for a while."""
    last_run = 0
    attempt = 0
    while attempt < SPINS + YIELDS:
        run = atomic_load(state + OPEN)
        if run and run != last_run:
            atomic_add(state + INSIDE, 1)
            if atomic_load(state + OPEN) == run:  # else the leader has left, and may be rewriting the state
                _replay(state, thread, threads)
            atomic_add(state + INSIDE, -1)
            last_run = run
            attempt = 0
        wait(attempt)
        attempt += 1


@Kernel
def _work(state: Ints, thread: int, threads: int) -> None:
    if thread == 0:
        _lead(state, thread, threads)
    else:
        _join_runs(state, thread, threads)


class ThreadPool:
    """The thread that calls `run` is the leader, and the pool's own threads are followers."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._state = Arena(huge_pages=False).zeros((COUNTERS + MAX_ENTRIES * (threads + 1) * LINE_WORDS,), np.int64)
        self._work = _work.compiled.ctypes  # ctypes lets go of the GIL for the call
        self._pointer = self._state.ctypes.data_as(self._work.argtypes[0])
        self._wakeups = [threading.Event() for _ in range(1, threads)]
        for thread, wakeup in enumerate(self._wakeups, 1):
            threading.Thread(target=self._follow, args=(thread, wakeup), name=f"pool-{thread}", daemon=True).start()

    def run(self, entries: np.ndarray) -> None:
        for wakeup in self._wakeups:
            if not wakeup.is_set():
                wakeup.set()
        for first in range(0, len(entries), MAX_ENTRIES):
            part = entries[first : first + MAX_ENTRIES]
            self._state[TABLE] = part.ctypes.data
            self._state[ENTRIES] = len(part)
            self._work(self._pointer, 0, self.threads)

    def progress(self) -> int:
        return int(self._state[PROGRESS])

    def _follow(self, thread: int, wakeup: threading.Event) -> None:
        while wakeup.wait():
            wakeup.clear()
            self._work(self._pointer, thread, self.threads)
