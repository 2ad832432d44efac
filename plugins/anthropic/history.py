"""A request's turns and their blocks, as the engine's messages."""

import itertools
import re
from typing import Any, Literal, NoReturn

from msgspec import Struct, structs

from heddle.api.plugin import ApiError, ImagePart, Message, Part, TextPart, ToolCall, to_json
from heddle.plugins.agents.results import has_content, parts_of, result_parts
from heddle.plugins.anthropic.tools import Toolbox, ToolDefinition

Role = Literal["user", "assistant", "system"]

# Claude Code changes this line with each request, so every turn would miss the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_EMPTY_LINE = TextPart("")  # the engine puts each part on a line of its own
_SILENT = ("redacted_thinking", "fallback")  # they hold nothing that a model could read
_RESULTS = ("tool_result", "tool_listing")  # how their types end


class ChangedTool(Struct, frozen=True):
    type: str
    name: str = ""
    definition: ToolDefinition | None = None


class ToolChange(Struct, frozen=True):
    type: str
    tool: ChangedTool


# A content block of any type.
class Content(Struct, frozen=True, gc=False):
    type: str
    text: str | None = None
    thinking: str | None = None
    # Of a tool's use, and of its result.
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    # Of an image, a document or a search result.
    title: str | None = None
    context: str | None = None
    source: Any = None
    # Of the blocks that change or list tools.
    tool_name: str | None = None
    tool: ChangedTool | None = None
    tool_changes: list[ToolChange] | None = None
    mcp_server_name: str | None = None
    tools: list[ToolDefinition] | None = None


Placed = tuple[Content, str]  # a block, and its place in the request


class TurnConfig(Struct, frozen=True):
    effort: str | None = None


class Turn(Struct, frozen=True, gc=False):
    role: Role
    content: str | list[Content] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None  # of a system message, as is the next field
    output_config: TurnConfig | None = None


def system_messages(system: str | list[Content] | None) -> list[Message]:
    """Each block that has text becomes a paragraph."""
    parts: list[Part] = []
    for block, place in _blocks(system, "system"):
        for part in _own_parts(block, place):
            if isinstance(part, ImagePart):
                parts.append(part)
            elif text := _BILLING.sub("", part.text):
                parts += [_EMPTY_LINE, TextPart(text)] if parts else [TextPart(text)]
    return [Message("system", parts)] if parts else []


