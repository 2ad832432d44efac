"""`/api/chat` and `/api/generate`."""

import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw, Struct

from heddle.api.plugin import Call, CallPiece, Delta, Generation, Stream
from heddle.plugins.ollama.models import find
from heddle.plugins.ollama.request import OllamaChat, OllamaGenerate
from heddle.plugins.openai.chat import TokenLogprob, token_logprob

LINES = "application/x-ndjson"


class CalledFunction(Struct):
    index: int
    name: str
    arguments: Any


class Called(Struct):
    id: str
    function: CalledFunction


class Said(Struct, omit_defaults=True):
    role: str
    content: str
    thinking: str = ""
    tool_calls: list[Called] = []


class Line(Struct, omit_defaults=True):
    """A chat's has `message`, and a generation's has `response` and `thinking`. Durations are nanoseconds."""

    model: str
    created_at: datetime
    done: bool
    message: Said | None = None
    response: str | None = None
    thinking: str = ""
    logprobs: list[TokenLogprob] = []
    done_reason: str | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


async def chat(call: Call[OllamaChat]) -> Line | Stream:
    """Answer a chat, as Ollama does."""
    return await _answer(call, call.body)


async def generate(call: Call[OllamaGenerate]) -> Line | Stream:
    """Answer one prompt, as Ollama does."""
    return await _answer(call, call.body)


async def _answer(call: Call[Any], request: OllamaChat | OllamaGenerate) -> Line | Stream:
    model, began = find(call, request.model), time.monotonic()
    unfinished: list[str] = []  # pieces of a call's arguments, since Ollama sends each call whole

    def called(piece: CallPiece) -> list[Called]:
        unfinished.append(piece.arguments)
        if not piece.complete:
            return []
        arguments = Raw("".join(unfinished))
        unfinished.clear()
        return [Called(piece.id, CalledFunction(piece.index, piece.name, arguments))]

    def line(delta: Delta) -> Line:
        line = Line(request.model or model.name, datetime.now(UTC), bool(delta.finish))
        line.logprobs = [token_logprob(token) for token in delta.scored]
        if isinstance(request, OllamaChat):
            calls = [each for piece in delta.calls for each in called(piece)]
            line.message = Said("assistant", delta.text, delta.reasoning, calls)
        else:
            line.response, line.thinking = delta.text, delta.reasoning
        return line

    if not (prompt := request.prompt_or_none()):  # a request to load the model
        loaded = line(Delta(0, "", [], "stop"))
        loaded.done_reason = "load"
        return loaded
    generation = await model.generate(request.job(prompt))
    if request.stream is False:
        [whole] = await generation.fold()
        return _closed(line(whole), whole, generation, began)

    async def lines() -> AsyncIterator[Line]:
        async for delta in generation:
            piece = line(Delta(0, delta.text, delta.scored, None, delta.reasoning, delta.calls))
            if delta.text or delta.reasoning or delta.scored or any(each.complete for each in delta.calls):
                yield piece
            if delta.finish:  # on a line of its own, since some clients read no text from the last
                yield _closed(line(Delta(0, "", [], delta.finish)), delta, generation, began)

    return Stream(lines(), LINES, before=b"", after=b"\n", keep_alive=b" ")  # JSON may start with spaces


def _closed(line: Line, last: Delta, generation: Generation, began: float) -> Line:
    now, usage = time.monotonic(), generation.usage
    first = generation.first_token_at or now
    line.done_reason = "length" if last.finish == "length" else "stop"
    line.prompt_eval_count, line.eval_count, line.load_duration = usage.prompt_tokens, usage.completion_tokens, 0
    line.prompt_eval_duration, line.eval_duration = round((first - began) * 1e9), round((now - first) * 1e9)
    line.total_duration = line.prompt_eval_duration + line.eval_duration
    return line
