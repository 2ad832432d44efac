"""The transformers back end on a GPU."""

from collections.abc import Callable

import torch

from heddle.core.backends.base import Capacity, Sampled
from heddle.core.backends.cuda import sampler
from heddle.core.backends.cuda.eager import EagerKernels
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.reference import cache
from heddle.core.backends.transformers.backend import Sample, TransformersBackend
from heddle.core.backends.transformers.paged import Attention, TorchAttention
from heddle.core.config import WorkerConfig
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import ModelConfig
from heddle.core.sampling.sampler import SampleRequest


class CudaTransformersBackend(TransformersBackend):
    tolerance = 0.15

    @staticmethod
    def page_bytes(config: ModelConfig, rank: int, ranks: int) -> int:
        return cache.page_bytes(config, rank, ranks) // 2

    def __init__(
        self,
        worker_config: WorkerConfig,
        capacity: Capacity,
        threads: int,
        group: ProcessGroup,
        on_progress: Callable[[float], None],
    ) -> None:
        torch.set_num_threads(1)
        self._gpu = Gpu(group.device)
        kernels = EagerKernels(self._gpu)
        super().__init__(worker_config, capacity, kernels, on_progress)
        if self._gpu.is_real:
            kernels.compile(threads)

    def _attention(self, config: ModelConfig, capacity: Capacity) -> Attention:
        return TorchAttention(config, capacity, self._gpu.device, self._gpu.dtype)

    def _sampler(self, worker_config: WorkerConfig) -> Sample:
        sampled = self._gpu.empty(self.logit_rows, dtype=torch.int32)

        def sample(logits: torch.Tensor, requests: list[SampleRequest]) -> Callable[[], Sampled]:
            return sampler.sample(self._gpu, logits.contiguous(), requests, worker_config.tokenizer_size, sampled)

        return sample
