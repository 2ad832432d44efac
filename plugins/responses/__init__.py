"""OpenAI's Responses dialect, without stored responses."""

import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import EVENTS, ApiError, Block, Blocks, Call, Finish, Generation, Route, Stream, Usage, hookimpl
from heddle.plugins.responses.request import ChosenTool, OfferedTool, ResponsesRequest

Status = Literal["in_progress", "completed", "incomplete", "failed"]
Event = tuple[str, dict[str, Any]]  # a stream event's type, without the prefix "response.", and its fields


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class Item(Struct):
    id: str
    status: Status


class MessageItem(Item, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: list[Any] = []


class FunctionCallItem(Item, tag="function_call", omit_defaults=True):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Item, tag="custom_tool_call", omit_defaults=True):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[OutputItem] = []
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    usage: ResponseUsage | None = None
    store: bool = False
    # The remaining fields repeat the request's.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    temperature: float | None
    tool_choice: str | ChosenTool
    tools: list[OfferedTool]
    top_p: float | None


@hookimpl
def routes() -> list[Route]:
    return [Route("POST", "/v1/responses", create, ResponsesRequest, Response, streams=EVENTS)]


async def create(call: Call[ResponsesRequest]) -> Response | Stream:
    """Answer a chat, in OpenAI's Responses API."""
    model = call.model(call.body.model)
    generation = await model.generate(call.body.job())
    writer = Writer(call, model.name, generation)
    if call.body.stream:
        return Stream(_numbered(writer.events()), named=True)
    async for _ in writer.events():
        pass
    return writer.response


async def _numbered(events: AsyncIterator[Event]) -> AsyncIterator[dict[str, Any]]:
    numbers = itertools.count()
    async for kind, fields in events:
        yield dict(type=f"response.{kind}", sequence_number=next(numbers), **fields)


class Writer:
    """Builds the response from a generation, and yields a stream event for each change to it."""

    def __init__(self, call: Call[ResponsesRequest], model: str, generation: Generation) -> None:
        request = call.body
        self._id = call.id
        self._generation = generation
        self._tools = {tool.full_name: tool for tool in request.client_tools()}
        self.response = Response(
            id=f"resp_{call.id}",
            created_at=int(time.time()),
            model=model,
            instructions=request.instructions,
            max_output_tokens=request.max_output_tokens,
            metadata=request.metadata or {},
            parallel_tool_calls=request.parallel_tool_calls is not False,
            temperature=request.temperature,
            tool_choice=request.tool_choice or "auto",
            tools=[tool for tool in request.tools or () if tool.type in ("function", "custom", "namespace")],
            top_p=request.top_p,
        )

    async def events(self) -> AsyncIterator[Event]:
        response = self.response
        blocks = Blocks(self._generation)
        yield "created", dict(response=response)
        yield "in_progress", dict(response=response)
        try:
            async for stage, block, added in blocks:
                status = _final_status(block, blocks.finish) if stage == "end" else "in_progress"
                item = self._item(block, status)
                if stage == "start":
                    yield "output_item.added", dict(output_index=block.index, item=item)
                for kind, fields in _item_events(stage, item, block.text, added):
                    yield kind, dict(item_id=item.id, output_index=block.index, **fields)
                if stage == "end":
                    response.output.append(item)
                    yield "output_item.done", dict(output_index=block.index, item=item)
        except ApiError as error:
            response.status = "failed"
            response.error = dict(code="server_error", message=error.message)
            yield "failed", dict(response=response)
            raise
        response.usage = _usage(self._generation.usage)
        if blocks.finish == "length":
            response.status = "incomplete"
            response.incomplete_details = dict(reason="max_output_tokens")
        else:
            response.status = "completed"
        yield response.status, dict(response=response)

    def _item(self, block: Block, status: Status) -> OutputItem:
        suffix = f"{self._id}_{block.index}"
        text = block.text
        if block.kind == "reasoning":
            return ReasoningItem(f"rs_{suffix}", status, [ReasoningText(text)] if text else [])
        if not block.call:
            return MessageItem(f"msg_{suffix}", status, [OutputText(text)] if text else [])
        tool = self._tools[block.call.name]
        name = tool.offered.name or ""
        if tool.offered.type == "function":
            return FunctionCallItem(f"fc_{suffix}", status, block.call.id, name, text, tool.namespace)
        custom_input = json.loads(text)["input"] if status == "completed" else ""
        return CustomCallItem(f"ctc_{suffix}", status, block.call.id, name, custom_input, tool.namespace)


def _final_status(block: Block, finish: Finish | None) -> Status:
    is_cut_off = not block.call.complete if block.call else finish == "length"
    return "incomplete" if is_cut_off else "completed"


def _item_events(stage: str, item: OutputItem, whole: str, added: str) -> Iterator[Event]:
    """The events within an item. A custom tool's input comes at once, since the model writes it as JSON."""
    match item, stage:
        case FunctionCallItem(), "add":
            yield "function_call_arguments.delta", dict(delta=added)
        case FunctionCallItem(name=name), "end":
            yield "function_call_arguments.done", dict(arguments=whole, name=name)
        case CustomCallItem(input=text), "end":
            yield "custom_tool_call_input.delta", dict(delta=text)
            yield "custom_tool_call_input.done", dict(input=text)
        case MessageItem(), _:
            yield from _text_events(stage, "output_text", OutputText(whole), added)
        case ReasoningItem(), _:
            yield from _text_events(stage, "reasoning_text", ReasoningText(whole), added)


def _text_events(stage: str, kind: str, part: OutputText | ReasoningText, added: str) -> Iterator[Event]:
    if stage == "start":
        yield "content_part.added", dict(content_index=0, part=part)
    elif stage == "add":
        yield f"{kind}.delta", dict(content_index=0, delta=added, logprobs=[])
    else:
        yield f"{kind}.done", dict(content_index=0, text=part.text, logprobs=[])
        yield "content_part.done", dict(content_index=0, part=part)


def _usage(usage: Usage) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=usage.prompt_tokens,
        input_tokens_details=dict(cached_tokens=usage.cached_tokens, cache_write_tokens=0),
        output_tokens=usage.completion_tokens,
        output_tokens_details=dict(reasoning_tokens=usage.reasoning_tokens),
        total_tokens=usage.total_tokens,
    )
