"""A request to `/v1/responses`, and its translation into a job."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Options, TextPart, TokenLimit, Tool, ToolCall, to_json
from heddle.plugins.openai.shapes import ResponseFormat

# A custom tool takes free text. The model sees it as a function with this one parameter.
CUSTOM_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATELESS = "this server stores nothing, so send the whole conversation as input"
_EMPTY_LINE = TextPart("")  # the engine puts each part on a line of its own


class InputPart(Struct, frozen=True):
    type: str
    text: str | None = None


class InputItem(Struct, frozen=True):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None


class OfferedTool(Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a custom tool's input
    tools: "list[OfferedTool] | None" = None  # the members of a namespace


class ClientTool(NamedTuple):
    """A tool that the client runs, and so one that the model may call."""

    full_name: str  # with its namespace, as the model sees it
    namespace: str | None
    offered: OfferedTool


class ChosenTool(Struct, frozen=True, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[OfferedTool] | None = None


class TextConfig(Struct, frozen=True):
    format: ResponseFormat | None = None


class Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesRequest(Options, frozen=True, kw_only=True):
    input: str | list[InputItem] | None = None
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    stream: bool | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None

    def job(self) -> Job:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise ApiError(f"Invalid {name}: {_STATELESS}.", param=name, code="unsupported_parameter")
        if self.top_logprobs:
            message = "This route does not support top_logprobs: use /v1/chat/completions."
            raise ApiError(message, param="top_logprobs", code="unsupported_parameter")
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        shape = self.text.format.shape("text.format") if self.text and self.text.format else None
        options = structs.replace(self, max_tokens=limit, n=1)
        return Job([self._chat()], options, streamed=bool(self.stream), shape=shape)

    def client_tools(self) -> Iterator[ClientTool]:
        """Hosted tools are left out, since they would have to run on this server."""
        for outer in self.tools or ():
            namespace = outer.name if outer.type == "namespace" else None
            members = (outer.tools or []) if namespace else [outer]
            for tool in members:
                if tool.type in ("function", "custom"):
                    yield ClientTool(_full_name(namespace, tool.name), namespace, tool)

    def _messages(self) -> list[Message]:
        if not self.input:
            raise ApiError("Invalid input: it is empty.", param="input")
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += [_message(item, f"input[{index}]") for index, item in enumerate(items)]
        return _merge_turns(messages)

    def _chat(self) -> Chat:
        chat = Chat(
            self._messages(),
            tools=[_tool(tool.full_name, tool.offered) for tool in self.client_tools()],
            parallel_calls=self.parallel_tool_calls is not False,
            effort=self.reasoning.effort if self.reasoning else None,
            adapt_system=True,
        )
        choice = self.tool_choice
        if not isinstance(choice, ChosenTool):
            return structs.replace(chat, tool_choice=choice or "auto")
        if choice.type == "allowed_tools":
            allowed = [tool.name for tool in choice.tools or () if tool.name]
            return structs.replace(chat, tool_choice=choice.mode or "auto", allowed_tools=allowed)
        return structs.replace(chat, tool_choice="required", allowed_tools=[choice.name or ""], parallel_calls=False)


def _full_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name or ""


def _tool(name: str, tool: OfferedTool) -> Tool:
    description = tool.description or ""
    if tool.type == "function":
        return Tool(name, description, tool.parameters, bool(tool.strict))
    if grammar := (tool.format or {}).get("definition"):
        description += f"\nThe input's grammar:\n{grammar}"
    return Tool(name, description, CUSTOM_INPUT)


def _message(item: InputItem, place: str) -> Message:
    match item.type:
        case "message" | None if item.role:
            parts = _text_parts(item.content, f"{place}.content")
            return Message("system" if item.role == "developer" else item.role, parts)
        case "reasoning":
            reasoning = Message("assistant", _text_parts(item.content or item.summary, f"{place}.content"))
            return Message("assistant", "", reasoning=reasoning.text)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.input is None else to_json({"input": item.input}).decode()
            call = ToolCall(item.call_id or "", _full_name(item.namespace, item.name), arguments or "")
            return Message("assistant", "", tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", _text_parts(item.output, f"{place}.output"), tool_call_id=item.call_id)
        case "item_reference":
            raise ApiError(f"Invalid {place}: {_STATELESS}.", param=place)
    problem = "expected a message with its role, reasoning, a tool call or its output"
    raise ApiError(f"Invalid {place}: {problem}, got the type {item.type!r:.50}.", param=place)


def _merge_turns(messages: list[Message]) -> list[Message]:
    """An assistant's turn comes as several items in a row, and the system's may too."""
    merged: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role in ("assistant", "system"):
            merged.append(_one_turn(list(run)))
        else:
            merged += run
    return merged


def _one_turn(messages: list[Message]) -> Message:
    """Each message that has text becomes a paragraph."""
    parts: list[TextPart] = []
    for message in messages:
        if text := message.text:
            if parts:
                parts.append(_EMPTY_LINE)
            parts.append(TextPart(text))
    reasoning = "".join(message.reasoning for message in messages)
    calls = [call for message in messages for call in message.tool_calls]
    return Message(messages[0].role, parts, reasoning=reasoning, tool_calls=calls)


def _text_parts(content: str | list[InputPart] | None, place: str) -> list[TextPart]:
    if not isinstance(content, list):
        return [TextPart(content or "")]
    parts = []
    for part in content:
        if not part.type.endswith("text") or part.text is None:
            problem = f"this server takes only text parts, with their text, and got {part.type!r:.50}"
            raise ApiError(f"Invalid {place}: {problem}.", param=place)
        parts.append(TextPart(part.text))
    return parts
