"""llama2-flask-api's dialect: OpenAI's chat without `/v1`, with its own defaults and errors."""

from msgspec import Struct

from heddle.api.plugin import EVENTS, ApiError, Call, Options, Route, Stream, hookimpl
from heddle.plugins.legacy.models import find_generator
from heddle.plugins.openai.chat import ChatRequest, Choice, answer
from heddle.plugins.openai.common import Reply

DEFAULTS = Options(temperature=0.6, top_p=0.9, max_tokens=384)
SYSTEM = "You are a helpful assistant"


class FlaskProblem(Struct):
    message: str
    code: str | None


class FlaskError(Struct):
    error: FlaskProblem


@hookimpl
def routes() -> list[Route]:
    return [
        Route("POST", path, chat, ChatRequest, Reply[Choice], errors=error_body, streams=EVENTS)
        for path in ("/chat/completions", "/chat")
    ]


async def chat(call: Call[ChatRequest]) -> Reply[Choice] | Stream:
    """Answer a chat, as llama2-flask-api does."""
    model = find_generator(call, call.body.model)
    return await answer(call, model, DEFAULTS, system=SYSTEM, full_deltas=True)


def error_body(error: ApiError) -> FlaskError:
    return FlaskError(FlaskProblem(error.message, error.code or _code_of(error.param or "")))


def _code_of(param: str) -> str | None:
    if param == "messages":
        return "invalid_message_list"
    return "invalid_message" if param.startswith("messages[") else None
