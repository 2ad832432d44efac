"""Passes activations between the ranks of one host through shared memory, without leaving the table.

An exchange is three entries: each rank posts its rows, waits until all have, and reads. The memory has two sides, used
in turn, so no rank can overwrite what a slower one is still reading.
"""

import mmap
import os

import numpy as np

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, inline
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.primitives import as_floats, atomic_add, atomic_load
from heddle.core.backends.cpu.thread_pool import WORDS, wait
from heddle.core.backends.cpu.vectors import LANES, lane_numbers, load, store, where

# The memory starts with a cache line for each rank, which counts its exchanges. The two sides follow.


def map_memory(descriptor: int, ranks: int, side_words: int) -> np.ndarray:
    size = 8 * WORDS * ranks + 2 * 4 * side_words
    os.ftruncate(descriptor, size)
    return np.frombuffer(mmap.mmap(descriptor, size), np.int64)


@inline
def _side(memory: Ints, ranks: int, side_words: int, exchange: int) -> Floats:
    return as_floats(memory + ranks * WORDS) + exchange % 2 * side_words


@Kernel
def post(
    row: int,
    thread: int,
    memory: Ints,
    rank: int,
    ranks: int,
    side_words: int,
    x: Floats,
    width: int,
    start: int,
    stride: int,
) -> None:
    """Row `row` goes `start + row * stride` words into the side."""
    source, out = x + row * row_words(width), _side(memory, ranks, side_words, memory[rank * WORDS] + 1) + start
    for i in range(width):
        out[row * stride + i] = source[i]


@Kernel
def meet(task: int, thread: int, memory: Ints, rank: int, ranks: int) -> None:
    """If a rank has died this waits until the supervisor ends the rest, and the progress counter stands still."""
    exchange, turn = atomic_add(memory + rank * WORDS, 1) + 1, 0
    for other in range(ranks):
        while atomic_load(memory + other * WORDS) < exchange:
            wait(turn)
            turn += 1


@Kernel
def add_up(
    row: int, thread: int, memory: Ints, rank: int, ranks: int, side_words: int, out: Floats, width: int, terms: int
) -> None:
    """Sums the first `terms` of the rows that lie side by side in a row of the side, in order."""
    stride = row_words(width)
    source = _side(memory, ranks, side_words, memory[rank * WORDS]) + row * terms * stride
    for i in range(0, width, LANES):
        total = load(source + i)
        for term in range(1, terms):
            total += load(source + (term * stride + i))
        store(out + (row * stride + i), where(lane_numbers() + i < width, total, 0.0))
