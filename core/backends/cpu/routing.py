"""Kernels for products in which each row picks its own matrices from a stack: experts, and adapters.

The rows are copied out in the order of their matrices, so that each matrix is read once. The results are added back.
"""

import math

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel
from heddle.core.backends.cpu.linear import GROUP_ROWS, GROUP_WORDS, row_words
from heddle.core.backends.cpu.vectors import LANES, load, multiply_add, splat, store


@Kernel
def choose(
    row: int, thread: int, x: Floats, count: int, chosen: int, normalized: int, choices: Ints, shares: Floats
) -> None:
    """The likeliest experts, and their probabilities. It overwrites their scores."""
    scores, own, top, mass, taken = x + row * row_words(count), row * chosen, float32(-np.inf), float32(0), float32(0)
    for expert in range(count):
        top = max(top, scores[expert])
    for expert in range(count):
        scores[expert] = math.exp(scores[expert] - top)
        mass += scores[expert]
    for turn in range(own, own + chosen):
        best = 0
        for expert in range(count):
            if scores[expert] > scores[best]:
                best = expert
        choices[turn], shares[turn], scores[best] = best, scores[best], -1
        taken += shares[turn]
    for turn in range(own, own + chosen):
        shares[turn] /= taken if normalized else mass


@Kernel
def sort(
    task: int,
    thread: int,
    rows: Ints,
    chosen: int,
    choices: Ints,
    matrices: int,
    tally: Ints,
    counts: Ints,
    sources: Ints,
    places: Ints,
) -> None:
    """A choice of -1 is no matrix, and gets the place -1."""
    for matrix in range(matrices):
        tally[matrix] = 0
    for turn in range(rows[0] * chosen):
        if choices[turn] >= 0:
            tally[choices[turn]] += 1
    counts[0] = counts[1] = 0
    for matrix in range(matrices):
        first, end = counts[0], counts[0] + tally[matrix]
        for start in range(first, end, GROUP_ROWS):
            group = counts + (2 + GROUP_WORDS * counts[1])
            group[0], group[1], group[2] = start, min(start + GROUP_ROWS, end), matrix
            counts[1] += 1
        tally[matrix], counts[0] = first, end
    for turn in range(rows[0] * chosen):
        places[turn] = -1
        if choices[turn] >= 0:
            places[turn], sources[tally[choices[turn]]] = tally[choices[turn]], turn // chosen
            tally[choices[turn]] += 1


@Kernel
def combine(
    row: int,
    thread: int,
    chosen: int,
    places: Ints,
    shares: Floats,
    results: Floats,
    width: int,
    adds: int,
    out: Floats,
) -> None:
    stride, own = row_words(width), out + row * row_words(width)
    for turn in range(row * chosen, (row + 1) * chosen):
        if places[turn] >= 0:
            result, fresh = results + places[turn] * stride, not adds and turn == row * chosen
            for i in range(0, width, LANES):
                store(own + i, multiply_add(load(result + i), shares[turn], splat(0.0) if fresh else load(own + i)))
