"""Embeds a prompt with a model that generates, as the mean of its tokens' input embeddings."""

import functools
from pathlib import Path
from typing import cast

import msgspec
import torch

from heddle.core.config import WorkerConfig
from heddle.core.models.decoder import EMBED_TOKENS, LM_HEAD
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import LazyTensor
from heddle.core.weights.grouped import dequantized
from heddle.core.weights.stamps import check_unchanged

ROWS_AT_ONCE = 256


def mean_embedding(worker_config: WorkerConfig, tokens: list[int]) -> list[float]:
    """The embeddings are read from the checkpoint, so the result is the same on every back end."""
    check_unchanged(worker_config)
    table = _open_table(msgspec.json.encode(worker_config))
    total = sum(dequantized(table.rows(chunk)).double().sum(0) for chunk in torch.tensor(tokens).split(ROWS_AT_ONCE))
    return torch.as_tensor(total / len(tokens)).tolist()


class _TableCheckpoint(Checkpoint):
    def table(self) -> LazyTensor:
        """A tied model may hold only its LM head."""
        return self._unread.get(f"{EMBED_TOKENS}.weight") or self._unread[f"{LM_HEAD}.weight"]


@functools.lru_cache(maxsize=8)
def _open_table(encoded_config: bytes) -> LazyTensor:
    """Once for each model, since opening a GGUF file takes a pass over its whole vocabulary."""
    worker_config = msgspec.json.decode(encoded_config, type=WorkerConfig)
    return cast(_TableCheckpoint, _TableCheckpoint.of(Path(worker_config.folder), worker_config.model)).table()