def read_turns(turns: list[Turn], toolbox: Toolbox) -> list[Message]:
    """The toolbox gets the turns' changes to the tools."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        place = f"messages[{index}].content"
        if turn.content is None and turn.role != "system":
            raise ApiError(f"Invalid {place}: this field is required.", param=place)
        blocks = _blocks(turn.content, place)
        for block, _ in blocks:
            _change_tools(block, toolbox)
        if summaries := [at for at, (block, _) in enumerate(blocks) if block.type == "compaction" and block.content]:
            (summary, summary_place), *blocks = blocks[summaries[-1] :]  # it stands for all that came before it
            messages = [Message("user", result_parts(summary.content, f"{summary_place}.content"))]
            if not blocks:
                continue
        if turn.clear_at != "next_user_message" or index > last_user:
            messages += _turn_messages(turn.role, blocks)
    if messages and _is_empty_answer(messages[-1]):  # there is nothing to continue
        messages.pop()
    return _merge_user_messages(messages)


def _change_tools(block: Content, toolbox: Toolbox) -> None:
    for change in [ToolChange(block.type, block.tool)] if block.tool else block.tool_changes or ():
        if change.tool.definition:
            toolbox.add(change.tool.definition)
        elif change.tool.type == "tool_reference":  # the other references are to a server's tools
            toolbox.switch(change.tool.name, change.type == "tool_addition")
    if name := block.name if block.type == "tool_use" else block.tool_name:
        toolbox.switch(name, True)
    for found in block.content if isinstance(block.content, list) else ():
        match found:
            case {"type": "tool_reference", "tool_name": str(name)}:
                toolbox.switch(name, True)


def _turn_messages(role: Role, blocks: list[Placed]) -> list[Message]:
    """Each tool result becomes a message of its own. A server tool's stands in the middle of an assistant's turn."""
    if role != "assistant":
        blocks = sorted(blocks, key=lambda each: each[0].type != "tool_result")  # templates want them after the calls
    # Claude Code puts a PDF that a tool has read beside the tool's result.
    from_agent = role == "assistant" or any(block.type == "tool_result" for block, _ in blocks)
    messages: list[Message] = []
    for is_result, run in itertools.groupby(blocks, lambda each: each[0].type.endswith(_RESULTS)):
        if is_result:
            messages += [message for block, place in run for message in _result_messages(block, place)]
        else:
            messages += _spoken_messages(role, list(run), from_agent)
    return messages if messages or role == "system" else [Message(role, [_EMPTY_LINE])]


def _spoken_messages(role: Role, blocks: list[Placed], from_agent: bool) -> list[Message]:
    parts: list[Part] = []
    thoughts = []
    calls = []
    for block, place in blocks:
        if block.type.endswith("tool_use"):
            calls.append(ToolCall(block.id or "", block.name or "", to_json(block.input or {}).decode()))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type not in (*_SILENT, "compaction", "tool_addition", "tool_removal"):
            parts += _readable_parts(block, place) if from_agent else _own_parts(block, place)
    reasoning = "\n".join(filter(None, thoughts))
    if role == "assistant":
        return [Message(role, parts or [_EMPTY_LINE], reasoning=reasoning, tool_calls=calls)]
    messages = [Message(role, parts)] if parts else []
    return [*messages, Message("assistant", "", tool_calls=calls)] if calls else messages


def _result_messages(block: Content, place: str) -> list[Message]:
    if block.type == "mcp_tool_listing":
        call = ToolCall(block.mcp_server_name or "", "mcp_list_tools", "{}")
        names = ", ".join(tool.name for tool in block.tools or ())
        return [Message("assistant", "", tool_calls=[call]), Message("tool", names, tool_call_id=call.id)]
    parts = result_parts(block.content, f"{place}.content") or [_EMPTY_LINE]
    if block.is_error or block.status == "failed":
        first = parts[0]
        parts[:1] = [TextPart(f"Error: {first.text}")] if isinstance(first, TextPart) else [TextPart("Error:"), first]
    return [Message("tool", parts, tool_call_id=block.tool_use_id)]


def _readable_parts(block: Content, place: str) -> list[Part]:
    return [TextPart(block.text or "")] if block.type == "text" else result_parts(structs.asdict(block), place)


def _own_parts(block: Content, place: str) -> list[Part]:
    """A person's own PDF or stored file is refused, since the answer would be about what the model has not seen."""

    def refuse(medium: str = "") -> NoReturn:
        problem = f"this server takes text, and images as base64 or a URL, and got a block of type {block.type!r:.50}"
        raise ApiError(f"Invalid {place}: {problem}{' that holds something else' if medium else ''}.", param=place)

    if block.type in ("image", "document", "search_result"):
        return result_parts(structs.asdict(block), place, refuse)
    if block.type in ("container_upload", "tool_reference") or (block.type == "text" and block.text is not None):
        return _readable_parts(block, place)
    refuse()


def _is_empty_answer(message: Message) -> bool:
    return message.role == "assistant" and not (has_content(message) or message.reasoning or message.tool_calls)


def _merge_user_messages(messages: list[Message]) -> list[Message]:
    """Anthropic takes a user's messages in a row as one turn."""
    merged: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role == "user":
            merged.append(Message("user", [part for message in run for part in parts_of(message)]))
        else:
            merged += run
    return merged


def _blocks(content: str | list[Content] | None, place: str) -> list[Placed]:
    if isinstance(content, str):
        return [(Content("text", content), place)]
    return [(block, f"{place}[{index}]") for index, block in enumerate(content or ())]
