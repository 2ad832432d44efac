"""Runs the sampling kernel over a buffer of logits."""

import numpy as np

from heddle.core.backends.base import Sampled
from heddle.core.backends.cpu import sampler_kernel
from heddle.core.backends.cpu.buffers import Buffer
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.sampling import RESULT_WIDTH, pack_requests, unpack_results
from heddle.core.sampling.sampler import SampleRequest


class CpuSampler:
    def __init__(self, logits: Buffer, tokenizer_size: int, pool: ThreadPool) -> None:
        self._tokenizer_size = tokenizer_size
        self._pool = pool
        rows = logits.count.max_rows
        self._records = np.zeros(rows, sampler_kernel.REQUEST)
        self._tokens = np.zeros((rows, RESULT_WIDTH), np.int32)
        self._logprobs = np.zeros((rows, RESULT_WIDTH), np.float32)
        scratch = np.zeros((pool.threads, logits.floats.shape[1]), np.float32)
        arguments = self._records, logits.floats, logits.width, tokenizer_size, scratch, self._tokens, self._logprobs
        self._table = CallTable()
        self._table.add(sampler_kernel.sample, logits.count.rows, 1, *arguments)

    def sample(self, requests: list[SampleRequest]) -> Sampled:
        records = pack_requests(requests, self._tokenizer_size, sampler_kernel.REQUEST, _address)
        self._records[: len(records)] = records
        self._table.replay(self._pool.run)
        return unpack_results(records, self._tokens, self._logprobs)


def _address(array: np.ndarray) -> int:
    """The kernel reads edits and masks where they lie, with no copy."""
    return array.ctypes.data
