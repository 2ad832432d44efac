"""Rewrites a schema in the few keywords that a grammar can enforce, with all that it refers to in one table."""

from typing import Any

from msgspec import Struct

from heddle.api.structured.keywords import (
    BOUNDS,
    COMBINERS,
    COUNTS,
    TYPES,
    Schema,
    allows_everything,
    guess_types,
    is_number,
    rules_nothing_out,
    type_of,
    types_of,
)
from heddle.api.structured.references import References, child
from heddle.core.sampling.grammar import GrammarError

DEFINITIONS = "#/$defs/"


class SchemaError(GrammarError):
    def __init__(self, keyword: str, place: str, problem: str) -> None:
        super().__init__(f"`{keyword}` at {child(place, keyword):.150} {problem}")


class NormalSchema(Struct, frozen=True):
    definitions: dict[str, Schema]  # by the `$ref` that leads to each. The root's is `#`
    places: list[tuple[str, dict[str, Any]]]  # each part with its place in the original, inner ones first


def normalize(schema: dict[str, Any], strict: bool) -> NormalSchema:
    """A strict schema raises SchemaError where another one is repaired, or loses a keyword."""
    return _Normalizer(schema, strict).run()


class _Normalizer:
    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self._strict = strict
        self._references = References(root)
        self._names = {"#": "#"}  # the new `$ref` of each place that is referred to
        self._targets: list[tuple[str, Any]] = [("#", root)]
        self._places: list[tuple[str, dict[str, Any]]] = []

    def run(self) -> NormalSchema:
        # The list grows while it is read, so a long chain of references needs no deep stack.
        definitions = {self._names[place]: self._schema(target, place) for place, target in self._targets}
        return NormalSchema(definitions, self._places)

    def _schema(self, written: Any, place: str) -> Schema:
        if isinstance(written, bool):
            return written
        if not isinstance(written, dict):
            if self._strict:
                raise GrammarError(f"the schema at {place:.150} has to be an object, and is {written!r:.50}")
            written = {"type": written}
        if allows_everything(written.get("not")):
            return False
        schema = _in_current_draft(written | self._type(written, place))
        if not self._strict:
            schema = _as_meant(schema)
        normal: dict[str, Any] = {}
        for keyword, value in schema.items():
            if not rules_nothing_out(keyword, schema):
                try:
                    normal[keyword] = self._value(keyword, value, place)
                except SchemaError:
                    if self._strict:
                        raise
        self._restate_unevaluated(normal, place)
        if "propertyNames" in normal:
            self._restate_property_names(normal, place)
        _restate_constants(normal)
        self._places.append((place, normal))
        is_nullable = not self._strict and schema.get("nullable") is True  # OpenAPI's
        return {"anyOf": [normal, {"type": "null"}]} if is_nullable else normal

    def _type(self, schema: dict[str, Any], place: str) -> dict[str, Any]:
        written = schema.get("type")
        names = written if isinstance(written, list) else [written]
        if written is None or (names and all(name in TYPES for name in names)):
            return {}
        if self._strict:
            raise SchemaError("type", place, f"has to be among {', '.join(TYPES)}, and is {written!r:.50}")
        return {"type": guess_types(written) or None}

    def _value(self, keyword: str, value: Any, place: str) -> Any:
        def expect(is_valid: bool, expected: str) -> None:
            if not is_valid:
                raise SchemaError(keyword, place, f"has to be {expected}, and is {value!r:.50}")

        inside = child(place, keyword)
        match keyword:
            case "type" | "const" | "format":
                pass
            case "enum":
                expect(isinstance(value, list) and bool(value or self._strict), "a list")
            case "pattern":
                expect(isinstance(value, str), "a string")
            case "required":
                expect(isinstance(value, list) and all(isinstance(name, str) for name in value), "a list of names")
            case _ if keyword in (*BOUNDS, "multipleOf"):
                expect(is_number(value) and abs(value) < 2**1024, "a number")
                expect(keyword != "multipleOf" or value != 0, "above 0")
            case _ if keyword in COUNTS:
                expect(is_number(value) and value >= 0 and value % 1 == 0, "a count")
                return int(value)
            case "items" | "additionalProperties" | "unevaluatedItems" | "unevaluatedProperties" | "propertyNames":
                return self._schema(value, inside)
            case "properties" | "patternProperties":
                expect(isinstance(value, dict), "an object")
                return {name: self._schema(inner, child(inside, name)) for name, inner in value.items()}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                expect(
                    isinstance(value, list) and bool(value or keyword in ("allOf", "prefixItems")), "a list of schemas"
                )
                return [self._schema(inner, child(inside, index)) for index, inner in enumerate(value)]
            case "$ref":
                return self._name_of(self._follow(value, place))
            case _:
                raise SchemaError(keyword, place, "cannot be enforced")
        return value

    def _follow(self, reference: Any, place: str) -> tuple[str, Any]:
        if not isinstance(reference, str) or not (target := self._references.follow(reference, place)):
            raise SchemaError("$ref", place, f"leads to nothing in this schema: {reference!r:.100}")
        return target

    def _name_of(self, target: tuple[str, Any]) -> str:
        place = target[0]
        if place not in self._names:
            self._names[place] = f"{DEFINITIONS}{len(self._names)}"
            self._targets.append(target)
        return self._names[place]

    def _restate_unevaluated(self, normal: dict[str, Any], place: str) -> None:
        """Where no other schema has a say, these mean what their older kin do."""
        for keyword, kin in ("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items"):
            if (rest := normal.pop(keyword, None)) is not None:
                if normal.keys().isdisjoint(COMBINERS):
                    normal.setdefault(kin, rest)
                elif self._strict:
                    raise SchemaError(keyword, place, "cannot be enforced beside `$ref`, `allOf`, `anyOf` or `oneOf`")

    def _restate_property_names(self, normal: dict[str, Any], place: str) -> None:
        """A map whose keys are listed, or have one pattern or length, can do without `propertyNames`."""
        names = normal.pop("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            target_place, target = self._targets[list(self._names.values()).index(names["$ref"])]
            names = False if "propertyNames" in str(target) else self._schema(target, target_place)
        if names is True:
            return
        if isinstance(names, dict) and "string" in types_of(names):
            rules = {keyword: value for keyword, value in names.items() if keyword != "type" and value != 0}
            if not rules:
                return
            if not normal.get("properties") and "patternProperties" not in normal:
                values = normal.get("additionalProperties", True)
                if keys := _as_listed_keys(rules, values):
                    normal |= keys | {"additionalProperties": False}
                    return
        if self._strict:
            raise SchemaError("propertyNames", place, "can only list a map's keys, or give their pattern or length")


def _restate_constants(normal: dict[str, Any]) -> None:
    """A union of distinct constants, which is how values get titles, is an enum. That may be far longer."""
    for keyword in "anyOf", "oneOf":
        if keyword in normal and "enum" not in normal and all(map(_is_constant, normal[keyword])):
            values = [option["const"] for option in normal[keyword]]
            if len(set(values)) == len(values):
                normal["enum"] = values
                del normal[keyword]


def _is_constant(schema: Schema) -> bool:
    if isinstance(schema, bool) or schema.keys() - {"type"} != {"const"}:
        return False
    return isinstance(schema["const"], str | int) and type_of(schema["const"]) in types_of(schema)


def _as_listed_keys(rules: dict[str, Any], values: Schema) -> dict[str, Any]:
    if rules.keys() == {"enum"}:
        return {"properties": {name: values for name in rules["enum"] if isinstance(name, str)}}
    if rules.keys() == {"const"} and isinstance(rules["const"], str):
        return {"properties": {rules["const"]: values}}
    if rules.keys() == {"pattern"}:
        return {"patternProperties": {rules["pattern"]: values}}
    if rules.keys() <= {"minLength", "maxLength"}:
        return {"patternProperties": {f"^(?s:.){{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": values}}
    return {}


def _in_current_draft(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") is None:
        schema.pop("type", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems")
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if schema.get(exclusive) is True:
            schema[exclusive] = schema.pop(bound, None)
    return schema


def _as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """Reads draft 3's `required: true` on a property, and a lone required name."""
    required = schema.get("required")
    names = [name for name in (required if isinstance(required, list) else [required]) if isinstance(name, str)]
    if isinstance(properties := schema.get("properties"), dict):
        names += [
            name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]
    return schema | {"required": names or None}
