"""How a model writes tool calls, and how a chat with tools is put to a template that knows of none."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.inputs.turns import grouped, merged, result_as_user, text_of, with_text
from heddle.core.tokenization.markup import MarkedText, Piece

MAX_TOOLS = 512
MAX_NAME_LENGTH = 256
MAX_ARGUMENT_DEPTH = 64  # templates walk the arguments by recursion
CALL_ID = "$ID"
_AFTER_RESULTS = "\nIf that is enough, answer now in plain words."  # without it a small model repeats its call


class ToolFormat(Struct, frozen=True, kw_only=True):
    """Calls are `start`, `opening`, then for each a `head`, its arguments as JSON and a `tail`, and last `closing`.

    The grammar, the parser and the test of whether a template has this format all follow from these texts. A model
    may space them otherwise, except for `start`. In a head or a tail, $ID stands for an id that the model makes up.
    """

    start: str = ""  # ends the answer's text. Without one, an answer is either text or calls
    start_optional: bool = False  # calls that are the whole answer may do without it
    opening: str = ""
    head: str  # NAME stands for the tool's name, and something has to follow it
    other_heads: tuple[str, ...] = ()  # what the model may write instead
    tail: str = ""
    other_tails: tuple[str, ...] = ()  # each may follow any head
    between: str | None = None  # None if a turn has only one call
    closing: str = ""
    instructions: str | None = None  # make it fit any template: a system text, in which TOOLS stands for the tools

    def __post_init__(self) -> None:
        if any(head.count("NAME") != 1 or head.endswith("NAME") for head in self.heads):
            raise ValueError("a tool format's head needs NAME once, with some text after it")

    @property
    def heads(self) -> list[str]:
        return [self.head, *self.other_heads]

    @property
    def tails(self) -> list[str]:
        return [self.tail, *self.other_tails]

    @property
    def needs_start(self) -> bool:
        return bool(self.start) and not self.start_optional

    @property
    def texts(self) -> list[str]:
        """All that a model writes around names and arguments."""
        return [self.start, self.opening, *self.heads, *self.tails, self.between or "", self.closing]

    def spelling_of(self, name: str) -> str:
        """A tool's name as it stands in a head."""
        return msgspec.json.encode(name).decode()[1:-1] if '"NAME"' in self.head else name

    def write(self, calls: list[ToolCall]) -> MarkedText:
        before_name, after_name = self.head.split("NAME")
        pieces: list[Piece] = []
        for call in calls:
            lead = (self.between or "\n") if pieces else self.start + self.opening
            pieces += [
                _markup(lead + before_name, call),
                Piece(self.spelling_of(call.name)),
                _markup(after_name, call),
                Piece(_json(arguments_of(call))),
                _markup(self.tail, call),
            ]
        return MarkedText([*pieces, Piece(self.closing, is_markup=True)])


def _markup(text: str, call: ToolCall) -> Piece:
    return Piece(text.replace(CALL_ID, short_id(call.id)), is_markup=True)


def short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def distinct(tools: list[Tool]) -> list[Tool]:
    """Of tools with one name the last counts, as it does in an agent's own table of them."""
    return list({tool.name: tool for tool in tools}.values())


def check_tools(chat: Chat) -> None:
    if len(chat.tools) > MAX_TOOLS:
        raise ApiError(f"Invalid tools: a request may have {MAX_TOOLS}, and this has {len(chat.tools)}.", param="tools")
    for tool in chat.tools:
        if not tool.name.strip() or len(tool.name) > MAX_NAME_LENGTH:
            problem = f"a name has 1 to {MAX_NAME_LENGTH} characters, got {tool.name!r:.200}"
            raise ApiError(f"Invalid tools: {problem}.", param="tools")
    if unknown := set(chat.allowed_tools or ()) - {tool.name for tool in chat.tools}:
        raise ApiError(f"Invalid tool_choice: {min(unknown)!r:.200} is not among the tools.", param="tool_choice")
    if chat.tool_choice == "required" and not chat.callable_tools:
        raise ApiError("Invalid tool_choice: it requires a call, but there are no tools.", param="tool_choice")


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Templates need an object. Any other text, such as that of a call that was cut off, is shown within one."""
    with suppress(ValueError, RecursionError):
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any] | None) or {}
        if _is_shallow(arguments):
            return arguments
    return {"invalid_json": call.arguments}


def _is_shallow(arguments: dict[str, Any]) -> bool:
    level: list[Any] = [arguments]
    for _ in range(MAX_ARGUMENT_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return True
    return False


def tool_for_template(tool: Tool) -> dict[str, Any]:
    """As chat templates take it."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": dict(name=tool.name, description=tool.description, parameters=parameters)}


def as_plain_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """The tools go into the system message, calls into the assistant's text, and results into the user's."""
    names = chat.called_names
    messages = []
    # Many templates insist that the roles alternate.
    for group in grouped(chat.messages, lambda before, after: before.role == "tool" and after.role in ("tool", "user")):
        first = group[0]
        if first.role == "tool":
            results = [result_as_user(message, names) for message in group if message.role == "tool"]
            results[-1] = replace(results[-1], content=results[-1].text + _AFTER_RESULTS)
            messages.append(merged([*results, *group[len(results) :]], "\n"))
        elif first.tool_calls:
            text = MarkedText.joined("\n", [text_of(first), tool_format.write(first.tool_calls)])
            messages.append(with_text(replace(first, tool_calls=[]), text))
        else:
            messages.append(first)
    if chat.tools:
        system = [text_of(messages.pop(0))] if messages[0].role == "system" else []
        text = MarkedText.joined("\n\n", [*system, _instructions(tool_format, chat.tools)])
        messages.insert(0, with_text(Message("system", ""), text))
    return replace(chat, messages=messages, tools=[])


def _instructions(tool_format: ToolFormat, tools: list[Tool]) -> MarkedText:
    listing = "\n".join(_json(tool_for_template(tool)["function"]) for tool in tools)
    parts = re.split("(TOOLS)", tool_format.instructions or "")
    return MarkedText([Piece(listing) if part == "TOOLS" else Piece(part, is_markup=True) for part in parts])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
