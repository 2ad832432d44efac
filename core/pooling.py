"""The runner for embedders and rerankers: packs texts end to end, runs the encoder, and pools each text's rows."""

import functools
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from heddle.core.backends.base import Backend, Batch, Span, logit_slices
from heddle.core.config import WorkerConfig
from heddle.core.models.sentence import Dense
from heddle.core.plan import ChunkOutput, Plan, TableUpdate, pages_for
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import read_json, weight_files
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Source, Weights

EncoderInput = tuple[list[int], int]  # its tokens, and how many of them belong to the first text of a pair
HeadLayer = Callable[[torch.Tensor], torch.Tensor]

# The head that turns a reranker's first hidden state into a score: a dense layer, an activation, and a dense layer.
_ROBERTA_SCORE_HEAD = ("classifier.dense", torch.tanh, "classifier.out_proj")
_OTHER_SCORE_HEADS = {
    "bert": ("pooler.dense", torch.tanh, "classifier"),
    "distilbert": ("pre_classifier", torch.relu, "classifier"),
}


class Embedder:
    """An encoder with its pooling and its head."""

    def __init__(self, backend: Backend, worker_config: WorkerConfig) -> None:
        assert worker_config.model.pooler
        self._backend = backend
        self._pooler = worker_config.model.pooler
        self._head = _load_head(worker_config)

    def run(self, texts: list[EncoderInput]) -> list[bytes | None]:
        """Each text's vector or score in float32, or None if that is not finite."""
        batch, row_counts = self._pack(texts)
        self._backend.forward(batch)
        hidden_states = [
            self._backend.logits(first, count).to("cpu", torch.float32, copy=True)
            for first, count in logit_slices(self._backend, sum(row_counts))
        ]
        # Texts are pooled one by one, so that no bit depends on the others.
        return [self._pool(rows) for rows in torch.cat(hidden_states).split(row_counts)]

    def _pack(self, texts: list[EncoderInput]) -> tuple[Batch, list[int]]:
        """A batch without padding, and how many rows of each text are pooled.

        Keys and values do not outlast the step, so every step takes its slots and its pages from the first on.
        """
        batch = Batch()
        row_counts = []
        next_page = 0
        for slot, (tokens, first_segment) in enumerate(texts):
            pooled_rows = self._pooled_rows(range(len(batch.tokens), len(batch.tokens) + len(tokens)))
            block_table = list(range(next_page, next_page + pages_for(len(tokens))))
            next_page += len(block_table)
            batch.tokens += tokens
            batch.position_ids += self._places(len(tokens), first_segment)
            batch.spans.append(Span(slot, 0, len(tokens)))
            batch.pages.append(TableUpdate(slot, 0, block_table))
            batch.logit_indices += pooled_rows
            row_counts.append(len(pooled_rows))
        return batch, row_counts

    def _pooled_rows(self, rows: range) -> range:
        if self._pooler.pooling in ("mean", "max"):
            return rows
        return rows[-1:] if self._pooler.pooling == "lasttoken" else rows[:1]

    def _places(self, length: int, first_segment: int) -> list[int]:
        """Each token's row in the encoder's table of [position, token type]."""
        types = self._pooler.token_types
        second_type = 1 if types > 1 else 0
        boundary = first_segment * types
        return [*range(0, boundary, types), *range(boundary + second_type, length * types, types)]

    def _pool(self, rows: torch.Tensor) -> bytes | None:
        pooled = rows.amax(0) if self._pooler.pooling == "max" else rows.mean(0)
        for layer in self._head:
            pooled = layer(pooled)
        vector = pooled.numpy()
        return vector.tobytes() if np.isfinite(vector).all() else None


class PoolingRunner:
    """Runs plans of pooling sequences, each of which is one whole chunk. A step is done when `launch` returns."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._launched: deque[list[ChunkOutput]] = deque()

    def launch(self, plan: Plan) -> None:
        texts = []
        for chunk in plan:
            assert chunk.new_sequence and chunk.new_sequence.pooling
            texts.append((chunk.new_sequence.tokens, chunk.new_sequence.pooling.first_segment))
        vectors = self._embedder.run(texts)
        self._launched.append([ChunkOutput(0, broken=not vector, vector=vector or b"") for vector in vectors])

    def collect(self) -> list[ChunkOutput]:
        return self._launched.popleft()


def _load_head(worker_config: WorkerConfig) -> list[HeadLayer]:
    """The layers that follow the pooling."""
    config = worker_config.model
    assert config.pooler
    head = []
    if config.pooler.pooling == "score" and not config.transformers_parameters:  # transformers runs its own head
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
        source = RandomWeights(torch.device("cpu"))
    else:
        source = Checkpoint.of(Path(worker_config.folder), config)
    first, activation, last = _OTHER_SCORE_HEADS.get(config.family, _ROBERTA_SCORE_HEAD)
    return [
        _load_linear(source, first, config.hidden, config.hidden),
        activation,
        _load_linear(source, last, 1, config.hidden),
    ]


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
