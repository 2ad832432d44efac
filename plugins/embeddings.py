"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from heddle.api.plugin import ApiError, Call, Route, TokenLimit, hookimpl, lazily
from heddle.plugins.openai.unsupported import OnlyTrue, Unsupported, UpToOne, UpToZero, one_of, refuse_unsupported


class Request(Struct, frozen=True, kw_only=True):
    model: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: TokenLimit | None = None  # vLLM's. -1 is the same as `truncate`

    activation: OnlyTrue = None
    add_special_tokens: OnlyTrue = None
    chat_template: Unsupported = None
    chat_template_kwargs: Unsupported = None
    lora_path: Unsupported = None
    truncation_side: Annotated[Any, one_of("right")] = None
    use_activation: OnlyTrue = None

    def pooling_fields(self) -> dict[str, Any]:
        """The keywords for `Model.embed` or `Model.rerank` that say how to cut and frame the texts."""
        refuse_unsupported(self)
        if self.truncate_prompt_tokens == -1:
            return {"truncate": True}
        return {"truncate": self.truncate, "max_tokens": self.truncate_prompt_tokens}


class EmbeddingRequest(Request, frozen=True, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    own_token_ids: bool | None = None

    # Each may ask for vectors of length 1, but none can take a model's own normalization away.
    normalize: OnlyTrue = None
    embd_normalize: Annotated[Any, one_of(2)] = None  # llama.cpp's, where 2 is the Euclidean norm

    embed_dtype: Annotated[Any, one_of("float32")] = None
    endianness: Annotated[Any, one_of("native", "little")] = None
    instruction: Unsupported = None
    messages: Unsupported = None

    @property
    def normalizes(self) -> bool:
        return bool(self.normalize or self.embd_normalize or self.use_activation)


class Document(Struct, frozen=True):
    text: str


class RerankRequest(Request, frozen=True, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] | None = None  # vLLM's clients send 0 for no limit
    instruction: Annotated[str, Meta(max_length=8192)] | None = None

    max_chunks_per_doc: UpToOne = None
    max_tokens_per_query: UpToZero = None
    rank_fields: Annotated[Any, one_of(["text"])] = None
    raw_scores: Unsupported = None

    def pooling_fields(self) -> dict[str, Any]:
        own = {"max_document_tokens": self.max_tokens_per_doc or None, "instruction": self.instruction or None}
        return super().pooling_fields() | own


class TextUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Vector(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Vectors(Struct):
    model: str
    data: Sequence[Vector]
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
        Route("POST", "/v1/rerank", rerank, RerankRequest, Ranking),
        Route("POST", "/v2/rerank", rerank, RerankRequest, Ranking),
    ]


async def embed(call: Call[EmbeddingRequest]) -> Vectors:
    """Turn each text into a vector."""
    request = call.body
    model = call.model(request.model, "embedder")
    texts = await call.offload(_inputs, request)
    embedded = await model.embed(texts, dimensions=request.dimensions, **request.pooling_fields())
    data = lazily(lambda index: Vector(index, _encoded(embedded.vectors[index], request)), range(len(embedded.vectors)))
    return Vectors(model.name, data, TextUsage(embedded.tokens, embedded.tokens))


async def rerank(call: Call[RerankRequest]) -> Ranking:
    """Sort documents by how well each answers a query."""
    request = call.body
    model = call.model(request.model, "reranker")
    texts = await call.offload(_documents, request)
    scored = await model.rerank(request.query, texts, **request.pooling_fields())
    ranks = [
        Rank(index, score, None if request.return_documents is False else Document(text))
        for index, (text, [score]) in enumerate(zip(texts, scored.vectors, strict=True))
    ]
    ranks.sort(key=lambda rank: -rank.relevance_score)
    best = ranks[: request.top_n] if request.top_n else ranks
    return Ranking(f"rerank-{call.id}", model.name, best, TextUsage(scored.tokens, scored.tokens))


def _inputs(request: EmbeddingRequest) -> list[str | list[int]]:
    """Each text to embed, as a string or as token ids. A flat list of ids is one text."""
    items = [request.input] if isinstance(request.input, str) else request.input
    texts = [item for item in items if not isinstance(item, int)]
    token_ids = [item for item in items if isinstance(item, int)]
    if texts and token_ids:
        raise ApiError("Invalid input: it mixes token ids with texts.", param="input")
    if not all(isinstance(item, str) for item in items) and not request.own_token_ids:
        message = (
            "Invalid input: it has token ids, which are most often another tokenizer's. In LangChain, set "
            "check_embedding_ctx_length=False. If they are this model's, set own_token_ids."
        )
        raise ApiError(message, param="input")
    return [token_ids] if token_ids else texts


def _documents(request: RerankRequest) -> list[str]:
    return [document if isinstance(document, str) else document.text for document in request.documents]


def normalized(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1
    return [value / norm for value in vector]


def _encoded(vector: Sequence[float], request: EmbeddingRequest) -> list[float] | str:
    if request.normalizes:
        vector = normalized(vector)
    return _base64(vector) if request.encoding_format == "base64" else list(vector)


def _base64(vector: Sequence[float]) -> str:
    """OpenAI's compact encoding: little-endian float32."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
