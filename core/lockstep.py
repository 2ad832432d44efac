"""Keeps the other ranks in step with rank 0, with one message for each step."""

from typing import NoReturn

import msgspec
import torch

from heddle.core.backend import LOGIT_ROWS, Backend, Batch
from heddle.core.group import Group
from heddle.core.plan import Score
from heddle.core.sampling import Draw


class Leader:
    """Rank 0's back end. Its caller has to ask for all of a batch's logits, in order and LOGIT_ROWS at a time."""

    def __init__(self, backend: Backend, group: Group) -> None:
        self.arithmetic, self._backend, self._group = backend.arithmetic, backend, group

    def forward(self, batch: Batch) -> None:
        self._group.announce(msgspec.msgpack.encode(batch))
        self._backend.forward(batch)

    def logits(self, first: int, count: int) -> torch.Tensor:
        return self._backend.logits(first, count)

    def sample(self, draws: list[Draw]) -> list[tuple[int, Score | None]]:
        return self._backend.sample(draws)

    def progress(self) -> int:
        return self._backend.progress()


def follow(backend: Backend, group: Group) -> NoReturn:
    decode = msgspec.msgpack.Decoder(Batch).decode
    while True:
        backend.forward(batch := decode(group.listen()))
        for first in range(0, len(batch.wanted), LOGIT_ROWS):
            backend.logits(first, min(LOGIT_ROWS, len(batch.wanted) - first))
