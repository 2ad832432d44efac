"""Finds the definitions that are endless: every value that fits one would have to contain another."""

from collections import deque
from typing import Any

from heddle.api.structured.keywords import Schema, types_of


def endless_definitions(definitions: dict[str, Schema]) -> list[str]:
    finite: set[str] = set()
    open_names = deque(reversed(definitions))  # a definition mostly refers to later ones
    failures = 0
    while failures < len(open_names):
        name = open_names.popleft()
        if _ends(definitions[name], finite):
            finite.add(name)
            failures = 0
        else:
            open_names.append(name)
            failures += 1
    return [name for name in definitions if name not in finite]


def make_finite(definitions: dict[str, Schema]) -> None:
    """Makes optional whatever keeps a definition from ending, beginning with the innermost."""
    while endless := endless_definitions(definitions):
        _loosen(definitions[endless[-1]], definitions.keys() - set(endless))


def _ends(schema: Schema, finite: set[str]) -> bool:
    if isinstance(schema, bool):
        return True
    return (
        ("$ref" not in schema or schema["$ref"] in finite)
        and all(_ends(part, finite) for part in schema.get("allOf", []))
        and all(any(_ends(option, finite) for option in schema.get(word, [True])) for word in ("anyOf", "oneOf"))
        and all(_ends(part, finite) for part in _needed(schema))
    )


def _needed(schema: dict[str, Any]) -> list[Schema]:
    """The schemas of the values that any value of this one has to contain."""
    if types_of(schema) == {"object"}:
        return [_property(schema, name) for name in schema.get("required", [])]
    if types_of(schema) == {"array"}:
        return [*schema.get("prefixItems", []), schema.get("items", True)][: schema.get("minItems", 0)]
    return []


def _property(schema: dict[str, Any], name: str) -> Schema:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _loosen(schema: Schema, finite: set[str]) -> None:
    if isinstance(schema, bool) or _ends(schema, finite):
        return
    if schema.get("$ref") not in finite:
        schema.pop("$ref", None)
    for word in ("allOf", "anyOf", "oneOf"):
        for part in schema.get(word, []):
            _loosen(part, finite)
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if _ends(_property(schema, name), finite)]
    if not _ends(schema, finite):
        del schema["minItems"]
