"""Runs texts through an encoder, end to end with no padding, and pools each into its vector or score."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from heddle.core.backends.base import Backend, Batch, Span, logit_slices
from heddle.core.config import WorkerConfig
from heddle.core.models.sentence import Dense
from heddle.core.plan import pages_for
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.files import read_json, weight_files
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.random import RandomWeights
from heddle.core.weights.source import Source, Weights

Step = Callable[[torch.Tensor], torch.Tensor]

# Each family's way from the first token to a score. The default is RoBERTa's.
_SCORERS = {
    "bert": ("pooler.dense", torch.tanh, "classifier"),
    "distilbert": ("pre_classifier", torch.relu, "classifier"),
}


class Embedder:
    def __init__(self, backend: Backend, worker_config: WorkerConfig) -> None:
        assert worker_config.model.pooler
        self._backend, self._how, self._steps = backend, worker_config.model.pooler, _steps(worker_config)

    def run(self, texts: list[tuple[list[int], int]]) -> list[bytes | None]:
        """A text is its tokens, and how many are of a pair's first. Each result is float32, or None for NaN."""
        batch, counts, page, types = Batch(), [], 0, self._how.types
        for slot, (tokens, first) in enumerate(texts):
            rows = range(len(batch.tokens), len(batch.tokens) + len(tokens))
            wanted = {"mean": rows, "max": rows, "lasttoken": rows[-1:]}.get(self._how.pooling, rows[:1])
            batch.tokens += tokens
            batch.logit_indices += wanted
            batch.places += [
                *range(0, first * types, types),
                *range(first * types + (types > 1), len(tokens) * types, types),
            ]
            batch.spans.append(Span(slot, 0, len(tokens)))
            batch.pages.append((slot, 0, [*range(page, page := page + pages_for(len(tokens)))]))
            counts.append(len(wanted))
        self._backend.forward(batch)
        parts = [
            self._backend.logits(*part).to("cpu", torch.float32, copy=True)
            for part in logit_slices(self._backend, sum(counts))
        ]
        # One by one, so that no bit depends on the other texts.
        pooled = (own.amax(0) if self._how.pooling == "max" else own.mean(0) for own in torch.cat(parts).split(counts))
        results = (functools.reduce(lambda x, step: step(x), self._steps, x).numpy() for x in pooled)
        return [own.tobytes() if np.isfinite(own).all() else None for own in results]


def _steps(worker_config: WorkerConfig) -> list[Step]:
    shape, folder, steps = worker_config.model, Path(worker_config.folder), list[Step]()
    assert shape.pooler

    def affine(source: Source, module: str, outputs: int, inputs: int, biased: bool = True) -> Step:
        weight = Weights(source).exact(f"{module}.weight", outputs, inputs).float()
        bias = Weights(source).exact(f"{module}.bias", outputs).float() if biased else None
        return functools.partial(functional.linear, weight=weight, bias=bias)

    if shape.pooler.pooling == "score" and not shape.transformers_parameters:
        source = RandomWeights(torch.device("cpu")) if worker_config.random_weights else Checkpoint.of(folder, shape)
        first, between, last = _SCORERS.get(shape.family, ("classifier.dense", torch.tanh, "classifier.out_proj"))
        steps += affine(source, first, shape.hidden, shape.hidden), between, affine(source, last, 1, shape.hidden)
    for name in shape.pooler.steps:
        if not name:
            steps.append(functools.partial(functional.normalize, dim=0))
            continue
        dense = read_json(folder / name / "config.json", Dense)
        tensors = {key: each for file in weight_files(folder / name) for key, each in open_tensors(file).items()}
        source = Checkpoint(tensors, str(folder / name))
        steps.append(affine(source, "linear", dense.out_features, dense.in_features, dense.bias))
        steps += [torch.tanh] * dense.activation_function.endswith("Tanh")
    return steps + [torch.sigmoid] * shape.pooler.sigmoid
