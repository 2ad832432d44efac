"""What the grammar of a tool's arguments, or of a format, lets a model write. jsonschema says what is valid."""

import datetime
import decimal
import enum
import itertools
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from grammar_walks import accepts, matcher_of, walk
from ollama._utils import convert_function_to_tool

from heddle.api.engine.types import Tool
from heddle.api.structured.json_schema import answer_rule, arguments_rule
from heddle.core.sampling.grammar import GrammarError

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def arguments(parameters, strict=False):
    return matcher_of(arguments_rule(Tool("f", parameters=parameters, strict=strict)))


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def holding(schema):
    return record(["v"], v=schema)


def assert_walks_are_valid(matcher, schema, count=12):
    chance = random.Random(0)
    for text in filter(None, (walk(matcher, chance) for _ in range(count))):
        jsonschema.validate(json.loads(text), schema)


def test_properties_come_in_any_order_and_once_unless_the_tool_is_strict():
    inner = record(["a", "c"], b=INTEGER, a=INTEGER, c=INTEGER)
    schema = record(["v"], w=STRING, v={"type": "array", "items": {"$ref": "#/$defs/it"}}) | {"$defs": {"it": inner}}
    loose, strict = arguments(schema), arguments(schema, strict=True)
    for keys in (keys for length in range(5) for keys in itertools.product("abcd", repeat=length)):
        text = '{"v": [{' + ", ".join(f'"{key}": 1' for key in keys) + "}]"
        assert accepts(loose, text + ', "w": ""}') == (sorted(keys) in (["a", "c"], ["a", "b", "c"]))
        assert accepts(strict, text + "}") == ("".join(keys) in ("ac", "bac"))
    assert not accepts(loose, '{"v": [{"c": 1, "a": "1"}]}')


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "style", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t", "ensure_ascii": False}]
)
def test_arguments_are_spaced_as_the_model_likes_but_not_without_end(strict, style):
    matcher = arguments(record(a={"type": "array", "items": record(b=STRING)}, c={}), strict)
    assert accepts(matcher, json.dumps({"a": [{"b": "é\n🙂"}, {}], "c": {"d": [[], 1.5e30]}}, **style))
    assert not accepts(matcher, "{" + "\n" * 3 + "}")
    assert not accepts(matcher, "{\n" + " " * 99 + "}")


@pytest.mark.parametrize(("required", "optional"), [(0, 600), (3, 3000), (64, 0), (64, 5), (100, 0), (100, 100)])
def test_a_wide_tool_keeps_its_types_and_its_required_properties(required, optional):
    names = [f"p{number}" for number in range(required + optional)]
    schema = record(names[:required], **dict.fromkeys(names, INTEGER))
    matcher = arguments(schema)
    value = dict.fromkeys([*names[required:][::-1], *names[:required][:50][::-1], *names[:required][50:]], 1)
    assert accepts(matcher, json.dumps(value))
    assert not accepts(matcher, json.dumps(value | {names[-1]: "1"}))
    for missing in names[:required][::33]:
        assert not accepts(matcher, json.dumps({name: 1 for name in value if name != missing}))
    assert walk(matcher, random.Random(0), limit=9000)


def test_a_wide_format_can_be_followed_to_its_end_or_is_refused():
    schema = record(**{f"p{number}": INTEGER for number in range(1000)})
    assert_walks_are_valid(matcher_of(answer_rule(schema)), schema, count=1)
    with pytest.raises(GrammarError, match=r"`properties` at #/properties is too large"):
        answer_rule(record(**schema["properties"], more=INTEGER))


@pytest.mark.parametrize("strict", [False, True])
def test_a_long_union_of_titled_constants_is_enforced(strict):
    options = [{"const": f"zone/{number}", "title": "A zone"} for number in range(5000)]
    matcher = arguments(holding({"oneOf": options}), strict)
    assert accepts(matcher, '{"v": "zone/4999"}')
    assert not accepts(matcher, '{"v": "zone/5000"}')


