"""Hands draws to the sampler's kernel, and reads its results."""

import numpy as np

from heddle.core.backends.base import Sampled
from heddle.core.backends.cpu import sampler_kernel
from heddle.core.backends.cpu.buffers import Buffer
from heddle.core.backends.cpu.call_table import Table
from heddle.core.backends.cpu.thread_pool import Team
from heddle.core.plan import Score
from heddle.core.sampling.sampler import SampleRequest


class Drawing:
    def __init__(self, logits: Buffer, tokenizer_size: int, team: Team) -> None:
        self._tokenizer_size, self._team, self._table, rows = tokenizer_size, team, Table(), logits.count.most
        self._orders = np.zeros(rows, sampler_kernel.ORDER)
        self._tokens = np.zeros((rows, sampler_kernel.RESULT), np.int32)
        self._logprobs = np.zeros((rows, sampler_kernel.RESULT), np.float32)
        scratch = np.zeros((team.threads, logits.floats.shape[1]), np.float32)
        arguments = self._orders, logits.floats, logits.width, tokenizer_size, scratch, self._tokens, self._logprobs
        self._table.add(sampler_kernel.sample, logits.count.rows, 1, *arguments)

    def sample(self, draws: list[SampleRequest]) -> Sampled:
        tops = [
            -1 if draw.sampling.logprobs is None else min(draw.sampling.logprobs, self._tokenizer_size)
            for draw in draws
        ]
        self._orders[: len(draws)] = [_order(draw, top) for draw, top in zip(draws, tops, strict=True)]
        self._table.replay(self._team.run)
        tokens = self._tokens[: len(draws), 0].tolist()
        return [(tokens[row], None if top < 0 else self._score(row, top)) for row, top in enumerate(tops)]

    def _score(self, row: int, top: int) -> Score:
        own, *others = self._logprobs[row, : 1 + top].tolist()
        return Score(own, list(zip(self._tokens[row, 1 : 1 + top].tolist(), others, strict=True)))


def _order(draw: SampleRequest, top: int) -> tuple[float, ...]:
    """A record of sampler_kernel.ORDER."""
    how, count = draw.sampling, len(draw.edits)
    edits = draw.edits.ctypes.data if count else 0
    mask = 0 if draw.mask is None else draw.mask.ctypes.data
    return draw.forced, *draw.key, edits, count, mask, top, how.top_k, how.temperature, how.top_p, how.min_p
