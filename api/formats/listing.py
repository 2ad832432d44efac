"""Plainer forms of a tool, for a template that fails on its schema. The grammar still has the tool as it came."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from heddle.api.engine.types import Tool
from heddle.api.formats.arguments import to_json

_TYPES = "string", "integer", "number", "boolean", "array", "object"


def listable(tool: Tool, is_taken: Callable[[Tool], bool]) -> Tool:
    """The fullest form that the template takes, or the tool itself if it takes none."""
    return next(filter(is_taken, _forms(tool)), tool)


def _forms(tool: Tool) -> Iterator[Tool]:
    """Where a form leaves a part of the schema out, the model reads the whole of it in the description."""
    yield tool
    empty = {"type": "object", "properties": {}, "required": []}
    schema = empty | (tool.parameters or {})
    yield replace(tool, parameters=schema)
    described = replace(tool, description=f"{tool.description}\nIts parameters' JSON schema: {to_json(schema)}".strip())
    if isinstance(schema["properties"], dict):
        properties = {name: _plain(each) for name, each in schema["properties"].items()}
        required = [name for name in properties if isinstance(schema["required"], list) and name in schema["required"]]
        yield replace(described, parameters=empty | {"properties": properties, "required": required})
    yield replace(described, parameters=empty)


def _plain(schema: Any) -> dict[str, str]:
    """One type, and a description."""
    fields = schema if isinstance(schema, dict) else {}
    options = fields.get("anyOf") or fields.get("oneOf")
    named = [
        each.get("type") for each in [fields, *(options if isinstance(options, list) else ())] if isinstance(each, dict)
    ]
    types = (name for each in named for name in (each if isinstance(each, list) else [each]) if name in _TYPES)
    return {
        "type": next(types, "object" if "$ref" in fields else "string"),
        "description": str(fields.get("description") or ""),
    }
