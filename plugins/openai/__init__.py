"""The OpenAI dialect."""

from heddle.api.plugin import Route, hookimpl
from heddle.plugins.openai import chat, completions, models


@hookimpl
def routes() -> list[Route]:
    return [
        Route("GET", "/v1/models", models.list_models),
        Route("GET", "/v1/models/{name:.+}", models.show_model),
        Route("POST", "/v1/completions", completions.complete, completions.CompletionRequest),
        Route("POST", "/v1/chat/completions", chat.chat, chat.ChatRequest),
    ]
