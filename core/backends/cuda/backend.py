"""The Triton back end: records the model once for each size of step, and replays the smallest that fits."""

import bisect
import functools
from collections.abc import Callable

import torch

from heddle.core.backends.base import Batch, Capacity, Sampled
from heddle.core.backends.cuda import sampler
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.cuda.graphs import Work
from heddle.core.backends.cuda.ops import TritonOps
from heddle.core.backends.cuda.tiles import padded
from heddle.core.distributed.group import ProcessGroup
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.build import model_of
from heddle.core.models.config import ModelConfig
from heddle.core.plan import SamplingParams
from heddle.core.sampling.sampler import Sampler, SampleRequest
from heddle.core.weights.grouped import formats_text
from heddle.core.weights.source import Weights

OVERLAPPED_ROWS = 16  # in larger steps, kernels that start early take room from those at work


class TritonBackend:
    """No call waits for the GPU. It starts with a cache of one page, on which it profiles its largest step."""

    step_tokens, logit_rows, runs_ahead, draft = 2048, 512, True, None
    profiles_memory = True

    @staticmethod
    def page_bytes(shape: ModelConfig) -> int:
        return 2 * shape.page_values

    def __init__(
        self,
        shape: ModelConfig,
        weights: Weights,
        capacity: Capacity,
        tokenizer_size: int,
        threads: int,
        group: ProcessGroup,
    ) -> None:
        torch.set_num_threads(1)  # a step's small copies would wake them all
        self._gpu = gpu = Gpu(group.device)
        if shape.pooler and gpu.dtype == torch.bfloat16:
            gpu.dtype = torch.float16  # each layer's result is normed, so it needs precision and not range
        self.arithmetic = (
            f"Triton kernels: {str(gpu.dtype).removeprefix('torch.')} products and cache, float32 elsewhere"
        )
        self._tokenizer_size, self._group, self._steps = 0 if shape.pooler else tokenizer_size, group, 0
        self.ops = TritonOps(shard_of(shape, group.rank, group.size).shape(shape), capacity, gpu, group)
        self._model = model_of(shape, weights, self.ops, group)
        self.arithmetic += formats_text(self.ops.stored)
        self._hidden = gpu.empty(capacity.rows, shape.hidden)
        self._sizes = sorted({min(padded(rows), capacity.rows) for rows in range(1, capacity.rows + 1)})
        self._recordings: list[list[Work]] = [[functools.partial(self._run, size)] for size in self._sizes]
        if gpu.is_real:
            with gpu.compiling(threads):
                self.rehearse()
            self.rehearse()  # torch keeps what the largest step took, so what is free now can go to the cache

    def rehearse(self) -> None:
        """Launch every kernel that a step can need, on padding alone."""
        self.ops.step.describe(Batch())
        for size in reversed(self._sizes):
            self._run(size)
            self.logits(0, min(size, self.logit_rows))
        if self._group.rank == 0 and self._tokenizer_size:
            self.sample([Sampler(SamplingParams(), [], 0).draw()])

    def allocate_cache(self, pages: int) -> None:
        torch.cuda.empty_cache()
        self.ops.allocate_cache(pages)
        if self._gpu.is_real:
            works: list[Work] = [functools.partial(self._run, size) for size in reversed(self._sizes)]
            self._recordings = self.ops.graphs.record(works)[::-1]

    def forward(self, batch: Batch) -> None:
        self._steps += 1
        self.ops.step.describe(batch)
        self._group.broadcast(self.ops.step.drawn)
        for segment in self._recordings[bisect.bisect_left(self._sizes, len(batch.tokens))]:
            segment()

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._first, self._logits = first, self._model.logits(self._hidden[first : first + count])
        return self._logits

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        return sampler.sample(self._gpu, self._logits, draws, self._tokenizer_size, self.ops.step.drawn[self._first :])

    def progress(self) -> int:
        return self._steps

    def _run(self, rows: int) -> None:
        self.ops.begin(rows)
        self._gpu.overlaps = rows <= OVERLAPPED_ROWS
        self._hidden[:rows] = self._model.hidden()
        self._gpu.overlaps = False
