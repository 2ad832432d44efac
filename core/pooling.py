"""A prompt as one vector."""

from pathlib import Path

import torch

from heddle.core.checkpoint import Checkpoint
from heddle.core.llama import TABLES
from heddle.core.setup import Setup, check_unchanged


def mean_embedding(setup: Setup, tokens: list[int]) -> list[float]:
    """The mean of the tokens' input rows. They come from the checkpoint, so it is the same on every back end."""
    check_unchanged(setup)
    checkpoint, shape = Checkpoint(Path(setup.folder)), setup.architecture
    table = checkpoint.take(TABLES[0] if TABLES[0] in checkpoint else TABLES[1], shape.vocabulary, shape.hidden)
    total = sum(table[part].double().sum(0) for part in torch.tensor(tokens).split(1024))
    return torch.as_tensor(total / len(tokens)).tolist()