NODE = {"type": "object", "properties": {"n": INTEGER, "next": {"$ref": "#/properties/v"}}, "required": ["n", "next"]}
SLOPPY = [
    # A property's schema, a value that has to pass, and one that still must not.
    ({"type": "string", "pattern": "^(?!x).*$", "maxLength": 3}, "abc", "abcd"),
    ({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\b$"}, "a.b@c", "a.b"),
    ({"type": "string", "pattern": r"(a)\1", "minLength": 2}, "aa", "a"),
    ({"type": "string", "pattern": "("}, "a", 1),
    ({"type": "str"}, "a", 1),
    ({"type": "List[int]", "items": {"type": "INT"}}, [1], ["1"]),
    ({"type": "string, integer"}, 1, 1.5),
    ({"type": ["float", None]}, None, "a"),
    ({"type": "colour", "enum": ["red"]}, "red", "blue"),
    ("string", "a", 1),
    ({"type": "string", "nullable": True, "enum": ["a"]}, None, "b"),
    ({"enum": ["a"], "nullable": True}, None, "b"),
    ({"anyOf": [STRING, INTEGER], "nullable": True}, None, 1.5),
    ({"type": "object", "allOf": [record(a=INTEGER)], "nullable": True}, None, {"a": ""}),
    ({"type": "string", "enum": []}, "a", 1),
    ({"type": "string", "enum": [1, 2]}, "1", 1),
    ({"type": "string", "enum": None, "items": None}, "a", 1),
    ({"type": "object", "properties": None}, {"a": 1}, 1),
    ({"type": "object", "properties": [STRING], "required": "a"}, {"a": 1}, {}),
    ({"type": "object", "properties": {"a": STRING | {"required": True}}}, {"a": ""}, {}),
    (record(["a"]), {"a": 1}, {}),
    ({"type": "integer", "$ref": "#/$defs/absent"}, 1, "a"),
    ({"type": "integer", "$ref": "https://example.invalid/a.json"}, 1, "a"),
    ({"type": "integer", "$ref": "#/properties/v"}, 1, "a"),
    (holding({"$ref": "#/$defs/a"}) | {"$defs": {"a": INTEGER}}, {"v": 1}, {"v": "a"}),
    (NODE, {"next": {"n": 2}, "n": 1}, {"next": {}, "n": 1}),
    ({"type": "array", "items": {"$ref": "#/properties/v"}, "minItems": 1}, [[]], [1]),
    ({"type": "integer", "minimum": 0, "maximum": 10**400}, 10**30, -1),
    ({"type": "integer", "minimum": -(2**63), "maximum": 5}, -9, 6),
    ({"type": "integer", "minimum": 2, "maximum": 1, "multipleOf": 1_000_003}, 2, "a"),
    ({"type": "integer", "minimum": "1", "exclusiveMaximum": True, "maximum": 5}, 0, 5),
    ({"type": "array", "minItems": 2, "maxItems": 1, "uniqueItems": True}, [], 1),
    ({"type": "array", "items": INTEGER, "maxItems": 10**9}, [1] * 50, ["a"]),
    ({"enum": [f"v{number}" for number in range(20_000)]}, "v19999", 1),
    ({"oneOf": [INTEGER, {"type": "number"}], "not": {"const": 1}}, 1, "a"),
    ({"allOf": [record(["a"], a=INTEGER), record(["b"], b=INTEGER)]}, {"b": 1, "a": 1}, {"b": 1, "a": ""}),
    (record(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1, "a": 1}, {}),
    ({"type": "object", "patternProperties": {"^a": INTEGER, "b$": INTEGER}}, {"ab": 1, "c": ""}, {"a": ""}),
    ({"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False}, {"a": 1}, 1),
]


@pytest.mark.parametrize(("schema", "passes", "fails"), SLOPPY)
def test_a_sloppy_tool_loses_only_what_cannot_be_enforced(schema, passes, fails):
    matcher = arguments(holding(schema))
    assert accepts(matcher, json.dumps({"v": passes}))
    assert not accepts(matcher, json.dumps({"v": fails}))
    assert_walks_are_valid(matcher, holding({}), count=3)


@pytest.mark.parametrize(
    "parameters",
    [None, STRING, {"type": "array"}, {"type": None}, {"properties": None}, {"$ref": "#"}, {"not": {}}, {"enum": [1]}],
)
def test_arguments_are_an_object_whatever_the_parameters_say(parameters):
    matcher = arguments(parameters)
    assert accepts(matcher, "{}")
    assert_walks_are_valid(matcher, {"type": "object"}, count=3)


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"format": "cuid", "deprecated": True, "contentSchema": {}, "uniqueItems": True, "maxLength": 2**53},
        {"type": "array", "items": INTEGER, "uniqueItems": False, "contains": STRING, "minContains": 0},
        {"type": "array", "items": {"anyOf": [{"not": {}}, INTEGER]}, "unevaluatedItems": False},
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER, "dependentRequired": {}},
        {"type": "object", "properties": {"a": INTEGER}, "unevaluatedProperties": False, "if": {"required": ["a"]}},
        record(["a"], a=INTEGER, b=INTEGER) | {"minProperties": 1, "maxProperties": 2, "not": False},
        {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4028234663852886e38},
        {"$ref": "#it", "$defs": {"a": INTEGER | {"$anchor": "it"}, "unused": {"uniqueItems": True}}},
        {"$ref": "b.json", "$id": "https://example.invalid/a.json", "$defs": {"b": INTEGER | {"$id": "b.json"}}},
    ],
)
def test_a_keyword_that_rules_nothing_out_is_no_reason_to_refuse(schema):
    assert_walks_are_valid(matcher_of(answer_rule(schema)), schema)
    assert_walks_are_valid(arguments(holding(schema), strict=True), holding(schema))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (STRING | {"minLength": 1, "pattern": "^(?!x).*$"}, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "str"}, "type"),
        ({"not": STRING}, "not"),
        ({"if": STRING, "then": {"minLength": 1}}, "if"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "number", "multipleOf": 1e-12}, "multipleOf"),
        ({"type": "object", "propertyNames": {"format": "uuid"}}, "propertyNames"),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        (record(a={}, b={}, c={}) | {"minProperties": 2}, "minProperties"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(schema, keyword):
    whole = record(["a/b"], **{"a/b": {"$ref": "#/$defs/it"}}) | {"$defs": {"it": holding(schema)}}
    with pytest.raises(GrammarError, match=re.escape(f"`{keyword}` at #/$defs/it/properties/v/{keyword} ")):
        answer_rule(whole)
    with pytest.raises(GrammarError, match=re.escape(f"at #/properties/a~1b/{keyword} ")):
        arguments(record(["a/b"], **{"a/b": schema}), strict=True)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blü"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


DOG = {"friends": [{"kind": "dog"}], "kind": "dog"}
PYTHON_TYPES = [
    (str, 'a "b"\n'),
    (int | None, None),
    (float, -1.5e-7),
    (bool | str, True),
    (bytes, "ab"),
    (Any, {"a": [1, None]}),
    (list[list[int]], [[1], []]),
    (tuple[int, str], [1, "a"]),
    (tuple[int, ...], [1, 2, 3]),
    (dict, {"a": {}}),
    (dict[str, float], {"a": 1.0, "b": 2}),
    (dict[Colour, int], {"blü": 1}),
    (dict[Annotated[str, pydantic.Field(min_length=2)], int], {"ab": 1}),
    (dict[Annotated[str, pydantic.Field(pattern="^a")], int], {"ab": 1}),
    (Literal["a", 1, None], 1),
    (Colour, "blü"),
    (datetime.datetime, "2020-02-29T12:00:00Z"),
    (datetime.date, "2020-02-29"),
    (datetime.timedelta, "P1DT2H"),
    (uuid.UUID, str(uuid.UUID(int=5))),
    (pathlib.Path, "/a b"),
    (re.Pattern, "a+"),
    (pydantic.HttpUrl, "https://example.invalid/a?b=c"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.SecretStr, "a"),
    (pydantic.Json[int], "1"),
    (pydantic.JsonValue, [{"a": 1}]),
    (Annotated[float, pydantic.Field(gt=0, multiple_of=0.5, deprecated=True)], 1.5),
    (Annotated[list[str], pydantic.Field(min_length=1, max_length=3)], ["a", "b", "c"]),
    (Dog | None, DOG),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], DOG),
]
ONLY_LOOSE = [(set[int], [1, 2]), (decimal.Decimal, "1.50"), (dict[uuid.UUID, int], {str(uuid.UUID(int=5)): 1})]


