"""Ever looser forms of a tool, for one whose grammar is too much for the sandbox."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from heddle.api.engine.types import Tool

_KEPT = ("type", "required", "nullable", "const")
_TABLES = ("$defs", "definitions")
_MAX_VALUES = 100


def outlines(tool: Tool) -> Iterator[Tool]:
    """Its structure without patterns and bounds, then only its parameters' names and types, then any object."""
    for depth in (8, 1):
        yield replace(tool, parameters=_outline(tool.parameters or {}, depth, depth > 1), input_shape=None)
    yield replace(tool, parameters={"type": "object"}, input_shape=None)


def _outline(schema: Any, depth: int, has_references: bool) -> Any:
    if isinstance(schema, list):
        return [_outline(each, depth - 1, has_references) for each in schema] if depth > 0 else []
    if not isinstance(schema, dict):
        return schema
    outline = {keyword: schema[keyword] for keyword in _KEPT if keyword in schema}
    if isinstance(values := schema.get("enum"), list) and len(values) <= _MAX_VALUES:
        outline["enum"] = values
    if has_references and "$ref" in schema:
        outline["$ref"] = schema["$ref"]
    if depth <= 0:
        return outline
    for keyword in ("properties", *(_TABLES if has_references else ())):
        if isinstance(table := schema.get(keyword), dict):
            outline[keyword] = {name: _outline(inner, depth - 1, has_references) for name, inner in table.items()}
    for keyword in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
        if keyword in schema:
            outline[keyword] = _outline(schema[keyword], depth - 1, has_references)
    if "patternProperties" in schema:
        outline["additionalProperties"] = True
    return outline
