"""`/v1/chat/completions`."""

from typing import Any

from msgspec import Struct, structs

from heddle.api.plugin import (
    ApiError,
    Call,
    Chat,
    Delta,
    Finish,
    Job,
    Message,
    Model,
    Options,
    ScoredToken,
    Stream,
    TokenLimit,
)
from heddle.plugins.openai.common import Envelope, Reply, Request, TopLogprobs, token_text
from heddle.plugins.openai.tools import EarlierCall, FunctionCall, FunctionTool, Invocation, ToolChoice, choice_fields


class Part(Struct, frozen=True):
    type: str
    text: str | None = None


class ChatMessage(Struct, frozen=True):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


class ChatRequest(Request, frozen=True, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None


class Alternative(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class Answer(Struct, omit_defaults=True):
    role: str
    content: str | None
    refusal: None
    reasoning: str | None = None  # clients read one of these two names
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] = []


class Piece(Struct, omit_defaults=True):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] = []


class Choice(Struct):
    index: int
    message: Answer
    logprobs: Logprobs | None
    finish_reason: Finish | None


class ChunkChoice(Struct):
    index: int
    delta: Piece
    logprobs: Logprobs | None = None
    finish_reason: Finish | None = None


async def chat(call: Call[ChatRequest]) -> Reply[Choice] | Stream:
    """Answer a chat."""
    return await answer(call.id, call.body, call.model(call.body.model), Options())


async def answer(
    call_id: str, request: ChatRequest, model: Model, defaults: Options, *, system: str = "", full_deltas: bool = False
) -> Reply[Choice] | Stream:
    """`system` opens a chat that has no system message first. With `full_deltas`, each delta has both fields."""
    request.check()
    if request.top_logprobs and not request.logprobs:
        raise ApiError("Invalid top_logprobs: it needs logprobs to be true.", param="top_logprobs")
    if request.max_completion_tokens is not None:
        request = structs.replace(request, max_tokens=request.max_completion_tokens)
    prompt, top = chat_of(request), (request.top_logprobs or 0) if request.logprobs else None
    if system and prompt.messages and prompt.messages[0].role != "system":
        prompt.messages.insert(0, Message("system", system))
    generation = await model.generate(
        Job([prompt], request, defaults, logprobs=top, streamed=bool(request.stream), shape=request.shape())
    )
    # Without a new turn, the answer goes on from the last message.
    role = "assistant" if prompt.open_reply else prompt.messages[-1].role
    echoed = prompt.messages[-1].text if request.echo and prompt.messages[-1].role == role else ""

    def logprobs(delta: Delta) -> Logprobs | None:
        return Logprobs([token_logprob(token) for token in delta.scored]) if request.logprobs else None

    def choice(delta: Delta) -> Choice:
        calls, thought = [FunctionCall.of(piece) for piece in delta.calls], delta.reasoning or None
        content = echoed + delta.text or (None if calls else "")
        return Choice(delta.index, Answer(role, content, None, thought, thought, calls), logprobs(delta), delta.finish)

    announced: set[str] = set()  # clients join whatever a call's pieces repeat, its id and name too

    def chunk(delta: Delta) -> ChunkChoice:
        piece = Piece(role, delta.text) if full_deltas else Piece(content=delta.text or None)
        piece.reasoning = piece.reasoning_content = delta.reasoning or None
        for call in delta.calls:
            further = FunctionCall(Invocation(call.arguments), index=call.index)
            piece.tool_calls.append(further if call.id in announced else FunctionCall.of(call, call.index))
            announced.add(call.id)
        return ChunkChoice(delta.index, piece, logprobs(delta), delta.finish)

    if not request.stream:
        return await Envelope(f"chatcmpl-{call_id}", "chat.completion", model, generation).whole(choice)
    opening = [ChunkChoice(index, Piece(role, echoed)) for index in range(generation.choices)]
    return Envelope(f"chatcmpl-{call_id}", "chat.completion.chunk", model, generation).stream(request, chunk, opening)


def chat_of(request: ChatRequest) -> Chat:
    if request.add_generation_prompt and request.continue_final_message:
        raise ApiError(
            "Set only one of add_generation_prompt and continue_final_message.", param="add_generation_prompt"
        )
    return Chat(
        [_message(message, f"messages[{index}]") for index, message in enumerate(request.messages)],
        open_reply=request.add_generation_prompt is not False and not request.continue_final_message,
        continue_last=bool(request.continue_final_message),
        variables=request.chat_template_kwargs or {},
        template=None if request.chat_template == "None" else request.chat_template,  # as OpenLLM's clients unset it
        tools=[tool.tool() for tool in request.tools or ()],
        effort=request.reasoning_effort or None,
        **choice_fields(request.tool_choice, request.parallel_tool_calls),
    )


def _message(message: ChatMessage, place: str) -> Message:
    role: Any = "system" if message.role == "developer" else message.role
    if role == "function" or message.function_call:
        problem = "this server supports tools, but not the older functions"
        raise ApiError(f"Invalid {place}: {problem}.", param=place, code="unsupported_parameter")
    if role not in ("system", "user", "assistant", "tool"):
        problem = f"expected system, developer, user, assistant or tool, got {role!r:.50}"
        raise ApiError(f"Invalid {place}.role: {problem}.", param=f"{place}.role")
    if message.content is None and role != "assistant":
        raise ApiError(f"Invalid {place}.content: this field is required.", param=f"{place}.content")
    reasoning = message.reasoning_content or message.reasoning or ""
    calls = [earlier.call() for earlier in message.tool_calls or ()]
    return Message(role, _text(message.content, place), message.name, reasoning, calls, message.tool_call_id)


def _text(content: str | list[Part] | None, place: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type != "text" or part.text is None:
            problem = f"this server takes only parts of type text, with their text, and got {part.type!r:.50}"
            raise ApiError(f"Invalid {place}.content: {problem}.", param=f"{place}.content")
    return "\n".join(part.text or "" for part in content)


def token_logprob(token: ScoredToken) -> TokenLogprob:
    top = [Alternative(token_text(other.data), other.logprob, list(other.data)) for other in token.top]
    return TokenLogprob(token_text(token.data), token.logprob, list(token.data), top)
