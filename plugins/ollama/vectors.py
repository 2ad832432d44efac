"""Ollama's two routes for embeddings."""

import math
import time

from msgspec import Struct

from heddle.api.plugin import Call
from heddle.plugins.ollama.models import find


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
    request, model, began = call.body, find(call, call.body.model, "embedder"), time.monotonic_ns()
    if not request.input:
        return Embedded(model.name, [], 0, 0)
    texts = [request.input] if isinstance(request.input, str) else request.input
    encoded = await model.embed(texts, truncate=bool(request.truncate), dimensions=request.dimensions or None)
    vectors = [[x / length for x in own] for own in encoded.vectors for length in [math.hypot(*own) or 1]]
    return Embedded(model.name, vectors, encoded.tokens, time.monotonic_ns() - began)


async def embed_one(call: Call[OlderRequest]) -> OlderEmbedded:
    """Turn a text into the model's own vector."""
    return OlderEmbedded((await find(call, call.body.model, "embedder").embed([call.body.prompt])).vectors[0].tolist())
