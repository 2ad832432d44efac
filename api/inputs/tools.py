"""How a model writes tool calls, and the checks on a chat's tools."""

import hashlib
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from heddle.api.engine.types import Chat, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.formats.arguments import JsonArguments
from heddle.api.formats.literals import GemmaArguments, PythonArguments
from heddle.api.formats.tagged import TaggedArguments
from heddle.core.tokenization.markup import MarkedText, Piece

MAX_TOOLS = 512
MAX_NAME_LENGTH = 256
MAX_ARGUMENT_DEPTH = 64  # templates walk the arguments by recursion
CALL_ID = "$ID"
CALL_NUMBER = "$NUMBER"


class ToolFormat(Struct, frozen=True, kw_only=True):
    """Calls are `start`, `opening`, then for each a `head`, its `arguments` and a `tail`, and last `closing`.

    The grammar, the parser and the test of whether a template has this format all follow from these texts. A model
    may space them otherwise, except for `start`. In a head or a tail, $ID stands for an id that the model makes up,
    and $NUMBER for a number.
    """

    start: str = ""  # ends the answer's text. Without one, an answer is either text or calls
    start_optional: bool = False  # calls that are the whole answer may do without it
    opening: str = ""
    head: str  # NAME stands for the tool's name, and before JSON something has to follow it
    other_heads: tuple[str, ...] = ()  # what the model may write instead
    arguments: JsonArguments | TaggedArguments | PythonArguments | GemmaArguments = JsonArguments()
    tail: str = ""
    other_tails: tuple[str, ...] = ()  # each may follow any head
    between: str | None = None  # None if a turn has only one call
    closing: str = ""
    instructions: str | None = None  # make it fit any template: a system text, in which TOOLS stands for the tools
    in_channels: bool = False  # a head is the header of one of Harmony's messages, and is spaced only as it is here
    ends_reasoning: bool = False  # the model may begin its calls without closing its reasoning
    end_tokens: tuple[str, ...] = ()  # they end a turn, whether or not the model's files say so
    call_id: str = CALL_ID  # what the template gets as an earlier call's id. $NUMBER counts the chat's calls
    sign: str | None = None  # by this text in its prompt, a template that writes no calls is known to have this format
    listing: str | None = None  # for a template that shows no tools: a system text, in which TOOLS stands for them
    listed_tool: str | None = None  # each of those, with NAME, DESCRIPTION and PARAMETERS. Or else a line of JSON

    def __post_init__(self) -> None:
        if any(head.count("NAME") != 1 or (head.endswith("NAME") and self._is_json) for head in self.heads):
            raise ValueError("a tool format's head needs NAME once, with some text after it")

    @property
    def _is_json(self) -> bool:
        return isinstance(self.arguments, JsonArguments)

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
    def up_to_name(self) -> str:
        """All that Heddle writes before the name of a first call."""
        return self.start + self.opening + self.head.partition("NAME")[0]

    @property
    def texts(self) -> list[str]:
        """All that a model writes around names and values."""
        around = [self.start, self.opening, *self.heads, *self.tails, self.between or "", self.closing]
        return around + self.arguments.markers

    def spelling_of(self, name: str) -> str:
        """A tool's name as it stands in a head."""
        return msgspec.json.encode(name).decode()[1:-1] if '"NAME"' in self.head and self._is_json else name

    def id_of(self, call: ToolCall, number: int) -> str:
        return call.name.join(_filled(part, call, number) for part in self.call_id.split("NAME"))

    def write(self, calls: list[ToolCall]) -> MarkedText:
        before_name, after_name = self.head.split("NAME")
        pieces: list[Piece] = []
        for number, call in enumerate(calls):
            lead = self.start + self.opening if not number else "\n" if self.between is None else self.between
            pieces += [
                Piece(_filled(lead + before_name, call, number), is_markup=True),
                Piece(self.spelling_of(call.name)),
                Piece(_filled(after_name, call, number), is_markup=True),
                *self.arguments.write(arguments_of(call)),
                Piece(_filled(self.tail, call, number), is_markup=True),
            ]
        return MarkedText([*pieces, Piece(self.closing, is_markup=True)])


def _filled(text: str, call: ToolCall, number: int) -> str:
    return text.replace(CALL_ID, short_id(call.id)).replace(CALL_NUMBER, str(number))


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
