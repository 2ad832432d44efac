"""Embeds a prompt with a model that generates, as the mean of its tokens' input embeddings."""

from pathlib import Path

import torch

from heddle.core.config import WorkerConfig
from heddle.core.models.decoder import EMBED_TOKENS, LM_HEAD
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.grouped import dequantized
from heddle.core.weights.stamps import check_unchanged


def mean_embedding(worker_config: WorkerConfig, tokens: list[int]) -> list[float]:
    """The embeddings are read from the checkpoint, so the result is the same on every back end."""
    check_unchanged(worker_config)
    checkpoint = Checkpoint.of(Path(worker_config.folder), worker_config.model)
    module = EMBED_TOKENS if f"{EMBED_TOKENS}.weight" in checkpoint else LM_HEAD  # a tied model may hold only its head
    table = checkpoint.peek(f"{module}.weight")
    total = sum(dequantized(table[chunk, :]).double().sum(0) for chunk in torch.tensor(tokens).split(1024))
    return torch.as_tensor(total / len(tokens)).tolist()
