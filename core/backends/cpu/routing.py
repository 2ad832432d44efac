"""Kernels for matmuls in which each row chooses its own matrices from a stack: MoE experts, and LoRA adapters.

The rows are copied out in the order of their matrices, so that each matrix is read once. The results are added back.
`Routes` in `buffers.py` describes the arrays.
"""

import math

import numpy as np
from numba import float32

from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel
from heddle.core.backends.cpu.linear import GROUP_ROWS, GROUP_WORDS, row_words
from heddle.core.backends.cpu.vectors import LANES, load, multiply_add, splat, store


@Kernel
def select_experts(
    row: int, thread: int, x: Floats, experts: int, top_k: int, normalized: int, choices: Ints, weights: Floats
) -> None:
    """A row's top-k experts, and their probabilities as routing weights. It overwrites the router's scores."""
    scores = x + row * row_words(experts)
    first = row * top_k
    maximum = float32(-np.inf)
    total = float32(0)
    chosen_total = float32(0)
    for expert in range(experts):
        maximum = max(maximum, scores[expert])
    for expert in range(experts):
        scores[expert] = math.exp(scores[expert] - maximum)
        total += scores[expert]
    for choice in range(first, first + top_k):
        best = 0
        for expert in range(experts):
            if scores[expert] > scores[best]:
                best = expert
        choices[choice] = best
        weights[choice] = scores[best]
        scores[best] = -1
        chosen_total += weights[choice]
    for choice in range(first, first + top_k):
        weights[choice] /= chosen_total if normalized else total


@Kernel
def sort(
    task: int,
    thread: int,
    rows: Ints,
    top_k: int,
    choices: Ints,
    matrices: int,
    tally: Ints,
    counts: Ints,
    row_matrices: Ints,
    sources: Ints,
    destinations: Ints,
) -> None:
    """A counting sort of the choices by matrix, into row groups. A choice of -1 gets the destination -1."""
    for matrix in range(matrices):
        tally[matrix] = 0
    for choice in range(rows[0] * top_k):
        if choices[choice] >= 0:
            tally[choices[choice]] += 1
    counts[0] = counts[1] = 0
    for matrix in range(matrices):
        first, end = counts[0], counts[0] + tally[matrix]
        for start in range(first, end, GROUP_ROWS):
            group = counts + (2 + GROUP_WORDS * counts[1])
            group[0] = start
            group[1] = min(start + GROUP_ROWS, end)
            group[2] = matrix
            counts[1] += 1
        tally[matrix] = first
        counts[0] = end
    for choice in range(rows[0] * top_k):
        destinations[choice] = -1
        if choices[choice] >= 0:
            destinations[choice] = tally[choices[choice]]
            row_matrices[tally[choices[choice]]] = choices[choice]
            sources[tally[choices[choice]]] = choice // top_k
            tally[choices[choice]] += 1


@Kernel
def combine(
    row: int,
    thread: int,
    top_k: int,
    destinations: Ints,
    weights: Floats,
    results: Floats,
    width: int,
    accumulate: int,
    out: Floats,
) -> None:
    """Sum a row's results, each times its routing weight."""
    stride = row_words(width)
    out_row = out + row * row_words(width)
    for choice in range(row * top_k, (row + 1) * top_k):
        if destinations[choice] >= 0:
            result = results + destinations[choice] * stride
            overwrite = not accumulate and choice == row * top_k
            for i in range(0, width, LANES):
                store(
                    out_row + i,
                    multiply_add(load(result + i), weights[choice], splat(0.0) if overwrite else load(out_row + i)),
                )
