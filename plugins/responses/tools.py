"""A request's tools, and which of them the model is offered after the changes in its input."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from heddle.api.plugin import Shape, Tool

MAX_NAMESPACE_LENGTH = 256  # each member's full name has a copy of it
_ALL = ("all", "")  # the key of a switch for every tool


class InputFormat(Struct, frozen=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None  # None for free text

    def shape(self) -> Shape | None:
        if not self.definition:
            return None
        return Shape("regex" if self.syntax == "regex" else "grammar", self.definition, "tools")


# A tool's definition, or a reference to one.
class OfferedTool(Struct, frozen=True, gc=False):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None  # of a reference
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "list[OfferedTool] | None" = None  # the members of a namespace
    defer_loading: bool | None = None  # hidden from the model until a search has found it
    execution: str | None = None  # who runs a tool search

    def __post_init__(self) -> None:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError(f"a tool of type {self.type} needs its name beside its type")
        if self.is_namespace and len(self.name or "") > MAX_NAMESPACE_LENGTH:
            raise ValueError(f"a namespace's name has at most {MAX_NAMESPACE_LENGTH} characters")

    @property
    def full_name(self) -> str:
        """Of the tool that a reference names."""
        return full_name(self.namespace, self.name or self.type)

    @property
    def is_namespace(self) -> bool:
        return self.type == "namespace"

    @property
    def runs_on_the_client(self) -> bool:
        return self.type in ("function", "custom") or (self.type == "tool_search" and self.execution == "client")


class ToolEntry(Struct, frozen=True, gc=False):
    definition: OfferedTool | None = None
    reference: OfferedTool | None = None


class ToolUpdate(Struct, frozen=True):
    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] | None = None
    remove: list[OfferedTool] | None = None


class ClientTool(NamedTuple):
    """A tool that the client runs, and so one that the model may call."""

    full_name: str  # with its namespace, as the model sees it
    namespace: str | None
    offered: OfferedTool

    def tool(self) -> Tool:
        offered = self.offered
        if offered.type != "custom":
            return Tool(self.full_name, offered.description or "", offered.parameters, bool(offered.strict))
        return Tool.custom(self.full_name, offered.description or "", (offered.format or InputFormat()).shape())


def full_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name or ""


def client_tools(tools: list[OfferedTool]) -> Iterator[ClientTool]:
    """Hosted tools are left out, since they would have to run on this server."""
    for outer in tools:
        namespace = outer.name if outer.is_namespace else None
        for tool in (outer.tools or []) if namespace else [outer]:
            if tool.runs_on_the_client:
                name = tool.type if tool.type == "tool_search" else tool.name
                yield ClientTool(full_name(namespace, name), namespace, tool)


class Toolbox:
    """A switch covers one tool, a namespace or all tools, and the latest that covers a tool counts.

    So a change costs the same however many tools it concerns.
    """

    def __init__(self, declared: list[OfferedTool]) -> None:
        self._declared = [*client_tools(declared)]
        self._added: dict[str, ClientTool] = {}
        self._switches: dict[tuple[str, str | None], tuple[int, bool]] = {}  # when it was set, and to what
        self._clock = itertools.count()

    def add(self, tools: list[OfferedTool], found: bool = False) -> None:
        """Tools that a search has `found` are no longer deferred."""
        for tool in client_tools(tools):
            self._added[tool.full_name] = tool
            if found or not tool.offered.defer_loading:
                self._set(("tool", tool.full_name), True)

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._set(_ALL, False)
        for reference in update.remove or ():
            self.switch(reference, False)
        for entry in update.replace or update.add or ():
            if entry.definition:
                self.add([entry.definition], found=True)
            elif entry.reference:
                self.switch(entry.reference, True)

    def switch(self, reference: OfferedTool, offered: bool) -> None:
        if reference.is_namespace:
            self._set(("namespace", reference.name or ""), offered)
        elif reference.type != "mcp":
            self._set(("tool", reference.full_name), offered)

    def offered(self) -> list[ClientTool]:
        """OpenAI's own search does not run here, so a tool stays deferred only if the client has a search."""
        known = [tool for tool in self._declared if tool.full_name not in self._added] + [*self._added.values()]
        defers = any(tool.offered.type == "tool_search" and self._is_offered(tool, False) for tool in known)
        return [tool for tool in known if self._is_offered(tool, defers)]

    def _set(self, key: tuple[str, str], offered: bool) -> None:
        self._switches[key] = next(self._clock), offered

    def _is_offered(self, tool: ClientTool, defers: bool) -> bool:
        at_first = -1, not (defers and tool.offered.defer_loading)
        keys = _ALL, ("namespace", tool.namespace), ("tool", tool.full_name)
        _, offered = max(self._switches.get(key, at_first) for key in keys)
        return offered
