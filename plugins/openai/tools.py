"""Tools, `tool_choice` and tool calls in OpenAI's format, parts of which Ollama shares."""

from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import ApiError, CallPiece, Tool, ToolCall, to_json


class Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Struct, frozen=True):
    function: Function
    type: Literal["function", ""] | None = None

    def tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description or "", function.parameters, bool(function.strict))


class Allowed(Struct, frozen=True):
    tools: list[FunctionTool]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct, frozen=True):
    function: Function | None = None
    allowed_tools: Allowed | None = None


ToolChoice = Literal["auto", "none", "required", ""] | NamedChoice


def choice_fields(choice: ToolChoice | None, parallel: bool | None) -> dict[str, Any]:
    """The fields of a `Chat` that say which tools the model may call. A named function is called exactly once."""
    fields: dict[str, Any] = {"parallel_calls": parallel is not False}
    if not isinstance(choice, NamedChoice):
        return fields | {"tool_choice": choice or "auto"}
    if choice.function:
        return {"tool_choice": "required", "allowed_tools": [choice.function.name], "parallel_calls": False}
    allowed = choice.allowed_tools
    if not allowed:
        raise ApiError("Invalid tool_choice: it needs a function or allowed_tools.", param="tool_choice")
    return fields | {"tool_choice": allowed.mode, "allowed_tools": [tool.function.name for tool in allowed.tools]}


class Invocation(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


# A tool call in a reply, or a piece of one in a stream.
class FunctionCall(Struct, omit_defaults=True):
    function: Invocation
    id: str | None = None
    type: Literal["function"] | None = None
    index: int | None = None  # only in a stream

    @classmethod
    def of(cls, piece: CallPiece, index: int | None = None) -> "FunctionCall":
        return cls(Invocation(piece.arguments, piece.name), piece.id, "function", index)


class EarlierInvocation(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


# A tool call in the history that a request sends.
class EarlierCall(Struct, frozen=True):
    function: EarlierInvocation
    id: str | None = None

    def call(self) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)
