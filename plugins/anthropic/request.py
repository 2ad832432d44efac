"""A Messages request, and its translation."""

import re
from typing import Any, Literal

from msgspec import Struct, structs

from heddle.api.plugin import ApiError, Chat, Job, Message, Options, Shape, Tool, ToolCall, to_json

# Claude Code changes this line with each request, which would keep every turn from the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Anthropic defines these tools' schemas, and the client runs them. Any other type would run on Anthropic's side.
_BUILT_IN = ("bash_", "computer_", "memory_", "text_editor_")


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
        form = (self.output_config and self.output_config.format) or self.output_format
        shape = Shape("json", form.schema, "output_config.format") if form else None
        options = structs.replace(self, stop=self.stop_sequences, n=1)
        return Job([self.chat()], options, streamed=bool(self.stream), shape=shape)

    def chat(self) -> Chat:
        if not self.messages:
            raise ApiError("Invalid messages: it is empty.", param="messages")
        blocks = _blocks(self.system)
        system = "\n\n".join(filter(None, (_BILLING.sub("", _text([block], "system")) for block in blocks)))
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            for message in _messages(turn, f"messages[{index}].content"):
                _append(messages, message)
        if messages[-1] == Message("assistant", ""):  # nothing to continue
            messages.pop()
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


def _runs_on_the_client(tool: ToolDefinition) -> bool:
    if (tool.type or "").startswith(_BUILT_IN):
        raise ApiError(f"Invalid tools: {tool.type:.50} has no schema here; define it as a custom tool.", param="tools")
    return tool.type in (None, "custom")


def _tool(tool: ToolDefinition) -> Tool:
    return Tool(tool.name, tool.description or "", tool.input_schema, bool(tool.strict))


def _messages(turn: Turn, place: str) -> list[Message]:
    blocks = _blocks(turn.content)
    if turn.role == "assistant":
        uses = [block for block in blocks if block.type == "tool_use"]
        calls = [ToolCall(use.id or "", use.name or "", to_json(use.input or {}).decode()) for use in uses]
        rest = [block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")]
        reasoning = "\n".join(block.thinking for block in blocks if block.thinking)
        return [Message("assistant", _text(rest, place), reasoning=reasoning, tool_calls=calls)]
    results = [
        Message("tool", "Error: " * bool(b.is_error) + _text(_blocks(b.content), place), tool_call_id=b.tool_use_id)
        for b in blocks
        if b.type == "tool_result"
    ]
    rest = [block for block in blocks if block.type != "tool_result"]
    return [*results, Message(turn.role, _text(rest, place))] if rest or not results else results


def _append(messages: list[Message], message: Message) -> None:
    """Anthropic takes a user's messages in a row as one turn."""
    if messages and message.role == messages[-1].role == "user":
        message = Message("user", f"{messages.pop().content}\n{message.content}")
    messages.append(message)


def _blocks(content: str | list[Content] | None) -> list[Content]:
    return [Content("text", content)] if isinstance(content, str) else content or []


def _text(blocks: list[Content], place: str) -> str:
    for block in blocks:
        if block.type != "text" or block.text is None:
            problem = f"this server takes text here, and got a block of type {block.type!r:.50}"
            raise ApiError(f"Invalid {place}: {problem}.", param=place)
    return "\n".join(block.text or "" for block in blocks)
