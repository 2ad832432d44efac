"""Ollama's dialect."""

from msgspec import Struct

from heddle.api.plugin import ApiError, Route, hookimpl
from heddle.plugins.ollama import answers, models, request, vectors


class OllamaError(Struct):
    error: str


@hookimpl
def routes() -> list[Route]:
    return [
        Route("POST", "/api/chat", answers.chat, request.OllamaChat, answers.Line, shape, answers.LINES),
        Route("POST", "/api/generate", answers.generate, request.OllamaGenerate, answers.Line, shape, answers.LINES),
        Route("POST", "/api/embed", vectors.embed, vectors.EmbedRequest, vectors.Embedded, shape),
        Route("POST", "/api/embeddings", vectors.embed_one, vectors.OlderRequest, vectors.OlderEmbedded, shape),
        Route("GET", "/api/tags", models.tags, reply=models.Listing, errors=shape),
        Route("GET", "/api/ps", models.running, reply=models.Listing, errors=shape),
        Route("POST", "/api/show", models.show, models.ShowRequest, models.Shown, shape),
        Route("POST", "/api/pull", models.pull, models.ShowRequest, models.Pulled, shape),
        Route("GET", "/api/version", models.version, reply=models.Version, errors=shape),
        Route("HEAD", "/", models.version, reply=models.Version, errors=shape),  # its command line asks this first
    ]


def shape(error: ApiError) -> OllamaError:
    return OllamaError(error.message)
