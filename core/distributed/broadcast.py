"""Keeps the other ranks in step with rank 0, with one message for each step."""

from collections.abc import Callable
from typing import NoReturn

import msgspec
import torch

from heddle.core.backends.base import Backend, Batch, Sampled, logit_slices
from heddle.core.distributed.group import ProcessGroup
from heddle.core.sampling.sampler import SampleRequest


class BroadcastingBackend:
    """Rank 0's back end. Its caller has to ask for all of a batch's `logit_slices`, in order."""

    def __init__(self, backend: Backend, group: ProcessGroup) -> None:
        self.arithmetic, self._backend, self._group = backend.arithmetic, backend, group
        self.step_tokens, self.logit_rows, self.runs_ahead = backend.step_tokens, backend.logit_rows, backend.runs_ahead
        self.draft = backend.draft
        self.profiles_memory = backend.profiles_memory

    def allocate_cache(self, pages: int) -> None:
        self._backend.allocate_cache(pages)

    def forward(self, batch: Batch) -> None:
        self._group.announce(msgspec.msgpack.encode(batch))
        self._backend.forward(batch)

    def logits(self, first: int, count: int) -> torch.Tensor:
        return self._backend.logits(first, count)

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        return self._backend.sample(draws)

    def progress(self) -> int:
        return self._backend.progress()


def follow(backend: Backend, group: ProcessGroup) -> NoReturn:
    decode = msgspec.msgpack.Decoder(Batch).decode
    while True:
        backend.forward(batch := decode(group.listen()))
        for first, count in logit_slices(backend, len(batch.logit_indices)):
            backend.logits(first, count)
