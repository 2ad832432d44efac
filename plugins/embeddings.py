"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

import base64
import struct
from typing import Annotated, Literal

from msgspec import Meta, Struct

from heddle.api.plugin import ApiError, Call, Route, hookimpl


class Request(Struct, frozen=True, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's spelling

    @property
    def truncates(self) -> bool:
        return bool(self.truncate or self.truncate_prompt_tokens)


class EmbeddingRequest(Request, frozen=True, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    own_token_ids: bool | None = None


class Document(Struct, frozen=True):
    text: str


class RerankRequest(Request, frozen=True, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None


class TextUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Vector(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Vectors(Struct):
    model: str
    data: list[Vector]
    usage: TextUsage
    object: Literal["list"] = "list"


class Rank(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Struct):
    id: str
    model: str
    results: list[Rank]
    usage: TextUsage


@hookimpl
def routes() -> list[Route]:
    return [
        Route("POST", "/v1/embeddings", embed, EmbeddingRequest, Vectors),
        *(Route("POST", f"/{version}/rerank", rerank, RerankRequest, Ranking) for version in ("v1", "v2")),
    ]


async def embed(call: Call[EmbeddingRequest]) -> Vectors:
    """Turn each text into a vector."""
    request, model = call.body, call.model(call.body.model, "embedder")
    items = [request.input] if isinstance(request.input, str) else request.input
    texts, ids = (
        [item for item in items if not isinstance(item, int)],
        [item for item in items if isinstance(item, int)],
    )
    if texts and ids:
        raise ApiError("Invalid input: it mixes token ids with texts.", param="input")
    if not all(isinstance(item, str) for item in items) and not request.own_token_ids:
        message = (
            "Invalid input: it has token ids, which are most often another tokenizer's. In LangChain, set "
            "check_embedding_ctx_length=False. If they are this model's, set own_token_ids."
        )
        raise ApiError(message, param="input")
    encoded = await model.embed([ids] if ids else texts, truncate=request.truncates, dimensions=request.dimensions)
    data = [
        Vector(
            index,
            base64.b64encode(struct.pack(f"<{len(own)}f", *own)).decode()
            if request.encoding_format == "base64"
            else own.tolist(),
        )
        for index, own in enumerate(encoded.vectors)
    ]
    return Vectors(model.name, data, TextUsage(encoded.tokens, encoded.tokens))


async def rerank(call: Call[RerankRequest]) -> Ranking:
    """Sort documents by how well each answers a query."""
    request, model = call.body, call.model(call.body.model, "reranker")
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    encoded = await model.rerank(request.query, texts, truncate=request.truncates)
    ranks = [
        Rank(index, score, None if request.return_documents is False else Document(text))
        for index, (text, [score]) in enumerate(zip(texts, encoded.vectors, strict=True))
    ]
    ranks.sort(key=lambda rank: -rank.relevance_score)
    return Ranking(
        f"rerank-{call.id}", model.name, ranks[: request.top_n or None], TextUsage(encoded.tokens, encoded.tokens)
    )