@pytest.mark.parametrize(("annotation", "value"), PYTHON_TYPES + ONLY_LOOSE)
def test_pydantics_schemas_are_enforced(annotation, value):
    schema = pydantic.create_model("Arguments", w=(int, 0), v=(annotation, ...)).model_json_schema()
    jsonschema.validate({"v": value, "w": 1}, schema)
    assert accepts(arguments(schema), json.dumps({"v": value, "w": 1}))
    assert not accepts(arguments(schema), '{"w": 1}')
    if (annotation, value) in PYTHON_TYPES:
        for matcher in arguments(schema), arguments(schema, strict=True), matcher_of(answer_rule(schema)):
            assert_walks_are_valid(matcher, schema, count=4)


@pytest.mark.parametrize(("annotation", "value"), PYTHON_TYPES + ONLY_LOOSE)
def test_the_ollama_clients_schemas_are_enforced(annotation, value):
    def function(w: int, v): ...

    function.__annotations__["v"] = annotation
    schema = convert_function_to_tool(function).model_dump(exclude_none=True, by_alias=True)["function"]["parameters"]
    matcher = arguments(schema)
    # The client joins a union's types with commas, and calls all that has no type a string.
    meant = {"type": (schema["properties"]["v"].get("type") or "null").split(", ")}
    if jsonschema.Draft202012Validator(meant).is_valid(value):
        assert accepts(matcher, json.dumps({"v": value, "w": 1}))
    assert_walks_are_valid(matcher, record(["w"], w=INTEGER, v={}), count=2)


