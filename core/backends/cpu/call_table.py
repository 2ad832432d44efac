"""A table of kernel calls: recorded once, replayed for every step.

An entry is a row of int64: a kernel's address, where to read its count of work, a multiplier, and its arguments. The
kernel is called as `kernel(task, thread, *arguments)` for each task below count * multiplier, in any order and on any
thread. All tasks of one entry end before the next entry begins.
"""

from collections.abc import Callable, Hashable

import numpy as np

from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.primitives import ARGUMENTS

ADDRESS, COUNT, MULTIPLIER, FIRST_ARGUMENT = range(4)
ENTRY_WORDS = FIRST_ARGUMENT + ARGUMENTS
ONCE = np.ones(1, np.int64)  # the count of an entry that has a single task


def floats(*numbers: float) -> np.ndarray:
    """An entry holds only integers and pointers, so floats are passed in an array."""
    return np.array(numbers, np.float32)


class CallTable:
    def __init__(self) -> None:
        self._segments: list[tuple[np.ndarray, Callable[[], object]]] = []
        self._entries: list[list[int]] = []
        self._arrays: list[np.ndarray] = []  # kept alive here, since an entry holds only their addresses
        self._used = set[Hashable]()

    def add(self, kernel: Kernel, count: np.ndarray, multiplier: int, *arguments: np.ndarray | int | None) -> None:
        """`count[0]` is read at each replay. An array is passed as a pointer, and None as a null one."""
        entry = [kernel.compiled.address, *map(self.word, (count, multiplier, *arguments))]
        self._entries.append(entry + [0] * (ENTRY_WORDS - len(entry)))

    def first_use(self, result: Hashable) -> bool:
        """Whether the call that makes a result which all layers share has yet to be added. It is true once."""
        is_first = result not in self._used
        self._used.add(result)
        return is_first

    def cut(self, callback: Callable[[], object] = lambda: None) -> None:
        """End a segment. After each replay of the segment, Python steps in and calls `callback`."""
        self._segments.append((np.array(self._entries, np.int64).reshape(-1, ENTRY_WORDS), callback))
        self._entries = []

    def replay(self, run: Callable[[np.ndarray], None]) -> None:
        if self._entries:
            self.cut()
        for entries, callback in self._segments:
            run(entries)
            callback()

    def word(self, argument: np.ndarray | int | None) -> int:
        """An argument as a kernel gets it. An array lives for as long as the table does."""
        if isinstance(argument, np.ndarray):
            self._arrays.append(argument)
            return argument.ctypes.data
        return argument or 0
