"""`/v1/chat/completions`: the request's translation into a chat, and the reply, whole or streamed."""

from typing import Any

from msgspec import Struct, structs

from heddle.api.plugin import (
    ApiError,
    Call,
    Chat,
    Content,
    Delta,
    Finish,
    Job,
    Message,
    Model,
    Options,
    ScoredToken,
    Stream,
    TextPart,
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
    reasoning: str | None = None  # some clients read this name, and others the next
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] = []


# The `delta` of a streamed chunk.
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
    """`system` opens a chat that has no system message first. With `full_deltas`, each delta has role and content."""
    job = chat_job(request, defaults)
    [prompt] = job.prompts
    assert isinstance(prompt, Chat)
    if system and prompt.messages and prompt.messages[0].role != "system":
        prompt.messages.insert(0, Message("system", system))
    generation = await model.generate(job)

    writer = _ChoiceWriter(request, prompt, full_deltas)
    reply_id = f"chatcmpl-{call_id}"
    if not request.stream:
        return await Envelope(reply_id, "chat.completion", model, generation).whole(writer.whole)
    opening = [writer.opening(index) for index in range(generation.choices)]
    return Envelope(reply_id, "chat.completion.chunk", model, generation).stream(request, writer.chunk, opening)


class _ChoiceWriter:
    """Turns the engine's deltas into the choices of one reply."""

    def __init__(self, request: ChatRequest, prompt: Chat, full_deltas: bool) -> None:
        # Without a generation prompt, the answer continues the last message.
        self._role = "assistant" if prompt.open_reply else prompt.messages[-1].role
        echoes = request.echo and prompt.messages[-1].role == self._role
        self._echo = prompt.messages[-1].text if echoes else ""
        self._with_logprobs = request.logprobs
        self._full_deltas = full_deltas
        self._announced_calls: set[str] = set()

    def whole(self, delta: Delta) -> Choice:
        calls = [FunctionCall.of(piece) for piece in delta.calls]
        text = self._echo + delta.text
        reasoning = delta.reasoning or None
        message = Answer(
            role=self._role,
            content=None if calls and not text else text,
            refusal=None,
            reasoning=reasoning,
            reasoning_content=reasoning,
            tool_calls=calls,
        )
        return Choice(delta.index, message, self._logprobs(delta), delta.finish)

    def opening(self, index: int) -> ChunkChoice:
        return ChunkChoice(index, Piece(self._role, self._echo))

    def chunk(self, delta: Delta) -> ChunkChoice:
        piece = Piece(self._role, delta.text) if self._full_deltas else Piece(content=delta.text or None)
        piece.reasoning = piece.reasoning_content = delta.reasoning or None
        for call in delta.calls:
            # Clients concatenate every field of a tool call's pieces, so only the first has the id and the name.
            if call.id in self._announced_calls:
                piece.tool_calls.append(FunctionCall(Invocation(call.arguments), index=call.index))
            else:
                piece.tool_calls.append(FunctionCall.of(call, call.index))
                self._announced_calls.add(call.id)
        return ChunkChoice(delta.index, piece, self._logprobs(delta), delta.finish)

    def _logprobs(self, delta: Delta) -> Logprobs | None:
        return Logprobs([token_logprob(token) for token in delta.scored]) if self._with_logprobs else None


def chat_job(request: ChatRequest, defaults: Options) -> Job:
    request.check()
    if request.top_logprobs and not request.logprobs:
        raise ApiError("Invalid top_logprobs: it needs logprobs to be true.", param="top_logprobs")
    if request.max_completion_tokens is not None:
        request = structs.replace(request, max_tokens=request.max_completion_tokens)
    prompt = chat_of(request)
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    return Job([prompt], request, defaults, logprobs=logprobs, streamed=bool(request.stream), shape=request.shape())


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
        template=None if request.chat_template == "None" else request.chat_template,  # OpenLLM's clients send "None"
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
    return Message(role, _content(message.content, place), message.name, reasoning, calls, message.tool_call_id)


def _content(content: str | list[Part] | None, place: str) -> Content:
    if isinstance(content, list):
        return [_text_part(part, place) for part in content]
    return content or ""


def _text_part(part: Part, place: str) -> TextPart:
    if part.type != "text" or part.text is None:
        problem = f"this server takes only parts of type text, with their text, and got {part.type!r:.50}"
        raise ApiError(f"Invalid {place}.content: {problem}.", param=f"{place}.content")
    return TextPart(part.text)


def token_logprob(token: ScoredToken) -> TokenLogprob:
    top = [Alternative(token_text(other.data), other.logprob, list(other.data)) for other in token.top]
    return TokenLogprob(token_text(token.data), token.logprob, list(token.data), top)
