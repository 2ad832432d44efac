"""OpenAI's Responses dialect, without stored responses."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from heddle.api.plugin import EVENTS, Call, Route, Stream, hookimpl
from heddle.plugins.responses.objects import Response, new_response
from heddle.plugins.responses.request import ResponsesRequest
from heddle.plugins.responses.writer import Writer


@hookimpl
def routes() -> list[Route]:
    return [Route("POST", "/v1/responses", create, ResponsesRequest, Response, streams=EVENTS)]


async def create(call: Call[ResponsesRequest]) -> Response | Stream:
    """Answer a chat, in OpenAI's Responses API."""
    request = call.body
    model = call.model(request.model)
    generation = await model.generate(await call.offload(request.job))
    configuration = await call.offload(request.configuration)
    response = await call.offload(
        new_response, f"resp_{call.id}", model.name, request, configuration, generation.options
    )
    events = Writer(response, configuration.tools, generation).events()
    if request.stream:
        return NumberedStream((dict(type=f"response.{kind}", **fields) async for kind, fields in events), named=True)
    async for _ in events:
        pass
    return response


class NumberedStream(Stream, frozen=True):
    """Gives each event its sequence number, and so also the error that ends a failed stream."""

    numbers: Iterator[int] = msgspec.field(default_factory=itertools.count)

    def frame(self, item: Any) -> Iterator[bytes]:
        if not isinstance(item, dict):
            # OpenAI's types have the error's fields in the event, and Open Responses has them under `error`.
            error = msgspec.to_builtins(item)["error"]
            item = error | dict(type="error", error=error)
        return super().frame(item | dict(sequence_number=next(self.numbers)))
