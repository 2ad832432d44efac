"""A prompt as one vector, from a model that generates."""

from pathlib import Path

import torch

from heddle.core.config import WorkerConfig, check_unchanged
from heddle.core.models.decoder import TABLES
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.grouped import widened


def mean_embedding(worker_config: WorkerConfig, tokens: list[int]) -> list[float]:
    """The mean of the tokens' input rows. They come from the checkpoint, so it is the same on every back end."""
    check_unchanged(worker_config)
    checkpoint = Checkpoint.of(Path(worker_config.folder), worker_config.model)
    table = checkpoint.peek(f"{TABLES[0] if f'{TABLES[0]}.weight' in checkpoint else TABLES[1]}.weight")
    total = sum(widened(table[part, :]).double().sum(0) for part in torch.tensor(tokens).split(1024))
    return torch.as_tensor(total / len(tokens)).tolist()
