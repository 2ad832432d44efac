"""How a model writes tool calls, and how a chat with tools is put to a template that knows of none."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.errors import ApiError

MAX_TOOLS = 512
_AFTER_RESULTS = "\nIf that is enough, answer now in plain words."  # without it a small model repeats its call
_NAME = re.compile(r"[\w.:/-]{1,128}")


class ToolFormat(Struct, frozen=True, kw_only=True):
    """Calls are `start`, `opening`, then for each a `head`, its arguments as JSON and a `tail`, and last `closing`.

    The grammar, the parser and the test of whether a template has this format all follow from these texts.
    """

    start: str = ""  # ends the answer's text. Without one, an answer is either text or calls
    opening: str = ""
    head: str  # NAME stands for the tool's name, and something has to follow it
    tail: str = ""
    between: str | None = None  # None if a turn has only one call
    closing: str = ""
    instructions: str | None = None  # make it fit any template: a system text, in which TOOLS stands for the tools

    def __post_init__(self) -> None:
        if self.head.count("NAME") != 1 or self.head.endswith("NAME"):
            raise ValueError("a tool format's head needs NAME once, with some text after it")

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def first_head_of(self, name: str) -> str:
        """All that comes before the arguments of an answer's first call."""
        return self.start + self.opening + self.head_of(name)

    def write(self, calls: list[ToolCall]) -> str:
        written = [self.head_of(call.name) + _json(arguments_of(call)) + self.tail for call in calls]
        return self.start + self.opening + (self.between or "\n").join(written) + self.closing


def check_tools(chat: Chat) -> None:
    names = [tool.name for tool in chat.tools]
    if len(names) > MAX_TOOLS:
        raise ApiError(f"Invalid tools: a request may have {MAX_TOOLS}, and this has {len(names)}.", param="tools")
    for name in names:
        if not _NAME.fullmatch(name):
            problem = f"a name is 1 to 128 letters, digits or any of _.:/-, got {name!r:.200}"
            raise ApiError(f"Invalid tools: {problem}.", param="tools")
        if names.count(name) > 1:
            raise ApiError(f"Invalid tools: two have the name {name}.", param="tools")
    for name in chat.allowed_tools or ():
        if name not in names:
            raise ApiError(f"Invalid tool_choice: {name!r:.200} is not among the tools.", param="tool_choice")
    if chat.tool_choice == "required" and not chat.callable_tools:
        raise ApiError("Invalid tool_choice: it requires a call, but there are no tools.", param="tool_choice")


def arguments_of(call: ToolCall) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        problem = f"the arguments of an earlier call of {call.name!r:.200} are not a JSON object"
        raise ApiError(f"Invalid messages: {problem}.", param="messages") from None


def tool_for_template(tool: Tool) -> dict[str, Any]:
    """As chat templates take it."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": dict(name=tool.name, description=tool.description, parameters=parameters)}


def as_plain_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """The tools go into the system message, calls into the assistant's text, and results into the user's."""
    messages: list[Message] = []
    names = chat.called_names
    roles = ["", *(message.role for message in chat.messages), ""]
    for before, message, after in zip(roles, chat.messages, roles[2:], strict=False):
        if message.tool_calls:
            text = "\n".join(filter(None, [message.text, tool_format.write(message.tool_calls)]))
            message = replace(message, content=text, tool_calls=[])
        elif message.role == "tool":
            name = message.name or names.get(message.tool_call_id or "", "The tool")
            hint = "" if after == "tool" else _AFTER_RESULTS
            message = Message("user", f"{name} returned: {message.text}{hint}")
        if before == "tool" and message.role == "user":  # many templates insist that the roles alternate
            message = replace(message, content=f"{messages.pop().text}\n{message.text}")
        messages.append(message)
    if chat.tools:
        listing = "\n".join(_json(tool_for_template(tool)["function"]) for tool in chat.tools)
        system = [messages.pop(0).text] if messages[0].role == "system" else []
        text = "\n\n".join([*system, (tool_format.instructions or "").replace("TOOLS", listing)])
        messages.insert(0, Message("system", text))
    return replace(chat, messages=messages, tools=[])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
