"""The dialect of vLLM's demo server, and of the WizardLM chat in front of it."""

import functools
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from heddle.api.plugin import ApiError, Call, Chat, Message, Options, Route, Stream, hookimpl, lazily
from heddle.plugins.legacy.models import find_generator
from heddle.plugins.openai.sampling import Sampling

DEFAULTS = Options(temperature=1, top_p=1, top_k=-1, max_tokens=16)
MAX_EXCHANGES = 2**14  # more would be beyond the limit on a chat's messages
NDJSON = "application/x-ndjson"

Exchange = Annotated[list[str], Meta(min_length=2, max_length=2)]  # the user's text, and the answer


class Settings(Struct, frozen=True):
    generate_delimiter: Annotated[
        Literal["newline", "nul"], Meta(description="What ends each object that /generate streams.")
    ] = "newline"


class GenerateRequest(Sampling, frozen=True, kw_only=True):
    prompt: str
    model: str | None = None
    stream: bool | None = None


class GenerateReply(Struct):
    text: Sequence[str]


class TurnRequest(Sampling, frozen=True, kw_only=True):
    prompt: str
    model: str | None = None
    system_prompt: str | None = None
    history: Annotated[list[Exchange], Meta(max_length=MAX_EXCHANGES)] | None = None


class TurnReply(Struct):
    system_prompt: str
    history: list[Exchange]
    user: str = field(name="USER")
    assistant: str = field(name="ASSISTANT")


class DemoError(Struct):
    detail: str


@hookimpl
def settings() -> type[Settings]:
    return Settings


@hookimpl
def routes(settings: Settings) -> list[Route]:
    delimiter = b"\0" if settings.generate_delimiter == "nul" else b"\n"
    handler = functools.partial(generate, delimiter)
    return [
        Route("POST", "/generate", handler, GenerateRequest, GenerateReply, errors=error_body, streams=NDJSON),
        Route("POST", "/api", turn, TurnRequest, TurnReply, errors=error_body),
    ]


async def generate(delimiter: bytes, call: Call[GenerateRequest]) -> GenerateReply | Stream:
    """Continue a prompt. Each text starts with the prompt, and a stream repeats the whole reply as it grows."""
    request = call.body
    job = request.job_for([request.prompt], DEFAULTS, streamed=bool(request.stream))
    generation = await find_generator(call, request.model).generate(job)

    def reply() -> GenerateReply:
        return GenerateReply(lazily(lambda text: request.prompt + text, generation.texts))

    if not request.stream:
        await generation.fold()
        return reply()

    async def growing() -> AsyncIterator[GenerateReply]:
        async for _ in generation.batches():
            yield reply()

    return Stream(growing(), NDJSON, before=b"", after=delimiter, keep_alive=b" ")  # JSON may start with spaces


async def turn(call: Call[TurnRequest]) -> TurnReply:
    """Answer the next turn of a chat."""
    request = call.body
    chat = await call.offload(_chat_of, request)
    generation = await find_generator(call, request.model).generate(request.with_one_choice().job_for([chat]))
    choices = await generation.fold()
    return TurnReply(request.system_prompt or "", request.history or [], request.prompt, choices[0].text.strip())


def _chat_of(request: TurnRequest) -> Chat:
    if not request.prompt:
        raise ApiError("Invalid prompt: it is empty.", param="prompt")
    messages = [Message("system", request.system_prompt)] if request.system_prompt else []
    for question, answer in request.history or ():
        messages += [Message("user", question), Message("assistant", answer)]
    return Chat([*messages, Message("user", request.prompt)])


def error_body(error: ApiError) -> DemoError:
    return DemoError(error.message)
