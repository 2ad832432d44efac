"""JSON schemas and tools as rules of a grammar. Each function gives the right side of one Lark rule."""

import functools
from collections.abc import Callable
from typing import Any

from heddle.api.engine.types import Tool
from heddle.api.structured.custom_input import input_content
from heddle.api.structured.exact import exact_rule, problem_with
from heddle.api.structured.keywords import COMBINERS
from heddle.api.structured.lark_json import GAP, JsonGrammar, Property, Size
from heddle.api.structured.loose import SchemaWriter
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
    if rule := _custom_rule(tool, JsonGrammar()):
        return rule
    return _strict_rule(tool) if tool.strict else SchemaWriter(arguments_schema(tool), JsonGrammar()).write()


def notation_rule(tool: Tool, new_grammar: Callable[[], JsonGrammar], writer: type[SchemaWriter]) -> str:
    """The arguments in another notation. What is refused in JSON is refused here, with the same message."""
    if rule := _custom_rule(tool, new_grammar()):
        return rule
    if tool.strict:
        _strict_rule(tool)
    return writer(arguments_schema(tool), new_grammar(), tool.strict).write()


def arguments_schema(tool: Tool) -> dict[str, Any]:
    return _closed(tool.parameters or {"properties": {}}) | {"type": "object"}


def _strict_rule(tool: Tool) -> str:
    if (tool.parameters or {}).get("type", "object") not in ("object", ["object"]):
        raise SchemaError("type", "#", "has to be object, since arguments are one")
    return exact_rule(arguments_schema(tool), _ARGUMENT_OPTIONS)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists."""
    if not isinstance(listed := schema.get("properties"), dict):
        return schema
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if any(schema.get(keyword) is not None for keyword in _OPEN_ENDED) or not set(map(str, required)) <= listed.keys():
        return schema
    return schema | {"additionalProperties": False}


def _custom_rule(tool: Tool, grammar: JsonGrammar) -> str:
    """Empty unless the tool's input has a shape that can be enforced."""
    if not tool.input_shape:
        return ""
    try:
        value = grammar.arguments.input_in(functools.partial(input_content, tool.input_shape, grammar))
    except (GrammarError, ValueError, KeyError):
        return ""
    rule = grammar.inline(grammar.arguments.rule([Property("input", value, is_required=True)], [], Size()))
    return "" if problem_with(rule) else rule
