"""What batch invariance costs: a Llama 3.1 8B layer's four matmuls and its gate, against cuBLAS."""

import os
from collections.abc import Callable
from functools import partial
from statistics import mean

import torch
from torch.nn import functional
from triton.testing import do_bench_cudagraph

from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.cuda.linear import multiply
from heddle.core.backends.cuda.matrix import Matrix

SHAPES = [(6144, 4096, False), (4096, 4096, False), (28672, 4096, True), (4096, 14336, False)]
ROWS = 1, 16, 32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 2048, 2304

gpu = Gpu(torch.device("cuda"))
layer = [
    Matrix(gpu.empty(outputs, inputs).normal_(0, 0.02), None, "silu" if gated else None, gated)
    for outputs, inputs, gated in SHAPES
]
activations = {inputs: gpu.empty(max(ROWS), inputs).normal_() for _, inputs, _ in SHAPES}


@torch.compile(dynamic=True)
def gate(both: torch.Tensor) -> torch.Tensor:
    first, second = both.chunk(2, 1)
    return functional.silu(first) * second


def cublas(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return gate(x @ matrix.weights.T) if matrix.gated else x @ matrix.weights.T


def heddle(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return multiply(gpu, x, matrix)


def through_layer(product: Callable[[torch.Tensor, Matrix], torch.Tensor], rows: int) -> None:
    for matrix in layer:
        product(activations[matrix.weights.shape[1]][:rows], matrix)


with gpu.compiling(os.cpu_count() or 1):
    for rows in ROWS:
        through_layer(heddle, rows)
print(f"{torch.cuda.get_device_name()}\n rows  Heddle, us  cuBLAS, us  ratio")
for rows in ROWS:
    # They take turns, since a hot GPU slows down.
    times_ms = [do_bench_cudagraph(partial(through_layer, product, rows), 10) for product in (heddle, cublas) * 2]
    ours = 1000 * mean(times_ms[0::2])
    theirs = 1000 * mean(times_ms[1::2])
    print(f"{rows:5}{ours:12.0f}{theirs:12.0f}{ours / theirs:7.2f}")
