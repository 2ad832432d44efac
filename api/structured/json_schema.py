"""JSON schemas as rules of a grammar."""

import json
from typing import Any
from urllib.parse import unquote

from heddle.api.engine.types import Tool
from heddle.core.sampling.grammar import GrammarError

# Whitespace is bounded, since a model that may write it without end often does.
_ANSWER_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}
# Spaced as templates write earlier calls, so that the next turn finds this one in the prefix cache.
_ARGUMENT_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPEN_ENDED = {"$ref", "additionalProperties", "allOf", "anyOf", "minProperties", "oneOf", "patternProperties"}


def answer_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise GrammarError("a schema is a JSON object")
    return _rule(schema, _ANSWER_OPTIONS)


def arguments_rule(tool: Tool) -> str:
    """A function takes only the arguments that it lists. Unless it is strict, what cannot be enforced is let pass."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise GrammarError("parameters have to be of the type object")
    listed = schema.get("properties")
    if isinstance(listed, dict) and _OPEN_ENDED.isdisjoint(schema) and set(_required(schema)) <= listed.keys():
        schema["additionalProperties"] = False
    return _rule(schema, _ARGUMENT_OPTIONS | {"lenient": not tool.strict, "coerce_one_of": not tool.strict})


def _rule(schema: dict[str, Any], options: dict[str, Any]) -> str:
    if not _FinitenessCheck(schema).passes():
        raise GrammarError("the schema is endless: every value that fits it would have to contain another")
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


class _FinitenessCheck:
    """Whether some finite value gets through a schema's references. Any other fault is left to llguidance."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._finite: set[str] = set()
        self._tried: set[str] = set()

    def passes(self) -> bool:
        while True:  # a reference that failed only for lying on its own path may succeed in the next round
            known = len(self._finite)
            self._tried = set()
            if self._ends(self._root):
                return True
            if len(self._finite) == known:
                return False

    def _ends(self, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        needed = _listed(schema.get("allOf"))
        if schema.get("type") == "object" and isinstance(properties := schema.get("properties"), dict):
            needed += [properties.get(name) for name in _required(schema)]
        if schema.get("type") == "array" and isinstance(least := schema.get("minItems"), int) and least > 0:
            needed += [*_listed(schema.get("prefixItems")), schema.get("items")][:least]
        choices = [options for word in ("anyOf", "oneOf") if (options := _listed(schema.get(word)))]
        return (
            all(map(self._ends, needed))
            and all(any(map(self._ends, options)) for options in choices)
            and self._follow(schema.get("$ref"))
        )

    def _follow(self, reference: Any) -> bool:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return True
        if reference not in self._tried and reference not in self._finite:
            self._tried.add(reference)
            target: Any = self._root
            for key in unquote(reference).split("/")[1:]:
                target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            if self._ends(target):
                self._finite.add(reference)
        return reference in self._finite


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else []


def _required(schema: dict[str, Any]) -> list[str]:
    return [name for name in _listed(schema.get("required")) if isinstance(name, str)]
