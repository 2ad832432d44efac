"""A request to `/v1/messages`, and its translation into a job."""

import itertools
import re
from typing import Any, Literal

from msgspec import Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Options, Shape, TextPart, Tool, ToolCall, to_json

# Claude Code changes this line with each request, so every turn would miss the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Anthropic defines these tools' schemas, and the client runs them. Any other type would run on Anthropic's side.
_BUILT_IN = ("bash_", "computer_", "memory_", "text_editor_")
_EMPTY_LINE = TextPart("")  # the engine puts each part on a line of its own


# A content block of any type.
class Content(Struct, frozen=True):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Content] | None" = None
    is_error: bool | None = None


class Turn(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content]


class ToolDefinition(Struct, frozen=True):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, frozen=True):
    type: str


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Options, frozen=True, kw_only=True):
    messages: list[Turn]
    model: str | None = None
    system: str | list[Content] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def job(self) -> Job:
        config = self.output_config or OutputConfig()
        output_format = config.format or self.output_format
        shape = Shape("json", output_format.schema, "output_config.format") if output_format else None
        options = structs.replace(self, stop=self.stop_sequences, n=1)
        return Job([self.chat()], options, streamed=bool(self.stream), shape=shape)

    def chat(self) -> Chat:
        messages = self._messages()
        continued = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        choice = self.tool_choice or ToolChoice()
        return Chat(
            messages,
            open_reply=not continued,
            continue_last=continued,
            tools=[_tool(tool) for tool in self.tools or () if _runs_on_the_client(tool)],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort if self.output_config else None,
            adapt_system=True,
        )

    def _messages(self) -> list[Message]:
        if not self.messages:
            raise ApiError("Invalid messages: it is empty.", param="messages")
        system = _system_parts(_blocks(self.system))
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += _turn_messages(turn, f"messages[{index}].content")
        last = messages[-1]
        if last.role == "assistant" and not (last.text or last.reasoning or last.tool_calls):  # nothing to continue
            messages.pop()
        return _merge_user_messages(messages)


def _runs_on_the_client(tool: ToolDefinition) -> bool:
    if (tool.type or "").startswith(_BUILT_IN):
        raise ApiError(f"Invalid tools: {tool.type:.50} has no schema here; define it as a custom tool.", param="tools")
    return tool.type in (None, "custom")


def _tool(tool: ToolDefinition) -> Tool:
    return Tool(tool.name, tool.description or "", tool.input_schema, bool(tool.strict))


def _system_parts(blocks: list[Content]) -> list[TextPart]:
    """Each block that has text becomes a paragraph."""
    parts: list[TextPart] = []
    for part in _text_parts(blocks, "system"):
        if text := _BILLING.sub("", part.text):
            if parts:
                parts.append(_EMPTY_LINE)
            parts.append(TextPart(text))
    return parts


def _turn_messages(turn: Turn, place: str) -> list[Message]:
    """Each tool result in a turn becomes a message of its own, before the turn's text."""
    blocks = _blocks(turn.content)
    if turn.role == "assistant":
        return [_assistant_message(blocks, place)]
    messages = [_tool_message(block, place) for block in blocks if block.type == "tool_result"]
    rest = [block for block in blocks if block.type != "tool_result"]
    if rest or not messages:
        messages.append(Message(turn.role, _text_parts(rest, place)))
    return messages


def _assistant_message(blocks: list[Content], place: str) -> Message:
    uses = [block for block in blocks if block.type == "tool_use"]
    calls = [ToolCall(use.id or "", use.name or "", to_json(use.input or {}).decode()) for use in uses]
    reasoning = "\n".join(block.thinking for block in blocks if block.thinking)
    rest = [block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")]
    return Message("assistant", _text_parts(rest, place), reasoning=reasoning, tool_calls=calls)


def _tool_message(result: Content, place: str) -> Message:
    parts = _text_parts(_blocks(result.content), place)
    if result.is_error:
        parts[0] = TextPart(f"Error: {parts[0].text}")
    return Message("tool", parts, tool_call_id=result.tool_use_id)


def _merge_user_messages(messages: list[Message]) -> list[Message]:
    """Anthropic takes a user's messages in a row as one turn."""
    merged: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role == "user":
            merged.append(Message("user", [part for message in run for part in _parts_of(message)]))
        else:
            merged += run
    return merged


def _parts_of(message: Message) -> list[TextPart]:
    return [TextPart(message.content)] if isinstance(message.content, str) else message.content


def _blocks(content: str | list[Content] | None) -> list[Content]:
    return [Content("text", content)] if isinstance(content, str) else content or []


def _text_parts(blocks: list[Content], place: str) -> list[TextPart]:
    """No blocks give one empty part, so that an empty message keeps its line when it is merged."""
    parts = []
    for block in blocks:
        if block.type != "text" or block.text is None:
            problem = f"this server takes text here, and got a block of type {block.type!r:.50}"
            raise ApiError(f"Invalid {place}: {problem}.", param=place)
        parts.append(TextPart(block.text))
    return parts or [_EMPTY_LINE]
