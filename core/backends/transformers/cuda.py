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
from heddle.core.backends.transformers.trial import Steps
from heddle.core.config import WorkerConfig
from heddle.core.distributed.group import ProcessGroup
from heddle.core.errors import StartError, one_line
from heddle.core.models.config import ModelConfig
from heddle.core.plan import SamplingParams
from heddle.core.sampling.sampler import Sampler, SampleRequest


class CudaTransformersBackend(TransformersBackend):
    least_tolerance = 0.15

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
        self._compile(kernels, threads)

    def _compile(self, kernels: EagerKernels, threads: int) -> None:
        vocab_size = self._config.vocab_size
        kernels.compile(threads, vocab_size)
        if not self._config.pooler:
            logits = torch.zeros(1, vocab_size, device=self._gpu.device)
            self._sample(logits, [Sampler(SamplingParams(), [], 0).next_request()])
        torch.cuda.empty_cache()

    def _checked_steps(self, worker_config: WorkerConfig, capacity: Capacity) -> tuple[Steps, str]:
        """The dry run was in float32 on the CPU, and some of transformers' models run in no other way."""
        try:
            return super()._checked_steps(worker_config, capacity)
        except (StartError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            dtype = str(self._gpu.dtype).removeprefix("torch.")
            failure = f"This {self._config.family} model fails in {dtype} on the GPU ({one_line(error)[:200]})"
            raise StartError(f"{failure}: use --device cpu.") from error

    def _attention(self, config: ModelConfig, capacity: Capacity) -> Attention:
        return TorchAttention(config, capacity, self._gpu.device, self._gpu.dtype)

    def _sampler(self, worker_config: WorkerConfig) -> Sample:
        sampled = self._gpu.empty(self.logit_rows, dtype=torch.int32)

        def sample(logits: torch.Tensor, requests: list[SampleRequest]) -> Callable[[], Sampled]:
            return sampler.sample(self._gpu, logits.contiguous(), requests, worker_config.tokenizer_size, sampled)

        return sample
