"""Anthropic's Messages dialect."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from msgspec import Raw, Struct

from heddle.api.plugin import EVENTS, ApiError, Block, Blocks, Call, Generation, Route, Stream, Usage, hookimpl
from heddle.plugins.anthropic.request import MessagesRequest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any


class MessageUsage(Struct):
    input_tokens: int  # without those from the cache
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class MessageReply(Struct, tag="message"):
    id: str
    model: str
    usage: MessageUsage
    content: list[TextBlock | ThinkingBlock | ToolUseBlock] = []
    stop_reason: str | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class AnthropicProblem(Struct):
    type: str
    message: str


class AnthropicError(Struct, tag="error"):
    error: AnthropicProblem


@hookimpl
def routes() -> list[Route]:
    return [
        Route("POST", "/v1/messages", create, MessagesRequest, MessageReply, shape, EVENTS),
        Route("POST", "/v1/messages/count_tokens", count_tokens, MessagesRequest, TokenCount, shape),
    ]


async def create(call: Call[MessagesRequest]) -> MessageReply | Stream:
    """Answer a chat, in Anthropic's Messages API."""
    model = call.model(call.body.model)
    generation = await model.generate(call.body.job())
    head = f"msg_{call.id}", model.name
    if call.body.stream:
        events = _events(MessageReply(*head, _usage(generation.usage)), generation)
        return Stream(events, named=True, keep_alive=b'event: ping\ndata: {"type": "ping"}\n\n')
    blocks = await Blocks(generation).fold()
    content = [_content(block) for block in blocks.all]
    return MessageReply(*head, _usage(generation.usage), content, _stop_reason(blocks), blocks.stop)


async def count_tokens(call: Call[MessagesRequest]) -> TokenCount:
    """Count the tokens of a chat's prompt."""
    return TokenCount(len(await call.model(call.body.model).tokenize(call.body.chat())))


def shape(error: ApiError) -> AnthropicError:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Clients know by these words that they should shorten the history.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return AnthropicError(AnthropicProblem(kind, lead + error.message))


async def _events(message: MessageReply, generation: Generation) -> AsyncIterator[dict[str, Any]]:
    yield dict(type="message_start", message=message)
    async for stage, block, text in (blocks := Blocks(generation)):
        if stage == "start":
            yield dict(type="content_block_start", index=block.index, content_block=_content(block))
        elif stage == "add":
            kind, key = _DELTAS[block.kind]
            yield dict(type="content_block_delta", index=block.index, delta={"type": kind, key: text})
        else:
            yield dict(type="content_block_stop", index=block.index)
    ending = dict(stop_reason=_stop_reason(blocks), stop_sequence=blocks.stop)
    yield dict(type="message_delta", delta=ending, usage=_usage(generation.usage))
    yield dict(type="message_stop")


def _content(block: Block) -> TextBlock | ThinkingBlock | ToolUseBlock:
    if call := block.call:
        return ToolUseBlock(call.id, call.name, Raw(block.text) if call.complete and block.text else {})
    return TextBlock(block.text) if block.kind == "text" else ThinkingBlock(block.text)


def _stop_reason(blocks: Blocks) -> str:
    return "stop_sequence" if blocks.stop else _STOP_REASONS[blocks.finish or "stop"]


def _usage(usage: Usage) -> MessageUsage:
    return MessageUsage(usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens)
