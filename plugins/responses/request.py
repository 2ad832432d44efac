"""A Responses request, and its translation."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Options, TokenLimit, Tool, ToolCall, to_json
from heddle.plugins.openai.shapes import ResponseFormat

CUSTOM_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATELESS = "this server stores nothing, so send the whole conversation as input"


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
    format: dict[str, Any] | None = None  # a custom tool's
    tools: "list[OfferedTool] | None" = None  # a namespace's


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
        return Job(
            [self._chat()], structs.replace(self, max_tokens=limit, n=1), streamed=bool(self.stream), shape=shape
        )

    def callable(self) -> Iterator[tuple[str, str | None, OfferedTool]]:
        """The name that the model sees, the namespace, and the tool. Hosted tools would have to run here."""
        for outer in self.tools or ():
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools or () if namespace else [outer]:
                if tool.type in ("function", "custom"):
                    yield _full_name(namespace, tool.name), namespace, tool

    def _chat(self) -> Chat:
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not self.input or not items:
            raise ApiError("Invalid input: it is empty.", param="input")
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            _append(messages, _message(item, f"input[{index}]"))
        chat = Chat(
            messages,
            tools=[_tool(name, tool) for name, _, tool in self.callable()],
            parallel_calls=self.parallel_tool_calls is not False,
            effort=self.reasoning.effort if self.reasoning else None,
            adapt_system=True,
        )
        if not isinstance(choice := self.tool_choice, ChosenTool):
            return structs.replace(chat, tool_choice=choice or "auto")
        if choice.type == "allowed_tools":
            allowed = [tool.name for tool in choice.tools or () if tool.name]
            return structs.replace(chat, tool_choice=choice.mode or "auto", allowed_tools=allowed)
        return structs.replace(chat, tool_choice="required", allowed_tools=[choice.name or ""], parallel_calls=False)


def _full_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name or ""


def _tool(name: str, tool: OfferedTool) -> Tool:
    if tool.type == "function":
        return Tool(name, tool.description or "", tool.parameters, bool(tool.strict))
    syntax = (tool.format or {}).get("definition")
    return Tool(name, (tool.description or "") + (f"\nThe input's grammar:\n{syntax}" if syntax else ""), CUSTOM_INPUT)


def _message(item: InputItem, place: str) -> Message:
    match item.type:
        case "message" | None if item.role:
            return Message("system" if item.role == "developer" else item.role, _text(item.content, f"{place}.content"))
        case "reasoning":
            return Message("assistant", "", reasoning=_text(item.content or item.summary, f"{place}.content"))
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.input is None else to_json({"input": item.input}).decode()
            call = ToolCall(item.call_id or "", _full_name(item.namespace, item.name), arguments or "")
            return Message("assistant", "", tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", _text(item.output, f"{place}.output"), tool_call_id=item.call_id)
        case "item_reference":
            raise ApiError(f"Invalid {place}: {_STATELESS}.", param=place)
    problem = "expected a message with its role, reasoning, a tool call or its output"
    raise ApiError(f"Invalid {place}: {problem}, got the type {item.type!r:.50}.", param=place)


def _append(messages: list[Message], new: Message) -> None:
    """An assistant's turn is several items, and the system's may be."""
    if messages and messages[-1].role == new.role and new.role in ("assistant", "system"):
        old = messages.pop()
        content = "\n\n".join(filter(None, [old.text, new.text]))
        new = Message(new.role, content, None, old.reasoning + new.reasoning, old.tool_calls + new.tool_calls)
    messages.append(new)


def _text(content: str | list[InputPart] | None, place: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if not part.type.endswith("text") or part.text is None:
            problem = f"this server takes only text parts, with their text, and got {part.type!r:.50}"
            raise ApiError(f"Invalid {place}: {problem}.", param=place)
    return "\n".join(part.text or "" for part in content)
