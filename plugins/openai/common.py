"""What completions and chat have in common: the fields, the envelope and the stream."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Generic, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from heddle.api.plugin import MAX_TOP_LOGPROBS, ApiError, Delta, Generation, Model, Stream, Usage
from heddle.plugins.openai.shapes import Shaped

C = TypeVar("C")
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

# An unsupported field with one of these values asks for nothing, and is accepted.
_HARMLESS: tuple[Any, ...] = (None, "", [], "auto", "none", ["text"])


class Unsupported(Shaped, frozen=True, kw_only=True):
    """Fields of OpenAI's and vLLM's that would change the answer, and so cannot be ignored."""

    functions: Any = None
    function_call: Any = None
    modalities: Any = None
    audio: Any = None
    web_search_options: Any = None
    suffix: Any = None
    documents: Any = None
    use_beam_search: Any = None
    prompt_logprobs: Any = None
    truncate_prompt_tokens: Any = None
    include_stop_str_in_output: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Request(Unsupported, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None

    def check(self, *others: str) -> None:
        """Refuse a request that sets an unsupported field, or one of the fields that `others` names."""
        for name in (*Unsupported.__annotations__, *others):
            value = getattr(self, name)
            if value is not False and value not in _HARMLESS:
                raise ApiError(f"This server does not support {name}.", param=name, code="unsupported_parameter")


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails

    @classmethod
    def of(cls, usage: Usage) -> "TokenUsage":
        return cls(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            prompt_tokens_details=PromptDetails(usage.cached_tokens),
            completion_tokens_details=CompletionDetails(usage.reasoning_tokens),
        )


class Reply(Struct, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: TokenUsage | UnsetType | None = UNSET


class Envelope:
    """Wraps a generation's choices in a reply, or in a stream of chunks that all carry the same id and time."""

    def __init__(self, reply_id: str, kind: str, model: Model, generation: Generation) -> None:
        self._id = reply_id
        self._kind = kind
        self._created = int(time.time())
        self._model_name = model.name
        self._generation = generation

    async def whole(self, choice_of: Callable[[Delta], C]) -> Reply[C]:
        choices = [choice_of(delta) for delta in await self._generation.fold()]
        return self._reply(choices, TokenUsage.of(self._generation.usage))

    def stream(self, request: Request, choice_of: Callable[[Delta], C], opening: list[C]) -> Stream:
        """`opening` is sent before the first delta."""
        with_usage = request.stream_options and request.stream_options.include_usage
        no_usage = None if with_usage else UNSET  # OpenAI sends a null until the last chunk, or else no such field

        async def events() -> AsyncIterator[Reply[C] | bytes]:
            for choice in opening:
                yield self._reply([choice], no_usage)
            async for delta in self._generation:
                yield self._reply([choice_of(delta)], no_usage)
            if with_usage:
                yield self._reply([], TokenUsage.of(self._generation.usage))
            yield b"[DONE]"

        return Stream(events())

    def _reply(self, choices: list[C], usage: TokenUsage | UnsetType | None) -> Reply[C]:
        return Reply(self._id, self._kind, self._created, self._model_name, choices, usage)


def token_text(data: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
