"""The grammar of a response format or a strict tool: llguidance's own, which enforces all or refuses."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from heddle.api.structured.keywords import BOUNDS, Schema, listed_values, type_of, types_of
from heddle.api.structured.normalize import DEFINITIONS, NormalSchema, SchemaError, normalize
from heddle.api.structured.recursion import endless_definitions
from heddle.core.sampling.grammar import GrammarError, byte_token_table

MAX_OPTIONAL_PROPERTIES = 1000  # in a row. The time of a mask grows with their square
_LARGEST_BOUND = 10**18  # llguidance counts in 64 bits
_STRUCTURE = {"type", "properties", "required", "items", "prefixItems", "additionalProperties", "anyOf", "$ref"}


def json_rule(schema: dict[str, Any], options: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def problem_with(rule: str) -> str:
    """Why the right side of a rule does not compile. Empty if it does."""
    try:
        byte_token_table().compile(f"start: {rule}")
    except GrammarError as error:
        return without_position(str(error))
    return ""


def without_position(problem: str) -> str:
    """llguidance's messages begin with a place in the Lark, which no client has seen."""
    return re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+", "", problem)


def exact_rule(schema: dict[str, Any], options: dict[str, Any]) -> str:
    normal = normalize(schema, strict=True)
    for place, part in normal.places:
        _check_width(part, place, normal.definitions)
        _narrow_bounds(part)
        if "oneOf" in part and "anyOf" not in part and _are_exclusive(part, normal.definitions):
            renamed = {keyword.replace("oneOf", "anyOf"): value for keyword, value in part.items()}
            part.clear()  # the keywords keep their order, from which that of the properties follows
            part.update(renamed)
    endless = endless_definitions(normal.definitions)
    if "#" in endless:
        place = next(place for place, part in reversed(normal.places) if part.get("$ref") in endless)
        raise SchemaError("$ref", place, "makes the schema endless: every value would have to contain another")
    definitions = normal.definitions | dict.fromkeys(endless, False)
    root = definitions.pop("#")
    if not isinstance(root, dict):
        raise SchemaError("not", "#", "rules everything out")
    table = {name.removeprefix(DEFINITIONS): definition for name, definition in definitions.items()}
    rule = json_rule(root | {"$defs": table}, options)
    if problem := problem_with(rule):
        raise next(_located(problem, normal), GrammarError(problem))
    return rule


def _check_width(part: dict[str, Any], place: str, definitions: dict[str, Schema]) -> None:
    """The parser follows every property that may come next, and at a union's start those of all its options."""
    widths = {"properties": max(_optional_runs(part))}
    for keyword in part.keys() & {"anyOf", "oneOf"}:
        widths[keyword] = sum(_optional_runs(_resolved(option, definitions))[0] for option in part[keyword])
    for keyword, width in widths.items():
        if width > MAX_OPTIONAL_PROPERTIES:
            problem = f"{width:,} optional properties may come next, and the most is {MAX_OPTIONAL_PROPERTIES:,}"
            raise SchemaError(keyword, place, f"is too large: {problem}")


def _optional_runs(part: dict[str, Any]) -> list[int]:
    """How many optional properties stand before, between and after the required ones."""
    required = set(part.get("required", []))
    runs = [0]
    for name in part.get("properties", {}):
        if name in required:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs


def _resolved(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    for _ in definitions:  # a longer chain of references is a loop
        if not isinstance(schema, dict) or "$ref" not in schema:
            break
        schema = definitions[schema["$ref"]]
    return schema if isinstance(schema, dict) else {}


def _narrow_bounds(part: dict[str, Any]) -> None:
    """The range of an int64 or a float32 is too wide to compile. Whatever fits the narrower one is valid."""
    for keyword in BOUNDS:
        if keyword in part:
            is_upper = keyword.lower().endswith("maximum")
            part[keyword] = min(part[keyword], _LARGEST_BOUND) if is_upper else max(part[keyword], -_LARGEST_BOUND)


def _are_exclusive(union: dict[str, Any], definitions: dict[str, Schema]) -> bool:
    """Whether no value fits two options of a `oneOf`. llguidance cannot tell that through a `$ref`."""

    resolved = functools.partial(_resolved, definitions=definitions)

    def are_apart(one: dict[str, Any], other: dict[str, Any], depth: int) -> bool:
        if not depth:
            return False
        for first, second in (one, other), (other, one):
            if options := first.get("anyOf") or first.get("oneOf"):
                return all(are_apart(resolved(option), second, depth - 1) for option in options)
        values, other_values = listed_values(one), listed_values(other)
        if values is not None and other_values is not None:
            return not any(value in other_values for value in values)
        shared = types_of(one) & types_of(other)
        if listed := values or other_values:
            shared &= set(map(type_of, listed))
        if shared != {"object"}:
            return not shared
        return any(
            are_apart(resolved(one["properties"][name]), resolved(other["properties"][name]), depth - 1)
            for name in [*one.get("required", []), *other.get("required", [])]
            if name in one.get("properties", {}) and name in other.get("properties", {})
        )

    return all(are_apart(one, other, 6) for one, other in itertools.combinations(map(resolved, union["oneOf"]), 2))


def _located(problem: str, normal: NormalSchema) -> Iterator[SchemaError]:
    """llguidance names no place, so each part is compiled alone, and then without each of its keywords."""
    is_contradiction = problem.startswith("Unsatisfiable")

    def is_at_fault(part: dict[str, Any]) -> bool:
        alone = json.loads(json.dumps(part), object_hook=_without_reference)
        own_problem = problem_with(json_rule(alone, {}))
        return bool(own_problem) and own_problem.startswith("Unsatisfiable") == is_contradiction

    for place, part in normal.places:
        suspects = sorted(part, key=lambda keyword: (keyword in _STRUCTURE, keyword == "type"))
        if (is_contradiction or part.keys() - _STRUCTURE) and part.keys() - {"type"} and is_at_fault(part):
            cures = (each for each in suspects if not is_at_fault({key: part[key] for key in part if key != each}))
            keyword = next(cures, suspects[0])
            yield SchemaError(keyword, place, f"cannot be enforced: {_explained(keyword, problem)}")
    for place, part in normal.places if is_contradiction or problem.startswith("circular") else []:
        if "$ref" in part and len(part) > 1:
            yield SchemaError("$ref", place, f"cannot be enforced with the keywords beside it: {problem}")


def _without_reference(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "$ref" or not isinstance(value, str)}


def _explained(keyword: str, problem: str) -> str:
    if keyword == "oneOf":
        return "a value may fit several of its options, so use `anyOf`"
    if problem.startswith("regex parse error"):
        if keyword.startswith("pattern"):
            return "a regex has Rust's syntax, without look-arounds or back-references"
        return "its value is out of range"
    return problem
