"""Turns a text's hidden states into its vector or its score."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from heddle.core.config import WorkerConfig
from heddle.core.models.config import ModelConfig
from heddle.core.models.decoder import EMBED_TOKENS, LM_HEAD
from heddle.core.models.sentence import Dense
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import read_json, weight_files
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.grouped import dequantized
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Source, Weights

HeadLayer = Callable[[torch.Tensor], torch.Tensor]

# The head that turns a reranker's first hidden state into a score: a dense layer, an activation, and a dense layer.
_ROBERTA_SCORE_HEAD = ("classifier.dense", torch.tanh, "classifier.out_proj")
_OTHER_SCORE_HEADS = {
    "bert": ("pooler.dense", torch.tanh, "classifier"),
    "distilbert": ("pre_classifier", torch.relu, "classifier"),
}


class Pooler:
    def __init__(self, worker_config: WorkerConfig) -> None:
        assert worker_config.model.pooler
        self.config = worker_config.model.pooler
        self._head = _load_head(worker_config)

    def __call__(self, rows: torch.Tensor) -> bytes | None:
        """The result in float32, or None if that is not finite."""
        pooled = rows.amax(0) if self.config.pooling == "max" else rows.mean(0)
        for layer in self._head:
            pooled = layer(pooled)
        vector = pooled.numpy()
        return vector.tobytes() if np.isfinite(vector).all() else None


def _load_head(worker_config: WorkerConfig) -> list[HeadLayer]:
    """The layers that follow the pooling."""
    config = worker_config.model
    assert config.pooler
    head = []
    if config.pooler.pooling == "score" and not config.transformers:  # transformers runs its own head
        head += _load_score_head(worker_config)
    for dense_folder in config.pooler.steps:
        if dense_folder:
            head += _load_dense_module(Path(worker_config.folder, dense_folder))
        else:
            head.append(functools.partial(functional.normalize, dim=0))
    if config.pooler.sigmoid:
        head.append(torch.sigmoid)
    return head


def _load_score_head(worker_config: WorkerConfig) -> list[HeadLayer]:
    config = worker_config.model
    source: Source
    if worker_config.random_weights:
        source = RandomWeights(torch.device("cpu"), config)
    else:
        source = Checkpoint.of(Path(worker_config.folder), config)
    if not config.is_encoder:
        return [_load_decoder_score(source, config)]
    first, activation, last = _OTHER_SCORE_HEADS.get(config.family, _ROBERTA_SCORE_HEAD)
    return [
        _load_linear(source, first, config.hidden, config.hidden),
        activation,
        _load_linear(source, last, 1, config.hidden),
    ]


def _load_decoder_score(source: Source, config: ModelConfig) -> HeadLayer:
    """A difference of two logits needs only the difference of their rows of the LM head."""
    assert config.pooler
    if not (tokens := config.pooler.score_tokens):
        return _load_linear(source, "score", 1, config.hidden, has_bias=False)
    table = EMBED_TOKENS if config.tied and f"{LM_HEAD}.weight" not in source else LM_HEAD
    rows = dequantized(
        source.take(f"{table}.weight", config.vocab_size, config.hidden)[torch.tensor(tokens), :]
    ).float()
    return functools.partial(functional.linear, weight=rows[:1] - rows[1:].sum(0))


def _load_dense_module(folder: Path) -> list[HeadLayer]:
    """A Dense module of sentence-transformers."""
    dense = read_json(folder / "config.json", Dense)
    tensors = {name: tensor for file in weight_files(folder) for name, tensor in open_tensors(file).items()}
    source = Checkpoint(tensors, str(folder))
    linear = _load_linear(source, "linear", dense.out_features, dense.in_features, dense.bias)
    return [linear, torch.tanh] if dense.activation_function.endswith("Tanh") else [linear]


def _load_linear(source: Source, module: str, outputs: int, inputs: int, has_bias: bool = True) -> HeadLayer:
    weight = Weights(source).exact(f"{module}.weight", outputs, inputs).float()
    bias = Weights(source).exact(f"{module}.bias", outputs).float() if has_bias else None
    return functools.partial(functional.linear, weight=weight, bias=bias)