SAFE = 2**53 - 1
ZOD = [
    (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w'+.-]+@([a-z\d-]+\.)+[a-z]{2,}$"}, "a.b@c.de"),
    (STRING | {"format": "duration", "pattern": r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)\d+H)?)$"}, "P1DT2H"),
    (STRING | {"format": "emoji", "pattern": r"^[\p{Extended_Pictographic}\p{Emoji_Component}]+$"}, "🙂"),
    (STRING | {"format": "base64", "contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})*$"}, "YWJj"),
    (STRING | {"format": "includes", "allOf": [{"pattern": r"^a\..*"}, {"pattern": r".*\/z$"}]}, "a.b/z"),
    (STRING | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, "10.0.0.1"),
    (INTEGER | {"minimum": -SAFE, "maximum": SAFE}, -SAFE),
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}, {"b": 1, "a": 1}),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 2, "maxItems": 2}, ["a", 1]),
    ({"type": "array", "prefixItems": [STRING], "items": INTEGER, "minItems": 1}, ["a", 1, 2]),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, STRING]}}, ["a"]),
    ({"oneOf": [record(["t"], t={"const": "a"}, x=STRING), record(["t"], t={"const": "b"})]}, {"x": "", "t": "a"}),
    (record(a=record(x=INTEGER), b={"$ref": "#/properties/v/properties/a"}), {"b": {"x": 1}, "a": {}}),
    (record(a=STRING) | {"additionalProperties": {}}, {"b": [], "a": ""}),
]


@pytest.mark.parametrize(("shape", "value"), ZOD)
def test_zods_shapes_are_enforced(shape, value):
    schema = holding(shape)
    matchers = [arguments(schema)]
    assert accepts(matchers[0], json.dumps({"v": value}, ensure_ascii=False))
    assert not accepts(matchers[0], '{"v": true}')
    if "(?!" not in shape.get("pattern", ""):
        matchers += [arguments(schema, strict=True), matcher_of(answer_rule(schema))]
        if "\\p" not in shape.get("pattern", ""):  # which Python's `re` does not know
            jsonschema.validate({"v": value}, schema)
            for matcher in matchers:
                assert_walks_are_valid(matcher, schema, count=4)
