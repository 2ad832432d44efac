"""`/tokenize` and `/detokenize`, as vLLM has them."""

from msgspec import Struct

from heddle.api.plugin import ApiError, Call, Route, hookimpl
from heddle.plugins.openai.chat import ChatRequest, chat_of
from heddle.plugins.openai.messages import ChatMessage
from heddle.plugins.openai.unsupported import OnlyTrue, Unsupported, refuse_unsupported, unsupported


class TokenizeRequest(ChatRequest, frozen=True, kw_only=True):
    prompt: str | None = None
    messages: list[ChatMessage] | None = None  # type: ignore[assignment]
    add_special_tokens: bool | None = None
    add_special: bool | None = None  # llama.cpp's name for that

    parse_special: OnlyTrue = None
    return_token_strs: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    with_pieces: Unsupported = None


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(Struct, frozen=True):
    tokens: list[int]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


@hookimpl
def routes() -> list[Route]:
    return [
        Route("POST", "/tokenize", tokenize, TokenizeRequest, Tokens),
        Route("POST", "/detokenize", detokenize, DetokenizeRequest, Detokenized),
    ]


async def tokenize(call: Call[TokenizeRequest]) -> Tokens:
    """The tokens that the model would get for a prompt or a chat."""
    request = call.body
    model = call.model(request.model)
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("Set exactly one of prompt and messages.", param="prompt")
    refuse_unsupported(request)
    if request.add_special_tokens and request.prompt is None:
        raise unsupported("add_special_tokens")
    prompt = await call.offload(chat_of, request) if request.prompt is None else request.prompt
    tokens = await model.tokenize(prompt, bare=False in (request.add_special_tokens, request.add_special))
    return Tokens(tokens, len(tokens), model.context)


async def detokenize(call: Call[DetokenizeRequest]) -> Detokenized:
    """The text of some tokens, control tokens included."""
    model = call.model(call.body.model)
    return Detokenized(await model.detokenize(call.body.tokens))
