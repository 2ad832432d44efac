"""What JSON Schema's keywords apply to, and when they rule nothing out."""

import operator
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Schema = dict[str, Any] | bool

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
NUMBER_KEYWORDS = (*BOUNDS, "multipleOf")
OUTWARD_KEYWORDS = ("type", "enum", "const", *NUMBER_KEYWORDS)
STRING_KEYWORDS = ("pattern", "minLength", "maxLength", "format")
FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")

_BY_TYPE = {
    "string": STRING_KEYWORDS,
    "integer": NUMBER_KEYWORDS,  # and so any number
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPE_OF_KEYWORD = {keyword: name for name, keywords in _BY_TYPE.items() for keyword in keywords}
_ASSERTIONS = {*_TYPE_OF_KEYWORD, *COMBINERS, "type", "const", "enum", "not", "if", "$dynamicRef", "$recursiveRef"}
_TYPE_NAMES = {name: name for name in TYPES} | {
    **dict.fromkeys(["str", "text"], "string"),
    **dict.fromkeys(["float", "double", "decimal"], "number"),
    **dict.fromkeys(["int", "long"], "integer"),
    **dict.fromkeys(["list", "tuple", "set", "sequence"], "array"),
    **dict.fromkeys(["dict", "map", "mapping"], "object"),
    **dict.fromkeys(["none", "nonetype"], "null"),
    "bool": "boolean",
}
_NUMBER_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}
_UNREACHABLE_COUNT = 2**31 - 1  # no answer is that long


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES[type(value).__name__.lower()]


def types_of(schema: dict[str, Any]) -> set[str]:
    """Those that a valid `type` allows. Where that is any number, `integer` is among them."""
    named = schema.get("type", TYPES)
    names = {named} if isinstance(named, str) else set(named)
    return names | {"integer"} if "number" in names else names


def guess_types(written: Any) -> list[str]:
    """What people and clients mean by `str`, `OBJECT`, `list[int]` or `string, null`. Empty if that is not clear."""
    text = ",".join(map(str, written)) if isinstance(written, list) else str(written)
    if len(text) > 200:
        return []
    text = re.sub(r"^optional\[(.*)\]$", r"\1,null", text.lower())
    words = re.findall(r"\w+", re.sub(r"[\[<].*[\]>]", "", re.sub(r"\w+\[\]", "array", text)))
    names = [_TYPE_NAMES.get(word, "") for word in words if word not in ("or", "optional")]
    return list(dict.fromkeys(names)) if all(names) else []


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def fits_outwardly(value: Any, schema: dict[str, Any]) -> bool:
    """By the `OUTWARD_KEYWORDS` of a normalized schema, which look neither into a string nor into a container."""
    values = listed_values(schema)
    is_listed = values is None or any(type_of(each) == type_of(value) and each == value for each in values)
    if type_of(value) not in types_of(schema) or not is_listed:
        return False
    tests = ((test, schema[keyword]) for keyword, test in _NUMBER_TESTS.items() if keyword in schema)
    return not is_number(value) or all(test(value, limit) for test, limit in tests)


def allows_everything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and _ASSERTIONS.isdisjoint(schema))


def rules_nothing_out(keyword: str, schema: dict[str, Any]) -> bool:
    """The schema's `type` has to be valid, but nothing else in it."""
    value = schema[keyword]
    if keyword not in _ASSERTIONS or (value is None and keyword != "const"):
        return True
    if keyword in _TYPE_OF_KEYWORD and _TYPE_OF_KEYWORD[keyword] not in types_of(schema):
        return True
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    match keyword:
        case "format":
            return value not in FORMATS
        case "minimum" | "exclusiveMinimum":
            return value is False or (is_number(value) and value <= -sys.float_info.max)
        case "maximum" | "exclusiveMaximum":
            return value is False or (is_number(value) and value >= sys.float_info.max)
        case "minProperties":
            return is_number(value) and value <= len(set(map(str, required)))
        case "maxProperties" if _is_closed(schema):
            return is_number(value) and value >= len(schema["properties"])
        case "maxLength" | "maxItems" | "maxProperties":
            return is_number(value) and value >= _UNREACHABLE_COUNT
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains":
            is_met = schema.get("minContains") == 0 or (allows_everything(value) and "minContains" not in schema)
            is_nonempty = schema.get("minContains") == 0 or (is_number(least := schema.get("minItems")) and least)
            return bool(is_met and is_nonempty and "maxContains" not in schema)
        case "not":
            return value is False
        case "if":
            return all(allows_everything(schema.get(branch, True)) for branch in ("then", "else"))
        case "unevaluatedProperties":
            return allows_everything(value) or "additionalProperties" in schema
        case "unevaluatedItems":
            return allows_everything(value) or isinstance(schema.get("items"), dict | bool)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(
                all(name in required for name in needed) if isinstance(needed, list) else allows_everything(needed)
                for needed in value.values()
            )
    return False


def _is_closed(schema: dict[str, Any]) -> bool:
    is_listed = isinstance(schema.get("properties"), dict) and "patternProperties" not in schema
    return is_listed and schema.get("additionalProperties") is False
