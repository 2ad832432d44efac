"""Ollama's two routes for embeddings: `/api/embed`, and the older `/api/embeddings`."""

import math
import time
from collections.abc import Sequence

from msgspec import Struct

from heddle.api.plugin import Call
from heddle.plugins.ollama.models import find_model


class EmbedRequest(Struct, frozen=True):
    model: str | None = None
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class Embedded(Struct):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int
    load_duration: int = 0


class OlderRequest(Struct, frozen=True):
    prompt: str
    model: str | None = None


class OlderEmbedded(Struct):
    embedding: list[float]


async def embed(call: Call[EmbedRequest]) -> Embedded:
    """Turn each text into a vector of length 1. No text only loads the model, as in Ollama."""
    request = call.body
    model = find_model(call, request.model, "embedder")
    began = time.monotonic_ns()
    if not request.input:
        return Embedded(model.name, [], 0, 0)
    texts = [request.input] if isinstance(request.input, str) else request.input
    embedded = await model.embed(texts, truncate=bool(request.truncate), dimensions=request.dimensions or None)
    vectors = [_normalized(vector) for vector in embedded.vectors]
    return Embedded(model.name, vectors, embedded.tokens, time.monotonic_ns() - began)


async def embed_one(call: Call[OlderRequest]) -> OlderEmbedded:
    """Turn a text into the model's own vector."""
    model = find_model(call, call.body.model, "embedder")
    embedded = await model.embed([call.body.prompt])
    return OlderEmbedded(embedded.vectors[0].tolist())


def _normalized(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]
