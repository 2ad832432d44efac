"""The grammar of a tool whose properties come in any order, in any notation of values.

For a tool that is not strict, it lets pass what cannot be enforced, or what no value could fit.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from heddle.api.structured.exact import json_rule, problem_with
from heddle.api.structured.keywords import (
    COMBINERS,
    NUMBER_KEYWORDS,
    OUTWARD_KEYWORDS,
    STRING_KEYWORDS,
    TYPES,
    Schema,
    fits_outwardly,
    listed_values,
    type_of,
    types_of,
)
from heddle.api.structured.lark_json import (
    ANY,
    LEAF_OPTIONS,
    MAX_EXACT_PROPERTIES,
    JsonGrammar,
    Member,
    Objects,
    Property,
    Size,
)
from heddle.api.structured.normalize import normalize
from heddle.api.structured.patterns import JSON_QUOTING, escaped_terminal, unanchored, without_look_arounds
from heddle.api.structured.recursion import endless_definitions, make_finite
from heddle.core.sampling.grammar import GrammarError, byte_token_table

# Beyond these a value keeps only its type, or not even that. They keep the compiler and the masks within their limits.
MAX_DEPTH = 48
MAX_RULES = 5000
MAX_OPTIONS = 1000  # of the unions of one value, counted with their properties
MAX_LISTED = 10_000  # values of an enum, or optional properties of an object
MAX_MULTIPLE = 10_000  # its automaton has a state for each remainder

CONTRADICTION = "a part that no value fits"

Parts = list[dict[str, Any]]  # schemas that one value has to fit, all of them
_ValueWriter = Callable[[str | None, list[Schema]], str]  # takes a property's name, or None for unlisted ones


class SchemaWriter:
    """A strict schema has to be one that `exact_rule` takes. Where this writer enforces less, it is refused too."""

    def __init__(self, schema: dict[str, Any], grammar: JsonGrammar, strict: bool = False) -> None:
        self._definitions = normalize(schema, strict).definitions
        if strict:
            self._definitions |= dict.fromkeys(endless_definitions(self._definitions), False)
        else:
            make_finite(self._definitions)
        self._grammar = grammar
        self._strict = strict
        self._rules: dict[frozenset[int], str] = {}  # by the identities of their parts
        self._depth = 0

    def write(self) -> str:
        options = [parts for parts in self._options([self._definitions["#"]]) if "object" in _types(parts)]
        objects = (self._object(parts, self._grammar.arguments, self._argument) for parts in options or [[]])
        return self._grammar.inline(" | ".join(objects))

    def _argument(self, name: str | None, schemas: list[Schema]) -> str:
        """A value of the outermost object."""
        return self._value(schemas)

    def _let_pass(self, what: str) -> str:
        """Called wherever the grammar allows more than the schema. Returns the rule of any value."""
        if self._strict:
            raise GrammarError(f"in this model's format for calls, {what} cannot be enforced")
        return ANY

    def _value(self, schemas: list[Schema]) -> str:
        """The name of a rule for the values that fit all the schemas."""
        parts = self._satisfiable(schemas)
        key = frozenset(id(part) for part in parts if part.keys() - {"$ref", "allOf"})
        if not key:
            return ANY
        is_union = any("anyOf" in part or "oneOf" in part for part in parts)
        if not is_union and _types(parts).isdisjoint(("array", "object")):  # named by content, so that alike ones share
            return self._grammar.named(" | ".join(self._choices(parts)) or self._let_pass(CONTRADICTION))
        if key not in self._rules:
            if self._depth >= MAX_DEPTH or len(self._rules) >= MAX_RULES:
                return self._let_pass("a schema so deep or so large")
            name = self._rules[key] = self._grammar.new_name()
            self._depth += 1
            choices = [choice for option in self._options(list(parts)) for choice in self._choices(option)]
            self._depth -= 1
            self._grammar.add(f"{name}: {' | '.join(dict.fromkeys(choices)) or self._let_pass(CONTRADICTION)}")
        return self._rules[key]

    def _satisfiable(self, schemas: list[Schema]) -> Parts:
        if self._flattened(schemas) is None:
            self._let_pass(CONTRADICTION)
        return self._flattened([each for each in schemas if each is not False]) or []

    def _flattened(self, schemas: list[Schema]) -> Parts | None:
        """The schemas with all that their `allOf`s and `$ref`s add. None if one of them is false."""
        parts: dict[int, dict[str, Any]] = {}
        pending = schemas[::-1]
        while pending:
            if (schema := pending.pop()) is False:
                return None
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                pending += reversed(schema.get("allOf", []))
                if "$ref" in schema:
                    pending.append(self._definitions[schema["$ref"]])
        return list(parts.values())

    def _options(self, schemas: list[Schema]) -> list[Parts]:
        """The parts for each way of choosing among the unions. `oneOf` is read as `anyOf`."""
        whole = self._flattened(schemas) or []
        options = []
        pending: list[tuple[Parts, frozenset[int]]] = [(whole, frozenset())]  # with the unions that are decided
        budget = MAX_OPTIONS
        while pending:
            parts, decided = pending.pop()
            unions = (part[word] for part in parts for word in ("anyOf", "oneOf") if word in part)
            if union := next((each for each in unions if id(each) not in decided), None):
                budget -= len(union)
                for option in reversed(union if budget >= 0 else []):
                    if (chosen := self._flattened([*parts, option])) is not None:
                        pending.append((chosen, decided | {id(union)}))
            else:
                budget -= sum(min(len(part.get("properties", ())), 64) for part in parts) // 4
                options.append(parts)
            if budget < 0:
                self._let_pass("a union of so many options")
                return [whole]
        return options

    def _choices(self, parts: Parts) -> list[str]:
        types, values = self._types_and_values(parts)
        if values:
            texts = [value for value in values if isinstance(value, str)]
            others = [value for value in values if not isinstance(value, str)]
            choices = [self._grammar.strings(texts)] if texts else []
            return choices + ([self._grammar.constants(others)] if others else [])
        if "number" in types:
            types.discard("integer")
        return [self._typed(name, parts) for name in TYPES if name in types]

    def _types_and_values(self, parts: Parts) -> tuple[set[str], list[Any]]:
        """The types that a value may have, and the values themselves if they are listed."""
        values = _values(parts, _types(parts))
        if self._strict and any(listed_values(part) is not None for part in parts):
            values = [value for value in values if all(fits_outwardly(value, part) for part in parts)]
            if not values:
                return set(), []
            if looks_within(parts):
                self._let_pass("an `enum` or a `const` beside keywords for a string's or a container's content")
        if not values:
            return _types(parts), []
        types = set(map(type_of, values))
        others = [value for value in values if not isinstance(value, str)]
        if len(values) <= MAX_LISTED and (not others or _compiles(json.dumps({"enum": others}))):
            return types, values
        self._let_pass("so large an `enum`")
        return types, []

    def _typed(self, name: str, parts: Parts) -> str:
        if name == "object":
            return self._object(parts, self._grammar.objects, lambda _, schemas: self._value(schemas))
        if name == "array":
            return self._array(parts)
        if not (rules := self._scalar_rules(name, parts)):
            return name.upper()
        if name == "string":
            return self._grammar.string_within(rules)
        return self._grammar.named(json_rule({"type": name, "allOf": rules}, LEAF_OPTIONS))

    def _scalar_rules(self, name: str, parts: Parts) -> Parts:
        """A schema for each keyword that can be enforced."""
        keywords = {"string": STRING_KEYWORDS, "number": NUMBER_KEYWORDS, "integer": NUMBER_KEYWORDS}.get(name, ())
        rules = [{keyword: part[keyword]} for keyword in keywords for part in parts if keyword in part]
        enforced = _enforceable(name, rules) if rules else []
        if dropped := [keyword for rule in rules if rule not in enforced for keyword in rule]:
            self._let_pass(f"`{dropped[0]}`")
        return enforced

    def _array(self, parts: Parts) -> str:
        def schemas_at(index: int) -> list[Schema]:
            return [[*part.get("prefixItems", [])[index : index + 1], part.get("items", True)][0] for part in parts]

        length = max((len(part.get("prefixItems", [])) for part in parts), default=0)
        items: list[str] = []
        size = self._size(parts, "minItems", "maxItems")
        for index in range(min(length, MAX_DEPTH) + 1):
            if self._flattened(schemas_at(index)) is None:
                if size.least > len(items):
                    self._let_pass(CONTRADICTION)
                return self._grammar.array(items, None, Size(min(size.least, len(items)), size.most))
            items.append(self._value(schemas_at(index)))
        rest = items[-1] if length <= MAX_DEPTH else self._let_pass("so many `prefixItems`")
        return self._grammar.array(items[:-1], rest, size)

    def _size(self, parts: Parts, least_keyword: str, most_keyword: str) -> Size:
        least = max((part.get(least_keyword, 0) for part in parts), default=0)
        most = min((part[most_keyword] for part in parts if most_keyword in part), default=None)
        if least <= MAX_LISTED and (most is None or least <= most):
            return Size(least, most)
        self._let_pass(f"`{least_keyword}`")
        return Size()

    def _object(self, parts: Parts, objects: Objects, value_of: _ValueWriter) -> str:
        required = dict.fromkeys(name for part in parts for name in part.get("required", []))
        listed = list(dict.fromkeys([*(name for part in parts for name in part.get("properties", {})), *required]))
        names = [name for index, name in enumerate(listed) if index < MAX_LISTED or name in required]
        properties = []
        for name in names:
            schemas = [_property(part, name) for part in parts]
            if name in required or self._flattened(schemas) is not None:
                properties.append(Property(name, value_of(name, schemas), name in required))
        size = self._size(parts, "minProperties", "maxProperties")
        patterns = [pattern for part in parts for pattern in part.get("patternProperties", {})]
        if len(listed) > MAX_EXACT_PROPERTIES:
            self._let_pass(f"an object of over {MAX_EXACT_PROPERTIES} properties")
        if size != Size() and (listed or objects is self._grammar.arguments):
            self._let_pass("`minProperties` or `maxProperties`, other than of a map within the arguments,")
        if patterns and (listed or len(patterns) > 1 or sum("additionalProperties" in part for part in parts) > 1):
            self._let_pass("`patternProperties` beside other properties or patterns")
        others = self._other_members(parts, names, len(names) == len(listed), objects, value_of)
        return objects.rule(properties, others, Size(size.least) if required else size)

    def _other_members(
        self, parts: Parts, names: list[str], is_complete: bool, objects: Objects, value_of: _ValueWriter
    ) -> list[Member]:
        """The members whose keys match a pattern, and then those with any other key."""
        patterns = [pattern for part in parts for pattern in part.get("patternProperties", {})]
        taken = [objects.keys(names)] if names else []
        kinds: list[tuple[str, list[Schema]]] = [(objects.any_key, [])]
        if is_complete and all(map(_is_enforceable_key, patterns)):
            kinds = [
                (
                    objects.keys_matching(unanchored(pattern)),
                    [part.get("patternProperties", {}).get(pattern, True) for part in parts],
                )
                for pattern in dict.fromkeys(patterns)
            ]
            kinds.append((objects.any_key, [part.get("additionalProperties", True) for part in parts]))
        else:
            self._let_pass("`patternProperties`")
        members = []
        for key, schemas in kinds:
            if self._flattened(schemas) is not None:
                unlisted = f"({key}) & ~({' | '.join(taken)})" if taken else key
                members.append(Member(self._grammar.named(unlisted, is_terminal=True), value_of(None, schemas)))
            taken.append(key)
        return members


def looks_within(parts: Parts) -> bool:
    """Whether they say anything about the content of a string or a container."""
    return any(part.keys() - {*OUTWARD_KEYWORDS, *COMBINERS} for part in parts)


def _types(parts: Parts) -> set[str]:
    return set(TYPES).intersection(*map(types_of, parts))


def _values(parts: Parts, types: set[str]) -> list[Any]:
    """Those that every `enum` and `const` lists. Empty if there is no list, or if nothing on it fits the types."""
    lists = [{json.dumps(each): each for each in values} for part in parts if (values := listed_values(part))]
    shared = [value for text, value in lists[0].items() if all(text in other for other in lists)] if lists else []
    return [value for value in shared if type_of(value) in types]


def _property(part: dict[str, Any], name: str) -> Schema:
    rest = True if "patternProperties" in part else part.get("additionalProperties", True)
    return part.get("properties", {}).get(name, rest)


def _is_enforceable_key(pattern: str) -> bool:
    try:
        terminal = escaped_terminal(unanchored(pattern), "", JSON_QUOTING)
        byte_token_table().compile(f'start: KEY\nKEY: {terminal} ":"')
    except GrammarError:
        return False
    return True


def _enforceable(type_name: str, rules: Parts) -> Parts:
    """As many of a string's or a number's rules as compile together."""

    def compile_together(some: Parts) -> bool:
        return _compiles(json.dumps({"type": type_name, "allOf": some}))

    rules = [rule for rule in rules if abs(rule.get("multipleOf", 1)) <= MAX_MULTIPLE]
    if compile_together(rules):
        return rules
    kept: Parts = []
    for rule in rules:
        forms = [rule, {"pattern": without_look_arounds(rule["pattern"])}] if "pattern" in rule else [rule]
        kept += [form for form in forms if compile_together([*kept, form])][:1]
    return kept


@functools.lru_cache(1024)  # lasts for one request, as the sandbox's child does
def _compiles(schema: str) -> bool:
    return not problem_with(json_rule(json.loads(schema), LEAF_OPTIONS))
