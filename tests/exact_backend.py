"""The transformers back end with float32 matmuls, so that no rounding picks another expert or key and hides a fault."""

from collections import Counter

import torch

from heddle.core.backends.transformers.backend import TransformersBackend
from heddle.core.backends.transformers.paged import TorchAttention
from heddle.core.weights.grouped import dequantized


class ExactKernels:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self):
        self.stored = Counter()

    def matrix(self, parts, count):
        return torch.cat([dequantized(part).float() for part in parts]).unflatten(0, (count, -1))

    def multiply(self, x, matrix, choices):
        return x @ matrix[0].T if choices is None else torch.einsum("ri,eoi->reo", x, matrix)[range(len(x)), choices]

    def look_up(self, ids, table):
        return table[0, ids]


class ExactBackend(TransformersBackend):
    least_tolerance = 0.01

    def __init__(self, worker_config, capacity, threads, group, on_progress):
        super().__init__(worker_config, capacity, ExactKernels(), on_progress)

    def _attention(self, config, capacity):
        return TorchAttention(config, capacity, ExactKernels.device, ExactKernels.dtype)

    def _sampler(self, worker_config):
        return None
