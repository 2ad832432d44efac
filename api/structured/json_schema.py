"""JSON schemas and tools as rules of a grammar. Each function gives the right side of one Lark rule."""

from typing import Any

from heddle.api.engine.types import Shape, Tool
from heddle.api.structured.custom_input import input_rules
from heddle.api.structured.exact import exact_rule, problem_with
from heddle.api.structured.keywords import COMBINERS
from heddle.api.structured.lark_json import GAP, JsonGrammar, Property, Size
from heddle.api.structured.loose import loose_rule
from heddle.api.structured.normalize import SchemaError
from heddle.core.sampling.grammar import GrammarError

# Whitespace is bounded, since a model that may write it without end often does.
_ANSWER_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}
_ARGUMENT_OPTIONS = {"whitespace_pattern": GAP, "json_allow_general_unicode_escapes": True}
_OPEN_ENDED = (*COMBINERS, "additionalProperties", "unevaluatedProperties", "minProperties", "patternProperties")


def answer_rule(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise GrammarError("a schema is a JSON object")
    return exact_rule(schema, _ANSWER_OPTIONS)


def arguments_rule(tool: Tool) -> str:
    """One JSON object. Only a strict tool is ever refused."""
    if tool.input_shape and (rule := _custom_rule(tool.input_shape)):
        return rule
    schema = _closed(tool.parameters or {"properties": {}})
    if not tool.strict:
        return loose_rule(schema | {"type": "object"})
    if schema.get("type", "object") not in ("object", ["object"]):
        raise SchemaError("type", "#", "has to be object, since arguments are one")
    return exact_rule(schema | {"type": "object"}, _ARGUMENT_OPTIONS)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists."""
    if not isinstance(listed := schema.get("properties"), dict):
        return schema
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if any(schema.get(keyword) is not None for keyword in _OPEN_ENDED) or not set(map(str, required)) <= listed.keys():
        return schema
    return schema | {"additionalProperties": False}


def _custom_rule(shape: Shape) -> str:
    """Empty if the shape cannot be enforced."""
    grammar = JsonGrammar()
    try:
        grammar.add(*input_rules(shape))
    except (GrammarError, ValueError, KeyError):
        return ""
    rule = grammar.inline(grammar.object([Property("input", "input", is_required=True)], [], Size()))
    return "" if problem_with(rule) else rule
