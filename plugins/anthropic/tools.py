"""A request's tools, and which of them the model is offered after the changes in its history."""

from typing import Any

from msgspec import Struct

from heddle.api.plugin import ApiError, Tool, to_json

# Anthropic defines these tools' schemas, and the client runs them. Any other type would run on Anthropic's side.
_BUILT_IN = ("bash_", "browser_", "computer_", "memory_", "text_editor_")


class ToolDefinition(Struct, frozen=True, gc=False):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # hidden from the model until a search has found it

    def __post_init__(self) -> None:
        if self.is_custom and not self.name:
            raise ValueError("a tool needs a name")

    @property
    def is_custom(self) -> bool:
        return self.type in (None, "custom")

    def tool(self) -> Tool:
        description = self.description or ""
        if self.input_examples:
            description += f"\nExamples of its input: {to_json(self.input_examples).decode()}"
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class Toolbox:
    def __init__(self, declared: list[ToolDefinition]) -> None:
        for tool in declared:
            if (tool.type or "").startswith(_BUILT_IN):
                problem = f"{tool.type:.50} has no schema here; define it as a custom tool"
                raise ApiError(f"Invalid tools: {problem}.", param="tools")
        self._declared = [tool for tool in declared if tool.is_custom]
        self._added: dict[str, ToolDefinition] = {}
        self._switches: dict[str, bool] = {}
        # Anthropic's own search does not run here, so only one of the client's tools can find a deferred one.
        has_server_search = any((tool.type or "").startswith("tool_search_") for tool in declared)
        self._defers = not has_server_search and any(not tool.defer_loading for tool in self._declared)

    def add(self, tool: ToolDefinition) -> None:
        if tool.is_custom:
            self._added[tool.name] = tool
            self.switch(tool.name, True)

    def switch(self, name: str, offered: bool) -> None:
        self._switches[name] = offered

    def offered(self) -> list[Tool]:
        known = [tool for tool in self._declared if tool.name not in self._added] + [*self._added.values()]
        return [tool.tool() for tool in known if self._is_offered(tool)]

    def _is_offered(self, tool: ToolDefinition) -> bool:
        return self._switches.get(tool.name, not (tool.defer_loading and self._defers))
