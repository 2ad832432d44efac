"""Tools and `tool_choice` in OpenAI's format, parts of which Ollama shares."""

from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import ApiError, Shape, Tool


class Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        parameters = _without_go_zero_values(self.parameters) if self.parameters else self.parameters
        return Tool(self.name, self.description or "", parameters, bool(self.strict))


class InputGrammar(Struct, frozen=True):
    definition: str
    syntax: Literal["lark", "regex"]


class InputFormat(Struct, frozen=True):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    def shape(self) -> Shape | None:
        if self.type == "text":
            return None
        if not self.grammar:
            raise ApiError("Invalid tools: a format of the type grammar needs its grammar.", param="tools")
        return Shape("regex" if self.grammar.syntax == "regex" else "grammar", self.grammar.definition, "tools")


# A tool that takes free text.
class Custom(Struct, frozen=True):
    name: str
    description: str | None = None
    format: InputFormat | None = None

    def tool(self) -> Tool:
        return Tool.custom(self.name, self.description or "", self.format.shape() if self.format else None)


# A tool, or in `tool_choice` only its name. The key that is present tells its type.
class ToolEntry(Struct, frozen=True):
    function: Function | None = None
    custom: Custom | None = None

    def definition(self, field: str) -> Function | Custom:
        if definition := self.function or self.custom:
            return definition
        raise ApiError(f"Invalid {field}: a tool needs the key function or custom.", param=field)


class Allowed(Struct, frozen=True):
    tools: list[ToolEntry]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(ToolEntry, frozen=True):
    allowed_tools: Allowed | None = None


ToolChoice = Literal["auto", "none", "required", ""] | NamedChoice


def tools_of(entries: list[ToolEntry] | None) -> list[Tool]:
    return [entry.definition(f"tools[{index}]").tool() for index, entry in enumerate(entries or ())]


def custom_names(entries: list[ToolEntry]) -> set[str]:
    """Of tools with one name the last counts, as it does in the engine."""
    definitions = (entry.definition("tools") for entry in entries)
    by_name = {definition.name: definition for definition in definitions}
    return {name for name, definition in by_name.items() if isinstance(definition, Custom)}


def choice_fields(choice: ToolChoice | None, parallel: bool | None) -> dict[str, Any]:
    """The fields of a `Chat` that say which tools the model may call. A named tool is called exactly once."""
    fields: dict[str, Any] = {"parallel_calls": parallel is not False}
    if not isinstance(choice, NamedChoice):
        return fields | {"tool_choice": choice or "auto"}
    if named := choice.function or choice.custom:
        return {"tool_choice": "required", "allowed_tools": [named.name], "parallel_calls": False}
    allowed = choice.allowed_tools
    if not allowed:
        raise ApiError("Invalid tool_choice: it needs function, custom or allowed_tools.", param="tool_choice")
    names = [entry.definition("tool_choice").name for entry in allowed.tools]
    return fields | {"tool_choice": allowed.mode, "allowed_tools": names}


def _without_go_zero_values(parameters: dict[str, Any]) -> dict[str, Any]:
    """Clients in Go write the keywords that a tool lacks as null or "", on which chat templates fail."""
    schema = {key: value for key, value in parameters.items() if value is not None}
    if parameters.get("type") == "":
        schema["type"] = "object"
    if "properties" in parameters:
        schema.setdefault("properties", {})
    return schema
